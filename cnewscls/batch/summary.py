"""A job's statistics: counting them, showing progress, and the summary with its warnings."""

import dataclasses
import json
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from cnewscls.bundle import Manifest
from cnewscls.formats.atomic import open_output
from cnewscls.inference.scores import STATUSES, rates
from cnewscls.settings.progress import Progress

DRIFT_ROWS = 100  # fewer texts say little about a rate

# For each rate: how far from training's it must be to have drifted, and what that suggests.
_DRIFT = {
    "unknown_words": (
        0.10,
        "of the words are unknown to the model",
        "Check the text column and its language",
    ),
    "cut_texts": (
        0.30,
        "of the texts were cut to the model's limit",
        "Check that the model suits their length",
    ),
    "network_share": (
        0.15,
        "of the texts were too doubtful for the n-gram stage",
        "Check their source and topics",
    ),
}


@dataclass
class Statistics:
    rows: int = 0
    resumed_rows: int = 0  # those of `rows` that came from a journal
    labels: Counter[str] = field(default_factory=Counter)
    unsure_labels: Counter[str] = field(default_factory=Counter)  # those of `labels` that are unsure
    statuses: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)  # the scorer's, from which its rates follow
    seconds: Counter[str] = field(default_factory=Counter)
    devices: Counter[str] = field(default_factory=Counter)  # rows on each

    def spend(self, stage: str, since: float) -> None:
        self.seconds[stage] += time.perf_counter() - since  # type: ignore[assignment]

    def add(self, other: "Statistics") -> None:
        self.rows += other.rows
        self.resumed_rows += other.resumed_rows
        self.labels.update(other.labels)
        self.unsure_labels.update(other.unsure_labels)
        self.statuses.update(other.statuses)
        self.counts.update(other.counts)
        self.seconds.update(other.seconds)
        self.devices.update(other.devices)


@dataclass
class Files:
    total: int = 1
    done: int = 0
    skipped: int = 0
    failed: dict[str, str] = field(default_factory=dict)  # the error, by input
    orphans: list[str] = field(default_factory=list)  # outputs whose input is gone


class Meter:
    """Several files' threads report to one meter."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._lock = threading.RLock()
        self._started = time.perf_counter()
        self._rows = 0
        self._files = ""
        self._fraction: float | None = None

    def advance(self, rows: int, fraction: float | None) -> None:
        """For a job of one file."""
        self._fraction = fraction
        self.count(rows, None)

    def count(self, rows: int, fraction: float | None) -> None:
        """For one file of many, whose own fraction says little."""
        with self._lock:
            self._rows += rows
            rate = self._rows / (time.perf_counter() - self._started)
            self._progress(f"{self._files}{self._rows:,} rows, {rate:,.0f} a second", self._fraction)

    def end_file(self, ended: int, total: int, rows: int) -> None:
        """`rows` are those of all the files that have ended: a cluster reports no others."""
        with self._lock:
            self._files, self._fraction = f"{ended:,} of {total:,} files, ", ended / total
            self.count(max(rows - self._rows, 0), None)


def summarise(
    statistics: Statistics, files: Files, manifest: Manifest, precision: str, seconds: float
) -> dict[str, Any]:
    seen = rates(statistics.counts)
    labelled = sum(statistics.labels.values())
    return {
        "rows": statistics.rows,
        "resumed_rows": statistics.resumed_rows,
        "files": dataclasses.asdict(files),
        "statuses": {status: statistics.statuses[status] for status in STATUSES},
        "labels": {label: statistics.labels[label] for label in manifest.labels},
        "unsure_labels": {label: statistics.unsure_labels[label] for label in manifest.labels},
        "label_shares": {label: statistics.labels[label] / max(labelled, 1) for label in manifest.labels},
        "seconds": round(seconds, 3),
        "rows_per_second": round((statistics.rows - statistics.resumed_rows) / seconds, 1),
        "stage_seconds": {stage: round(spent, 3) for stage, spent in statistics.seconds.items()},
        "device": ", ".join(sorted(statistics.devices)) or None,
        "precision": precision,
        "model_hash": manifest.model_hash(precision),
        "rates": seen,
        "training_rates": dict(manifest.rates),
        "warnings": _warnings(statistics, seen, manifest.rates),
    }


def write_summary(path: str, summary: dict[str, Any]) -> None:
    with open_output(path, overwrite=True) as sink:
        sink.write(
            json.dumps(summary, ensure_ascii=False, indent=1).encode(errors="backslashreplace") + b"\n"
        )


def _warnings(statistics: Statistics, seen: dict[str, float], trained: dict[str, float]) -> list[str]:
    warnings = [
        f"Drift: {seen[name]:.0%} {what}, against {trained[name]:.0%} in training. {remedy}, or retrain."
        for name, (gap, what, remedy) in _DRIFT.items()
        if statistics.counts["texts"] >= DRIFT_ROWS and name in seen and name in trained
        if seen[name] - trained[name] > gap
    ]
    if statistics.statuses["error"]:
        warnings.append(
            f"Rows with a text past the size limit have the status error: {statistics.statuses['error']:,}."
        )
    return warnings
