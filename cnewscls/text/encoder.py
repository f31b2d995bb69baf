"""The one way from cleaned text to a network's ids, for training, evaluating and classifying alike."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cnewscls.text.rows import excerpts
from cnewscls.text.vocabulary import Encoded, Vocabulary
from cnewscls.text.words import Segmenter


@dataclass(frozen=True)
class TextEncoder:
    segmenter: Segmenter
    vocabulary: Vocabulary
    head_chars: int
    tail_chars: int
    max_tokens: int
    split_unknown: bool

    def __call__(self, texts: pa.LargeStringArray, rows: np.ndarray) -> Encoded:
        """Cut these rows to the character limit, segment them, and cut them to the token limit."""
        texts, cut = excerpts(texts, rows, self.head_chars, self.tail_chars)
        encoded = self.vocabulary.encode(self.segmenter.segment(texts), self.max_tokens, self.split_unknown)
        return encoded._replace(cut=encoded.cut | cut)
