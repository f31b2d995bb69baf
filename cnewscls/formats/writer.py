"""Writing batches in the format, and with the compression, that a name asks for.

The text formats import pyarrow.compute where they use it, because a Parquet job starts faster without it.
"""

import codecs
import io
import json
import lzma
import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cnewscls.errors import OutputError, UsageError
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
from cnewscls.formats.columnar import parquet_threads
from cnewscls.formats.location import STREAM, named_compression, named_format
from cnewscls.formats.source import Source, is_valid
from cnewscls.settings.reading import OUTPUT_FORMATS

GROUP_BYTES = 24 << 20
SHORT_VALUE_BYTES = 40  # longer values are prose: a dictionary and statistics would only cost time
JOINED_COLUMNS = 256  # with more, moving each row group's footer in Python would cost more than threads save
_MAGIC = b"PAR1"
# The numbers of the fields that lead to each offset in parquet.thrift's FileMetaData: a row group's, a column
# chunk's, and those of its data, index and dictionary pages.
_OFFSETS = {(4, 5), (4, 1, 2), (4, 1, 3, 9), (4, 1, 3, 10), (4, 1, 3, 11)}
_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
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
            with ThreadPoolExecutor(1, thread_name_prefix="cnewscls-output") as thread:
                file = RowGroupWriter(stream, schema, source, thread)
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


class RowGroupWriter:
    """Parquet with the input's types and codec. Batches are gathered, since each call makes a row group.

    `thread` writes one row group while the next is gathered, or the labelling threads would run out of work.
    """

    def __init__(
        self, sink: Any, schema: pa.Schema, source: Source | None, thread: ThreadPoolExecutor
    ) -> None:
        self.sink, self.schema, self.source, self.thread = sink, _with_spark_schema(schema), source, thread
        self.writing: Future[None] | None = None
        self.pending: list[pa.RecordBatch] = []
        self.size = 0
        self.file: pq.ParquetWriter | _JoinedFiles | None = None

    def write(self, batch: pa.RecordBatch) -> None:
        self.pending.append(batch)
        self.size += batch.nbytes + 1024  # a batch's own weight, for streams of tiny ones
        if self.size >= GROUP_BYTES:
            self._flush(last=False)

    def close(self) -> None:
        self._flush(last=True)

    def _flush(self, last: bool) -> None:
        table = pa.Table.from_batches(self.pending, self.schema)
        self.pending, self.size = [], 0
        if self.writing:
            self.writing.result()
        if self.file and not last:
            self.writing = self.thread.submit(self._write, table, last)
        else:  # the first row group asks the source for its codec, and shows at once what cannot be written
            self._write(table, last)

    def _write(self, table: pa.Table, last: bool) -> None:
        try:
            if not self.file:
                opener, threads = self._opener(table), parquet_threads()
                joined = threads > 1 and not last and len(self.schema) <= JOINED_COLUMNS
                self.file = _JoinedFiles(self.sink, opener, threads) if joined else opener(self.sink)
            if len(table):
                self.file.write_table(table, row_group_size=len(table))
            if last:
                self.file.close()
        except pa.ArrowNotImplementedError as error:
            raise OutputError(f"Parquet cannot hold a column ({error}). Write JSON Lines instead.") from error

    def _opener(self, first: pa.Table) -> Callable[[Any], pq.ParquetWriter]:
        prose = self.source.text_columns if self.source else ()
        columns = list(zip(first.schema, first.columns, strict=True))
        short = [f for f, c in columns if c.nbytes <= SHORT_VALUE_BYTES * len(c) and f.name not in prose]
        repeating = [f for f in short if not pa.types.is_floating(f.type)]
        repeating += [f for f in first.schema if pa.types.is_dictionary(f.type)]
        return partial(
            pq.ParquetWriter,
            schema=self.schema,
            compression=self.source.codec() if self.source and self.source.codec else "snappy",
            use_dictionary=[field.name for field in repeating],
            write_statistics=[field.name for field in short],
            use_deprecated_int96_timestamps=bool(self.source and self.source.int96),
            write_page_index=False,
        )


