"""Scores of a model on labelled rows. Every row counts: one that could not be scored is wrong."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
from scipy import sparse

from cnewscls.task import Gold, Task

Metrics = dict[str, Any]  # ready for JSON; docs/evaluation.md lists the keys

BINS = 10
THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
STEPS = 10_000  # a threshold has four decimals, so the one that is printed is the one that was measured
USEFUL_ROWS = 10  # a threshold that keeps fewer, and less than half, shows nothing
Z_95 = 1.959964
Z_THRESHOLD = 1.0  # a label's threshold is chosen this many standard errors on the safe side
SIGNIFICANT_BELOW = 0.05
EXAMPLES, EXAMPLE_CHARS = 3, 40


@dataclass(frozen=True)
class Answers:
    """The matrices are sparse [rows, classes]: the model's labels, then those that only the data has."""

    task: Task
    unknown: tuple[str, ...]
    gold: sparse.csr_array
    predicted: sparse.csr_array
    candidates: sparse.csr_array  # the probability of each label that some threshold would keep
    best: np.ndarray
    confidence: np.ndarray  # the best label's, as float64; NaN for an empty or oversized text
    parent_confidence: np.ndarray
    unsure: np.ndarray  # whatever the threshold

    @classmethod
    def of(cls, gold: Gold, probabilities: np.ndarray, task: Task, unsure: np.ndarray | bool = False) -> Self:
        """`probabilities` holds a row of NaN for each text that was not scored."""
        unknown = tuple(sorted({name for names in set(gold) for name in names}.difference(task.labels)))
        places = {name: place for place, name in enumerate((*task.labels, *unknown))}
        shape, best = (len(gold), len(places)), probabilities.argmax(axis=1)
        columns = np.fromiter((places[name] for names in gold for name in names), np.int64)
        marks = _marks(np.repeat(np.arange(len(gold)), [len(names) for names in gold]), columns, shape=shape)
        kept = np.nonzero(task.candidates(probabilities))
        confidence = probabilities.max(axis=1)
        return cls(
            task,
            unknown,
            marks,
            _marks(*np.nonzero(task.decide(probabilities)), shape=shape),
            sparse.csr_array((probabilities[kept], kept), shape),
            best,
            confidence.astype(np.float64),
            task.parent_confidence(probabilities, best) if task.level_separator else confidence,
            np.broadcast_to(unsure, len(best)),
        )

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        unknown = tuple(sorted({name for part in parts for name in part.unknown}))
        places = {name: place for place, name in enumerate((*parts[0].task.labels, *unknown))}
        parts = [part._mapped([places[name] for name in part.classes], len(places)) for part in parts]
        matrices = {name: sparse.vstack([getattr(part, name) for part in parts], "csr") for name in _MATRICES}
        vectors = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _VECTORS}
        return cls(parts[0].task, unknown, **matrices | vectors)

    def __len__(self) -> int:
        return len(self.best)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.labels + self.unknown

    @property
    def scored(self) -> np.ndarray:
        return ~np.isnan(self.confidence)

    @cached_property
    def right(self) -> np.ndarray:
        """The rows that got exactly their true labels."""
        return self.scored & ((self.gold != self.predicted).sum(axis=1) == 0)

    def take(self, rows: np.ndarray) -> Self:
        return dataclasses.replace(
            self, **{name: getattr(self, name)[rows] for name in (*_MATRICES, *_VECTORS)}
        )

    def at_first_level(self) -> Self:
        parents = [self.task.parent(name) for name in self.classes]
        places = {name: place for place, name in enumerate(dict.fromkeys(parents))}
        return dataclasses.replace(
            self._mapped([places[name] for name in parents], len(places)),
            task=dataclasses.replace(
                self.task, labels=self.task.parents, level_separator=None, thresholds=()
            ),
            unknown=tuple(places)[len(self.task.parents) :],
            best=self.task.parent_places[self.best],
            confidence=self.parent_confidence.astype(np.float64),
        )

    def _mapped(self, places: list[int], width: int) -> Self:
        """With each class moved to its new place, which several may share."""
        moves = _marks(np.arange(len(places)), np.array(places), shape=(len(places), width))
        return dataclasses.replace(self, **{name: getattr(self, name) @ moves for name in _MATRICES})


