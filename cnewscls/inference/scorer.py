"""Scoring a batch: clean, gate, segment, network."""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from cnewscls import bundle
from cnewscls.inference.runners import Runner
from cnewscls.inference.scores import EMPTY, ERROR, OK, Scores, softmax
from cnewscls.inference.stages import load_encoder, load_ngram
from cnewscls.settings.scoring import RuntimeOptions
from cnewscls.text.cleaning import Cleaned, Cleaner
from cnewscls.text.ngrams import term_weights
from cnewscls.text.rows import excerpts
from cnewscls.text.utf8 import buffers

logger = logging.getLogger(__name__)


class Scorer:
    """Thread-safe. A call uses one core, nearly all the time without the GIL.

    `runner` runs the network. A model without one needs no runner, but with one its n-gram graph is run.
    """

    def __init__(
        self, folder: Path, manifest: bundle.Manifest, runner: Runner | None, precision: str = "fp32"
    ):
        self.manifest = manifest
        self.labels = manifest.labels
        self.model_hash = manifest.model_hash(precision)
        self.device = runner.device if runner else "cpu"
        self.batch_bytes = (2 if self.device == "cpu" else 4) << 20
        self.max_chars = manifest.max_chars
        self.cleaner = Cleaner.load(folder / bundle.SERVING, manifest.clean)
        self.ngram = load_ngram(folder, manifest.ngram) if manifest.ngram else None
        self.encoder = load_encoder(folder, manifest.network) if manifest.network else None
        self.runner = runner

    @classmethod
    def load(cls, folder: str | os.PathLike[str], runtime: RuntimeOptions, gpu: int = 0) -> Self:
        folder = Path(bundle.pinned(folder))
        manifest = bundle.read_manifest(folder)
        bundle.verify(folder, bundle.serving_hashes(folder, manifest, runtime.precision))
        return cls(folder, manifest, _open_runner(folder, manifest, runtime, gpu), runtime.precision)

    def score(self, texts: pa.LargeStringArray) -> Scores:
        seconds: Counter[str] = Counter()
        with _timed(seconds, "clean"):
            cleaned = self.cleaner(texts, self.max_chars)
        scores = self.score_cleaned(cleaned)
        scores.seconds.update(seconds)
        return scores

    def score_cleaned(self, cleaned: Cleaned) -> Scores:
        texts, cut, oversized = cleaned
        scores = Scores(np.empty(0), np.empty(0), Counter(), Counter())
        blank = np.diff(buffers(texts)[1]) == 0
        rows = np.flatnonzero(~blank)
        if len(rows) == 0:
            probabilities = np.empty((len(texts), len(self.labels)), np.float32)
        elif self.ngram:
            probabilities = self._cascade(texts, rows, scores)
        else:
            probabilities = np.empty((len(texts), len(self.labels)), np.float32)
            probabilities[rows] = softmax(self._network(texts, rows, scores, cut))
        probabilities[blank] = np.nan
        scores.counts.update(texts=len(rows), cut_texts=int(cut.sum()))
        status = np.where(oversized, ERROR, np.where(blank, EMPTY, OK)).astype(np.uint8)
        return Scores(probabilities, status, scores.counts, scores.seconds)

    def _cascade(self, texts: pa.LargeStringArray, rows: np.ndarray, scores: Scores) -> np.ndarray:
        gate, network = self.manifest.ngram, self.manifest.network
        assert gate and self.ngram
        with _timed(scores.seconds, "gate"):
            logits, read, unseen = self.ngram.score(texts)
            scores.counts.update(words=read, unknown_words=unseen)
            if self.runner and not network:
                logits[rows] = self.runner(
                    *term_weights(excerpts(texts, rows, self.max_chars, 0)[0], self.ngram.hashing)
                )
            probabilities = softmax(logits / np.float32(gate.temperature))
        if network:
            passed = rows[probabilities.max(axis=1)[rows] < gate.pass_below]
            scores.counts.update(gated=len(rows), passed_on=len(passed))
            if len(passed):
                mixed = (
                    self._network(texts, passed, scores) + np.float32(network.ngram_weight) * logits[passed]
                )
                probabilities[passed] = softmax(mixed)
        return probabilities

    def _network(
        self, texts: pa.LargeStringArray, rows: np.ndarray, scores: Scores, cut: np.ndarray | None = None
    ) -> np.ndarray:
        """Calibrated logits. As the first stage it is given `cut`, and adds to it and to the word counts."""
        assert self.encoder and self.runner and self.manifest.network
        with _timed(scores.seconds, "segment"):
            encoded = self.encoder(texts, rows)
        if cut is not None:
            cut[rows] |= encoded.cut
            scores.counts.update(words=encoded.words, unknown_words=encoded.unknown_words)
        with _timed(scores.seconds, "network"):
            return self.runner(encoded.ids) / np.float32(self.manifest.network.temperature)


def _open_runner(folder: Path, manifest: bundle.Manifest, runtime: RuntimeOptions, gpu: int) -> Runner | None:
    if not manifest.network and not runtime.device.startswith("cuda"):
        if runtime.device == "auto":
            logger.info("Device: cpu (an n-gram model is fastest there).")
        return None
    from cnewscls.inference.sessions import open_graph

    if manifest.network:
        graph, longest = bundle.network_graph(runtime.precision), manifest.network.max_tokens
    else:
        graph, longest = bundle.NGRAM_GRAPH, manifest.max_chars
    return open_graph(folder / graph, runtime.device, runtime.precision, longest, gpu)


@contextmanager
def _timed(seconds: Counter[str], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[stage] += time.perf_counter() - start  # type: ignore[assignment]
