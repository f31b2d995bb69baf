"""A stage turns cleaned texts into logits. Each kind is a module here, with a `load` function."""

import importlib
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from cnewscls.bundle import Manifest, StageSpec
from cnewscls.inference.runners import Runner

Span = tuple[int, int]


class Output(NamedTuple):
    """For the rows that were asked for. A stage's words may be n-grams or tokens."""

    logits: np.ndarray
    novelty: np.ndarray  # the share of each row that the stage has never seen
    cut: np.ndarray | bool  # whether the row was longer than the stage reads
    words: int
    unknown_words: int


class Stage(Protocol):
    """Safe to share between threads, and free of torch."""

    max_chars: int  # the most that it reads of a text
    batch_bytes: int  # of text that one core scores in a moment

    def score(self, texts: pa.LargeStringArray, rows: np.ndarray, seconds: Counter[str]) -> Output:
        """None of the rows is empty. Adds the time that each step takes to `seconds`."""

    def excerpt(self, text: str) -> str:
        """The part of a cleaned text that it reads."""

    def words(self, text: str) -> list[Span] | None:
        """For explanations: where its words stand, or None if it reads characters."""


def load_stage(folder: Path, manifest: Manifest, spec: StageSpec, runner: Runner | None) -> Stage:
    return importlib.import_module(f"{__name__}.{spec.kind}").load(folder, manifest, spec, runner)


@contextmanager
def timed(seconds: Counter[str], step: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[step] += time.perf_counter() - start  # type: ignore[assignment]
