"""The words behind a label, by occlusion: take a word out, score again, and see what the label loses.

It asks only the scorer, so it serves every architecture and needs no torch.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cnewscls.formats.arrays import from_strings, widened
from cnewscls.inference.scorer import Scorer
from cnewscls.settings.machine import usable_cores
from cnewscls.text.rows import excerpts

HEAD_CHARS, TAIL_CHARS = 1500, 500  # the cost grows with the square of the length
MAX_WORDS = 8
FAINT = 0.1  # a word with less than this share of the first one's weight is not named
TEXTS_A_CALL = 32
_CHARACTER = re.compile(r"[A-Za-z0-9]+|\S")


Span = tuple[int, int]

LONGEST = 4
GROWS_ABOVE = 0.4  # of the pair's mean weight, for a neighbour to join it


class Reason(NamedTuple):
    word: str
    weight: float  # the fall in the label's log-odds when all its spans are blanked
    spans: list[Span]


@dataclass(frozen=True)
class Explanation:
    text: str  # cleaned, and cut to the part that was examined
    reasons: list[Reason]  # heaviest first


def explain(scorer: Scorer, text: str, label: str) -> Explanation:
    text = _examined(scorer, text)
    network = scorer.manifest.network
    by_word = network is not None and network.segmenter != "char"
    spans = _words(scorer, text) if by_word else [found.span() for found in _CHARACTER.finditer(text)]
    if network and not scorer.ngram and len(spans) > network.max_tokens:
        spans = spans[: network.max_tokens]
        text = text[: spans[-1][1]]
    reasons = _weigh(scorer, text, label, spans)
    if not by_word:
        weights = {span: reason.weight for reason in reasons for span in reason.spans}
        reasons = _weigh(scorer, text, label, find_phrases(text, weights))
    heaviest = [reason for reason in reasons[:MAX_WORDS] if reason.weight > max(0, FAINT * reasons[0].weight)]
    return Explanation(text, heaviest)


def text_array(texts: Sequence[str]) -> pa.LargeStringArray:
    return widened(from_strings(texts))


def blanked(text: str, spans: Iterable[Span]) -> str:
    """A space takes each span's place, so that its neighbours do not join into a new word."""
    edges = [0, *(edge for span in sorted(spans) for edge in span), len(text)]
    return " ".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def _examined(scorer: Scorer, text: str) -> str:
    head, tail, network = HEAD_CHARS, TAIL_CHARS, scorer.manifest.network
    if network and not scorer.ngram:
        head, tail = min(head, network.head_chars), min(tail, network.tail_chars)
    cleaned = scorer.cleaner(text_array([text]), scorer.max_chars).texts
    return excerpts(cleaned, np.arange(1), head, tail)[0][0].as_py()


def _words(scorer: Scorer, text: str) -> list[Span]:
    assert scorer.encoder
    spans, end = [], 0
    for word in scorer.encoder.segmenter.segment(text_array([text])).to_lists()[0]:
        start = text.index(word, end)
        end = start + len(word)
        spans.append((start, end))
    return spans


def _weigh(scorer: Scorer, text: str, label: str, spans: Iterable[Span]) -> list[Reason]:
    """Each distinct word, heaviest first. Its repeats go with it, or they would cover for each other."""
    places = defaultdict(list)
    for start, end in sorted(spans):
        if any(map(str.isalnum, text[start:end])):
            places[text[start:end]].append((start, end))
    whole, *without = _log_odds(scorer, [text, *(blanked(text, found) for found in places.values())], label)
    reasons = [Reason(word, whole - odds, places[word]) for word, odds in zip(places, without, strict=True)]
    return sorted(reasons, key=lambda reason: -reason.weight)


def _log_odds(scorer: Scorer, texts: list[str], label: str) -> list[float]:
    """Unlike a probability, they still move when the model is all but certain."""
    parts = [text_array(texts[start : start + TEXTS_A_CALL]) for start in range(0, len(texts), TEXTS_A_CALL)]
    with ThreadPoolExecutor(usable_cores()) as pool:
        probabilities = np.concatenate([scores.probabilities for scores in pool.map(scorer.score, parts)])
    # With its only word gone a text is not scored: then every label is as likely as any other.
    tiny = np.finfo(np.float32).tiny
    probabilities = np.nan_to_num(probabilities, nan=1).clip(tiny)
    column = scorer.labels.index(label)
    others = np.delete(probabilities, column, axis=1).sum(axis=1).clip(tiny)
    return (np.log(probabilities[:, column]) - np.log(others)).tolist()


def find_phrases(text: str, weights: Mapping[Span, float]) -> list[Span]:
    """`weights` are those of single characters, and of runs of letters or digits, which stay as they are.

    A model with no words gets runs of neighbouring characters that all matter to it. Weighing pairs directly
    would favour those that straddle two words, since blanking one spoils both. The heaviest pair is taken
    first, wherever it stands, so that a repeated word is cut the same way.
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
