"""The model's score for each tag of each character.

Only differences between tags matter, so a *score* is four integers: tags 1 to 4, less tag 0.
Characters are read as symbols, with two PADs between pieces. PAD has no weights and is in no key, so no
step needs to know where a piece ends.

    singles  a row a symbol:    | scores for the positions -2, -1, 0, 1 and 2 from it |
    grams    pairs of symbols, and the prefixes of known words, as a trie; one cache line a row:
             | parent | symbol | node | children | score for its first | for its last | for the next |
    links    two known words that meet:
             | left node | right node | score before the boundary | score after it |

A pair's parent is its first symbol. `children` has the bit `symbol % 32` of each child set, and `node` is
negated where the gram is in no link. Memory misses dominate, so each step first requests all its rows for a
window of text, and then reads them.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, register_jitable

from cnewscls.text.jit import prefetch
from cnewscls.text.pkuseg.lookup import Table, confirmed, slot_for

PAD, UNKNOWN = 0, 1
SCORE = 4
LONGEST_WORD = 6
WINDOW = 512
MARGIN = LONGEST_WORD + 2  # how far a character's features reach, and a little
SPAN = WINDOW + 2 * MARGIN

NODE, CHILDREN, FIRST, LAST, NEXT, GRAM_WIDTH = 2, 3, 4, 8, 12, 16
BEFORE, AFTER, LINK_WIDTH = 2, 6, 10
SINGLE_WIDTH = 5 * SCORE
_LENGTHS = LONGEST_WORD - 1
_ONE = np.uint64(1)


class Weights(NamedTuple):
    symbols: np.ndarray  # by code point; the last entry stands for all higher ones
    singles: np.ndarray
    grams: Table
    links: Table
    transitions: np.ndarray  # [tag, next tag]


class Scratch(NamedTuple):
    """Positions count from the start of the window's margin. Word 0 means none."""

    scores: np.ndarray
    probes: np.ndarray  # | position | the key's two halves | slot |
    words: np.ndarray  # | end | node | another word with the same start |
    word_at: np.ndarray  # a word that starts at each position

    @staticmethod
    def of(weights: Weights) -> "Scratch":
        scores = np.zeros((SPAN + MARGIN, SCORE), weights.singles.dtype)
        probes = np.zeros((SPAN * _LENGTHS**2, 4), np.uint32)
        words = np.zeros((SPAN * _LENGTHS + 2, 3), np.uint32)
        return Scratch(scores, probes, words, np.zeros(SPAN + MARGIN, np.uint32))


def _vector_add(context: Any, scores: Any, position: Any, rows: Any, row: Any, column: Any) -> Any:
    """`scores[position] += rows[row, column:column + SCORE]` as one vector, which numba would not make."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(context.get_data_type(scores.dtype), SCORE)

        def address(which: int, offset: Any) -> Any:
            array = context.make_array(signature.args[which])(context, builder, arguments[which])
            start = builder.mul(arguments[which + 1], builder.extract_value(array.shape, 1))
            return builder.bitcast(builder.gep(array.data, [builder.add(start, offset)]), vector.as_pointer())

        target, source = address(0, ir.IntType(64)(0)), address(2, arguments[4])
        builder.store(builder.add(builder.load(target, align=4), builder.load(source, align=4)), target, 4)

    return numba.void(scores, numba.int64, rows, numba.int64, numba.int64), generate


_add: Any = intrinsic(_vector_add)


@register_jitable
def score_window(text: np.ndarray, weights: Weights, scratch: Scratch) -> None:
    """Fill `scratch.scores` for all of `text` but a MARGIN at each end."""
    scores, probes, words, word_at = scratch
    _score_singles(text, weights.singles, scores)
    found = _score_grams(text, weights.grams.pilots, weights.grams.rows, scores, probes, words, word_at)
    _score_links(found, weights.links.pilots, weights.links.rows, scores, probes, words, word_at)


@register_jitable
def _score_singles(text: np.ndarray, singles: np.ndarray, scores: np.ndarray) -> None:
    for at in range(MARGIN, len(text) - MARGIN):
        for tag in range(SCORE):
            scores[np.uint64(at), tag] = 0
        for place in range(5):
            _add(scores, at, singles, text[np.uint64(at + 2 - place)], place * SCORE)


@register_jitable
def _score_grams(
    text: np.ndarray,
    pilots: np.ndarray,
    grams: np.ndarray,
    scores: np.ndarray,
    probes: np.ndarray,
    words: np.ndarray,
    word_at: np.ndarray,
) -> np.uint64:
    """Walk the trie from every position at once, a level at a time. Returns the number of words, plus 1."""
    for at in range(len(word_at)):
        word_at[at] = 0
    count, found = np.uint64(len(text) - LONGEST_WORD), _ONE
    for probe in range(count):
        probes[probe, 0], probes[probe, 1], probes[probe, 2] = probe, text[probe], text[probe + _ONE]
    for length in range(2, LONGEST_WORD + 1):
        _request(probes, count, pilots, grams)
        kept = np.uint64(0)
        for probe in range(count):
            start = probes[probe, 0]
            end = np.uint64(start + length)
            slot = confirmed(grams, probes[probe, 3], probes[probe, 1], probes[probe, 2])
            _add(scores, start, grams, slot, FIRST)
            _add(scores, end - _ONE, grams, slot, LAST)
            _add(scores, end, grams, slot, NEXT)
            node, symbol, other = grams[slot, NODE], text[end], word_at[start]
            # Both lists are written every time and grow only when they should, which needs no branch.
            words[found, 0], words[found, 1], words[found, 2] = end, node, other
            word_at[start] = found if node > 0 else other
            found += np.uint64(node > 0)
            probes[kept, 0], probes[kept, 1], probes[kept, 2] = start, abs(node), symbol
            kept += np.uint64(grams[slot, CHILDREN] >> (symbol & 31) & 1)
        count = kept
    return found


@register_jitable
def _score_links(
    found: np.uint64,
    pilots: np.ndarray,
    links: np.ndarray,
    scores: np.ndarray,
    probes: np.ndarray,
    words: np.ndarray,
    word_at: np.ndarray,
) -> None:
    count = np.uint64(0)
    for left in range(_ONE, found):
        boundary = words[left, 0]
        right = word_at[boundary]
        while True:
            probes[count, 0], probes[count, 1], probes[count, 2] = boundary, words[left, 1], words[right, 1]
            count += np.uint64(right != 0)
            right = words[right, 2]
            if not right:
                break
    _request(probes, count, pilots, links)
    for probe in range(count):
        slot = confirmed(links, probes[probe, 3], probes[probe, 1], probes[probe, 2])
        _add(scores, probes[probe, 0] - _ONE, links, slot, BEFORE)
        _add(scores, probes[probe, 0], links, slot, AFTER)


@register_jitable
def _request(probes: np.ndarray, count: np.uint64, pilots: np.ndarray, rows: np.ndarray) -> None:
    for probe in range(count):
        slot = slot_for(pilots, len(rows), probes[probe, 1], probes[probe, 2])
        probes[probe, 3] = slot
        prefetch(rows, np.int64(slot) * rows.shape[1])
