"""One document a line: plain, with a label before or after a tab, or in fastText's form."""

import logging
import re
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError
from cnewscls.formats.arrays import from_bytes, spans
from cnewscls.formats.labels import FASTTEXT_PREFIX, MAX_LABEL_CHARS, read_class_list, tidy_label
from cnewscls.formats.source import Part, Request, Source, fold, string_schema
from cnewscls.formats.streams import Text

log = logging.getLogger(__name__)

_FASTTEXT_LABEL = re.compile(rb"__label__\S*")

# Takes a block, and where its lines start and end. Gives the columns; a line without a label has a null.
Layout = Callable[[bytes, np.ndarray, np.ndarray], list[pa.Array]]


def read(text: Text, request: Request) -> Source:
    layout = _layout(text, request)
    schema = string_schema(["text"] if layout is _plain else ["label", "text"])
    if [fold(name) for name in request.options.text_columns] not in ([], ["text"]):
        raise InputError(
            f"{text.name} is read as one document a line, in a column called 'text'. "
            "Leave out --text-column, or pass --format csv, tsv or jsonl."
        )
    parts = _parts(text, layout, schema)
    return Source(text.name, request, schema, parts, text.stream.fraction, text_columns=("text",))


def looks_labelled(text: Text) -> bool:
    """Whether most lines are two fields, one of them short and recurring, the first line's included."""
    lines = _sample(text)
    pairs = [line.split("\t") for line in lines if line.count("\t") == 1]
    sides = ([tidy_label(pair[side]) for pair in pairs] for side in (0, 1))
    return 2 * len(pairs) > len(lines) and any(
        0 < len(labels[0]) <= MAX_LABEL_CHARS and labels[0] in labels[1:] for labels in sides
    )


def has_model_labels(text: Text, request: Request) -> bool:
    return bool(request.labels) and _known_side(text, request) is not None


def _sample(text: Text) -> list[str]:
    return [line for line in text.head.split("\n", 1000)[:1000] if line.strip()]


def _layout(text: Text, request: Request) -> Layout:
    if request.options.format == "lines" and not request.needs_labels:
        return _plain
    lines = _sample(text)
    layout: Layout | None = _known_side(text, request)
    if 2 * sum(FASTTEXT_PREFIX in line for line in lines) > len(lines):
        layout = _fasttext
    if request.needs_labels or request.options.format == "labelled":
        return layout or _likely_side(lines)
    if layout:
        log.info("%s holds labels: reading it as label and text. --format lines overrides that.", text.name)
    elif looks_labelled(text):
        log.warning("%s seems to hold labels, but not the model's. If so, pass --format labelled.", text.name)
    return layout or _plain


def _sides(lines: list[str]) -> tuple[list[str], list[str]]:
    tabbed = [line.rstrip() for line in lines if "\t" in line.rstrip()]
    return [tidy_label(t.partition("\t")[0]) for t in tabbed], [
        tidy_label(t.rpartition("\t")[2]) for t in tabbed
    ]


def _known_side(text: Text, request: Request) -> Layout | None:
    """The side of the tab on which the model's own labels, or their numbers, stand."""
    lines = _sample(text)
    firsts, lasts = _sides(lines)
    if not firsts or 2 * len(firsts) < len(lines):
        return None
    known = set(request.labels)
    if known and known.isdisjoint(firsts + lasts):
        classes = read_class_list(text.stream, request.options)
        known = {number for number, name in classes.items() if name in known}
    first, last = (sum(label in known for label in side) for side in (firsts, lasts))
    return None if not first + last else _label_first if first >= last else _label_last


def _likely_side(lines: list[str]) -> Layout:
    """Labels are shorter than texts, and recur."""
    firsts, lasts = _sides(lines)
    shorter = sum(map(len, lasts)) < sum(map(len, firsts))
    recurring = len(set(lasts)) < len(set(firsts)) or all(label.isdigit() for label in lasts)
    return _label_last if shorter and recurring else _label_first


def _parts(text: Text, layout: Layout, schema: pa.Schema) -> Iterator[Part]:
    for data, first_line in text.blocks():
        codes = np.frombuffer(data, np.uint8)
        feeds = np.flatnonzero(codes == ord("\n"))
        starts = np.concatenate([[0], feeds[:-1] + 1])
        columns = layout(data, starts, feeds - (codes[feeds - 1] == ord("\r")))
        if layout in (_label_first, _label_last) and b'"' in data:
            columns = _unquoted(*columns)
        yield Part(pa.RecordBatch.from_arrays(columns, schema=schema), first_line + np.arange(len(feeds)))


def _unquoted(labels: pa.Array, texts: pa.Array) -> list[pa.Array]:
    """Takes off the quotes that a spreadsheet put around a text. Those of a bare quotation stay."""
    import pyarrow.compute as pc

    needed = pc.or_(pc.match_substring_regex(texts, r'^".*(""|\t).*"$'), pc.starts_with(labels, '"'))
    if not needed.true_count:
        return [labels, texts]
    quoted = pc.and_(
        pc.match_substring_regex(texts, r'^"([^"]|"")*"$'), pc.and_kleene(needed, labels.is_valid())
    )
    inner = pc.replace_substring(pc.utf8_slice_codeunits(texts, 1, -1), '""', '"')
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
