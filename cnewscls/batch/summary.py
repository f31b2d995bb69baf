"""A job's figures, for a person or a monitor, with a warning where the text is unlike the training data."""

import dataclasses
import json
from typing import Any

from cnewscls.batch.folder import Files
from cnewscls.batch.tally import Tally
from cnewscls.bundle import Manifest
from cnewscls.formats.atomic import replacing
from cnewscls.inference.scores import STATUSES, rates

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


def summarise(
    tally: Tally, files: Files, manifest: Manifest, precision: str, seconds: float
) -> dict[str, Any]:
    seen = rates(tally.counts)
    labelled = sum(tally.labels.values())
    return {
        "rows": tally.rows,
        "resumed_rows": tally.resumed_rows,
        "files": dataclasses.asdict(files),
        "statuses": {status: tally.statuses[status] for status in STATUSES},
        "labels": {label: tally.labels[label] for label in manifest.labels},
        "label_shares": {label: tally.labels[label] / max(labelled, 1) for label in manifest.labels},
        "seconds": round(seconds, 3),
        "rows_per_second": round((tally.rows - tally.resumed_rows) / seconds, 1),
        "stage_seconds": {stage: round(spent, 3) for stage, spent in tally.seconds.items()},
        "device": ", ".join(sorted(tally.devices)) or None,
        "precision": precision,
        "model_hash": manifest.model_hash(precision),
        "rates": seen,
        "training_rates": dict(manifest.rates),
        "warnings": _warnings(tally, seen, manifest.rates),
    }


def write_summary(path: str, summary: dict[str, Any]) -> None:
    with replacing(path, overwrite=True) as sink:
        sink.write(
            json.dumps(summary, ensure_ascii=False, indent=1).encode(errors="backslashreplace") + b"\n"
        )


def _warnings(tally: Tally, seen: dict[str, float], trained: dict[str, float]) -> list[str]:
    warnings = [
        f"Drift: {seen[name]:.0%} {what}, against {trained[name]:.0%} in training. {remedy}, or retrain."
        for name, (gap, what, remedy) in _DRIFT.items()
        if tally.counts["texts"] >= DRIFT_ROWS and name in seen and name in trained
        if seen[name] - trained[name] > gap
    ]
    if tally.statuses["error"]:
        warnings.append(
            f"Rows with a text past the size limit have the status error: {tally.statuses['error']:,}."
        )
    return warnings
