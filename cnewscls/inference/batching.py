"""Grouping rows of similar length, so that little of a batch is padding."""

from collections.abc import Iterator

import numpy as np


def by_length(lengths: np.ndarray, max_words: int, max_rows: int) -> Iterator[np.ndarray]:
    """Row numbers, longest first. Padded, a batch holds at most `max_words`, or is a single row."""
    order = np.argsort(-lengths, kind="stable")
    start = 0
    while start < len(order):
        size = min(max_rows, max(1, max_words // int(lengths[order[start]])))
        yield order[start : start + size]
        start += size
