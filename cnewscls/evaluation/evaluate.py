"""Evaluating a model on a labelled file."""

import logging
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from cnewscls.errors import InputError
from cnewscls.evaluation.answers import Answers
from cnewscls.evaluation.comparison import compare
from cnewscls.evaluation.confidence import threshold_for
from cnewscls.evaluation.metrics import Metrics, headline, summarise
from cnewscls.evaluation.scoring import Mistake, score_batches
from cnewscls.formats.labelled import read_labelled
from cnewscls.inference.scorer import Scorer
from cnewscls.settings.progress import Progress, silent
from cnewscls.settings.reading import ReadOptions

logger = logging.getLogger(__name__)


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
    metrics = summarise(answers) | {
        "skipped": {"blank": source.blank, "bad": len(source.bad)},
        "target": {"precision": target_precision, "reached": threshold_for(answers, target_precision)},
    }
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
