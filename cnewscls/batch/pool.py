"""An executor that can be stopped from outside, whatever its tasks are doing."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import (
    FIRST_COMPLETED,
    CancelledError,
    Executor,
    Future,
    InvalidStateError,
    ThreadPoolExecutor,
    wait,
)
from queue import SimpleQueue
from typing import Any, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Pool:
    def __init__(self, executor: Executor, width: int) -> None:
        self.executor = executor
        self.width = width  # tasks that run at once; a cluster's changes as workers come and go
        self._stopped: Future[Any] = Future()

    @classmethod
    def of_threads(cls, count: int) -> Self:
        return cls(ThreadPoolExecutor(count, thread_name_prefix="cnewscls"), count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def close(self) -> None:
        """Does not wait for running tasks: a network can take many seconds over one batch."""
        self.stop(CancelledError())
        if isinstance(self.executor, ThreadPoolExecutor):
            self.executor.shutdown(wait=False, cancel_futures=True)

    def stop(self, reason: BaseException) -> None:
        """Make all who wait for a result, now or later, raise `reason`."""
        with contextlib.suppress(InvalidStateError):
            self._stopped.set_exception(reason)

    def check(self) -> None:
        if self._stopped.done():
            self._stopped.result()

    def result(self, future: Future[R]) -> R:
        wait([future, self._stopped], return_when=FIRST_COMPLETED)
        self.check()
        return future.result()

    def as_completed(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[tuple[T, Future[R]]]:
        """Each item with its finished future. Only a few are submitted ahead, however many there are."""
        finished: SimpleQueue[Future[R]] = SimpleQueue()
        self._stopped.add_done_callback(finished.put)
        running: dict[Future[R], T] = {}

        def take() -> tuple[T, Future[R]]:
            future = finished.get()
            self.check()
            return running.pop(future), future

        for item in items:
            while len(running) >= 2 * self.width:
                yield take()
            future = self.executor.submit(function, item)
            running[future] = item
            future.add_done_callback(finished.put)
        while running:
            yield take()