class _JoinedFiles:
    """Writes the bytes that pyarrow's writer would, but compresses row groups side by side.

    pyarrow compresses a column on one thread. So each row group becomes a file of its own in memory,
    `PAR1 | pages | footer | footer's size | PAR1`. Their pages are written in order, and then one footer.
    """

    def __init__(self, sink: Any, opener: Callable[[Any], pq.ParquetWriter], threads: int) -> None:
        self.sink, self.opener, self.width = sink, opener, threads
        self.threads = ThreadPoolExecutor(threads, thread_name_prefix="cnewscls-write")
        self.coming: deque[Future[pa.Buffer]] = deque()
        self.footer: pq.FileMetaData | None = None
        self.written = 0  # the bytes of pages
        sink.write(_MAGIC)

    def write_table(self, table: pa.Table, row_group_size: int) -> None:
        def encode() -> pa.Buffer:
            file = pa.BufferOutputStream()
            with self.opener(file) as writer:
                writer.write_table(table, row_group_size)
            return file.getvalue()

        while self.coming and (len(self.coming) >= self.width or self.coming[0].done()):
            self._append(self.coming.popleft().result())
        self.coming.append(self.threads.submit(encode))

    def close(self) -> None:
        while self.coming:
            self._append(self.coming.popleft().result())
        self.threads.shutdown()
        assert self.footer
        ending = pa.BufferOutputStream()
        self.footer.write_metadata_file(ending)
        self.sink.write(ending.getvalue()[len(_MAGIC) :])

    def _append(self, file: pa.Buffer) -> None:
        end = len(file) - 8 - int.from_bytes(bytes(file[-8:-4]), "little")
        moved = _moved(bytes(file[end:-8]), self.written)
        footer = pq.read_metadata(pa.BufferReader(_MAGIC + moved + len(moved).to_bytes(4, "little") + _MAGIC))
        if self.footer is None:
            self.footer = footer
        else:
            self.footer.append_row_groups(footer)
        self.written += self.sink.write(file[len(_MAGIC) : end])


def _moved(footer: bytes, distance: int) -> bytes:
    """A footer for pages that lie further into the file. It is in Thrift's compact protocol."""
    source, moved = io.BytesIO(footer), bytearray()

    def copy(size: int) -> bytes:
        moved.extend(data := source.read(size))
        return data

    def copy_number(added: int = 0) -> int:
        number = shift = 0
        while (byte := source.read(1)[0]) >= 0x80:
            number, shift = number | (byte & 0x7F) << shift, shift + 7
        number |= byte << shift
        left = number and number + added  # an offset of 0 is unset
        while left >= 0x80:
            moved.append(left & 0x7F | 0x80)
            left >>= 7
        moved.append(left)
        return number

    def copy_value(kind: int, path: tuple[int, ...]) -> None:
        if kind in (4, 5, 6):  # integers, which are stored doubled
            copy_number(2 * distance if path in _OFFSETS else 0)
        elif kind == 8:  # bytes
            copy(copy_number())
        elif kind == 9:  # a list
            count, items = divmod(copy(1)[0], 16)
            for _ in range(copy_number() if count == 15 else count):
                copy_value(items, path)
        elif kind == 12:  # a struct
            field = 0
            while header := copy(1)[0]:
                field = field + header // 16 if header // 16 else copy_number() // 2
                copy_value(header % 16, (*path, field))
        else:
            copy({1: 0, 2: 0, 3: 1, 7: 8}[kind])  # true, false, a byte or a float

    copy_value(12, ())
    return bytes(moved)


def _with_spark_schema(schema: pa.Schema) -> pa.Schema:
    """Spark takes a file's columns from this key where it is present, so it must list the added ones."""
    try:
        spark = json.loads((schema.metadata or {})[_SPARK_SCHEMA])
        known = {field["name"]: field for field in spark["fields"]}
        types = {pa.string(): "string", pa.large_string(): "string", pa.float32(): "float"}
        spark["fields"] = [
            known.get(field.name)
            or {"name": field.name, "type": types[field.type], "nullable": True, "metadata": {}}
            for field in schema
        ]
    except (KeyError, TypeError, ValueError):  # not Spark's
        return schema
    return schema.with_metadata({**schema.metadata, _SPARK_SCHEMA: json.dumps(spark, separators=(",", ":"))})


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