_MATRICES = ("gold", "predicted", "candidates")
_VECTORS = ("best", "confidence", "parent_confidence", "unsure")


def _marks(rows: np.ndarray, columns: np.ndarray, *, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), np.bool_), (rows, columns)), shape)


def gold_labels(column: pa.Array) -> np.ndarray:
    """A tuple of names for each row. Equal tuples are one object, so a row costs a pointer."""
    shared: dict[tuple[str, ...], tuple[str, ...]] = {}
    rows = ((value,) if isinstance(value, str) else tuple(value) for value in column.to_pylist())
    return np.fromiter((shared.setdefault(names, names) for names in rows), object, len(column))


def named(labels: Sequence[str], chosen: np.ndarray) -> np.ndarray:
    """The reverse of `Task.encode`."""
    distinct, codes = np.unique(np.packbits(chosen, axis=1), axis=0, return_inverse=True)
    names = (
        tuple(labels[place] for place in np.flatnonzero(np.unpackbits(row)).tolist()) for row in distinct
    )
    return np.fromiter(names, object, len(distinct))[codes.ravel()]


def measure(gold: Gold, probabilities: np.ndarray, task: Task) -> Metrics:
    return summarise(Answers.of(gold, probabilities, task))


def summarise(answers: Answers) -> Metrics:
    per_class, bins = _per_class(answers), calibration(answers)
    metrics = headline(answers) | {
        "ece": calibration_error(bins),
        "unscored": int(np.count_nonzero(~answers.scored)),
        "unknown_labels": list(answers.unknown),
        "absent_labels": [label for label in answers.task.labels if not per_class[label]["support"]],
        "per_class": per_class,
        "confusion": _confusion(answers),
        "calibration": bins,
        "coverage": [kept_at(answers, threshold) for threshold in THRESHOLDS],
    }
    if answers.task.multi_label:
        metrics["multi_label"] = True
    if answers.task.level_separator:
        metrics["parent"] = summarise(answers.at_first_level())
    return metrics


