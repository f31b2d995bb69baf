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
from cnewscls.evaluation import metrics
from cnewscls.evaluation.comparison import compare
from cnewscls.evaluation.metrics import Answers, Metrics
from cnewscls.evaluation.thresholds import precision_thresholds, threshold_for
from cnewscls.formats.atomic import is_stream
from cnewscls.formats.labelled import LabelRules, read_labelled
from cnewscls.formats.sheets import is_random_sample
from cnewscls.formats.source import find_column
from cnewscls.inference.scorer import Scorer
from cnewscls.inference.scores import UNSURE
from cnewscls.settings.machine import usable_cores
from cnewscls.settings.progress import Progress, silent
from cnewscls.settings.reading import ReadOptions

logger = logging.getLogger(__name__)

MISTAKES = 10


class Mistake(NamedTuple):
    confidence: float
    row: int
    label: str  # several are joined by commas
    predicted: str
    best: str
    text: str


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    mistakes: list[Mistake]


@dataclass
class Results:
    """`parts[batch][scorer]` are the answers; `mistakes` are the first scorer's, most confident first."""

    group_column: str | None
    rows: int = 0
    groups: list[str] = field(default_factory=list)
    parts: list[list[Answers]] = field(default_factory=list)
    mistakes: list[Mistake] = field(default_factory=list)

    def add(self, batch: pa.RecordBatch, answers: list[Answers]) -> None:
        self.rows += len(batch)
        self.parts.append(answers)
        if self.group_column is not None:
            self.groups += [
                sys.intern((value or "").strip()) for value in batch[self.group_column].to_pylist()
            ]
        found = self.mistakes + list(_worst(batch, answers[0]))
        self.mistakes = heapq.nlargest(MISTAKES, found, key=lambda mistake: mistake.confidence)

    def answers(self, scorer: int) -> Answers:
        return Answers.join([part[scorer] for part in self.parts])


def evaluate(
    data: str,
    scorer: Scorer,
    reading: ReadOptions,
    *,
    target_precision: float,
    by_label: bool = False,
    sublabel_column: str | None = None,
    by: str | None = None,
    old: Scorer | None = None,
    progress: Progress = silent,
) -> Evaluation:
    """With `by_label`, each label gets a threshold of its own for the target precision."""
    keep, columns = [] if by is None else [by], scorer.manifest.text_columns
    rules = _label_rules(data, scorer, reading, sublabel_column)
    with read_labelled(
        data, reading, labels=scorer.labels, trained_columns=columns, keep=keep, rules=rules
    ) as source:
        if old and old.manifest.text_columns != columns and source.text_columns:
            logger.warning(
                "The two models were trained on different columns; both read %s.",
                ", ".join(source.text_columns),
            )
        scorers = [scorer, old] if old else [scorer]
        results = score_batches(source.batches(), scorers, f"keep:{by}" if keep else None, progress)
    if not results.rows:
        raise InputError(f"{data} has no labelled rows. Check the path, or pass --format.")
    answers = results.answers(0)
    found: Metrics = metrics.summarise(answers) | {
        "skipped": {"blank": source.blank, "bad": len(source.bad)},
        "target": {
            "precision": target_precision,
            "reached": threshold_for(answers, target_precision),
        },
    }
    if by_label:
        found["target"]["labels"] = precision_thresholds(answers, target_precision)
    if source.is_sheet:
        found["skipped"]["unfilled"] = source.unfilled
        found["random_sample"] = is_random_sample(source.column_names)
    if keep:
        found["by"] = {"column": by, "groups": _by_group(answers, results.groups)}
    if old:
        found["against"] = compare(answers, results.answers(1))
    return Evaluation(found, results.mistakes)


def score_batches(
    batches: Iterable[pa.RecordBatch], scorers: Sequence[Scorer], group_column: str | None, progress: Progress
) -> Results:
    results = Results(group_column)
    for batch, answers in _scored(batches, scorers):
        results.add(batch, answers)
        progress(f"Scored {results.rows:,} rows", None)
    return results


def _label_rules(data: str, scorer: Scorer, reading: ReadOptions, sublabel_column: str | None) -> LabelRules:
    """The model's own. Its sublabel column is read where the data has one of that name."""
    manifest = scorer.manifest
    if not sublabel_column and (trained := manifest.settings.get("sublabel_column")) and not is_stream(data):
        with read_labelled(
            data, reading, labels=scorer.labels, trained_columns=manifest.text_columns
        ) as source:
            sublabel_column = find_column(source.column_names, trained)
    return LabelRules(
        scorer.task.multi_label, scorer.task.separator, manifest.level_separator, sublabel_column
    )


def _scored(
    batches: Iterable[pa.RecordBatch], scorers: Sequence[Scorer]
) -> Iterator[tuple[pa.RecordBatch, list[Answers]]]:
    """In input order, with a bounded number of batches in memory."""

    def score(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, list[Answers]]:
        gold, found = metrics.gold_labels(batch["label"]), (scorer.score(batch["text"]) for scorer in scorers)
        return batch, [Answers.of(gold, one.probabilities, one.task, one.status == UNSURE) for one in found]

    cores = usable_cores()
    pool = ThreadPoolExecutor(cores)
    running: deque[Future[tuple[pa.RecordBatch, list[Answers]]]] = deque()
    try:
        for batch in batches:
            # A test file is often a single batch, so each is shared out. A GPU wants them whole.
            shares = max(cores, batch.nbytes // scorers[0].batch_bytes) if scorers[0].device == "cpu" else 1
            size = len(batch) // shares + 1
            running += [pool.submit(score, batch.slice(start, size)) for start in range(0, len(batch), size)]
            while len(running) > 2 * cores:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _worst(batch: pa.RecordBatch, answers: Answers) -> Iterator[Mistake]:
    wrong, classes = np.flatnonzero(answers.scored & ~answers.right), answers.classes
    for at in wrong[np.argsort(-answers.confidence[wrong], kind="stable")[:MISTAKES]].tolist():
        gold, predicted = (
            ", ".join(classes[place] for place in marks[[at]].indices) or "(none)"
            for marks in (answers.gold, answers.predicted)
        )
        row, text = batch["row"][at].as_py(), batch["text"][at].as_py()
        yield Mistake(float(answers.confidence[at]), row, gold, predicted, classes[answers.best[at]], text)


def _by_group(answers: Answers, groups: list[str]) -> dict[str, Metrics]:
    members = defaultdict(list)
    for row, group in enumerate(groups):
        members[group].append(row)
    # Months written as 1 to 12 belong in that order.
    names = sorted(members, key=lambda name: (len(name) if name.isdecimal() else np.inf, name))
    return {name: metrics.headline(answers.take(np.array(members[name]))) for name in names}
