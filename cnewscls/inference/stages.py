"""A model's stages, loaded from its serving files."""

from pathlib import Path

import numpy as np

from cnewscls import bundle
from cnewscls.bundle import NetworkStage, NgramStage
from cnewscls.text.encoder import TextEncoder
from cnewscls.text.ngrams import Hashing, NgramModel, table_width
from cnewscls.text.segmenters import load_segmenter
from cnewscls.text.vocabulary import Vocabulary


def load_ngram(folder: Path, stage: NgramStage) -> NgramModel:
    shape = (1 << stage.bits, table_width(len(stage.bias)))
    table = np.memmap(folder / bundle.NGRAM_TABLE, np.int16, "r", shape=shape)
    hashing = Hashing(stage.bits, stage.lead)
    return NgramModel(hashing, table, stage.scale, np.array(stage.bias, np.float32))


def load_encoder(folder: Path, stage: NetworkStage) -> TextEncoder:
    segmenter = load_segmenter(stage.segmenter, folder / bundle.SEGMENTER)
    vocabulary = Vocabulary.load(folder / bundle.SERVING)
    return TextEncoder(
        segmenter, vocabulary, stage.head_chars, stage.tail_chars, stage.max_tokens, stage.split_unknown
    )
