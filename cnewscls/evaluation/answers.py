"""What a model said of each labelled row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

UNSCORED = -1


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
