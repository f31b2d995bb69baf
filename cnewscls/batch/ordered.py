"""A bounded, ordered map over batches of text."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from cnewscls.batch.pool import Pool
from cnewscls.text.utf8 import buffers

T = TypeVar("T")
R = TypeVar("R")
Texts: TypeAlias = pa.LargeStringArray

SMALLEST_PIECE = 32 << 10  # bytes; below this, a call's fixed costs outweigh an even finish


def ordered_map(
    pool: Pool, function: Callable[[Texts], R], batches: Iterable[tuple[T, Texts]]
) -> Iterator[tuple[T, list[R]]]:
    """For each batch, in order: what came with its texts, and a result for each piece of them."""
    running: deque[tuple[T, list[Future[R]]]] = deque()

    def oldest() -> tuple[T, list[R]]:
        rider, futures = running.popleft()
        return rider, [pool.result(future) for future in futures]

    try:
        for rider, pieces in _tapered(batches, pool):
            running.append((rider, [pool.executor.submit(function, piece) for piece in pieces]))
            while running and (len(running) > 2 * pool.width or all(task.done() for task in running[0][1])):
                yield oldest()
        while running:
            yield oldest()
    finally:
        for _, futures in running:
            for future in futures:
                future.cancel()


def read_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """The same items, each made on a thread while the one before is used. Close it before their source."""
    with ThreadPoolExecutor(1, thread_name_prefix="cnewscls-read") as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item


def _tapered(batches: Iterable[tuple[T, Texts]], pool: Pool) -> Iterator[tuple[T, list[Texts]]]:
    """Whole batches, which sort best by length; then ever smaller pieces, so that workers end together."""
    held: deque[tuple[T, Texts]] = deque()
    for batch in batches:
        held.append(batch)
        while len(held) > (pool.width if pool.width > 1 else 0):
            rider, texts = held.popleft()
            yield rider, [texts]
    left = sum(int(np.ptp(buffers(texts)[1])) for _, texts in held)
    for rider, texts in held:
        offsets, pieces, start = buffers(texts)[1], [], 0
        while start < len(texts):
            size = max(left // (2 * pool.width), SMALLEST_PIECE)
            stop = min(int(np.searchsorted(offsets, offsets[start] + size)), len(texts))
            # A copy, since a pickled slice carries its whole batch to a cluster's worker.
            pieces.append(pa.concat_arrays([texts[start:stop]]))
            left -= int(offsets[stop] - offsets[start])
            start = stop
        yield rider, pieces
