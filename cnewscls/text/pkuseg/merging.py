"""pkuseg's last step: join runs of words that make one entry of its dictionary.

It makes a pass for runs of 7 words, then 6, down to 2, from left to right, and joins a run that is in the
dictionary unless all its parts are too. Few words start such a run, so one scan finds those first.

Entries are told apart by a 64-bit polynomial hash of their code points. `prefixes` is a Bloom filter of
all their prefixes, small enough to stay in the processor's cache.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from cnewscls.text.jit import inline, kernel
from cnewscls.text.pkuseg.lookup import Table, confirmed, slot_for, table_of
from cnewscls.text.utf8 import decode

_LONGEST_RUN = 7
_BASE = np.uint64(0x9E3779B97F4A7C15)
_FILTER_SHIFT = np.uint64(47)  # leaves 17 bits: 1 MiB of 64-bit cells
_ONE = np.uint64(1)
_JOINED = -1


class Dictionary(NamedTuple):
    entries: Table
    prefixes: np.ndarray


def dictionary_of(entries: Collection[str]) -> Dictionary:
    lengths = np.array([len(entry) for entry in entries])
    starts = np.cumsum(lengths) - lengths
    codes = np.frombuffer("".join(entries).encode("utf-32-le"), np.uint32)
    hashes = np.zeros(len(entries), np.uint64)
    prefixes = np.zeros(1 << 64 - int(_FILTER_SHIFT), np.uint64)
    for place in range(lengths.max()):
        longer = np.flatnonzero(lengths > place)
        hashes[longer] = _extended.py_func(hashes[longer], codes[starts[longer] + place])  # type: ignore[attr-defined]
        np.bitwise_or.at(prefixes, *_filter_bits.py_func(hashes[longer]))  # type: ignore[attr-defined]
    halves = np.stack([hashes >> np.uint64(32), hashes], axis=1).astype(np.uint32)
    return Dictionary(table_of(halves), prefixes)


def merge(
    data: np.ndarray, words: np.ndarray, firsts: np.ndarray, piece_ends: np.ndarray, dictionary: Dictionary
) -> tuple[np.ndarray, np.ndarray]:
    """The starts and ends of the joined words. Overwrites `words`, and renumbers `firsts`."""
    ends = np.empty_like(words)
    ends[:-1] = words[1:]
    ends[firsts[1:] - 1] = piece_ends
    runs = np.empty((len(words), 2), np.int64)
    runs = runs[: _find_runs(data, words, ends, firsts, *dictionary.entries, dictionary.prefixes, runs)]
    _join_runs(data, words, ends, runs, *dictionary.entries)
    count = _compact(words, ends, firsts)
    return words[:count], ends[:count]


@inline
def _extended(value: np.uint64, code: int) -> np.uint64:
    return (value + np.uint64(code) + _ONE) * _BASE


@inline
def _filter_bits(value: np.uint64) -> tuple[np.uint64, np.uint64]:
    mixed = (value ^ value >> np.uint64(32)) * _BASE
    first, second = mixed >> np.uint64(41) & np.uint64(63), mixed >> np.uint64(35) & np.uint64(63)
    return mixed >> _FILTER_SHIFT, _ONE << first | _ONE << second


@register_jitable
def _hashed(data: np.ndarray, at: int, end: int) -> tuple[np.uint64, np.uint64]:
    """A word's hash, and the factor by which it shifts the hash of what comes before it."""
    value, shift = np.uint64(0), _ONE
    while at < end:
        code, at = decode(data, at)
        value, shift = _extended(value, code), shift * _BASE
    return value, shift


@register_jitable
def _is_entry(pilots: np.ndarray, entries: np.ndarray, value: np.uint64) -> bool:
    high, low = int(np.uint32(value >> np.uint64(32))), int(np.uint32(value))
    return confirmed(entries, slot_for(pilots, len(entries), high, low), high, low) != 0


@kernel
def _find_runs(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    firsts: np.ndarray,
    pilots: np.ndarray,
    entries: np.ndarray,
    prefixes: np.ndarray,
    runs: np.ndarray,
) -> int:
    """Note each word that starts an entry of several words, and the last word of the longest."""
    count = 0
    for piece in range(len(firsts) - 1):
        first, stop = firsts[piece], firsts[piece + 1]
        own, _ = _hashed(data, starts[first], ends[first])
        for word in range(first, stop - 1):
            following, shift = _hashed(data, starts[word + 1], ends[word + 1])
            value, own, last, longest = own * shift + following, following, word + 1, 0
            while True:
                cell, bits = _filter_bits(value)
                if prefixes[cell] & bits != bits:
                    break
                if _is_entry(pilots, entries, value):
                    longest = last
                last += 1
                if last == stop:
                    break
                following, shift = _hashed(data, starts[last], ends[last])
                value = value * shift + following
            if longest:
                runs[count, 0], runs[count, 1] = word, longest
                count += 1
    return count


@kernel
def _join_runs(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    runs: np.ndarray,
    pilots: np.ndarray,
    entries: np.ndarray,
) -> None:
    for length in range(_LONGEST_RUN, 1, -1):
        for run in range(len(runs)):
            first, limit = runs[run, 0], runs[run, 1]
            if limit - first + 1 < length or starts[first] == _JOINED:
                continue
            last, parts = first, 1
            for word in range(first + 1, limit + 1):
                if parts < length and starts[word] != _JOINED:
                    last, parts = word, parts + 1
            if parts < length or not _is_entry(pilots, entries, _hashed(data, starts[first], ends[last])[0]):
                continue
            known = True
            for word in range(first, last + 1):
                if starts[word] != _JOINED:
                    known &= _is_entry(pilots, entries, _hashed(data, starts[word], ends[word])[0])
            if not known:
                ends[first] = ends[last]
                for word in range(first + 1, last + 1):
                    starts[word] = _JOINED


@kernel
def _compact(starts: np.ndarray, ends: np.ndarray, firsts: np.ndarray) -> int:
    count = first = 0
    for piece in range(1, len(firsts)):
        for word in range(first, firsts[piece]):
            start = starts[np.uint64(word)]
            starts[np.uint64(count)], ends[np.uint64(count)] = start, ends[np.uint64(word)]
            count += start != _JOINED
        first, firsts[piece] = firsts[piece], count
    return count
