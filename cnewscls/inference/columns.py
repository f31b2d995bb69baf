"""Scores as the columns that `classify` adds.

Arrays are made from buffers: `pa.array` would import pandas, which takes longer than a small job.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError
from cnewscls.inference.scores import OK, STATUSES, Scores
from cnewscls.settings.scoring import ColumnOptions
from cnewscls.text.jit import kernel
from cnewscls.text.rows import offsets_of
from cnewscls.text.utf8 import frozen


def prediction_schema(labels: Sequence[str], options: ColumnOptions) -> pa.Schema:
    fields = [("label", pa.string()), ("confidence", pa.float32()), ("status", pa.string())]
    for rank in range(2, min(options.top_k, len(labels)) + 1):
        fields += [(f"label_{rank}", pa.string()), (f"confidence_{rank}", pa.float32())]
    if options.probabilities:
        fields += [(f"prob_{label}", pa.float32()) for label in labels]
    return pa.schema([(options.prefix + name, kind) for name, kind in fields])


def prediction_columns(scores: Scores, labels: Sequence[str], options: ColumnOptions) -> pa.RecordBatch:
    scored = scores.status == OK
    valid = None if scored.all() else pa.py_buffer(np.packbits(scored, bitorder="little"))
    rows = np.arange(len(scored))
    ranks = [scores.best]
    if options.top_k > 1:
        ranks = list(np.argsort(-scores.probabilities, axis=1, kind="stable").T[: options.top_k])
    arrays = []
    for picks in ranks:
        arrays += [_strings(labels, picks, valid), _floats(scores.probabilities[rows, picks], valid)]
    arrays.insert(2, _strings(STATUSES, scores.status_at(options.min_confidence), None))
    if options.probabilities:
        arrays += [_floats(column, valid) for column in scores.probabilities.T]
    return pa.RecordBatch.from_arrays(arrays, schema=prediction_schema(labels, options))


def extend_schema(schema: pa.Schema, predicted: pa.Schema) -> pa.Schema:
    for name in predicted.names:
        if name in schema.names:
            raise InputError(
                f"The input already has a column {name!r}. Pass --prefix to name the new ones otherwise."
            )
    return pa.schema([*schema, *predicted], metadata=schema.metadata)


def _floats(values: np.ndarray, valid: pa.Buffer | None) -> pa.Array:
    data = pa.py_buffer(np.ascontiguousarray(values, np.float32))
    return pa.Array.from_buffers(pa.float32(), len(values), [valid, data])


def _strings(names: Sequence[str], picks: np.ndarray, valid: pa.Buffer | None) -> pa.Array:
    encoded = [name.encode() for name in names]
    bounds = offsets_of(np.array([len(name) for name in encoded]))
    data, offsets = _gather(
        np.frombuffer(b"".join(encoded), np.uint8), bounds, frozen(picks.astype(np.int64))
    )
    return pa.Array.from_buffers(pa.string(), len(picks), [valid, pa.py_buffer(offsets), pa.py_buffer(data)])


@kernel
def _gather(names: np.ndarray, bounds: np.ndarray, picks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    data = np.empty(sum(bounds[picks + 1] - bounds[picks]), np.uint8)
    offsets = np.zeros(len(picks) + 1, np.int32)
    size = 0
    for row, pick in enumerate(picks):
        for at in range(bounds[pick], bounds[pick + 1]):
            data[size] = names[at]
            size += 1
        offsets[row + 1] = size
    return data, offsets
