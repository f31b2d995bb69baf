"""What every reader gives: batches of a bounded size, and the columns that hold text and labels."""

import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError, without_secrets
from cnewscls.formats.arrays import (
    HOLDS_JSON,
    as_text,
    bounded,
    contents,
    from_bytes,
    from_numpy,
    from_strings,
    is_utf8,
    marked,
    offsets,
    text_scalar,
    to_json,
    to_python,
    widened,
)
from cnewscls.formats.streams import Stream
from cnewscls.settings.machine import usable_cores
from cnewscls.settings.reading import ReadOptions

log = logging.getLogger(__name__)

BATCH_BYTES = 2 << 20
BATCH_ROWS = 8192
# Every batch pays for each of its columns, so a very wide table gets this many bytes a column instead.
COLUMN_BYTES = 2048
MAX_COLUMNS = 16384
TEXT_NAMES = ("text", "content", "sentence", "正文", "内容")
NULL = "\\N"  # as Hive, MySQL and PostgreSQL write it
PAGE_SAMPLE = 16  # rows of each batch that are looked at for whole pages
_PAGE = re.compile(rb"<(?:!doctype html|html|head|body)[\s>]", re.IGNORECASE)
_TAG = re.compile(rb"<[a-zA-Z!]")
LABEL_NAMES = ("label", "labels", "category", "class", "标签", "类别", "分类")


T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """How a file holds its rows. `layout.py` finds it, and the readers follow it without guessing."""

    format: str  # table, workbook, json, jsonl, lines, label first, label last or fasttext
    separator: str = ""
    dialect: str = ""  # spark, hive or mysql
    columns: tuple[str, ...] = ()  # of a table that has no header
    width: int = 0  # the fields in a row, if that is known
    spaced: bool = False  # whether a space follows each separator

    @property
    def quoted(self) -> bool:
        """Whether a field may be in quotes. Scripts that invent a separator need none, nor do dumps."""
        if self.dialect in ("hive", "mysql"):
            return self.dialect == "mysql" and self.separator >= " "
        return self.dialect == "spark" or len(self.separator.encode()) == 1

    @property
    def has_nulls(self) -> bool:
        return self.dialect in ("hive", "mysql")


class Part(NamedTuple):
    batch: pa.RecordBatch
    numbers: np.ndarray  # each row's line or row in the file, from 1


@dataclass
class Request:
    """What the caller wants of an input, and what the readers have to say about it."""

    options: ReadOptions
    labels: Sequence[str] = ()
    trained_columns: Sequence[str] = ()
    batch_bytes: int = BATCH_BYTES
    batch_rows: int = BATCH_ROWS
    needs_labels: bool = False
    label_from: str | None = None  # "file" or "sheet", if each of those is one class
    bad: list[str] = field(default_factory=list)  # a message for each row that was skipped
    bad_labels: Counter[str] = field(default_factory=Counter)  # those rows' labels, where they are known
    counts: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)

    def budget(self, columns: int) -> int:
        """A batch's bytes."""
        return max(self.batch_bytes, COLUMN_BYTES * (columns - 32))

    def reject(self, place: str, cause: str, remedy: str = "Fix the row", labels: Iterable[str] = ()) -> None:
        if not self.options.skip_bad_rows:
            flag = ", or pass --skip-bad-rows" if self.needs_labels else ""  # `classify` loses no row
            raise InputError(f"{place}: {cause}. {remedy}{flag}.")
        self.bad.append(f"{place}: {cause}.")
        self.bad_labels.update(labels)

    def warn(self, message: str) -> None:
        if (message := without_secrets(message)) not in self.warnings:
            self.warnings.append(message)
            log.warning("%s", message)


