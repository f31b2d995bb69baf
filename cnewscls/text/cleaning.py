"""Raw text to the text that a model reads: no markup, one form of each character, no idle spaces, a limit."""

import functools
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numba.extending import register_jitable

from cnewscls.text.folding import CODE_POINTS, folds
from cnewscls.text.jit import inline, kernel
from cnewscls.text.markup import strip_markup
from cnewscls.text.utf8 import buffers, decode, from_buffers, frozen

MAX_TEXT_BYTES = 32 << 20
FILE = "folding.npy"
_SPACE = 0x20
_NOT_SPACE = 0x21
_DROP = 0
_GAP = 1  # white space that counts only between words of an alphabet
_KEEP = 0xFFFF
_ONE, _TWO = np.uint64(1), np.uint64(2)  # an unsigned index spares numba's test for negative ones


class Cleaned(NamedTuple):
    texts: pa.LargeStringArray  # empty where the row is blank or oversized
    cut: np.ndarray
    oversized: np.ndarray | bool = False


class Cleaner:
    """`folding` maps a code point to one that is no longer in UTF-8, or to _DROP, _GAP or _KEEP.

    It drops no ideograph. A model keeps its own copy, so a newer OpenCC or Unicode cannot change its answers.
    """

    def __init__(self, folding: np.ndarray, markup: bool) -> None:
        self.folding = frozen(folding)
        self.markup = markup

    @classmethod
    def create(cls, clean: bool, keep_spaces: bool = False) -> Self:
        """`keep_spaces` is for text that is already segmented, where a space ends a word."""
        folding = np.minimum(np.arange(CODE_POINTS), _KEEP).astype(np.uint16)
        if clean:
            found = folds()
            folding[list(found)] = list(found.values())
        spaces = [code for code in range(0x3001) if code < _SPACE or chr(code).isspace()]
        folding[spaces] = _GAP if clean and not keep_spaces else _SPACE
        return cls(folding, clean)

    @classmethod
    def load(cls, folder: Path, clean: bool) -> Self:
        return cls(np.load(folder / FILE), clean)

    def save(self, folder: Path) -> None:
        np.save(folder / FILE, self.folding)

    def __call__(self, texts: pa.LargeStringArray, max_chars: int) -> Cleaned:
        data, offsets = buffers(texts)
        starts, ends = offsets[:-1].copy(), offsets[1:].copy()
        oversized = ends - starts > MAX_TEXT_BYTES
        ends[oversized] = starts[oversized]
        stripped = bytearray()
        marked = _find_markup(data, starts, ends, max_chars) if self.markup else np.zeros_like(oversized)
        for row in np.flatnonzero(marked):
            page = bytes(data[starts[row] : ends[row]]).decode()
            starts[row] = len(stripped)
            stripped += strip_markup(page).encode()
            ends[row] = len(stripped)
        other = frozen(np.frombuffer(stripped, np.uint8))
        out, bounds, cut = _fold(data, other, marked, starts, ends, self.folding, max_chars)
        return Cleaned(from_buffers(out, bounds), cut, oversized)

    def fold(self, word: str) -> str:
        """A dictionary's word, as a cleaned text spells it."""
        return word.translate(self._translation)

    @functools.cached_property
    def _translation(self) -> dict[int, int | None]:
        targets = enumerate(self.folding.tolist())
        return {code: new if new > _GAP else None for code, new in targets if new not in (code, _KEEP)}


@kernel
def _find_markup(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, max_chars: int) -> np.ndarray:
    """The rows in which stripping markup may change what is kept."""
    marked = np.zeros(len(starts), np.bool_)
    opening = 6 * max_chars  # in bytes: enough for a text of which half is ideographs
    for row in range(len(starts)):
        start, end = starts[row], ends[row]
        short = end - start <= 4 * opening  # a byte of the opening costs as much to check as four others
        if short or not _is_plain_past_limit(data, start, start + opening, max_chars):
            marked[row] = _has_markup(data, start, end)
    return marked


# The next two loops vectorise, because they have no branch and their indices are unsigned.
@inline
def _has_markup(data: np.ndarray, start: int, end: int) -> bool:
    """Whether `<` or `&` stands before a letter or one of `/!#`."""
    found = False
    for at in range(np.uint64(start + 1), np.uint64(end)):
        first, second = data[at - np.uint64(1)], data[at]
        letter = np.uint8((second | 0x20) - 0x61) < 26
        named = letter | (second == 0x2F) | (second == 0x21) | (second == 0x23)
        found |= ((first == 0x3C) | (first == 0x26)) & named
    return found


