"""Rows of ids to logits, through an open onnxruntime session."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from cnewscls.errors import DeviceError, first_line

logger = logging.getLogger(__name__)

CPU_WORDS, CPU_ROWS = 3072, 128  # more words push a run's states out of the processor's cache
CUDA_WORDS, CUDA_ROWS = 1 << 19, 8192
RUNS_IN_FLIGHT = 2  # one computes while the other's arrays are copied in or out
_OUT_OF_MEMORY = ("failed to allocate", "out of memory", "alloc_failed", "allocation_failed")

Feed = dict[str, np.ndarray]


class Inputs(Protocol):
    """One or more rows, none empty, as a stage prepares them for its graph."""

    @property
    def lengths(self) -> np.ndarray: ...

    def feed(self, rows: np.ndarray) -> Feed: ...


class Runner(Protocol):
    """Safe to share between threads."""

    device: str

    def __call__(self, inputs: Inputs) -> np.ndarray:
        """Each row's logits."""


def by_length(lengths: np.ndarray, max_words: int, max_rows: int) -> Iterator[np.ndarray]:
    """Row numbers, longest first. Padded, a batch holds at most `max_words`, or is a single row."""
    order = np.argsort(-lengths, kind="stable")
    start = 0
    while start < len(order):
        size = min(max_rows, max(1, max_words // int(lengths[order[start]])))
        yield order[start : start + size]
        start += size


def in_input_order(batches: list[np.ndarray], logits: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(logits)[np.argsort(np.concatenate(batches))]


class CpuRunner:
    device = "cpu"

    def __init__(self, session: Any) -> None:
        self.session = session

    def __call__(self, inputs: Inputs) -> np.ndarray:
        batches = list(by_length(inputs.lengths, CPU_WORDS, CPU_ROWS))
        return in_input_order(batches, [self.session.run(None, inputs.feed(rows))[0] for rows in batches])


class CudaRunner:
    """The job's threads pad batches and queue them; the GPU's own threads take them off the queue."""

    def __init__(self, session: Any, device: str, max_words: int = CUDA_WORDS) -> None:
        self.session = session
        self.device = device
        self.max_words = max_words
        self._queue = ThreadPoolExecutor(RUNS_IN_FLIGHT, thread_name_prefix=device)

    def __call__(self, inputs: Inputs) -> np.ndarray:
        batches = list(by_length(inputs.lengths, self.max_words, CUDA_ROWS))
        runs = [self._queue.submit(self._run, inputs.feed(rows)) for rows in batches]
        return in_input_order(batches, [run.result() for run in runs])

    def warm_up(self, longest: int) -> None:
        """Run the largest batch: cuDNN loads late, and the memory arena should grow once."""
        length = min(longest, 4096)
        ids = np.ones((min(max(1, self.max_words // length), CUDA_ROWS), length), np.int32)
        arrays = {"ids": ids, "lengths": ids.sum(axis=1, dtype=np.int32), "weights": ids.astype(np.float32)}
        self._run({wanted.name: arrays[wanted.name] for wanted in self.session.get_inputs()})

    def _run(self, arrays: Feed) -> np.ndarray:
        rows, words = len(arrays["ids"]), arrays["ids"].size
        if words <= self.max_words or rows == 1:
            try:
                return self.session.run(None, arrays)[0]
            except Exception as error:  # onnxruntime's errors share no base class
                if rows == 1 or not any(sign in str(error).lower() for sign in _OUT_OF_MEMORY):
                    raise DeviceError(f"{self.device} failed: {first_line(error)}") from error
            self.max_words = min(self.max_words, words // 2)
            logger.warning(
                "%s is out of memory; going on with %d words a batch.", self.device, self.max_words
            )
        halves = (slice(None, rows // 2), slice(rows // 2, None))
        return np.concatenate(
            [self._run({name: array[half] for name, array in arrays.items()}) for half in halves]
        )
