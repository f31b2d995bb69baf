"""Opening any input: tells its format, and hands it to that format's reader."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import pyarrow as pa

from cnewscls.errors import InputError, UsageError
from cnewscls.formats import delimited, excel, jsonl, lines, parquet
from cnewscls.formats.arrays import is_utf8
from cnewscls.formats.location import named_format
from cnewscls.formats.source import (
    BATCH_BYTES,
    BATCH_ROWS,
    Part,
    Request,
    Source,
    choose_text_columns,
    column_text,
    is_valid,
)
from cnewscls.formats.streams import Stream, Text
from cnewscls.settings.reading import ReadOptions

log = logging.getLogger(__name__)

_ARCHIVE = re.compile(rb".{257}ustar[ \0]|PK\x03\x04|Rar!\x1a\x07|7z\xbc\xaf", re.DOTALL)
_WORKBOOK = re.compile(rb"\xd0\xcf\x11\xe0|PK\x03\x04.{26}(\[Content_Types]|_rels/|docProps/|xl/)", re.DOTALL)


@contextmanager
def open_input(
    path: str,
    options: ReadOptions,
    *,
    labels: Sequence[str] = (),
    trained_columns: Sequence[str] = (),
    batch_bytes: int = BATCH_BYTES,
    batch_rows: int = BATCH_ROWS,
) -> Iterator[Source]:
    """One file's rows. `labels` and `trained_columns` are the model's."""
    request = Request(options, labels, trained_columns, batch_bytes, batch_rows)
    with ExitStack() as stack:
        yield open_source(path, request, stack)
    for message in request.bad:
        log.warning("Skipped %s", message)


def open_source(path: str, request: Request, stack: ExitStack) -> Source:
    source = _read(Stream(path, stack), request)
    if not source.text_columns:
        source.has_header = True
        wanted, trained = request.options.text_columns, request.trained_columns
        source.text_columns = choose_text_columns(source.schema, wanted, trained, source.name)
        log.info("%s: the text is in %s.", source.name, " and ".join(map(repr, source.text_columns)))
    return source


def _read(stream: Stream, request: Request) -> Source:
    given, named = request.options.format, named_format(stream.name)
    if given == "folders":
        raise UsageError(f"--format folders is for labelled data in a folder, not for {stream.name}.")
    if (given or named) == "parquet" or (not given and re.match(rb"PAR1[\x15\x19]", stream.head)):
        source = parquet.read(stream, request)
        if request.options.encoding_errors != "replace":
            source.parts = _undamaged(source, source.parts)
        return source
    if (given or named) == "xlsx" or (not given and _WORKBOOK.match(stream.head)):
        return excel.read(stream, request)
    if _ARCHIVE.match(stream.head):
        raise InputError(f"{stream.name} is an archive of several files. Unpack it, and pass the folder.")
    text = Text(stream, request.options)
    if not request.options.encoding and text.encoding != "utf-8":
        log.info("%s: reading it as %s. --encoding overrides that.", text.name, text.encoding.upper())
    format = given or _text_format(text, request, named)
    if format == "jsonl":
        return jsonl.read(text, request)
    if format in ("csv", "tsv"):
        return delimited.read(text, request, format)
    return lines.read(text, request)


def _text_format(text: Text, request: Request, named: str | None) -> str:
    if named in ("csv", "jsonl"):
        return named
    if not named and re.match(r'\s*(\[\s*)?\{\s*"', text.head):
        return "jsonl"
    if named == "tsv":
        headless = not request.options.text_columns and not delimited.has_header(text, request, "\t")
        labelled = lines.looks_labelled(text) and (
            request.needs_labels or lines.has_model_labels(text, request)
        )
        return "labelled" if headless and labelled else "tsv"
    if delimited.starts_with_header(text, request, "\t"):
        return "tsv"
    return "csv" if not named and delimited.starts_with_header(text, request, ",") else "lines"


def _undamaged(source: Source, parts: Iterable[Part]) -> Iterator[Part]:
    """Parquet's own reader does not check that strings are UTF-8."""
    for part in parts:
        for name in source.text_columns:
            if not is_valid(texts := column_text(part.batch, name)):
                at = [is_utf8(row) for row in texts.view(pa.large_binary()).to_pylist()].index(False)
                raise InputError(
                    f"{source.place(part.numbers[at])}: {name!r} holds bytes that are not valid UTF-8. "
                    "Pass --encoding-errors replace to go on."
                )
        yield part
