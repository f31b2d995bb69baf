"""Training the network stage, from its vocabulary to its checkpoint."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from cnewscls import bundle
from cnewscls.errors import UsageError
from cnewscls.formats.words import read_user_words
from cnewscls.inference.scores import softmax
from cnewscls.inference.stages import load_encoder
from cnewscls.networks.checkpoint import Network, build_network, load_network
from cnewscls.settings.progress import Progress
from cnewscls.settings.training import TrainSettings
from cnewscls.text.encoder import TextEncoder
from cnewscls.text.ngrams import NgramModel
from cnewscls.text.rows import PAD, Ids
from cnewscls.text.segmenters import create_segmenter
from cnewscls.text.vocabulary import RESERVED, Vocabulary
from cnewscls.training import embeddings
from cnewscls.training.batches import Batches
from cnewscls.training.checkpoint_scorer import TorchRunner, torch_device
from cnewscls.training.corpus import Corpus
from cnewscls.training.defaults import Plan
from cnewscls.training.loop import Loop, save_tensors
from cnewscls.training.optimiser import Optimiser
from cnewscls.training.parent import Parent
from cnewscls.training.splits import Splits
from cnewscls.training.words import choose_vocabulary, count_words, encode_rows

logger = logging.getLogger(__name__)

EMBEDDING_DIM = 64
SHORT_TEXT_SOFTENING = 2  # the teacher knows whole headlines by heart, and windows of articles only roughly
MEMORY_STEPS = 100


@dataclass(frozen=True)
class TrainedNetwork:
    stage: bundle.NetworkStage
    runner: TorchRunner
    encoder: TextEncoder
    history: list[dict[str, float]]

    def scores(self, corpus: Corpus) -> np.ndarray:
        return self.runner(encode_rows(self.encoder, corpus.texts, np.arange(len(corpus))))


@dataclass(frozen=True)
class NetworkTraining:
    settings: TrainSettings
    plan: Plan
    splits: Splits
    class_weights: np.ndarray
    teacher: NgramModel | None
    temperature: float  # the teacher's
    parent: Parent | None
    progress: Progress

    def run(self, folder: Path) -> TrainedNetwork:
        settings, splits = self.settings, self.splits
        device = torch_device(settings.device)
        self.progress("Segmenting", None)
        encoder = self._encoder()
        encoder.segmenter.save(folder / bundle.SEGMENTER)
        encoder.vocabulary.save(folder / bundle.SERVING)
        ids = encode_rows(encoder, splits.train.texts, splits.rows)
        self.progress("Starting the embeddings", None)
        shape, network = self._network(encoder.vocabulary, ids)
        logger.info(
            "Training %s on %s: %d words known, %d read.", shape.arch, device, shape.words, len(ids.values)
        )
        batches = self._batches(encoder.vocabulary, ids)
        steps = len(batches) * self.plan.epochs
        optimiser = Optimiser(
            network.to(device), settings, self.plan.learning_rate, steps, self.class_weights[batches.targets]
        )
        val = (
            encode_rows(encoder, splits.val.texts, np.arange(len(splits.val))),
            splits.val.targets(splits.labels),
        )
        history = Loop(network, optimiser, batches, *val, self.plan, folder, self.progress).run()
        save_tensors(
            {name: value.cpu() for name, value in network.state_dict().items()}, folder / bundle.CHECKPOINT
        )
        stage = bundle.NetworkStage(
            shape,
            settings.segmenter,
            encoder.head_chars,
            encoder.tail_chars,
            encoder.max_tokens,
            encoder.split_unknown,
        )
        return TrainedNetwork(stage, TorchRunner(network), encoder, history)

    def _encoder(self) -> TextEncoder:
        settings, tail = self.settings, int(self.plan.max_chars * self.settings.tail_share)
        head = self.plan.max_chars - tail
        if self.parent and self.parent.manifest.network:
            theirs = load_encoder(self.parent.folder, self.parent.manifest.network)
            segmenter, known = theirs.segmenter, theirs.vocabulary.words[len(RESERVED) :]
        else:
            segmenter, known = create_segmenter(settings, read_user_words(settings.user_dict)), []
        counts = count_words(self.splits.train.texts, self.splits.rows, segmenter, head, tail)
        vocabulary = choose_vocabulary(
            counts, settings.vocab_size, self.plan.min_count, settings.split_unknown, known
        )
        return TextEncoder(segmenter, vocabulary, head, tail, self.plan.max_tokens, settings.split_unknown)

    def _network(self, vocabulary: Vocabulary, ids: Ids) -> tuple[bundle.Shape, Network]:
        settings = self.settings
        given = embeddings.read_vectors(settings.vectors, vocabulary) if settings.vectors else None
        size = settings.embedding_dim or (given[1].shape[1] if given else EMBEDDING_DIM)
        if given and given[1].shape[1] != size:
            raise UsageError(
                f"{settings.vectors} has {given[1].shape[1]} numbers a word, but --embedding-dim is {size}."
            )
        sizes = (settings.layers, size, self.plan.hidden_size, settings.projection, len(vocabulary))
        shape = bundle.Shape(settings.arch, settings.cell, *sizes, len(self.splits.labels))
        torch.manual_seed(settings.seed)
        network = build_network(shape, self.plan.dropout)
        if settings.cell == "lstm" and self.plan.window and not self.plan.short:
            _lengthen_memory(network, self.plan.hidden_size)
        table = network.encoder.embedding.weight.detach().numpy()
        table *= embeddings.SPREAD
        if self.parent:
            table[:] = 0  # new words start by meaning nothing
            _inherit(network, load_network(self.parent.folder, self.parent.manifest))
        elif given:
            table[given[0]] = given[1]
        else:
            self._start_from_text(table, vocabulary, ids)
        table[PAD] = 0
        return shape, network

    def _start_from_text(self, table: np.ndarray, vocabulary: Vocabulary, ids: Ids) -> None:
        words, size = table.shape
        if self.settings.topic_vectors:
            topics = embeddings.topic_vectors(ids, words, size, self.settings.seed)
            table[:, : topics.shape[1]] = topics
        if self.teacher and 2 * len(self.teacher.bias) <= size:
            table[:, -len(self.teacher.bias) :] = embeddings.label_vectors(self.teacher, vocabulary)

    def _batches(self, vocabulary: Vocabulary, ids: Ids) -> Batches:
        settings, splits = self.settings, self.splits

        temperature = np.float32(self.temperature * (SHORT_TEXT_SOFTENING if self.plan.short else 1))

        def teach(windows: np.ndarray) -> np.ndarray:
            assert self.teacher
            return softmax(self.teacher.score(vocabulary.spell(windows))[0] / temperature)

        return Batches(
            ids=ids,
            targets=splits.train.targets(splits.labels)[splits.rows],
            labels=len(splits.labels),
            size=self.plan.batch_size,
            window=self.plan.window,
            word_dropout=settings.word_dropout,
            distill=self.plan.distill,
            teacher=teach if self.teacher else None,
            seed=settings.seed,
        )


def _lengthen_memory(network: Network, size: int) -> None:
    """Start the cells as running means over 1 to MEMORY_STEPS steps, so that what windows teach holds for
    whole articles."""
    forget = torch.linspace(0, math.log(MEMORY_STEPS), size)
    for name, bias in network.encoder.layers.state_dict().items():
        if "bias_ih" in name:
            bias[: 2 * size] = torch.cat([-forget, forget])


def _inherit(network: Network, parent: Network) -> None:
    """Rows for new words and new labels come after the parent's."""
    weights = network.state_dict()
    for name, theirs in parent.state_dict().items():
        weights[name][: len(theirs)] = theirs
