"""Writing batches in the format, and with the compression, that a name asks for.

The text formats import pyarrow.compute where they use it, because a Parquet job starts faster without it.
"""

import codecs
import io
import json
import lzma
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from cnewscls.errors import UsageError
from cnewscls.formats import columnar
from cnewscls.formats.arrays import (
    HOLDS_JSON,
    NULL_IS_ABSENT,
    as_text,
    contents,
    decoded,
    from_strings,
    is_utf8,
    marked,
    text_scalar,
    to_json,
    widened,
)
from cnewscls.formats.atomic import writing
from cnewscls.formats.location import STREAM, named_compression, named_format
from cnewscls.formats.source import Source, is_valid
from cnewscls.settings.reading import OUTPUT_FORMATS

_FORMULA = r"([\t\r]|[\s\p{Z}]*[-=+@－＝＋＠])"
_NOT_FINITE = widened(from_strings(["nan", "inf", "-inf"]))
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


class Writer(Protocol):
    def write(self, batch: pa.RecordBatch) -> None: ...


def output_format(name: str, explicit: str | None = None) -> str:
    """The explicit format, else the suffix's. Standard output is TSV."""
    format = explicit or ("tsv" if name == STREAM else named_format(name))
    if format is None or format not in OUTPUT_FORMATS:
        raise UsageError(f"{name}: an output's name must end in .parquet, .csv, .tsv or .jsonl.")
    if format == "parquet" and named_compression(name):
        raise UsageError(f"{name}: Parquet is compressed inside. End the name in .parquet.")
    return format


@contextmanager
def open_writer(
    sink: Any,
    name: str,
    schema: pa.Schema,
    *,
    format: str | None = None,
    source: Source | None = None,
    spreadsheet_safe: bool = False,
) -> Iterator[Writer]:
    """Writes to `sink`, which stays open, what belongs in a file called `name`."""
    format = output_format(name, format)
    lent = _Lent(sink, name)
    stream = _compressing(lent, named_compression(name))
    try:
        if format == "parquet":
            file = columnar.RowGroupWriter(stream, schema, source)
            yield file
            file.close()
        elif format == "jsonl":
            yield JsonLinesWriter(stream, schema)
        else:
            yield DelimitedWriter(stream, schema, format, spreadsheet_safe, to_file=name != STREAM)
        stream.close()
    finally:
        lent.cut_off = True


def _compressing(sink: Any, compression: str | None) -> Any:
    if compression == "xz":
        return lzma.LZMAFile(sink, "w", preset=1)
    return pa.CompressedOutputStream(pa.PythonFile(sink, "w"), compression) if compression else sink


class _Lent(io.RawIOBase):
    """The caller's sink. A failed writer adds its footer when it is collected, which would make a short
    file look whole, so nothing gets through once this is cut off."""

    def __init__(self, sink: Any, name: str) -> None:
        self._sink, self._name, self.cut_off = sink, name, False

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        pass

    def write(self, data: Any) -> int:
        if not self.cut_off:
            with writing(self._name):
                self._sink.write(data)
        return len(data)


class DelimitedWriter:
    """Quotes where needed, as spreadsheets do. Excel reads UTF-8 only after a BOM."""

    def __init__(
        self, sink: Any, schema: pa.Schema, format: str, spreadsheet_safe: bool, to_file: bool
    ) -> None:
        self.sink, self.schema, self.spreadsheet_safe = sink, schema, spreadsheet_safe
        self.delimiter = "," if format == "csv" else "\t"
        self.line_end = "\r\n" if format == "csv" and to_file else "\n"
        # A row of one empty field would be a blank line.
        self.needs_quotes = f'["\r\n{self.delimiter}]' + "|^$" * (len(schema) == 1)
        if to_file and (format == "csv" or spreadsheet_safe):
            sink.write(codecs.BOM_UTF8)
        self._write_rows([widened(from_strings([name])) for name in schema.names])

    def write(self, batch: pa.RecordBatch) -> None:
        self._write_rows([as_text(*pair) for pair in zip(self.schema, batch.columns, strict=True)])

    def _write_rows(self, columns: list[pa.LargeStringArray]) -> None:
        between, end = text_scalar(self.delimiter), text_scalar(self.line_end)
        pieces = [piece for column in columns for piece in (self._cells(column), between)]
        data = contents(_concatenated(*pieces[:-1], end))
        self.sink.write(data if is_utf8(data) else bytes(data).decode(errors="backslashreplace").encode())

    def _cells(self, texts: pa.LargeStringArray) -> pa.LargeStringArray:
        import pyarrow.compute as pc

        if self.spreadsheet_safe:
            formula = pc.and_not(
                pc.match_substring_regex(texts, f"^{_FORMULA}"), pc.match_substring_regex(texts, _NUMBER)
            )
            texts = pc.if_else(formula, _concatenated(text_scalar("'"), texts), texts)
        special = pc.match_substring_regex(texts.view(pa.large_binary()), self.needs_quotes)
        if not special.true_count:
            return texts
        quote = pc.if_else(special, text_scalar('"'), text_scalar(""))
        return _concatenated(quote, pc.replace_substring(texts, '"', '""'), quote)


