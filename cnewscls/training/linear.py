"""Fitting the n-gram model: a one-against-rest linear SVM with squared hinge loss, by dual coordinate descent.

All labels are updated together and a text's features are worked out again at each visit, so memory is
the weight table alone, however many rows there are. A stored matrix of ten times cnews would take 4 GB.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cnewscls.text.jit import add_scaled, kernel, prefetch
from cnewscls.text.ngrams import (
    AHEAD,
    TERM_WEIGHT,
    UNSEEN_IDF,
    Hashing,
    NgramModel,
    count_ngrams,
    scratch,
    table_width,
)
from cnewscls.text.utf8 import buffers

MAX_PASSES = 30
TOLERANCE = 0.01  # the mean violation, over the rows that count, at which a fit has converged
BIAS_FEATURE = 0.3
SLEEP_MARGIN = 0.1  # a row this far beyond every margin is left out until the next full pass
FULL_PASS_EVERY = 4
ROWS_A_CALL = 20_000  # Ctrl-C is noticed between calls


@dataclass(frozen=True)
class LinearProblem:
    texts: pa.LargeStringArray
    targets: np.ndarray
    costs: np.ndarray  # of each row's errors
    start: NgramModel  # gives the idf, and the weights that regularisation pulls towards
    seed: int

    def fit(self, rows: np.ndarray) -> NgramModel:
        start, labels = self.start, len(self.start.bias)
        weights = start.table.astype(np.float32)
        weights[:, 1:] *= start.scale
        bias = start.bias.copy()
        duals = np.zeros((len(self.targets), labels), np.float32)
        awake = np.ones(len(self.targets), np.bool_)
        random = np.random.default_rng(self.seed)
        state = (self.targets, self.costs, weights, bias, duals, awake)
        for visit in range(MAX_PASSES):
            full = visit % FULL_PASS_EVERY == 1
            order = random.permutation(rows if full else rows[awake[rows]])
            parts = np.split(order, range(ROWS_A_CALL, len(order), ROWS_A_CALL))
            violation = sum(_descend(*buffers(self.texts), *start.hashing, part, *state) for part in parts)
            if full and violation <= TOLERANCE * np.count_nonzero(duals.any(axis=1)):
                break
        return _quantised(start.hashing, weights, bias)


def blank_model(texts: pa.LargeStringArray, hashing: Hashing, labels: int) -> NgramModel:
    """A model with these texts' idf and no weights."""
    idf = 1 + np.log((1 + len(texts)) / (1 + _document_counts(*buffers(texts), *hashing)))
    table = np.zeros((len(idf), table_width(labels)), np.int16)
    table[:, 0] = np.rint(idf * UNSEEN_IDF / (1 + np.log(1 + len(texts))))
    return NgramModel(hashing, table, 1.0, np.zeros(labels, np.float32))


def _quantised(hashing: Hashing, weights: np.ndarray, bias: np.ndarray) -> NgramModel:
    scale = float(max(weights[:, 1:].max(), -weights[:, 1:].min(), 1e-6)) / np.iinfo(np.int16).max
    weights[:, 1:] /= scale
    return NgramModel(hashing, np.rint(weights, out=weights).astype(np.int16), scale, bias)


@kernel
def _document_counts(data: np.ndarray, offsets: np.ndarray, order: int, bits: int, lead: int) -> np.ndarray:
    documents = np.zeros(1 << bits, np.int32)
    counts, hit = scratch(offsets, order, bits)
    for row in range(len(offsets) - 1):
        size = count_ngrams(data[offsets[row] : offsets[row + 1]], order, bits, lead, counts, hit)
        for bucket in hit[:size]:
            documents[bucket] += 1
            counts[bucket] = 0
    return documents


@kernel
def _descend(
    data: np.ndarray,
    offsets: np.ndarray,
    order: int,
    bits: int,
    lead: int,
    rows: np.ndarray,
    targets: np.ndarray,
    costs: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    duals: np.ndarray,
    awake: np.ndarray,
) -> float:
    """Solve for each row's dual variables in turn; return the sum of the rows' worst violations."""
    width = weights.shape[1]
    counts, hit = scratch(offsets, order, bits)
    values = np.empty(len(hit), np.float32)
    sums, steps = np.zeros(width, np.float32), np.zeros(width, np.float32)
    total = 0.0
    for row in rows:
        size = count_ngrams(data[offsets[row] : offsets[row + 1]], order, bits, lead, counts, hit)
        sums[:] = 0
        squares = 0.0
        for place in range(size):
            prefetch(weights, hit[place + AHEAD] * width)
            bucket = hit[place]
            values[place] = TERM_WEIGHT[counts[bucket]] * weights[bucket, 0]
            counts[bucket] = 0
            squares += values[place] ** 2
            add_scaled(sums, 0, weights, bucket * width, values[place], width)
        length, ridge = max(np.sqrt(squares), 1.0), 0.5 / costs[row]
        worst, nearest = 0.0, np.inf
        for label in range(len(bias)):
            sign = 1.0 if label == targets[row] else -1.0
            slack = sign * (sums[label + 1] / length + bias[label]) - 1
            curvature = 1 + BIAS_FEATURE**2 + ridge
            change = max(-duals[row, label], -(slack + ridge * duals[row, label]) / curvature)
            duals[row, label] += change
            steps[label + 1] = sign * change / length
            bias[label] += sign * change * BIAS_FEATURE**2
            worst, nearest = max(worst, abs(change) * curvature), min(nearest, slack)
        awake[row] = worst > 0 or nearest < SLEEP_MARGIN
        total += worst
        if worst > 0:
            for place in range(size):
                add_scaled(weights, hit[place] * width, steps, 0, values[place], width)
    return total
