"""Rows and files done, as a line of progress."""

import threading
import time

from cnewscls.settings.progress import Progress


class Meter:
    """Several files' threads report to one meter."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._lock = threading.RLock()
        self._started = time.perf_counter()
        self._rows = 0
        self._files = ""
        self._fraction: float | None = None

    def advance(self, rows: int, fraction: float | None) -> None:
        """For a job of one file."""
        self._fraction = fraction
        self.count(rows, None)

    def count(self, rows: int, fraction: float | None) -> None:
        """For one file of many, whose own fraction says little."""
        with self._lock:
            self._rows += rows
            rate = self._rows / (time.perf_counter() - self._started)
            self._progress(f"{self._files}{self._rows:,} rows, {rate:,.0f} a second", self._fraction)

    def end_file(self, ended: int, total: int, rows: int) -> None:
        """`rows` are those of all the files that have ended: a cluster reports no others."""
        with self._lock:
            self._files, self._fraction = f"{ended:,} of {total:,} files, ", ended / total
            self.count(max(rows - self._rows, 0), None)
