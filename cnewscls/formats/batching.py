"""Cutting and joining batches, so that each holds about the same number of bytes."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from cnewscls.formats.arrays import row_bytes


def has_dictionary(schema: pa.Schema) -> bool:
    return any("dictionary<" in str(kind) for kind in schema.types)


def bounded(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, max_bytes: int, max_rows: int
) -> Iterator[pa.RecordBatch]:
    """The same rows. A batch is over `max_bytes`, once decoded, only if it is a single row."""
    # Joining dictionaries would reorder their values and can overflow their indices.
    joinable = not has_dictionary(schema)
    # Rows of a dictionary or view column share bytes, so their buffers' size says too little.
    flat = joinable and not any("_view" in str(kind) for kind in schema.types)
    pending: list[pa.RecordBatch] = []
    size = rows = 0
    for batch in batches:
        whole = batch.get_total_buffer_size()
        fits = flat and whole <= max_bytes and 0 < len(batch) <= max_rows
        for piece, piece_size in [(batch, whole)] if fits else _pieces(batch, max_bytes, max_rows):
            if pending and not (
                joinable and size + piece_size <= max_bytes and rows + len(piece) <= max_rows
            ):
                yield _joined(pending)
                pending, size, rows = [], 0, 0
            pending.append(piece)
            size, rows = size + piece_size, rows + len(piece)
    if pending:
        yield _joined(pending)


def _pieces(batch: pa.RecordBatch, max_bytes: int, max_rows: int) -> Iterator[tuple[pa.RecordBatch, int]]:
    sizes = sum(map(row_bytes, batch.columns), np.zeros(len(batch), np.int64))
    ends = np.concatenate([[0], np.cumsum(sizes)])
    start = 0
    while start < len(batch):
        fitting = int(np.searchsorted(ends, ends[start] + max_bytes, "right")) - 1
        stop = min(max(fitting, start + 1), start + max_rows)
        yield batch.slice(start, stop - start), int(ends[stop] - ends[start])
        start = stop


def _joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
