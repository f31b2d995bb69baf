"""Holding an exported graph to what it was made from."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from cnewscls.errors import ModelError
from cnewscls.inference.runners import Runner
from cnewscls.inference.sessions import open_graph
from cnewscls.networks.checkpoint import Network, forward
from cnewscls.text.ngrams import NgramModel, term_weights
from cnewscls.text.rows import Ids, offsets_of

# The lengths of each trial batch's rows.
TRIALS = ([1], [2, 1], [37], [5, 64, 1, 23, 64, 9, 40], [300, 7, 150], list(range(1, 34)))
# Of a logit, as a share of the largest one.
TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2, "int8": 2e-1}
MIN_AGREEMENT = 0.995


def check_network(runner: Runner, network: Network, precision: str) -> float:
    """Random rows, batched for the graph and one at a time for torch. Returns the largest difference."""
    random, words = np.random.default_rng(0), network.encoder.embedding.num_embeddings
    found, expected = [], []
    for lengths in TRIALS:
        ids = Ids(random.integers(1, words, sum(lengths), np.int32), offsets_of(np.array(lengths)))
        found.append(runner(ids))
        expected += [
            forward(network, *ids.padded(np.array([row]))).detach().numpy() for row in range(len(lengths))
        ]
    return _compare(np.concatenate(found), np.concatenate(expected), TOLERANCE[precision])


def check_ngram(graph: Path, model: NgramModel) -> float:
    random = np.random.default_rng(0)
    codes = (random.integers(0x4E00, 0x5000, length) for lengths in TRIALS for length in lengths)
    texts = pa.array(["".join(map(chr, row)) for row in codes], pa.large_string())
    found = open_graph(graph, "cpu", "fp32", 1)(*term_weights(texts, model.hashing))
    return _compare(found, model.score(texts)[0], TOLERANCE["fp32"])


def check_agreement(found: np.ndarray, expected: np.ndarray, precision: str) -> float:
    """The share of rows on which two models' probabilities name the same label."""
    agreement = float((found.argmax(axis=1) == expected.argmax(axis=1)).mean())
    if agreement < MIN_AGREEMENT:
        raise ModelError(
            f"{precision} gives fp32's label for only {agreement:.2%} of {len(found)} validation rows; "
            f"{MIN_AGREEMENT:.1%} is needed. No {precision} file was kept: use fp32."
        )
    return agreement


def _compare(found: np.ndarray, expected: np.ndarray, tolerance: float) -> float:
    difference = float(np.abs(found - expected).max())
    if not difference <= tolerance * max(1.0, float(np.abs(expected).max())):
        raise ModelError(
            f"The graph's scores differ from the checkpoint's by {difference:.2g}, so it was not kept."
        )
    return difference
