"""Arrow data as the readers and writers need it: buffers, values as text, and batches of a bounded size.

Arrays are made from buffers, because `pa.array` and `to_numpy` would import pandas, which takes 0.5 s.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

_OFFSET_TYPES = {pa.string(): "i4", pa.binary(): "i4", pa.large_string(): "i8", pa.large_binary(): "i8"}
NULL_BYTES = 4  # columns of nulls may share one buffer, until batches are joined
_VIEW_TYPES = (pa.string_view(), pa.binary_view())


# Field metadata from the JSON Lines reader, so that values leave as they came.
HOLDS_JSON = b"cnewscls.holds_json"  # the values are nested or of several types, and are kept as JSON text
NULL_IS_ABSENT = b"cnewscls.null_is_absent"  # the key was missing from some lines, and never null


def from_numpy(values: np.ndarray, valid: np.ndarray | None = None) -> pa.Array:
    data = _bits(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [_bits(valid), data])


def to_numpy(array: pa.Array) -> np.ndarray:
    """A numeric or boolean array's values. Those of nulls are arbitrary."""
    data = array.buffers()[1] or b""
    if array.type == pa.bool_():
        return _flags(data, array)
    return np.frombuffer(data, str(array.type), array.offset + len(array))[array.offset :]


def from_bytes(values: Sequence[bytes | None]) -> pa.StringArray:
    present = [value or b"" for value in values]
    bounds = np.cumsum([0, *map(len, present)], dtype=np.int32)
    valid = np.array([value is not None for value in values]) if None in values else None
    buffers = [_bits(valid), pa.py_buffer(bounds), pa.py_buffer(b"".join(present))]
    return pa.Array.from_buffers(pa.string(), len(values), buffers)


def from_strings(values: Sequence[str | None]) -> pa.StringArray:
    return from_bytes([value if value is None else value.encode(errors="replace") for value in values])


def text_scalar(text: str) -> pa.LargeStringScalar:
    return widened(from_strings([text]))[0]


def spans(data: bytes, starts: np.ndarray, ends: np.ndarray, valid: np.ndarray | None = None) -> pa.Array:
    """The strings `data[start:end]`, which come in order and do not overlap."""
    bounds = np.column_stack([starts, ends]).astype(np.int32).ravel()
    with_gaps = pa.StringArray.from_buffers(len(bounds) - 1, pa.py_buffer(bounds), pa.py_buffer(data))
    return with_gaps.take(from_numpy(np.arange(0, len(bounds), 2), valid))


def arrow_file(data: bytes | memoryview) -> pa.BufferReader:
    """A copy in Arrow's own memory, which its threads can let go of while Python is shutting down."""
    buffer = pa.allocate_buffer(len(data))
    memoryview(buffer).cast("B")[:] = data
    return pa.BufferReader(buffer)


def offsets(array: pa.Array) -> np.ndarray:
    if not len(array):
        return np.zeros(1, np.int64)
    end = array.offset + len(array) + 1
    return np.frombuffer(array.buffers()[1], _OFFSET_TYPES[array.type], end)[array.offset :]


def contents(array: pa.Array) -> pa.Buffer:
    """All of a string array's bytes, end to end."""
    bounds = offsets(array)
    return (array.buffers()[2] or pa.py_buffer(b""))[int(bounds[0]) : int(bounds[-1])]


def has_offsets(kind: pa.DataType) -> bool:
    return kind.num_fields == 0 and not isinstance(kind, pa.BaseExtensionType) and kind in _OFFSET_TYPES


def nulls_hide_bytes(array: pa.Array) -> bool:
    return bool(array.null_count and np.diff(offsets(array))[~_flags(array.buffers()[0], array)].any())


def widened(array: pa.Array) -> pa.LargeStringArray:
    """A string or binary array as large strings without nulls, over the same bytes and unchecked."""
    bounds = offsets(array).astype(np.int64)
    return pa.LargeStringArray.from_buffers(len(array), pa.py_buffer(bounds - bounds[0]), contents(array))


def is_utf8(data: bytes | pa.Buffer) -> bool:
    bounds = pa.py_buffer(np.array([0, len(data)], np.int64))
    try:
        pa.LargeStringArray.from_buffers(1, bounds, pa.py_buffer(data)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def row_bytes(array: pa.Array) -> np.ndarray:
    """What each value takes once decoded. Exact for text, which is what varies; an average otherwise."""
    if has_offsets(array.type):
        return np.diff(offsets(array))
    if array.type in _VIEW_TYPES and len(array):
        return np.frombuffer(array.buffers()[1], np.int32)[4 * array.offset :: 4][: len(array)]
    if pa.types.is_dictionary(array.type) and len(array.dictionary):
        return row_bytes(array.dictionary).take(to_numpy(array.indices).astype(np.int64), mode="clip")
    return np.full(len(array), array.nbytes // max(len(array), 1))


def _flags(bits: pa.Buffer, array: pa.Array) -> np.ndarray:
    unpacked = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")
    return unpacked[array.offset : array.offset + len(array)].view(bool)


def _bits(flags: np.ndarray | None) -> pa.Buffer | None:
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))


