"""One document a line: plain, with a label before or after a tab, or in fastText's form."""

import re
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError
from cnewscls.formats.arrays import from_bytes, spans
from cnewscls.formats.source import Layout, Part, Request, Source, fold, string_schema
from cnewscls.formats.streams import Text

_FASTTEXT_LABEL = re.compile(rb"__label__\S*")

# Takes a block, and where its lines start and end. Gives the columns; a line without a label has a null.
Split = Callable[[bytes, np.ndarray, np.ndarray], list[pa.Array]]


def read(text: Text, request: Request, layout: Layout) -> Source:
    splits = {"lines": _plain, "label first": _label_first, "label last": _label_last, "fasttext": _fasttext}
    schema = string_schema(["text"] if layout.format == "lines" else ["label", "text"])
    if [fold(name) for name in request.options.text_columns] not in ([], ["text"]):
        raise InputError(
            f"{text.name} is read as one document a line, in a column called 'text'. "
            "Leave out --text-column, or pass --format csv, tsv or jsonl."
        )
    parts = _parts(text, splits[layout.format], schema)
    return Source(text.name, request, schema, parts, text.stream.fraction, text_columns=("text",))


def _parts(text: Text, split: Split, schema: pa.Schema) -> Iterator[Part]:
    for data, first_line in text.blocks():
        codes = np.frombuffer(data, np.uint8)
        feeds = np.flatnonzero(codes == ord("\n"))
        starts = np.concatenate([[0], feeds[:-1] + 1])
        columns = split(data, starts, feeds - (codes[feeds - 1] == ord("\r")))
        if split in (_label_first, _label_last) and b'"' in data:
            columns = _unquoted(*columns)
        yield Part(pa.RecordBatch.from_arrays(columns, schema=schema), first_line + np.arange(len(feeds)))


def _unquoted(labels: pa.Array, texts: pa.Array) -> list[pa.Array]:
    """Takes off the quotes that a spreadsheet put around a text. Those of a bare quotation stay."""
    import pyarrow.compute as pc

    cells = pc.utf8_rtrim(texts, "\t")  # a sheet with an empty third column ends each line with a tab
    needed = pc.or_(pc.match_substring_regex(cells, r'^".*(""|\t).*"$'), pc.starts_with(labels, '"'))
    if not needed.true_count:
        return [labels, texts]
    quoted = pc.and_(
        pc.match_substring_regex(cells, r'^"([^"]|"")*"$'), pc.and_kleene(needed, labels.is_valid())
    )
    inner = pc.replace_substring(pc.utf8_slice_codeunits(cells, 1, -1), '""', '"')
    return [pc.utf8_trim(labels, '"'), pc.if_else(quoted, inner, texts)]


def _plain(data: bytes, starts: np.ndarray, ends: np.ndarray) -> list[pa.Array]:
    return [spans(data, starts, ends)]


def _tabs(data: bytes) -> np.ndarray:
    """Where the tabs are, between two that lie outside the block."""
    return np.concatenate([[-1], np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\t")), [len(data)]])


def _label_first(data: bytes, starts: np.ndarray, ends: np.ndarray) -> list[pa.Array]:
    tabs = _tabs(data)
    tab = tabs[np.searchsorted(tabs, starts)]
    found = tab < ends
    return [
        spans(data, starts, np.where(found, tab, starts), found),
        spans(data, np.where(found, tab + 1, starts), ends),
    ]


def _label_last(data: bytes, starts: np.ndarray, ends: np.ndarray) -> list[pa.Array]:
    tabs = _tabs(data)
    tab = tabs[np.searchsorted(tabs, ends) - 1]
    found = tab >= starts
    return [
        spans(data, np.where(found, tab + 1, ends), ends, found),
        spans(data, starts, np.where(found, tab, ends)),
    ]


def _fasttext(data: bytes, starts: np.ndarray, ends: np.ndarray) -> list[pa.Array]:
    lines = data.split(b"\n")[:-1]
    labels = [b" ".join(_FASTTEXT_LABEL.findall(line)).removeprefix(b"__label__") or None for line in lines]
    return [from_bytes(labels), from_bytes([_FASTTEXT_LABEL.sub(b"", line).strip() for line in lines])]
