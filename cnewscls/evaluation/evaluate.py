"""Evaluating a model in one pass over a labelled file, keeping a few numbers a row and the worst mistakes."""

import heapq
import logging
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError
from cnewscls.evaluation.metrics import (
    UNSCORED,
    Answers,
    Metrics,
    compare,
    headline,
    summarise,
    threshold_for,
    top_label,
)
from cnewscls.formats.labelled import read_labelled
from cnewscls.formats.sheets import is_random_sample
from cnewscls.inference.scorer import Scorer
from cnewscls.settings.machine import usable_cores
from cnewscls.settings.progress import Progress, silent
from cnewscls.settings.reading import ReadOptions

MISTAKES = 10

Top = tuple[np.ndarray, np.ndarray]  # from `top_label`


logger = logging.getLogger(__name__)


class Mistake(NamedTuple):
    confidence: float
    row: int
    label: str
    predicted: str
    text: str


@dataclass
class Tally:
    """`tops[batch][scorer]` are the answers; `mistakes` are the first scorer's, most confident first."""

    scorers: Sequence[Scorer]
    group_column: str | None
    gold: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    tops: list[list[Top]] = field(default_factory=list)
    mistakes: list[Mistake] = field(default_factory=list)

    def add(self, batch: pa.RecordBatch, tops: list[Top]) -> None:
        gold = _shared_strings(batch["label"])
        self.gold += gold
        self.tops.append(tops)
        if self.group_column is not None:
            self.groups += _shared_strings(batch[self.group_column])
        self._keep_worst(batch, gold, *tops[0])

    def answers(self, scorer: int) -> Answers:
        best, confidence = map(np.concatenate, zip(*(tops[scorer] for tops in self.tops), strict=True))
        return Answers.of(np.array(self.gold, object), best, confidence, self.scorers[scorer].labels)

    def _keep_worst(
        self, batch: pa.RecordBatch, gold: list[str], best: np.ndarray, confidence: np.ndarray
    ) -> None:
        predicted = np.array(self.scorers[0].labels, object)[best]
        wrong = np.flatnonzero((best != UNSCORED) & (predicted != np.array(gold, object)))
        found = [
            Mistake(
                float(confidence[at]),
                batch["row"][at].as_py(),
                gold[at],
                predicted[at],
                batch["text"][at].as_py(),
            )
            for at in wrong[np.argsort(-confidence[wrong], kind="stable")[:MISTAKES]].tolist()
        ]
        self.mistakes = heapq.nlargest(
            MISTAKES, self.mistakes + found, key=lambda mistake: mistake.confidence
        )


def score_batches(
    batches: Iterable[pa.RecordBatch], scorers: Sequence[Scorer], group_column: str | None, progress: Progress
) -> Tally:
    tally = Tally(scorers, group_column)
    for batch, tops in _scored(batches, scorers):
        tally.add(batch, tops)
        progress(f"Scored {len(tally.gold):,} rows", None)
    return tally


def _scored(
    batches: Iterable[pa.RecordBatch], scorers: Sequence[Scorer]
) -> Iterator[tuple[pa.RecordBatch, list[Top]]]:
    """In input order, with a bounded number of batches in memory."""

    def score(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, list[Top]]:
        return batch, [top_label(scorer.score(batch["text"]).probabilities) for scorer in scorers]

    cores = usable_cores()
    # A test file is often a single batch, so each is shared out. A card wants them whole.
    shares = cores if scorers[0].device == "cpu" else 1
    pool = ThreadPoolExecutor(cores)
    running: deque[Future[tuple[pa.RecordBatch, list[Top]]]] = deque()
    try:
        for batch in batches:
            size = len(batch) // shares + 1
            running += [pool.submit(score, batch.slice(start, size)) for start in range(0, len(batch), size)]
            while len(running) > 2 * cores:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _shared_strings(column: pa.Array) -> list[str]:
    """Equal values are one object, so a row costs a pointer."""
    return [sys.intern((value or "").strip()) for value in column.to_pylist()]


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    mistakes: list[Mistake]


def evaluate(
    data: str,
    scorer: Scorer,
    reading: ReadOptions,
    *,
    target_precision: float,
    by: str | None = None,
    old: Scorer | None = None,
    progress: Progress = silent,
) -> Evaluation:
    keep = [] if by is None else [by]
    columns = scorer.manifest.text_columns
    with read_labelled(data, reading, labels=scorer.labels, trained_columns=columns, keep=keep) as source:
        if old and old.manifest.text_columns != columns and source.text_columns:
            logger.warning(
                "The two models were trained on different columns; both read %s.",
                ", ".join(source.text_columns),
            )
        scorers = [scorer, old] if old else [scorer]
        tally = score_batches(source.batches(), scorers, f"keep:{by}" if keep else None, progress)
    if not tally.gold:
        raise InputError(f"{data} has no labelled rows. Check the path, or pass --format.")
    answers = tally.answers(0)
    metrics: Metrics = summarise(answers) | {
        "skipped": {"blank": source.blank, "bad": len(source.bad)},
        "target": {"precision": target_precision, "reached": threshold_for(answers, target_precision)},
    }
    if source.is_sheet:
        metrics["skipped"]["unfilled"] = source.unfilled
        metrics["random_sample"] = is_random_sample(source.column_names)
    if keep:
        metrics["by"] = {"column": by, "groups": _by_group(answers, tally.groups)}
    if old:
        metrics["against"] = compare(answers, tally.answers(1))
    return Evaluation(metrics, tally.mistakes)


def _by_group(answers: Answers, groups: list[str]) -> dict[str, Metrics]:
    members = defaultdict(list)
    for row, group in enumerate(groups):
        members[group].append(row)
    # Months written as 1 to 12 belong in that order.
    names = sorted(members, key=lambda name: (len(name) if name.isdecimal() else np.inf, name))
    return {name: headline(answers.take(np.array(members[name]))) for name in names}
