"""Arrow arrays to and from buffers. `pa.array` and `to_numpy` would import pandas, which takes 0.5 s."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

_OFFSET_TYPES = {pa.string(): "i4", pa.binary(): "i4", pa.large_string(): "i8", pa.large_binary(): "i8"}
_VIEW_TYPES = (pa.string_view(), pa.binary_view())


def from_numpy(values: np.ndarray, valid: np.ndarray | None = None) -> pa.Array:
    data = _bits(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [_bits(valid), data])


def to_numpy(array: pa.Array) -> np.ndarray:
    """An integer or boolean array's values. Those of nulls are arbitrary."""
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
