"""The segmenters by name, and the two that need no model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from cnewscls.settings.segmenting import SegmenterOptions
from cnewscls.text.jit import kernel
from cnewscls.text.utf8 import buffers, decode, from_buffers, is_space
from cnewscls.text.words import Segmenter, Words


class PlainSegmenter:
    """Cuts at white space and, with `characters`, after every character too."""

    def __init__(self, characters: bool) -> None:
        self.characters = characters

    def segment(self, texts: pa.LargeStringArray) -> Words:
        data, offsets = buffers(texts)
        return Words(data, *_split(data, offsets, self.characters))

    def save(self, folder: Path) -> None:
        """The name in the manifest says it all."""


def create_segmenter(options: SegmenterOptions, user_words: Sequence[str]) -> Segmenter:
    """`user_words` are those of `options.user_dict`, which the caller reads."""
    if options.segmenter != "pkuseg":
        return PlainSegmenter(options.segmenter == "char")
    from cnewscls.text import pkuseg

    return pkuseg.create(options.pkuseg_model, user_words)


def load_segmenter(name: str, folder: Path) -> Segmenter:
    if name != "pkuseg":
        return PlainSegmenter(name == "char")
    from cnewscls.text import pkuseg

    return pkuseg.load(folder)


def spaced(words: Words) -> pa.LargeStringArray:
    """Each row's words, with a space between them."""
    return from_buffers(*_join(*words))


@kernel
def _split(data: np.ndarray, offsets: np.ndarray, characters: bool) -> tuple[np.ndarray, ...]:
    starts = np.empty(offsets[-1] - offsets[0], np.int64)
    ends = np.empty_like(starts)
    rows = np.zeros(len(offsets), np.int64)
    count = 0
    for row in range(len(offsets) - 1):
        at, inside = offsets[row], False
        while at < offsets[row + 1]:
            code, after = decode(data, at)
            if is_space(code):
                inside = False
            else:
                if not inside:
                    starts[count] = at
                    count += 1
                ends[count - 1] = after
                inside = not characters
            at = after
        rows[row + 1] = count
    return starts[:count], ends[:count], rows


@kernel
def _join(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    out = np.empty(sum(ends - starts) + len(starts), np.uint8)
    offsets = np.zeros(len(rows), np.int64)
    size = 0
    for row in range(len(rows) - 1):
        for word in range(rows[row], rows[row + 1]):
            if word > rows[row]:
                out[size] = 0x20
                size += 1
            for at in range(starts[word], ends[word]):
                out[size] = data[at]
                size += 1
        offsets[row + 1] = size
    return out[:size], offsets
