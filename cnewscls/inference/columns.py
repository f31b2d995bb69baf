"""Scores as the columns that `classify` adds.

Arrays are made from buffers: `pa.array` would import pandas, which takes longer than a small job.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError
from cnewscls.inference.scores import STATUSES, Scores
from cnewscls.settings.scoring import ColumnOptions
from cnewscls.task import Task
from cnewscls.text.jit import kernel
from cnewscls.text.rows import offsets_of
from cnewscls.text.utf8 import frozen


def prediction_schema(task: Task, options: ColumnOptions, flat: bool = False) -> pa.Schema:
    """With `flat`, the schema of `flattened` columns."""
    fields = [("label", pa.string()), ("confidence", pa.float32()), ("status", pa.string())]
    if task.multi_label:
        fields.append(("labels", pa.string() if flat else pa.list_(pa.string())))
    if task.level_separator:
        fields += [("parent", pa.string()), ("parent_confidence", pa.float32())]
    for rank in range(2, min(options.top_k, len(task.labels)) + 1):
        fields += [(f"label_{rank}", pa.string()), (f"confidence_{rank}", pa.float32())]
    if options.probabilities:
        fields += [(f"prob_{label}", pa.float32()) for label in task.labels]
    return pa.schema([(options.prefix + name, kind) for name, kind in fields])


def prediction_columns(scores: Scores, options: ColumnOptions) -> pa.RecordBatch:
    task, scored = scores.task, scores.scored
    valid = None if scored.all() else pa.py_buffer(np.packbits(scored, bitorder="little"))
    arrays = [
        _strings(task.labels, scores.best, valid),
        _floats(scores.confidence, valid),
        _strings(STATUSES, scores.status_at(options.min_confidence), None),
    ]
    if task.multi_label:
        arrays.append(_lists(scores, valid))
    if task.level_separator:
        arrays.append(_strings(task.parents, task.parent_places[scores.best], valid))
        arrays.append(_floats(task.parent_confidence(scores.probabilities, scores.best), valid))
    if options.top_k > 1:
        for picks in np.argsort(-scores.probabilities, axis=1, kind="stable").T[1 : options.top_k]:
            confidence = scores.probabilities[np.arange(len(picks)), picks]
            arrays += [_strings(task.labels, picks, valid), _floats(confidence, valid)]
    if options.probabilities:
        arrays += [_floats(column, valid) for column in scores.probabilities.T]
    return pa.RecordBatch.from_arrays(arrays, schema=prediction_schema(task, options))


def flattened(predicted: pa.RecordBatch, task: Task) -> pa.RecordBatch:
    """For CSV and TSV, a row's labels are joined by the model's separator."""
    if not task.multi_label:
        return predicted
    import pyarrow.compute as pc

    place, separator = 3, _strings([task.separator], np.zeros(1), None)[0]
    return predicted.set_column(
        place, predicted.schema.names[place], pc.binary_join(predicted[place], separator)
    )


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


def _lists(scores: Scores, valid: pa.Buffer | None) -> pa.Array:
    rows, labels = scores.chosen
    offsets = offsets_of(np.bincount(rows, minlength=len(scores.status))).astype(np.int32)
    names, kind = _strings(scores.task.labels, labels, None), pa.list_(pa.string())
    return pa.Array.from_buffers(kind, len(scores.status), [valid, pa.py_buffer(offsets)], children=[names])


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