@inline
def _is_plain_past_limit(data: np.ndarray, start: int, end: int, max_chars: int) -> bool:
    """Whether these bytes hold over `max_chars` ideographs, and no `<`, `&`, `]` or NUL.

    Stripping markup would then leave them as they are, and the cut falls among them.
    """
    ideographs, signs = np.int32(0), False
    for at in range(np.uint64(start), np.uint64(end)):
        byte = data[at]
        ideographs = np.int32(ideographs + (np.uint8(byte - 0xE4) < 6))  # U+4000 to U+9FFF
        signs |= (byte == 0x3C) | (byte == 0x26) | (byte == 0x5D) | (byte == 0)
    return bool(ideographs > max_chars) and not signs


@kernel
def _fold(
    data: np.ndarray,
    stripped: np.ndarray,
    marked: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    folding: np.ndarray,
    max_chars: int,
) -> tuple[np.ndarray, ...]:
    """A marked row's bytes are in `stripped`, the others' in `data`."""
    # The built-in sum, here and in all that `classify` runs: loading a kernel with numpy's imports SciPy.
    out = np.empty(sum(np.minimum(ends - starts, 4 * max_chars)), np.uint8)
    offsets = np.zeros(len(starts) + 1, np.int64)
    cut = np.zeros(len(starts), np.bool_)
    for row in range(len(starts)):
        text, at, end = stripped if marked[row] else data, starts[row], ends[row]
        size, chars, last = offsets[row], 0, _SPACE
        letters = gap = 0  # how many letters came last, and how many gaps after them
        while True:
            # Most of Chinese is three-byte characters that fold to themselves. This loop stands here
            # because numba would count references to the arrays at each call of a function.
            start, stop = at, min(end - 2, at + 3 * (max_chars - chars))
            while at < stop:
                source, target = np.uint64(at), np.uint64(size)
                first, second, third = text[source], text[source + _ONE], text[source + _TWO]
                code = _three_byte_code(first, second, third)
                if not 0x800 <= code <= 0xFFFF or folding[np.uint64(code)] != code:
                    break
                out[target], out[target + _ONE], out[target + _TWO] = first, second, third
                at, size = at + 3, size + 3
            if at > start:
                chars, last = chars + (at - start) // 3, _NOT_SPACE
                letters = gap = 0
            if at == end:
                break
            start = at
            code, at = _folded(text, at, folding)
            if code < _SPACE or code == last == _SPACE:
                gap += code == _GAP
                continue
            # Two lone letters with a narrow gap are one word that was spaced out, as in `n b a`.
            spaced = gap > 0 and letters > 0 and _is_letter(code)
            if spaced and (letters > 1 or gap > 2 or _letter_follows(text, at, end, folding)):
                code, at = _SPACE, start
            letters, gap = (1 if gap else letters + 1) * _is_letter(code), 0
            if chars == max_chars:
                if code == _SPACE:
                    continue
                cut[row] = True
                break
            size = _encode(out, size, code)
            chars, last = chars + 1, code
        offsets[row + 1] = size - (chars > 0 and last == _SPACE)
    return out[: offsets[-1]], offsets, cut


@inline
def _folded(text: np.ndarray, at: int, folding: np.ndarray) -> tuple[np.int64 | int, int]:
    code, at = decode(text, at)
    target = np.int64(folding[np.uint64(code)]) if code < len(folding) else _KEEP
    return code if target == _KEEP else target, at


@inline
def _is_letter(code: int) -> bool:
    """Of an alphabet that puts spaces between its words, or a digit."""
    return 0x61 <= code | 0x20 <= 0x7A or 0x30 <= code <= 0x39 or 0xC0 <= code < 0x800


@register_jitable
def _letter_follows(text: np.ndarray, at: int, end: int, folding: np.ndarray) -> bool:
    code = _DROP
    while at < end and code == _DROP:
        code, at = _folded(text, at, folding)
    return _is_letter(code)


@inline
def _three_byte_code(first: np.uint8, second: np.uint8, third: np.uint8) -> np.int64:
    """Outside 0x800 to 0xFFFF where the first byte starts a shorter or a longer character."""
    return (np.int64(first) - 0xE0 << 12) + (np.int64(second) - 0x80 << 6) + np.int64(third) - 0x80


@inline
def _encode(out: np.ndarray, size: int, code: int) -> int:
    if 0x800 <= code <= 0xFFFF:
        out[np.uint64(size)] = 0xE0 | code >> 12
        out[np.uint64(size + 1)] = 0x80 | code >> 6 & 0x3F
        out[np.uint64(size + 2)] = 0x80 | code & 0x3F
        return size + 3
    if code < 0x80:
        out[np.uint64(size)] = code
        return size + 1
    more = 1 if code < 0x800 else 3
    out[size] = (0xC0 if more == 1 else 0xF0) | code >> 6 * more
    for byte in range(1, more + 1):
        out[size + byte] = 0x80 | code >> 6 * (more - byte) & 0x3F
    return size + more + 1
