"""Fitting the n-gram model: a one-against-rest SVM with squared hinge loss, by dual coordinate descent.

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
PRIOR_DOCUMENTS = 3.0
SALIENCE_FLOOR = 0.02
CROWDED = 1 / 6  # the share of empty buckets below which they say too little about new text
SLEEP_MARGIN = 0.1  # a row this far beyond every margin is left out until the next full pass
FULL_PASS_EVERY = 4
ROWS_A_CALL = 20_000  # Ctrl-C is noticed between calls


@dataclass(frozen=True)
class LinearProblem:
    texts: pa.LargeStringArray
    targets: np.ndarray
    costs: np.ndarray  # of each row's errors
    hashing: Hashing
    labels: int
    use_idf: bool
    parent: NgramModel | None  # gives the saliences, and the weights that regularisation pulls towards
    seed: int

    def fit(self, rows: np.ndarray) -> NgramModel:
        weights, bias = self._inherited(self.parent) if self.parent else self._blank(rows)
        duals = np.zeros((len(self.targets), self.labels), np.float32)
        awake = np.ones(len(self.targets), np.bool_)
        random = np.random.default_rng(self.seed)
        state = (self.targets, self.costs, weights, bias, duals, awake)
        for visit in range(MAX_PASSES):
            full = visit % FULL_PASS_EVERY == 1
            order = random.permutation(rows if full else rows[awake[rows]])
            parts = np.split(order, range(ROWS_A_CALL, len(order), ROWS_A_CALL))
            violation = sum(_descend(*buffers(self.texts), *self.hashing, part, *state) for part in parts)
            if full and violation <= TOLERANCE * np.count_nonzero(duals.any(axis=1)):
                break
        return _quantised(self.hashing, weights, bias)

    def _blank(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = np.zeros((1 << self.hashing.bits, table_width(self.labels)), np.float32)
        _count_documents(*buffers(self.texts), *self.hashing, rows, self.targets, weights)
        documents = weights.sum(axis=1)
        # In a crowded table an unseen n-gram shares a bucket with seen ones, so the less used half stands in.
        rare = 0.0 if np.mean(documents == 0) > CROWDED else float(np.median(documents))
        _to_saliences(weights, self.labels, len(rows), self.use_idf, rare)
        return weights, np.zeros(self.labels, np.float32)

    def _inherited(self, parent: NgramModel) -> tuple[np.ndarray, np.ndarray]:
        """New labels start out as the answer to nothing."""
        weights = np.zeros((len(parent.table), table_width(self.labels)), np.float32)
        weights[:, : parent.table.shape[1]] = parent.table
        weights[:, 1:] *= parent.scale
        return weights, np.pad(parent.bias, (0, self.labels - len(parent.bias)), constant_values=-1)


def _quantised(hashing: Hashing, weights: np.ndarray, bias: np.ndarray) -> NgramModel:
    scale = float(max(weights[:, 1:].max(), -weights[:, 1:].min(), 1e-6)) / np.iinfo(np.int16).max
    weights[:, 1:] /= scale
    return NgramModel(hashing, np.rint(weights, out=weights).astype(np.int16), scale, bias)


@kernel
def _count_documents(
    data: np.ndarray,
    offsets: np.ndarray,
    bits: int,
    lead: int,
    rows: np.ndarray,
    targets: np.ndarray,
    table: np.ndarray,
) -> None:
    counts, hit = scratch(offsets, bits)
    for row in rows:
        size = count_ngrams(data[offsets[row] : offsets[row + 1]], bits, lead, counts, hit)
        for bucket in hit[:size]:
            table[bucket, targets[row] + 1] += 1
            counts[bucket] = 0


@kernel
def _to_saliences(table: np.ndarray, labels: int, rows: int, use_idf: bool, rare: float) -> None:
    """From each bucket's documents by label, which are then zeroed.

    A salience is how far below even the labels' entropy is, so an n-gram that all classes use counts for
    little. With `use_idf` it is the root of that times the idf, since short texts need their rare n-grams.
    """
    for bucket in range(len(table)):
        documents = table[bucket].sum()
        evenness = 1.0
        if documents and labels > 1:
            evenness = 0.0
            for label in range(labels):
                share = (table[bucket, label + 1] + PRIOR_DOCUMENTS / labels) / (documents + PRIOR_DOCUMENTS)
                evenness -= share * np.log(share) / np.log(labels)
        salience = (1 + SALIENCE_FLOOR - evenness) / (1 + SALIENCE_FLOOR)
        if use_idf:
            salience = np.sqrt(salience) * (1 - np.log(1 + documents) / (1 + np.log(1 + rows)))
        table[bucket] = 0
        table[bucket, 0] = 2 * np.rint(salience * 16383) + (documents <= rare)


@kernel
def _descend(
    data: np.ndarray,
    offsets: np.ndarray,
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
    counts, hit = scratch(offsets, bits)
    values = np.empty(len(hit), np.float32)
    sums, steps = np.zeros(width, np.float32), np.zeros(width, np.float32)
    total = 0.0
    for row in rows:
        size = count_ngrams(data[offsets[row] : offsets[row + 1]], bits, lead, counts, hit)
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
