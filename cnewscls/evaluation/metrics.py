"""Scores of a model on labelled rows. Every row counts: one that could not be scored is wrong."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cnewscls.evaluation.answers import Answers, top_label
from cnewscls.evaluation.confidence import THRESHOLDS, calibration, calibration_error, interval, kept_at

Metrics = dict[str, Any]  # ready for JSON; docs/evaluation.md lists the keys


def measure(gold: np.ndarray, probabilities: np.ndarray, labels: Sequence[str]) -> Metrics:
    """`gold` holds strings, and `probabilities` a row of NaN for each text that was not scored."""
    return summarise(Answers.of(gold, *top_label(probabilities), labels))


def summarise(answers: Answers) -> Metrics:
    per_class, bins = _per_class(answers), calibration(answers)
    return headline(answers) | {
        "ece": calibration_error(bins),
        "unscored": int(np.count_nonzero(~answers.scored)),
        "unknown_labels": list(answers.unknown),
        "absent_labels": [label for label in answers.labels if not per_class[label]["support"]],
        "per_class": per_class,
        "confusion": _confusion(answers),
        "calibration": bins,
        "coverage": [kept_at(answers, threshold) for threshold in THRESHOLDS],
    }


def headline(answers: Answers) -> Metrics:
    """Macro F1 is the mean over the classes that have rows: a class cannot fail where it is not tested."""
    rows, right = len(answers), int(answers.right.sum())
    f1 = [scores["f1"] for scores in _per_class(answers).values() if scores["support"]]
    return {
        "rows": rows,
        "accuracy": _share(right, rows),
        "accuracy_interval": interval(right, rows),
        "macro_f1": _share(sum(f1), len(f1)),
    }


def _per_class(answers: Answers) -> dict[str, Metrics]:
    codes = (answers.gold, answers.predicted[answers.scored], answers.gold[answers.right])
    counts = (np.bincount(part, minlength=len(answers.classes)).tolist() for part in codes)
    return {
        name: {
            "precision": _share(right, predicted),
            "recall": _share(right, support),
            "f1": _share(2 * right, support + predicted),
            "support": support,
            "predicted": predicted,
        }
        for name, support, predicted, right in zip(answers.classes, *counts, strict=True)
    }


def _confusion(answers: Answers) -> Metrics:
    counts = np.zeros((len(answers.classes), len(answers.labels) + 1), np.int64)
    np.add.at(counts, (answers.gold, answers.predicted), 1)  # UNSCORED, being -1, is the last column
    return {
        "actual": list(answers.classes),
        "predicted": list(answers.labels),
        "counts": counts[:, :-1].tolist(),
        "unscored": counts[:, -1].tolist(),
    }


def _share(part: float, whole: int) -> float:
    return part / whole if whole else 0.0
