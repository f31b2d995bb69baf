"""A column of any type, spelled as text."""

import json
from typing import Any

import pyarrow as pa

from cnewscls.formats.arrays import from_strings, has_offsets, nulls_hide_bytes, widened

# Field metadata from the JSON Lines reader, so that values leave as they came.
HOLDS_JSON = b"cnewscls.holds_json"  # the values are nested or of several types, and are kept as JSON text
NULL_IS_ABSENT = b"cnewscls.null_is_absent"  # the key was missing from some lines, and never null


def marked(field: pa.Field, mark: bytes) -> bool:
    return mark in (field.metadata or {})


def decoded(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_spelled)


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
        spell = to_json if array.type.num_fields else _spelled
        return from_strings([None if value is None else spell(value) for value in array.to_pylist()])
    return array.cast(pa.large_string())


def _empty(kind: pa.DataType) -> pa.Scalar:
    return from_strings([""]).cast(kind)[0]


def _spelled(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
