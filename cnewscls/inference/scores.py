"""What scoring a batch gives."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

STATUSES = ("ok", "unsure", "empty", "error")
OK, UNSURE, EMPTY, ERROR = range(4)

# Each rate's numerator and denominator among the counts.
_RATES = {
    "unknown_words": ("unknown_words", "words"),
    "cut_texts": ("cut_texts", "texts"),
    "network_share": ("passed_on", "gated"),
}


@dataclass(frozen=True)
class Scores:
    probabilities: np.ndarray  # float32 [rows, labels]; NaN where the status is not OK
    status: np.ndarray  # uint8: OK, EMPTY or ERROR
    counts: Counter[str]
    seconds: Counter[str]

    @cached_property
    def best(self) -> np.ndarray:
        return self.probabilities.argmax(axis=1)

    def status_at(self, min_confidence: float) -> np.ndarray:
        confidence = self.probabilities[np.arange(len(self.best)), self.best].astype(np.float64)
        return np.where(confidence < min_confidence, UNSURE, self.status)


def rates(counts: Mapping[str, int]) -> dict[str, float]:
    """Words and cut texts are those of the first stage, which sees every row; its words may be n-grams."""
    return {
        name: counts.get(part, 0) / counts[whole]
        for name, (part, whole) in _RATES.items()
        if counts.get(whole)
    }


def softmax(logits: np.ndarray) -> np.ndarray:
    # Labels first: numpy reduces a long axis many times faster than a short one.
    columns = np.array(logits.T, order="C")
    columns -= columns.max(axis=0)
    np.exp(columns, out=columns)
    columns /= columns.sum(axis=0)
    return columns.T