def describe_unlabelled(texts: pa.LargeStringArray, probabilities: np.ndarray, task: Task) -> Metrics:
    """What can be said without labels. The examples are typical: neither the surest nor the least sure."""
    chosen, confidence = task.decide(probabilities), probabilities.max(axis=1)
    examples = {}
    for label, column, own in zip(task.labels, chosen.T, probabilities.T, strict=True):
        rows = np.flatnonzero(column)[np.argsort(-own[column], kind="stable")]
        typical = rows[max(0, (len(rows) - EXAMPLES) // 2) :][:EXAMPLES]
        examples[label] = [texts[row].as_py()[:EXAMPLE_CHARS] for row in typical.tolist()]
    return {
        "rows": len(texts),
        "label_shares": dict(zip(task.labels, chosen.mean(axis=0).tolist(), strict=True)),
        "mean_confidence": float(confidence.mean()),
        "confidence_deviation": float(confidence.std()),
        "examples": examples,
    }


def headline(answers: Answers) -> Metrics:
    """Macro F1 is the mean over the classes that have rows: a class cannot fail where it is not tested."""
    rows, right = len(answers), int(answers.right.sum())
    f1 = [scores["f1"] for scores in _per_class(answers).values() if scores["support"]]
    found, labels = (answers.gold * answers.predicted).sum(), answers.gold.sum() + answers.predicted.sum()
    return {
        "rows": rows,
        "accuracy": _share(right, rows),
        "accuracy_interval": interval(right, rows),
        "macro_f1": _share(sum(f1), len(f1)),
        "micro_f1": _share(2 * int(found), int(labels)),
    }


def _per_class(answers: Answers) -> dict[str, Metrics]:
    counts = (
        part.sum(axis=0).tolist()
        for part in (answers.gold, answers.predicted, answers.gold * answers.predicted)
    )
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
    """With several labels, each label that a row missed is paired with each that it got wrongly."""
    gold, predicted = answers.gold.astype(np.int64), answers.predicted.astype(np.int64)
    found = gold * predicted
    counts = ((gold - found).T @ (predicted - found)).toarray() + np.diag(found.sum(axis=0))
    return {
        "actual": list(answers.classes),
        "predicted": list(answers.task.labels),
        "counts": counts[:, : len(answers.task.labels)].tolist(),
        "unscored": (gold.T @ (~answers.scored).astype(np.int64)).tolist(),
    }


def _share(part: float, whole: int) -> float:
    return part / whole if whole else 0.0


def interval(right: int, rows: int) -> list[float]:
    """Wilson's 95% interval for a share; unlike the normal one, it holds near 100% and on few rows."""
    if rows == 0:
        return [0.0, 1.0]
    return [max(0.0, float(_wilson(right, rows, -Z_95))), min(1.0, float(_wilson(right, rows, Z_95)))]


def _wilson(right: Any, rows: Any, z: float) -> Any:
    return (right + z**2 / 2 + z * np.sqrt(right * (rows - right) / rows + z**2 / 4)) / (rows + z**2)


def calibration(answers: Answers) -> list[dict[str, Any]]:
    """The scored rows in equal-width bins of their best label's confidence. Empty bins are left out."""
    best = _marks(np.arange(len(answers)), answers.best, shape=answers.gold.shape)
    confidence, right = answers.confidence[answers.scored], (answers.gold * best).sum(axis=1)[answers.scored]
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
    kept = (answers.confidence >= threshold) & ~answers.unsure
    rows, right = int(kept.sum()), int(answers.right[kept].sum())
    return {
        "threshold": threshold,
        "rows": rows,
        "coverage": rows / max(1, len(answers)),
        "accuracy": right / rows if rows else None,
        "accuracy_interval": interval(right, rows),
    }


def threshold_for(answers: Answers, precision: float) -> dict[str, Any] | None:
    """The lowest useful threshold at which this share of the kept rows is right, if there is one."""
    sure = answers.scored & ~answers.unsure
    rows, right = (
        _counts_from(answers.confidence[sure]),
        _counts_from(answers.confidence[sure & answers.right]),
    )
    enough = np.flatnonzero(_useful(rows, len(answers)) & (right / np.maximum(rows, 1) >= precision))
    return kept_at(answers, int(enough[0]) / STEPS) if len(enough) else None


def label_thresholds(answers: Answers, precision: float) -> dict[str, Metrics]:
    """For each label, the threshold that should give this precision on other rows; 1 where none does here.

    It is the lowest that does so with some room for chance or, on few rows, the one with the most room.
    """
    sure = np.flatnonzero(~answers.unsure)
    given, found = (part[sure].tocsc() for part in (answers.candidates, answers.candidates * answers.gold))
    thresholds = {}
    for place, label in enumerate(answers.task.labels):
        rows, right = (
            _counts_from(part.data[part.indptr[place] : part.indptr[place + 1]]) for part in (given, found)
        )
        met = _useful(rows, rows[0]) & (right / np.maximum(rows, 1) >= precision)
        if not met.any():
            thresholds[label] = {"threshold": 1.0, "rows": 0, "precision": None}
            continue
        step = int(
            np.argmax(met * np.minimum(_wilson(right, np.maximum(rows, 1), -Z_THRESHOLD), precision) + met)
        )
        step = int(np.flatnonzero(rows == rows[step])[-1])  # no lower than the least sure row that was seen
        thresholds[label] = {
            "threshold": step / STEPS,
            "rows": int(rows[step]),
            "precision": float(right[step] / rows[step]),
        }
    return thresholds


def _useful(kept: np.ndarray, rows: int) -> np.ndarray:
    return kept >= max(1, min(USEFUL_ROWS, math.ceil(rows / 2)))


def _counts_from(values: np.ndarray) -> np.ndarray:
    """How many of the values reach each threshold below 1."""
    return len(values) - np.searchsorted(np.sort(values.astype(np.float64)), np.arange(STEPS) / STEPS)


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
