"""Opening any input: a file, a folder, a glob or a zip. Each file goes to its format's reader."""

import logging
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec

import pyarrow as pa

from cnewscls.errors import InputError, UsageError
from cnewscls.formats import columnar, excel, folders, jsonl, lines, tables
from cnewscls.formats.arrays import from_strings
from cnewscls.formats.folders import Folder, Member, data_files
from cnewscls.formats.layout import binary_format, text_layout
from cnewscls.formats.location import is_many
from cnewscls.formats.source import (
    BATCH_BYTES,
    BATCH_ROWS,
    Part,
    Request,
    Source,
    choose_text_columns,
    column_names,
    find_column,
    find_label_column,
    is_review_sheet,
    without_article,
)
from cnewscls.formats.streams import Stream, Text
from cnewscls.settings.reading import ReadOptions

__all__ = ["data_files", "open_input", "open_inputs", "open_sources"]

log = logging.getLogger(__name__)

PAGE_BATCHES = 8  # times the usual batch, so that each has pages enough for all cores
_COLUMNAR = {"parquet": columnar.read_parquet, "orc": columnar.read_orc, "arrow": columnar.read_arrow}
_TEXT = {"table": tables.read, "jsonl": jsonl.read, "json": jsonl.read}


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
    """One table: a file, a zip that holds one, or anything with `--format documents`.

    `labels` and `trained_columns` are the model's.
    """
    request = Request(options, labels, trained_columns, batch_bytes, batch_rows)
    with ExitStack() as stack:
        found = _open(path, options, stack)
        if isinstance(found, Stream):
            yield _file_source(found, request)
        elif options.format == "documents":
            yield folders.read_documents(found, request)
        elif len(found.files) == 1:
            yield _file_source(found.open(found.files[0], stack), request)
        else:
            raise InputError(
                f"{found.name} holds {len(found.files):,} files, such as {found.files[0]}. Unpack it and "
                "pass the folder, or pass --format documents if each file is one document."
            )
    for message in request.bad:
        log.warning("Skipped %s", message)


def open_inputs(
    path: str, options: ReadOptions, *, labels: Sequence[str] = (), trained_columns: Sequence[str] = ()
) -> Generator[Source, None, None]:
    """Each table of anything that `classify` reads. One is closed when the next is asked for."""
    request = Request(options, labels, trained_columns)
    yield from open_sources(path, request)
    for message in request.bad:
        log.warning("Skipped %s", message)


def open_sources(path: str, request: Request) -> Generator[Source, None, None]:
    if request.options.extract_article:
        request.batch_bytes *= PAGE_BATCHES
    with ExitStack() as stack:
        yield from _sources(_open(path, request.options, stack), request, {})
    if request.counts["pages_without_article"]:
        request.warn(f"{path}: {without_article(request.counts)}")


def _open(path: str, options: ReadOptions, stack: ExitStack) -> Stream | Folder:
    if options.extract_article and not find_spec("trafilatura"):
        raise UsageError("--extract-article needs the extra `pages`. Run `pip install trafilatura`.")
    found = Folder.at(path, options) if is_many(path) else _unzipped(Stream(path, stack), options)
    if isinstance(found, Folder) and not found.files:
        raise InputError(f"{path} holds no files. Check the path.")
    if isinstance(found, Stream) and options.format == "documents":
        stream = found
        return Folder(os.path.dirname(stream.name), [os.path.basename(stream.name)], lambda *_: stream)
    return found


def _unzipped(stream: Stream, options: ReadOptions) -> Stream | Folder:
    if (
        stream.head.startswith(b"PK")
        and not isinstance(stream, Member)
        and binary_format(stream, options) == "zip"
    ):
        return Folder.of_zip(stream, options)
    return stream


def _sources(
    found: Stream | Folder, request: Request, partition: Mapping[str, str | None]
) -> Iterator[Source]:
    if isinstance(found, Stream):
        yield _with_partition(found, request, partition) if partition else _file_source(found, request)
    elif request.needs_labels and folders.holds_classes(found, request):
        yield folders.read_classes(found, request)
    elif request.options.format == "documents":
        yield folders.read_documents(found, request)
    else:
        if request.needs_labels and (flags := folders.split_flags(found, found.files)):
            request.warn(f"{found.name} holds a data set's splits, and all are read. To train, pass {flags}.")
        for name in found.files:
            with ExitStack() as stack:
                inner = _unzipped(found.open(name, stack), request.options)
                yield from _sources(inner, request, {**partition, **folders.partition_values(name)})


def _with_partition(stream: Stream, request: Request, partition: Mapping[str, str | None]) -> Source:
    """The file's columns, and then those of its folders' names."""
    labelled = find_label_column(list(partition), request.options.label_columns) is not None
    source = _file_source(stream, replace(request, needs_labels=False) if labelled else request)
    added = {name: value for name, value in partition.items() if name not in source.schema.names}
    schema = pa.schema([*source.schema, *((name, pa.string()) for name in added)], source.schema.metadata)

    def extended(part: Part) -> Part:
        columns = [pa.repeat(from_strings([value])[0], len(part.batch)) for value in added.values()]
        return Part(pa.RecordBatch.from_arrays([*part.batch.columns, *columns], schema=schema), part.numbers)

    return replace(source, request=request, schema=schema, parts=map(extended, source.parts))


def _file_source(stream: Stream, request: Request) -> Source:
    source = _read(stream, request)
    source.stream = stream
    if not source.text_columns:
        source.has_header = True
        source.text_columns = _text_columns(source)
        log.info("%s: the text is in %s.", source.name, " and ".join(map(repr, source.text_columns)))
    return source


def _text_columns(source: Source) -> tuple[str, ...]:
    request, wanted = source.request, source.request.options.text_columns
    if request.needs_labels and is_review_sheet(source.schema.names):
        wanted = ("text",)
        for name in ("text", "label"):
            if find_column(source.schema.names, name) is None:
                raise InputError(
                    f"{source.name} is a review sheet whose `{name}` column was deleted. Put it back."
                )
    chosen = choose_text_columns(source.schema, wanted, request.trained_columns, source.name, source.paths)
    for path in column_names(source.schema, source.paths)[len(source.schema) :]:
        if (parent := path.rpartition(".")[0]) in chosen and not path.endswith(".0"):
            request.warn(
                f"{source.name}: {parent!r} is an object, and all its fields are read as the text. "
                f"To read one, pass a path such as --text-column {path}."
            )
            break
    return chosen


def _read(stream: Stream, request: Request) -> Source:
    options = request.options
    if options.format == "folders":
        raise UsageError(
            f"--format folders is for labelled data in a folder, not for {stream.name}. "
            "If each file is one document, pass --format documents."
        )
    format = binary_format(stream, options)
    if format in _COLUMNAR:
        return _COLUMNAR[format](stream, request)
    if format == "workbook":
        return excel.read(stream, request)
    if format == "zip":
        raise InputError(f"{stream.name} is a zip within a zip. Unpack the outer one, and pass the folder.")
    text = Text(stream, options)
    if not options.encoding and text.encoding != "utf-8":
        shown = text.encoding.upper().replace("CP950", "Big5")
        log.info("%s: reading it as %s. --encoding overrides that.", text.name, shown)
    layout = text_layout(text, request)
    return _TEXT.get(layout.format, lines.read)(text, request, layout)