def marked(field: pa.Field, mark: bytes) -> bool:
    return mark in (field.metadata or {})


def decoded(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def to_python(array: pa.Array) -> list[Any]:
    """Python's dates end with the year 9999, so times that go past it are given as Arrow writes them."""
    try:
        return array.to_pylist()
    except (OverflowError, ValueError):
        return [_python_value(scalar) for scalar in array]


def _python_value(scalar: pa.Scalar) -> Any:
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.StructScalar):
        return {name: _python_value(value) for name, value in scalar.items()}
    if isinstance(scalar, pa.MapScalar):
        return [list(_python_value(entry).values()) for entry in scalar.values]
    if isinstance(scalar, pa.ListScalar):
        return list(map(_python_value, scalar.values))
    try:
        return scalar.as_py()
    except (OverflowError, ValueError):
        return bytes(scalar.cast(pa.string()).as_buffer()).decode(errors="backslashreplace")


def to_json(value: Any) -> str:
    """JSON has no NaN and no infinity, so these become null."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain_text)
    except ValueError:
        lenient = json.dumps(value, default=_plain_text)
        return json.dumps(json.loads(lenient, parse_constant=lambda _: None), ensure_ascii=False)


def as_text(field: pa.Field, array: pa.Array) -> pa.LargeStringArray:
    """Null is "", and a nested value is JSON. Bytes are taken as they are, unchecked."""
    array = decoded(array)
    if marked(field, HOLDS_JSON):
        array = from_strings(
            [json.loads(text) if text and text[0] == '"' else text for text in array.to_pylist()]
        )
    elif not has_offsets(array.type):
        array = _cast(array)
    return widened(array.fill_null(_empty(array.type)) if nulls_hide_bytes(array) else array)


def _cast(array: pa.Array) -> pa.Array:
    if array.type == pa.binary_view():
        return array.cast(pa.large_binary())
    if array.type.num_fields or isinstance(array.type, pa.BaseExtensionType | pa.FixedSizeBinaryType):
        serialise = to_json if array.type.num_fields else _plain_text
        return from_strings([None if value is None else serialise(value) for value in to_python(array)])
    return array.cast(pa.large_string())


def _empty(kind: pa.DataType) -> pa.Scalar:
    return from_strings([""]).cast(kind)[0]


def _plain_text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def has_dictionary(schema: pa.Schema) -> bool:
    return any("dictionary<" in str(kind) for kind in schema.types)


def bounded(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, max_bytes: int, max_rows: int
) -> Iterator[pa.RecordBatch]:
    """The same rows. A batch is over `max_bytes`, once decoded, only if it is a single row."""
    kinds = [str(kind) for kind in schema.types]
    coded = [at for at, kind in enumerate(kinds) if "dictionary<" in kind]
    ordered = [at for at in coded if "ordered=1" in kinds[at]]
    # Rows of a dictionary or view column share bytes, so their buffers' size says too little.
    flat = not coded and not any("_view" in kind for kind in kinds)
    pending: list[pa.RecordBatch] = []
    size = rows = 0
    for batch in batches:
        whole = max(batch.get_total_buffer_size(), NULL_BYTES * len(batch) * len(kinds))
        fits = flat and whole <= max_bytes and 0 < len(batch) <= max_rows
        dictionaries = batch.select(coded).get_total_buffer_size() if coded else 0
        for piece, piece_size in [(batch, whole)] if fits else _pieces(batch, max_bytes, max_rows):
            room = size + piece_size + dictionaries <= max_bytes and rows + len(piece) <= max_rows
            if pending and not (room and all(_same_order(pending[0][at], piece[at]) for at in ordered)):
                yield from fewest_batches(pending)
                pending, size, rows = [], 0, 0
            pending.append(piece)
            size, rows = size + piece_size + dictionaries, rows + len(piece)
    if pending:
        yield from fewest_batches(pending)


def _same_order(one: pa.Array, other: pa.Array) -> bool:
    return pa.types.is_dictionary(one.type) and one.dictionary.equals(other.dictionary)


def _pieces(batch: pa.RecordBatch, max_bytes: int, max_rows: int) -> Iterator[tuple[pa.RecordBatch, int]]:
    used = [column for column in batch.columns if column.null_count < len(column)]
    sizes = sum(map(row_bytes, used), np.full(len(batch), NULL_BYTES * (batch.num_columns - len(used))))
    ends = np.concatenate([[0], np.cumsum(sizes)])
    start = 0
    while start < len(batch):
        fitting = int(np.searchsorted(ends, ends[start] + max_bytes, "right")) - 1
        stop = min(max(fitting, start + 1), start + max_rows)
        yield batch.slice(start, stop - start), int(ends[stop] - ends[start])
        start = stop


def fewest_batches(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """The batches joined, as far as the indices of their dictionaries allow."""
    try:
        return batches if len(batches) == 1 else [pa.concat_batches(batches)]
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        half = len(batches) // 2
        return fewest_batches(batches[:half]) + fewest_batches(batches[half:])