def without_formula_guard(texts: pa.LargeStringArray) -> pa.LargeStringArray:
    """Takes off the `'` that a spreadsheet-safe file has before a cell that starts like a formula."""
    import pyarrow.compute as pc

    return pc.replace_substring_regex(texts, f"^'{_FORMULA}", r"\1")


def _concatenated(*pieces: Any) -> pa.LargeStringArray:
    import pyarrow.compute as pc

    return pc.binary_join_element_wise(*pieces, text_scalar(""))


class JsonLinesWriter:
    def __init__(self, sink: Any, schema: pa.Schema) -> None:
        self.sink, self.schema = sink, schema

    def write(self, batch: pa.RecordBatch) -> None:
        import pyarrow.compute as pc

        members = [
            _members(field, decoded(array))
            for field, array in zip(self.schema, batch.columns, strict=True)
            if array.null_count < len(array) or not marked(field, NULL_IS_ABSENT)
        ]
        rows = _concatenated(pa.repeat(text_scalar(""), len(batch)), *members)
        opened = pc.binary_replace_slice(rows, 0, len(", "), "{")
        self.sink.write(_without_line_breaks(contents(_concatenated(opened, text_scalar("}\n")))))


def _without_line_breaks(data: pa.Buffer) -> pa.Buffer | bytes:
    """U+0085, U+2028 and U+2029 are legal in JSON, but many readers split lines at them."""
    codes = np.frombuffer(data, np.uint8)
    at = np.flatnonzero(codes | 0x20 == 0xE2)  # or 0xC2
    if not np.where(codes[at] == 0xC2, codes[at + 1] == 0x85, codes[at + 2] | 1 == 0xA9).any():
        return data
    escaped = bytes(data)
    for line_break in "\x85\u2028\u2029":
        escaped = escaped.replace(line_break.encode(), b"\\u%04x" % ord(line_break))
    return escaped


def _members(field: pa.Field, array: pa.Array) -> pa.LargeStringArray:
    """`, "key": value` for each row, or "" where the key is left out."""
    import pyarrow.compute as pc

    key = f", {to_json(field.name)}: "
    values, quote = _json(field, array)
    members = _concatenated(text_scalar(key + quote), values, text_scalar(quote))
    if not array.null_count:
        return members
    return pc.if_else(
        array.is_null(), text_scalar("" if marked(field, NULL_IS_ABSENT) else f"{key}null"), members
    )


def _json(field: pa.Field, array: pa.Array) -> tuple[pa.LargeStringArray, str]:
    """The values as JSON, and the quote that goes around each, if they are strings."""
    import pyarrow.compute as pc

    kind = array.type
    if marked(field, HOLDS_JSON):
        return widened(array), ""
    if kind == pa.float64():
        numbers = [repr(x) if x is not None and math.isfinite(x) else "null" for x in array.to_pylist()]
        return widened(from_strings(numbers)), ""
    texts = as_text(field, array)
    if not is_valid(texts):
        rows = texts.view(pa.large_binary()).to_pylist()
        texts = widened(from_strings([row.decode(errors="backslashreplace") for row in rows]))
    if pa.types.is_floating(kind):
        return pc.if_else(pc.is_in(texts, _NOT_FINITE), text_scalar("null"), texts), ""
    if kind.num_fields or pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_decimal(kind):
        return texts, ""
    codes = np.frombuffer(contents(texts), np.uint8)
    special = set(codes[(codes < 0x20) | (codes == ord('"')) | (codes == ord("\\"))].tobytes().decode())
    for character in sorted(special, reverse=True):  # the backslash first, since the others add more
        texts = pc.replace_substring(texts, character, json.dumps(character)[1:-1])
    return texts, '"'
