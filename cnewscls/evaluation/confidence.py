"""What a model's confidence is worth: calibration, and the trade of coverage for precision."""

import math
from typing import Any

import numpy as np

from cnewscls.evaluation.answers import Answers

BINS = 10
THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
STEPS = 10_000  # a threshold has four decimals, so the one that is printed is the one that was measured
Z_95 = 1.959964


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
