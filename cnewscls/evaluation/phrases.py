"""Words for a model that has none, made of neighbouring characters that all matter to it.

Weighing pairs directly would favour those that straddle two words, since blanking one spoils both.
"""

from collections import defaultdict
from collections.abc import Mapping

Span = tuple[int, int]

LONGEST = 4
GROWS_ABOVE = 0.4  # of the pair's mean weight, for a neighbour to join it


def find_phrases(text: str, weights: Mapping[Span, float]) -> list[Span]:
    """`weights` are those of single characters, and of runs of letters or digits, which stay as they are.

    The heaviest pair is taken first, wherever it stands, so that a repeated word is cut the same way.
    """
    free = {start: weight for (start, end), weight in weights.items() if end == start + 1 and weight > 0}
    pairs = defaultdict(list)
    for start in sorted(free):
        if start + 1 in free:
            pairs[text[start : start + 2]].append(start)
    phrases = [(start, end) for start, end in weights if end > start + 1]
    for places in sorted(pairs.values(), key=lambda places: -min(free[places[0]], free[places[0] + 1])):
        if starts := [start for start in places if start in free and start + 1 in free]:
            before, after = _reach(text, starts, free)
            for start in starts:
                taken = range(start - before, start + after)
                if all(at in free for at in taken):  # repeats may overlap, as in 哈哈哈
                    phrases.append((taken.start, taken.stop))
                    for at in taken:
                        del free[at]
    return phrases + [(start, start + 1) for start in free]


def _reach(text: str, starts: list[int], free: Mapping[int, float]) -> tuple[int, int]:
    """How far a pair's word goes each way from its start: as far as all its uses have one heavy neighbour."""
    least = GROWS_ABOVE * (free[starts[0]] + free[starts[0] + 1]) / 2

    def joins(offset: int) -> bool:
        heavy = all(free.get(start + offset, 0) > least for start in starts)
        return heavy and len({text[start + offset] for start in starts}) == 1

    before, after = 0, 2
    while before + after < LONGEST and joins(-before - 1):
        before += 1
    while before + after < LONGEST and joins(after):
        after += 1
    return before, after
