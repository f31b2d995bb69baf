"""A perfect hash table: every look-up, hit or miss, reads exactly one row.

A row starts with its key, two 32-bit numbers, and its values lie beside them. A key falls into a
bucket of about four, and the bucket's pilot was chosen to send those keys to rows of their own
(hash and displace). Row 0 and the unused rows are all zeros.

Steps that only kernels call are `register_jitable` throughout this package: that compiles fastest.
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from cnewscls.text.jit import inline, kernel
from cnewscls.text.utf8 import frozen

_KEYS_A_BUCKET = 4
_LOAD = 0.98
_PILOTS = 1 << 16
_HALF = np.uint64(32)
_MIX = np.uint64(0x9E3779B97F4A7C15)
_REMIX = np.uint64(0xD6E8FEB86659FD93)


class Table(NamedTuple):
    pilots: np.ndarray
    rows: np.ndarray


def table_of(entries: np.ndarray) -> Table:
    """`entries` are the rows, with distinct keys other than (0, 0)."""
    first, second = (entries[:, column].astype(np.int64) for column in (0, 1))
    hashes = _hash.py_func(first, second)  # type: ignore[attr-defined]
    pilots = np.zeros(len(entries) // _KEYS_A_BUCKET + 1, np.uint16)
    buckets = _scaled.py_func(hashes, len(pilots)).astype(np.int64)  # type: ignore[attr-defined]
    sizes = np.bincount(buckets)[buckets]
    order = np.lexsort((buckets, -sizes))  # big buckets first, while there is room
    rows = np.zeros((int(len(entries) / _LOAD) + 64, entries.shape[1]), entries.dtype)
    slots = np.zeros(len(entries), np.int64)
    _place(hashes[order], sizes[order], pilots, np.zeros(len(rows), np.bool_), slots)
    rows[slots] = entries[order]
    return Table(frozen(pilots), frozen(rows))


@inline
def _hash(first: int, second: int) -> np.uint64:
    value = (np.uint64(first) << _HALF ^ np.uint64(second)) * _MIX
    return (value ^ value >> _HALF) * _REMIX


@inline
def _scaled(value: np.uint64, limit: int) -> np.uint64:
    return (value >> _HALF) * np.uint64(limit) >> _HALF


@inline
def _displaced(value: np.uint64, pilot: int, rows: int) -> np.uint64:
    return _scaled((value ^ np.uint64(pilot) * _REMIX) * _MIX, rows - 1) + np.uint64(1)


@register_jitable
def slot_for(pilots: np.ndarray, rows: int, first: int, second: int) -> np.uint64:
    """The only row that can hold this key."""
    value = _hash(first, second)
    return _displaced(value, pilots[_scaled(value, len(pilots))], rows)


@register_jitable
def confirmed(rows: np.ndarray, slot: np.uint64, first: int, second: int) -> np.uint64:
    """`slot` if it holds this key, or else 0. No branch, since hits and misses are about as common."""
    return np.uint64(slot) * np.uint64((rows[slot, 0] == first) & (rows[slot, 1] == second))


@kernel
def _place(
    hashes: np.ndarray, sizes: np.ndarray, pilots: np.ndarray, taken: np.ndarray, slots: np.ndarray
) -> None:
    start = 0
    while start < len(hashes):
        end, at, pilot = start + sizes[start], start, 0
        while at < end:
            slots[at] = _displaced(hashes[at], pilot, len(taken))
            if not taken[slots[at]]:
                taken[slots[at]] = True
                at += 1
                continue
            for placed in range(start, at):
                taken[slots[placed]] = False
            at, pilot = start, pilot + 1
            if pilot == _PILOTS:
                raise ValueError("the keys are not distinct")
        pilots[_scaled(hashes[start], len(pilots))] = pilot
        start = end
