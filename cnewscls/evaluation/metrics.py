"""Scores of a model on labelled rows. Every row counts: one that could not be scored is wrong."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

UNSCORED = -1


Metrics = dict[str, Any]  # ready for JSON; docs/evaluation.md lists the keys


BINS = 10
THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
STEPS = 10_000  # a threshold has four decimals, so the one that is printed is the one that was measured
Z_95 = 1.959964


SIGNIFICANT_BELOW = 0.05


@dataclass(frozen=True)
class Answers:
    """`gold` and `predicted` index `classes`: the model's labels, then those that only the data has."""

    labels: tuple[str, ...]
    unknown: tuple[str, ...]
    gold: np.ndarray
    predicted: np.ndarray  # UNSCORED for an empty or oversized text
    confidence: np.ndarray  # float64; NaN where unscored

    @classmethod
    def of(cls, gold: np.ndarray, best: np.ndarray, confidence: np.ndarray, labels: Sequence[str]) -> Self:
        """`gold` holds strings; `best` and `confidence` come from `top_label`."""
        names = gold.tolist()
        unknown = tuple(sorted(set(names).difference(labels)))
        codes = {name: code for code, name in enumerate((*labels, *unknown))}
        coded = np.fromiter(map(codes.__getitem__, names), np.int64, len(names))
        return cls(tuple(labels), unknown, coded, best, confidence.astype(np.float64))

    def __len__(self) -> int:
        return len(self.gold)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.labels + self.unknown

    @property
    def scored(self) -> np.ndarray:
        return self.predicted != UNSCORED

    @property
    def right(self) -> np.ndarray:
        return self.predicted == self.gold

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(
            self.labels, self.unknown, self.gold[rows], self.predicted[rows], self.confidence[rows]
        )


def top_label(probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's best label and its probability; UNSCORED and NaN for a row of NaN."""
    confidence = probabilities.max(axis=1)
    return np.where(np.isnan(confidence), UNSCORED, probabilities.argmax(axis=1)), confidence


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


def interval(right: int, rows: int) -> list[float]:
    """Wilson's 95% interval for a share; unlike the normal one, it holds near 100% and on few rows."""
    if rows == 0:
        return [0.0, 1.0]
    centre = right + Z_95**2 / 2
    spread = Z_95 * math.sqrt(right * (rows - right) / rows + Z_95**2 / 4)
    return [max(0.0, (centre - spread) / (rows + Z_95**2)), min(1.0, (centre + spread) / (rows + Z_95**2))]


def calibration(answers: Answers) -> list[dict[str, Any]]:
    """The scored rows in equal-width bins of confidence. Empty bins are left out."""
    confidence, right = answers.confidence[answers.scored], answers.right[answers.scored]
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return [
        {
            "from": low / BINS,
            "to": (low + 1) / BINS,
            "rows": int(np.count_nonzero(bins == low)),
            "confidence": float(confidence[bins == low].mean()),
            "accuracy": float(right[bins == low].mean()),
        }
        for low in np.unique(bins).tolist()
    ]


def calibration_error(bins: list[dict[str, Any]]) -> float:
    gaps = sum(part["rows"] * abs(part["accuracy"] - part["confidence"]) for part in bins)
    return gaps / max(1, sum(part["rows"] for part in bins))


def kept_at(answers: Answers, threshold: float) -> dict[str, Any]:
    """The rows that `classify --min-confidence THRESHOLD` gives the status `ok`."""
    kept = answers.confidence >= threshold
    rows, right = int(kept.sum()), int(answers.right[kept].sum())
    return {
        "threshold": threshold,
        "rows": rows,
        "coverage": rows / max(1, len(answers)),
        "accuracy": right / rows if rows else None,
        "accuracy_interval": interval(right, rows),
    }


def threshold_for(answers: Answers, precision: float) -> dict[str, Any] | None:
    """The lowest threshold at which this share of the kept rows is right, if there is one."""
    thresholds = np.arange(STEPS + 1) / STEPS
    rows = _count_from(answers.confidence[answers.scored], thresholds)
    right = _count_from(answers.confidence[answers.right], thresholds)
    enough = np.flatnonzero((rows > 0) & (right / np.maximum(rows, 1) >= precision))
    return kept_at(answers, float(thresholds[enough[0]])) if len(enough) else None


def _count_from(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(values) - np.searchsorted(np.sort(values), thresholds)


def compare(new: Answers, old: Answers) -> Metrics:
    """The old model's scores and the verdict. The two may have different labels, in any order."""
    fixed = int(np.count_nonzero(new.right & ~old.right))
    broken = int(np.count_nonzero(old.right & ~new.right))
    p_value = mcnemar(fixed, broken)
    verdict = "better" if fixed > broken else "worse"
    return headline(old) | {
        "fixed": fixed,
        "broken": broken,
        "p_value": p_value,
        "verdict": verdict if p_value < SIGNIFICANT_BELOW else "undecided",
    }


def mcnemar(fixed: int, broken: int) -> float:
    """The exact two-sided test: how often a fair coin splits the rows that differ this unevenly, or more."""
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(fixed, broken), fixed + broken, 0.5)))
