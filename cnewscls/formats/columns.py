"""Finding a table's text and label columns by name, and taking their values as text."""

import json
import logging
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError
from cnewscls.formats.arrays import (
    HOLDS_JSON,
    as_text,
    contents,
    from_strings,
    is_utf8,
    marked,
    offsets,
    text_scalar,
    to_json,
    to_python,
    widened,
)

log = logging.getLogger(__name__)

MAX_COLUMNS = 16384
TEXT_NAMES = ("text", "content", "sentence", "正文", "内容")
LABEL_NAMES = ("label", "labels", "category", "class", "标签", "类别", "分类")


def string_schema(names: Iterable[str]) -> pa.Schema:
    return pa.schema([(name, pa.string()) for name in names])


def check_width(place: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{place}: more columns than the limit of {MAX_COLUMNS}. Keep those that you need.")


def fold(name: str) -> str:
    return unicodedata.normalize("NFKC", name).replace("\ufeff", "").strip().casefold()


def find_column(names: Sequence[str], wanted: str) -> str | None:
    """The column of that name; failing that, the first that differs only in case, width or spaces."""
    folded = fold(wanted)
    return wanted if wanted in names else next((name for name in names if fold(name) == folded), None)


def find_text_columns(names: Sequence[str], wanted: Sequence[str], trained: Sequence[str]) -> tuple[str, ...]:
    for choice in [wanted] if wanted else [trained, *([name] for name in TEXT_NAMES)]:
        found = tuple(column for name in choice if (column := find_column(names, name)) is not None)
        if found and len(found) == len(choice):
            return found
    return ()


def find_label_column(names: Sequence[str], wanted: str | None) -> str | None:
    choices = LABEL_NAMES if wanted is None else [wanted]
    return next((found for name in choices if (found := find_column(names, name)) is not None), None)


def is_review_sheet(names: Sequence[str]) -> bool:
    """Whether `review` wrote these columns. That is still so after an editor has deleted one of them."""
    folded = set(map(fold, names))
    return "suggested_label" in folded and ({"text", "label"} <= folded or {"file", "row"} <= folded)


def column_names(schema: pa.Schema, paths: Sequence[str] = ()) -> list[str]:
    """All that a flag may name: the columns, and then the paths into structs and into JSON."""
    return [*schema.names, *(path for field in schema for path in _paths(field.name, field.type)), *paths]


def _paths(prefix: str, kind: pa.DataType) -> Iterator[str]:
    for at in range(kind.num_fields if not pa.types.is_map(kind) else 0):
        path = f"{prefix}.{kind.field(at).name if pa.types.is_struct(kind) else 0}"
        yield path
        yield from _paths(path, kind.field(at).type)


def choose_text_columns(
    schema: pa.Schema,
    wanted: Sequence[str],
    trained: Sequence[str],
    where: str = "The input",
    paths: Sequence[str] = (),
) -> tuple[str, ...]:
    """Those asked for; else those that the model was trained on, if all are there; else a usual name."""
    names = column_names(schema, paths)
    chosen = find_text_columns(names, wanted, trained)
    if not chosen:
        absent = [repr(name) for name in wanted if find_column(names, name) is None]
        raise missing_column(
            where, f"column {absent[0]}" if absent else "text column", names, "--text-column"
        )
    for name in chosen:
        if alike := [other for other in schema.names if other != name and fold(other) == fold(name)]:
            log.warning("%s has both %r and %r. Repeat --text-column to read both.", where, name, alike[0])
    return chosen


def missing_column(where: str, what: str, names: Sequence[str], flag: str) -> InputError:
    if {"data", "annotations"} <= set(names):
        return InputError(
            f"{where} has no {what}, and looks like Label Studio's full export. Export JSON-MIN or CSV, or "
            "pass --text-column data.text --label-column annotations.0.result.0.value.choices."
        )
    shown = [repr(name[:30]) for name in names[:30]] + ["..."] * (len(names) > 30)
    remedy = f"Name one with {flag}"
    if any(name.isdigit() or (len(name) > 10 and not name.isascii()) for name in names):
        remedy += ", or, if those are data and not a header, name the columns with --column-names"
    elif len(names) == 1 and not names[0].replace("_", "").isalnum():
        remedy += ", or, if that is several names, pass --separator"
    return InputError(f"{where} has no {what}. Its columns are {', '.join(shown)}. {remedy}.")


def column_text(batch: pa.RecordBatch, name: str) -> pa.LargeStringArray:
    """The text of a column, or of a path into one. A row that lacks the path is blank."""
    names = batch.schema.names
    top = name if name in names else max((one for one in names if name.startswith(f"{one}.")), key=len)
    field, array = batch.schema.field(names.index(top)), batch.column(names.index(top))
    if top == name:
        return as_text(field, array)
    values, path = to_python(array), name[len(top) + 1 :]
    if marked(field, HOLDS_JSON):
        values = [value and json.loads(value) for value in values]
    found = [_at_path(value, path) for value in values]
    return widened(from_strings([v if v is None or isinstance(v, str) else to_json(v) for v in found]))


def _at_path(value: Any, path: str) -> Any:
    if isinstance(value, list):
        value = {"0": value[0]} if value else None
    if not isinstance(value, dict):
        return None
    if path in value:
        return value[path]
    key = next((key for key in value if path.startswith(f"{key}.")), None)  # a key may hold dots
    return None if key is None else _at_path(value[key], path[len(key) + 1 :])


def is_valid(texts: pa.LargeStringArray) -> bool:
    """Valid as a whole, with no row starting inside a character: faster than checking row by row."""
    data, starts = contents(texts), offsets(texts)
    firsts = np.frombuffer(data, np.uint8)[starts[starts < len(data)]]
    return is_utf8(data) and not np.any(firsts & 0xC0 == 0x80)


def join_text(batch: pa.RecordBatch, columns: Sequence[str], *, checked: bool = False) -> pa.LargeStringArray:
    """The columns' text, joined by a space. Null counts as blank, and damaged bytes become U+FFFD."""
    return joined([column_text(batch, name) for name in columns], checked=checked)


def joined(columns: Sequence[pa.LargeStringArray], *, checked: bool) -> pa.LargeStringArray:
    texts = columns[0]
    if len(columns) > 1:
        import pyarrow.compute as pc

        texts = pc.binary_join_element_wise(*columns, text_scalar(" "))
    if checked or is_valid(texts):
        return texts
    rows = texts.view(pa.large_binary()).to_pylist()
    return widened(from_strings([row.decode(errors="replace") for row in rows]))
