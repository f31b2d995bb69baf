"""Labelled data as one folder a class, with one document a file."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack

import pyarrow as pa

from cnewscls.errors import InputError
from cnewscls.formats.arrays import from_strings
from cnewscls.formats.lines import FASTTEXT_PREFIX, looks_labelled
from cnewscls.formats.location import join, named_format
from cnewscls.formats.source import Part, Request, Source, string_schema
from cnewscls.formats.streams import Stream, Text
from cnewscls.formats.tables import grouped

log = logging.getLogger(__name__)

_SCHEMA = string_schema(["label", "text", "file"])


def holds_classes(root: str, names: list[str], request: Request) -> bool:
    """Whether most files are plain documents in sub-folders, rather than tables or labelled lines."""
    if request.options.format:
        return request.options.format == "folders"
    documents = [name for name in names if "/" in name and named_format(name) in (None, "lines")]
    if 2 * len(documents) <= len(names):
        return False
    with ExitStack() as stack:
        first = Text(Stream(join(root, documents[0]), stack), request.options)
    return not (
        looks_labelled(first) or FASTTEXT_PREFIX in first.head or first.stream.head.startswith(b"PAR1")
    )


def read(root: str, names: list[str], request: Request) -> Source:
    if loose := [name for name in names if "/" not in name]:
        log.warning("%s: files outside the classes' folders are left out: %s.", root, ", ".join(loose[:10]))
    parts = _parts(root, [name for name in names if "/" in name], request)
    return Source(root, request, _SCHEMA, parts, lambda: None, "file", ("text",))


def _parts(root: str, names: list[str], request: Request) -> Iterator[Part]:
    for numbers, rows in grouped(_documents(root, names, request), request):
        columns = [from_strings(column) for column in zip(*rows, strict=True)]
        yield Part(pa.RecordBatch.from_arrays(columns, schema=_SCHEMA), numbers)


def _documents(root: str, names: list[str], request: Request) -> Iterator[tuple[int, list[str], int]]:
    encoding = "utf-8"  # a damaged file does not show its own, and most likely has the one before's
    for number, name in enumerate(names, 1):
        label = name.partition("/")[0]
        if label != label.encode(errors="replace").decode():
            raise InputError(f"{root}: the folder name {label!a} is not UTF-8. Rename it, as convmv does.")
        try:
            with ExitStack() as stack:
                text = Text(Stream(join(root, name), stack), request.options, usual=encoding)
                document = "\n".join(line.removesuffix("\r") for _, line in text.lines())
        except InputError as error:
            if not request.options.skip_bad_rows:
                raise
            request.bad.append(str(error))
            continue
        encoding = encoding if document.isascii() else text.encoding
        yield number, [label, document, name], len(document)