@dataclass
class Source:
    name: str  # as it may be shown and stored, so without credentials
    request: Request
    schema: pa.Schema
    parts: Iterable[Part]
    fraction: Callable[[], float | None]
    unit: str = "line"  # what a part's numbers count
    text_columns: tuple[str, ...] = ()  # set by a format that has no header, otherwise chosen
    has_header: bool = False  # whether the file itself names its columns
    paths: Sequence[str] = ()  # into the columns that hold JSON, such as `data.text`
    stream: Stream | None = None  # None for a folder of documents
    codec: Callable[[], str] | None = None  # Parquet's; ask only once rows have been read
    int96: bool = False
    class_name: str | None = None  # the file's or the sheet's name, where the request's `label_from` fits

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def numbered(self) -> Iterator[Part]:
        """One pass over the rows. A batch is over its budget of bytes only if it is a single row."""
        waiting: list[np.ndarray] = []

        def batches() -> Iterator[pa.RecordBatch]:
            for part in self.parts:
                waiting.append(part.numbers)
                yield part.batch

        budget, watching = self.request.budget(len(self.schema)), not self.request.options.extract_article
        for batch in bounded(batches(), self.schema, budget, self.request.batch_rows):
            numbers = np.concatenate(waiting) if len(waiting) > 1 else waiting[0]
            waiting[:] = [numbers[len(batch) :]]
            if watching and self._holds_pages(batch):
                watching = False
                self.request.warn(
                    f"{self.name} holds whole web pages, whose navigation can decide the label. "
                    "Pass --extract-article to read only their articles."
                )
            yield Part(batch, numbers[: len(batch)])

    def _holds_pages(self, batch: pa.RecordBatch) -> bool:
        first = batch.slice(0, PAGE_SAMPLE)
        texts = (text for name in self.text_columns for text in column_text(first, name))
        pages = sum(bool(_PAGE.search(text.as_buffer()[:2048])) for text in texts)
        return 4 * pages >= max(len(first), 1)

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The same pass, without the rows' numbers."""
        return (part.batch for part in self.numbered())

    def texts(self, batch: pa.RecordBatch) -> pa.LargeStringArray:
        """What a model is to read of one of these batches."""
        texts = self.stored_texts(batch)
        if not self.request.options.extract_article:
            return texts
        with ThreadPoolExecutor(usable_cores(), thread_name_prefix="cnewscls-page") as threads:
            return articles_of(texts, self.request.counts, threads.map)

    def stored_texts(self, batch: pa.RecordBatch) -> pa.LargeStringArray:
        """`texts` with pages left whole. It does not repeat the check that reading has made."""
        columns = [column_text(batch, name) for name in self.text_columns]
        if self.has_header or len(self.schema) > 1:
            columns = list(map(_without_nulls, columns))
        return joined(columns, checked=self.request.options.encoding_errors == "strict")


def _without_nulls(texts: pa.LargeStringArray) -> pa.LargeStringArray:
    bounds, data = offsets(texts), np.frombuffer(contents(texts), np.uint8)
    rows = np.flatnonzero(np.diff(bounds) == len(NULL))
    rows = rows[(data[bounds[rows]] == ord(NULL[0])) & (data[bounds[rows] + 1] == ord(NULL[1]))]
    if not len(rows):
        return texts
    every = np.arange(len(texts))
    return widened(texts.take(from_numpy(every, ~np.isin(every, rows))))


def articles_of(
    texts: pa.LargeStringArray, counts: Counter[str], map: Callable[..., Iterable[bytes]] = map
) -> pa.LargeStringArray:
    """Each page's title and article. A page without one stays whole, and is counted."""
    from cnewscls.formats.articles import extract_article

    rows = texts.view(pa.large_binary()).to_pylist()
    pages = [at for at, row in enumerate(rows) if _TAG.search(row)]
    for at, article in zip(pages, map(extract_article, [rows[at] for at in pages]), strict=True):
        counts.update(pages=1, pages_without_article=int(not article))
        rows[at] = article or rows[at]
    return widened(from_bytes(rows))


def empty_source(name: str, request: Request) -> Source:
    """A file without even a header has no rows, and whichever columns were asked for."""
    texts = request.options.text_columns or ("text",)
    labels = (request.options.label_columns or LABEL_NAMES[:1]) * request.needs_labels
    return Source(name, request, string_schema([*texts, *labels]), (), lambda: 1.0, text_columns=texts)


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


def find_label_column(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    """The first of the wanted columns that is there or, if none is wanted, of the usual ones."""
    choices = wanted or LABEL_NAMES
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


def grouped(
    rows: Iterable[tuple[int, T, int]], request: Request, columns: int = 1
) -> Iterator[tuple[np.ndarray, list[T]]]:
    """Rows, given with their numbers and sizes in characters, gathered into parts of a batch."""
    numbers, group, total, budget = [], [], 0, request.budget(columns) // 12
    for number, row, size in rows:
        numbers.append(number)
        group.append(row)
        total += size
        if total >= budget or len(group) >= request.batch_rows:
            yield np.array(numbers), group
            numbers, group, total = [], [], 0
    if group:
        yield np.array(numbers), group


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
    found = [at_path(value, path) for value in values]
    return widened(from_strings([v if v is None or isinstance(v, str) else to_json(v) for v in found]))


def at_path(value: Any, path: str) -> Any:
    if isinstance(value, list):
        value = {str(at): item for at, item in enumerate(value)}
    if not isinstance(value, dict):
        return None
    if path in value:
        return value[path]
    key = max((key for key in value if path.startswith(f"{key}.")), key=len, default=None)  # it may hold dots
    return None if key is None else at_path(value[key], path[len(key) + 1 :])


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


def without_article(counts: Counter[str]) -> str:
    missed, pages = counts["pages_without_article"], counts["pages"]
    return f"No article was found in {missed:,} of {pages:,} pages. All of their visible text was read."
