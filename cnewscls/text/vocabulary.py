"""Words to ids, and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from cnewscls.text.jit import inline, kernel
from cnewscls.text.rows import Ids, excerpts
from cnewscls.text.utf8 import decode, from_buffers, frozen
from cnewscls.text.words import Segmenter, Words

FILE = "vocabulary.txt"
UNKNOWN = 1
# The first two lines. Each holds a space, so neither can be a word.
RESERVED = ("<no word>", "<unknown word>")


class Encoded(NamedTuple):
    ids: Ids
    cut: np.ndarray
    words: int
    unknown_words: int


class Vocabulary:
    """`lines` is the file's content: word `i` is line `i`, and each line ends with LF.

    The index is an open-addressed table of (64-bit hash, id). Words are told apart by hash alone.
    """

    def __init__(self, lines: bytes) -> None:
        self._lines = np.frombuffer(lines, np.uint8)
        self._ends = np.flatnonzero(self._lines == 0x0A)
        self._starts = np.concatenate([[0], self._ends[:-1] + 1])
        self._index = _build_index(self._lines, self._starts, self._ends, 1 << (2 * len(self)).bit_length())

    @classmethod
    def of(cls, words: Sequence[str]) -> Self:
        return cls("".join(f"{word}\n" for word in (*RESERVED, *words)).encode())

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls((folder / FILE).read_bytes())

    def save(self, folder: Path) -> None:
        (folder / FILE).write_bytes(self._lines.tobytes())

    def __len__(self) -> int:
        return len(self._ends)

    @property
    def words(self) -> list[str]:
        """By id, the reserved two included."""
        return self._lines.tobytes().decode().split("\n")[:-1]

    def encode(self, words: Words, max_tokens: int, split_unknown: bool) -> Encoded:
        """With `split_unknown`, a word that is not in the vocabulary is read as its characters."""
        values, offsets, cut, read, unknown = _encode(*words, self._index, max_tokens, split_unknown)
        return Encoded(Ids(values, offsets), cut, read, unknown)

    def decode(self, ids: np.ndarray) -> pa.LargeStringArray:
        """The text of each row of a padded matrix, with a space for each unknown word."""
        return from_buffers(*_decode(frozen(ids), self._lines, self._starts, self._ends))


@dataclass(frozen=True)
class Tokenizer:
    """The one way from cleaned text to a recurrent network's ids, for training and serving alike."""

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


@inline
def _hash(data: np.ndarray, start: int, end: int) -> np.uint64:
    value = np.uint64(0xCBF29CE484222325)
    for at in range(start, end):
        value = (value ^ np.uint64(data[np.uint64(at)])) * np.uint64(0x100000001B3)
    return value ^ value >> np.uint64(32)


@inline
def _slot(index: np.ndarray, key: np.uint64) -> np.uint64:
    mask = np.uint64(len(index) - 1)
    slot = key & mask
    while index[slot, 1] != 0 and index[slot, 0] != key:
        slot = (slot + np.uint64(1)) & mask
    return slot


@inline
def _lookup(index: np.ndarray, data: np.ndarray, start: int, end: int) -> np.int64:
    return max(np.int64(index[_slot(index, _hash(data, start, end)), 1]), np.int64(UNKNOWN))


@kernel
def _build_index(lines: np.ndarray, starts: np.ndarray, ends: np.ndarray, slots: int) -> np.ndarray:
    index = np.zeros((slots, 2), np.uint64)
    for word in range(UNKNOWN + 1, len(starts)):
        key = _hash(lines, starts[word], ends[word])
        slot = _slot(index, key)
        index[slot, 0], index[slot, 1] = key, word
    return index


@kernel
def _encode(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    rows: np.ndarray,
    index: np.ndarray,
    max_tokens: int,
    split_unknown: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, int]:
    values = np.empty(sum(ends - starts), np.int32)
    offsets = np.zeros(len(rows), np.int64)
    cut = np.zeros(len(rows) - 1, np.bool_)
    size = read = unknown = 0
    for row in range(len(rows) - 1):
        limit = size + max_tokens
        for word in range(rows[row], rows[row + 1]):
            if size == limit:
                cut[row] = True
                break
            at, end = starts[word], ends[word]
            token = _lookup(index, data, at, end)
            read += 1
            unknown += token == UNKNOWN
            if token != UNKNOWN or not split_unknown:
                values[size] = token
                size += 1
                continue
            while at < end and size < limit:
                _, after = decode(data, at)
                values[size] = _lookup(index, data, at, after)
                size, at = size + 1, after
            cut[row] = at < end
        offsets[row + 1] = size
    return values[:size].copy(), offsets, cut, read, unknown


@kernel
def _decode(
    ids: np.ndarray, lines: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, ...]:
    out = np.empty((ends[ids.ravel()] - starts[ids.ravel()]).sum(), np.uint8)
    offsets = np.zeros(len(ids) + 1, np.int64)
    size = 0
    for row in range(len(ids)):
        for token in ids[row]:
            if token == UNKNOWN:
                out[size] = 0x20
                size += 1
            elif token > UNKNOWN:
                for at in range(starts[token], ends[token]):
                    out[size] = lines[at]
                    size += 1
        offsets[row + 1] = size
    return out[:size], offsets
