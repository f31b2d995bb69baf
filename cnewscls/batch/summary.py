"""A job's statistics: counting them, showing progress, and the summary with its warnings."""

import dataclasses
import json
import shlex
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from cnewscls.batch.drift import baseline_confidence, confidence_drift, rate_drift
from cnewscls.bundle import Manifest
from cnewscls.formats.arrays import to_numpy
from cnewscls.formats.atomic import SUMMARY, open_own
from cnewscls.formats.source import without_article
from cnewscls.inference.scores import STATUSES, rates
from cnewscls.settings.progress import Progress

# Confidences are summed as integers, so the sum is the same in any order and with any batches.
CONFIDENCE_UNIT = 1 << 24

COUNTED_GROUPS, LISTED_GROUPS = 10_000, 500
GROUP_NAME_CHARS = 200
OTHER_GROUP = "(other)"
WARNINGS_OF_A_KIND = 20


@dataclass
class Group:
    """The rows that have one value in the column that `--by` names."""

    rows: int = 0
    labelled: int = 0  # those of `rows` that have a label
    confidence: int = 0
    labels: Counter[str] = field(default_factory=Counter)

    @property
    def mean_confidence(self) -> float | None:
        return round(self.confidence / CONFIDENCE_UNIT / self.labelled, 6) if self.labelled else None

    def add(self, other: "Group") -> None:
        self.rows += other.rows
        self.labelled += other.labelled
        self.confidence += other.confidence
        self.labels.update(other.labels)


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
    confidence: int = 0
    groups: defaultdict[str, Group] = field(default_factory=lambda: defaultdict(Group))
    warnings: set[str] = field(default_factory=set)  # the readers'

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
        self.confidence += other.confidence
        for name, group in other.groups.items():
            self.groups[name].add(group)
        self._limit_groups(2 * COUNTED_GROUPS)
        self.warnings = set(sorted(self.warnings | other.warnings)[:WARNINGS_OF_A_KIND])

    def count_written(self, labels: pa.Array, confidences: pa.Array, groups: pa.Array | None) -> None:
        """Take the confidences and groups from the output's columns, which a journal holds as well."""
        units = _confidence_units(confidences)
        self.confidence += int(units.sum())
        if groups is not None:
            self._count_groups(labels, units, groups)
            self._limit_groups(2 * COUNTED_GROUPS)

    def _count_groups(self, labels: pa.Array, units: np.ndarray, groups: pa.Array) -> None:
        coded = groups.dictionary_encode()
        found = [self.groups[name.strip()[:GROUP_NAME_CHARS]] for name in coded.dictionary.to_pylist()]
        codes, labelled = to_numpy(coded.indices).astype(np.int64), to_numpy(labels.is_valid())
        # The sums are exact, since a batch's is far below 2 ** 53.
        sums = (np.bincount(codes, weights).astype(np.int64).tolist() for weights in (None, labelled, units))
        for group, counts in zip(found, zip(*sums, strict=True), strict=True):
            group.add(Group(*counts))
        if pa.types.is_list(labels.type):
            codes, labels = np.repeat(codes, np.diff(to_numpy(labels.offsets))), labels.flatten()
        coded = labels.dictionary_encode("encode")
        names = coded.dictionary.to_pylist()
        pairs, sizes = np.unique(codes * len(names) + to_numpy(coded.indices), return_counts=True)
        for pair, rows in zip(pairs.tolist(), sizes.tolist(), strict=True):
            if (label := names[pair % len(names)]) is not None:
                found[pair // len(names)].labels[label] += rows

    def listed_groups(self) -> dict[str, Group]:
        """The largest groups, and then all the others as one."""
        self._limit_groups(COUNTED_GROUPS)
        names = sorted(self.groups.keys() - {OTHER_GROUP}, key=lambda name: (-self.groups[name].rows, name))
        self._join_groups(names[LISTED_GROUPS:])
        listed = [*names[:LISTED_GROUPS], OTHER_GROUP]
        return {name: self.groups[name] for name in listed if name in self.groups}

    def _limit_groups(self, limit: int) -> None:
        """Those that sort first stay. Unlike the first seen, they are the same in any order of the files."""
        if len(self.groups) > limit:
            self._join_groups(sorted(self.groups.keys() - {OTHER_GROUP})[COUNTED_GROUPS:])

    def _join_groups(self, names: list[str]) -> None:
        for name in names:
            self.groups[OTHER_GROUP].add(self.groups.pop(name))


def _confidence_units(confidences: pa.Array) -> np.ndarray:
    """0 for a row without a label, whose null hides a NaN."""
    values = np.frombuffer(confidences.buffers()[1], np.float32, len(confidences), 4 * confidences.offset)
    return (np.nan_to_num(values) * CONFIDENCE_UNIT).astype(np.int64)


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
        self.rows = 0
        self._files = ""
        self._fraction: float | None = None

    def advance(self, rows: int, fraction: float | None) -> None:
        """For a job of one file."""
        self._fraction = fraction
        self.count(rows, None)

    def count(self, rows: int, fraction: float | None) -> None:
        """For one file of many, whose own fraction says little."""
        with self._lock:
            self.rows += rows
            rate = self.rows / (time.perf_counter() - self._started)
            self._progress(f"{self._files}{self.rows:,} rows, {rate:,.0f} a second", self._fraction)

    def end_file(self, ended: int, total: int, rows: int) -> None:
        """`rows` are those of all the files that have ended: a cluster reports no others."""
        with self._lock:
            self._files, self._fraction = f"{ended:,} of {total:,} files, ", ended / total
            self.count(max(rows - self.rows, 0), None)


def summarise(
    statistics: Statistics,
    files: Files,
    manifest: Manifest,
    precision: str,
    seconds: float,
    by: str | None,
    review: list[str],
) -> dict[str, Any]:
    """`review` is the command that draws a sample of the job's input."""
    seen, baseline = rates(statistics.counts), baseline_confidence(manifest)
    labelled = statistics.statuses["ok"] + statistics.statuses["unsure"]
    whole = Group(statistics.rows, labelled, statistics.confidence, statistics.labels)
    drifted = confidence_drift(whole.mean_confidence, labelled, baseline)
    drifted += rate_drift(seen, statistics.counts["texts"], manifest.rates)
    warnings = [f"Drift: {what} To check a sample, run: {shlex.join(review)}" for what in drifted]
    summary = {
        "rows": statistics.rows,
        "resumed_rows": statistics.resumed_rows,
        "files": dataclasses.asdict(files),
        "statuses": {status: statistics.statuses[status] for status in STATUSES},
        "labels": {label: statistics.labels[label] for label in manifest.labels},
        "unsure_labels": {label: statistics.unsure_labels[label] for label in manifest.labels},
        "label_shares": _shares(whole, manifest),
        "mean_confidence": whole.mean_confidence,
        "validation_confidence": baseline and round(baseline.mean, 6),
        "seconds": round(seconds, 3),
        "rows_per_second": round((statistics.rows - statistics.resumed_rows) / seconds, 1),
        "stage_seconds": {stage: round(spent, 3) for stage, spent in statistics.seconds.items()},
        "device": ", ".join(sorted(statistics.devices)) or None,
        "precision": precision,
        "model_hash": manifest.model_hash(precision),
        "rates": seen,
        "training_rates": dict(manifest.rates),
    }
    if by is not None:
        groups = _group_summaries(statistics, manifest, by, review)
        summary["by"] = {"column": by, "groups": groups}
        warnings += _some([warning for group in groups.values() for warning in group["warnings"]])
    if pages := statistics.counts["pages"]:
        summary["pages"] = {"rows": pages, "without_article": statistics.counts["pages_without_article"]}
        warnings += [without_article(statistics.counts)] * bool(statistics.counts["pages_without_article"])
    if errors := statistics.statuses["error"]:
        warnings.append(f"Rows with a text past the size limit have the status error: {errors:,}.")
    return summary | {"warnings": warnings + sorted(statistics.warnings)}


def write_summary(path: str, summary: dict[str, Any]) -> None:
    with open_own(path, SUMMARY) as sink:
        sink.write(
            json.dumps(summary, ensure_ascii=False, indent=1).encode(errors="backslashreplace") + b"\n"
        )


def _shares(group: Group, manifest: Manifest) -> dict[str, float]:
    labelled = max(group.labelled, 1)
    return {label: group.labels[label] / labelled for label in manifest.labels}


def _group_summaries(
    statistics: Statistics, manifest: Manifest, by: str, review: list[str]
) -> dict[str, dict[str, Any]]:
    # A random sample would hold few rows of one source among many.
    command = shlex.join([*review, "--unsure", "--keep-columns", by])
    baseline = baseline_confidence(manifest)
    return {
        name: {
            "rows": group.rows,
            "label_shares": _shares(group, manifest),
            "mean_confidence": group.mean_confidence,
            "warnings": [
                f"Drift where {by} is {name!r}: {what} To see the least confident rows, run: {command}"
                for what in confidence_drift(group.mean_confidence, group.labelled, baseline)
            ],
        }
        for name, group in statistics.listed_groups().items()
    }


def _some(warnings: list[str]) -> list[str]:
    if (more := len(warnings) - WARNINGS_OF_A_KIND) <= 0:
        return warnings
    return [*warnings[:-more], f"Drift in more groups, which the summary lists under `by`: {more:,}."]
