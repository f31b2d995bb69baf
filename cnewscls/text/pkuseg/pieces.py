"""The first cut: at white space, and around the words of a user dictionary.

The dictionary is a trie, with one table row for each node:  | parent | code point | node | is a word |
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from cnewscls.text.jit import kernel
from cnewscls.text.pkuseg.lookup import Table, confirmed, slot_for, table_of
from cnewscls.text.utf8 import decode, is_space

_ROOT = 1
_NODE, _IS_WORD = 2, 3


class Pieces(NamedTuple):
    """Spans of bytes, laid out like `Words`. The model cuts each by itself, unless it is `whole`."""

    starts: np.ndarray
    ends: np.ndarray
    whole: np.ndarray
    rows: np.ndarray


def user_trie(words: Iterable[str]) -> Table:
    nodes: dict[tuple[int, int], int] = {}
    complete = set()
    for word in words:
        node = _ROOT
        for character in word:
            node = nodes.setdefault((node, ord(character)), _ROOT + 1 + len(nodes))
        complete.add(node)
    entries = [(*key, node, node in complete) for key, node in nodes.items()]
    return table_of(np.array(entries, np.int32).reshape(-1, 4))


def find_pieces(data: np.ndarray, offsets: np.ndarray, trie: Table | None) -> Pieces:
    room = int(offsets[-1] - offsets[0])  # a bound: pages that are never written take no memory
    pieces = _room_for(room, len(offsets))
    _split_at_spaces(data, offsets, pieces.starts, pieces.ends, pieces.rows)
    if trie:
        pieces, spaced = _room_for(room, len(offsets)), pieces
        _split_at_user_words(data, spaced.starts, spaced.ends, spaced.rows, *trie, *pieces)
    count = pieces.rows[-1]
    return Pieces(pieces.starts[:count], pieces.ends[:count], pieces.whole[:count], pieces.rows)


def _room_for(pieces: int, rows: int) -> Pieces:
    starts, ends = np.empty(pieces + 1, np.int64), np.empty(pieces + 1, np.int64)
    return Pieces(starts, ends, np.zeros(pieces + 1, np.bool_), np.zeros(rows, np.int64))


@kernel
def _split_at_spaces(
    data: np.ndarray, offsets: np.ndarray, starts: np.ndarray, ends: np.ndarray, rows: np.ndarray
) -> None:
    count = 0
    for row in range(len(offsets) - 1):
        start = at = offsets[row]
        end = offsets[row + 1]
        while at < end:
            code, after = decode(data, at)
            if is_space(code):
                starts[count], ends[count] = start, at
                count += at > start
                start = after
            at = after
        starts[count], ends[count] = start, end
        count += end > start
        rows[row + 1] = count


@register_jitable
def _user_word_end(data: np.ndarray, at: int, end: int, pilots: np.ndarray, trie: np.ndarray) -> int:
    """Where the user's word that starts at `at` ends, or 0.

    As in the library, a match runs on to where the text leaves the trie, even past the last whole word.
    Only at the end of the piece does it fall back to that word.
    """
    node, word_end = _ROOT, 0
    while at < end:
        code, after = decode(data, at)
        slot = confirmed(trie, slot_for(pilots, len(trie), node, code), node, code)
        if not slot:
            return at if word_end else 0
        node, at = trie[slot, _NODE], after
        if trie[slot, _IS_WORD]:
            word_end = at
    return word_end


@kernel
def _split_at_user_words(
    data: np.ndarray,
    spaced_starts: np.ndarray,
    spaced_ends: np.ndarray,
    spaced_rows: np.ndarray,
    pilots: np.ndarray,
    trie: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    whole: np.ndarray,
    rows: np.ndarray,
) -> None:
    count = 0
    for row in range(len(rows) - 1):
        for piece in range(spaced_rows[row], spaced_rows[row + 1]):
            start = at = spaced_starts[piece]
            end = spaced_ends[piece]
            while at < end:
                word_end = _user_word_end(data, at, end, pilots, trie)
                if not word_end:
                    _, at = decode(data, at)
                    continue
                starts[count], ends[count] = start, at
                count += at > start
                starts[count], ends[count], whole[count] = at, word_end, True
                count += 1
                start = at = word_end
            starts[count], ends[count] = start, end
            count += end > start
        rows[row + 1] = count
