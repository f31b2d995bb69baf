"""Drift: signs that a job's texts are unlike those that its model was validated on."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from cnewscls.bundle import Manifest

DRIFT_ROWS = 100  # fewer texts say little about a mean or a rate

# Mean confidence has drifted when it falls by this much, plus this many standard errors of the fall.
CONFIDENCE_FALL, STANDARD_ERRORS = 0.04, 3

# For each rate: how far above training's it must be to have drifted, and what that suggests.
_RATES = {
    "unknown_words": (
        0.10,
        "of the words are unknown to the model",
        "The text column, its encoding or its language may be wrong",
    ),
    "illegible_texts": (
        0.10,
        "of the texts do not read as Chinese",
        "The text column, its encoding or its language may be wrong",
    ),
    "cut_texts": (
        0.30,
        "of the texts were cut to the model's limit",
        "The model may have been trained on shorter texts",
    ),
    "network_share": (
        0.15,
        "of the texts were too doubtful for the n-gram stage",
        "Their source or their topics may have changed",
    ),
}


class Baseline(NamedTuple):
    """The model's confidence on texts like those that it was trained on."""

    mean: float
    deviation: float  # the standard deviation among rows
    rows: int


def baseline_confidence(manifest: Manifest) -> Baseline | None:
    """That of the validation rows or, if it is lower, that of the crawl that the model learnt from.

    The first comes from the calibration bins, which the first release stored too.
    """
    found = []
    bins = manifest.metrics.get("validation", {}).get("calibration", [])
    if rows := sum(part["rows"] for part in bins):
        mean = sum(part["rows"] * part["confidence"] for part in bins) / rows
        variance = sum(part["rows"] * (part["confidence"] - mean) ** 2 for part in bins) / rows
        found.append(Baseline(mean, math.sqrt(variance), rows))
    if crawl := manifest.metrics.get("unlabelled"):
        own = Baseline(crawl["mean_confidence"], crawl["confidence_deviation"], crawl["rows"])
        # Cross-validation scores other models than this one, and on few rows.
        found = [own] if "cross_validation" in manifest.metrics.get("validation", {}) else [*found, own]
    return min(found, default=None)


def confidence_drift(mean: float | None, rows: int, baseline: Baseline | None) -> list[str]:
    """A description, if the mean confidence of this many labelled rows has drifted."""
    if mean is None or baseline is None or rows < DRIFT_ROWS:
        return []
    error = baseline.deviation * math.sqrt(1 / rows + 1 / baseline.rows)
    if baseline.mean - mean <= CONFIDENCE_FALL + STANDARD_ERRORS * error:
        return []
    return [
        f"the mean confidence is {mean:.2f}, against {baseline.mean:.2f} on the validation rows. "
        "Many labels may be wrong, and only labelled rows can tell how many."
    ]


def rate_drift(seen: Mapping[str, float], texts: int, trained: Mapping[str, float]) -> list[str]:
    """A description of each rate that has drifted."""
    return [
        f"{seen[name]:.0%} {what}, against {trained[name]:.0%} in training. {cause}."
        for name, (gap, what, cause) in _RATES.items()
        if texts >= DRIFT_ROWS and name in seen and name in trained and seen[name] - trained[name] > gap
    ]
