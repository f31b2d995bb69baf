"""What every format's reader gives: a schema, its text columns, and batches bounded by bytes and rows."""

import logging
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError
from cnewscls.formats.arrays import (
    as_text,
    bounded,
    contents,
    from_strings,
    is_utf8,
    offsets,
    text_scalar,
    widened,
)
from cnewscls.settings.reading import ReadOptions

BATCH_BYTES = 2 << 20
BATCH_ROWS = 8192
MAX_COLUMNS = 16384


log = logging.getLogger(__name__)

TEXT_NAMES = ("text", "content", "sentence", "正文", "内容")
LABEL_NAMES = ("label", "labels", "category", "class", "标签", "类别", "分类")


class Part(NamedTuple):
    batch: pa.RecordBatch
    numbers: np.ndarray  # each row's line or row in the file, from 1


@dataclass
class Request:
    """What the caller wants of a file, and the rows that it chose to lose."""

    options: ReadOptions
    labels: Sequence[str] = ()
    trained_columns: Sequence[str] = ()
    batch_bytes: int = BATCH_BYTES
    batch_rows: int = BATCH_ROWS
    needs_labels: bool = False
    bad: list[str] = field(default_factory=list)

    def reject(self, place: str, cause: str) -> None:
        if not self.options.skip_bad_rows:
            flag = ", or pass --skip-bad-rows" if self.needs_labels else ""  # `classify` loses no row
            raise InputError(f"{place}: {cause}. Fix the row{flag}.")
        self.bad.append(f"{place}: {cause}.")


@dataclass
class Source:
    name: str
    request: Request
    schema: pa.Schema
    parts: Iterable[Part]
    fraction: Callable[[], float | None]
    unit: str = "line"  # what a part's numbers count
    text_columns: tuple[str, ...] = ()  # set by a format that has no header, otherwise chosen
    has_header: bool = False  # whether the file itself names its columns
    codec: Callable[[], str] | None = None  # Parquet's; ask only once rows have been read
    int96: bool = False

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def batches(self) -> Iterator[pa.RecordBatch]:
        """One pass over the rows. A batch is over `batch_bytes` only if it is a single row."""
        batches = (part.batch for part in self.parts)
        return bounded(batches, self.schema, self.request.batch_bytes, self.request.batch_rows)

    def texts(self, batch: pa.RecordBatch) -> pa.LargeStringArray:
        """`join_text` of one of these batches, without repeating the check that reading has made."""
        return join_text(batch, self.text_columns, checked=self.request.options.encoding_errors == "strict")


def string_schema(names: Iterable[str]) -> pa.Schema:
    return pa.schema([(name, pa.string()) for name in names])


def check_width(place: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{place}: more columns than the limit of {MAX_COLUMNS}. Keep those that you need.")


def fold(name: str) -> str:
    return unicodedata.normalize("NFKC", name).replace("\ufeff", "").strip().casefold()


def find_column(names: Sequence[str], wanted: str) -> str | None:
    """The column of that name; failing that, the first that differs only in case, width or spaces."""
    return wanted if wanted in names else next((name for name in names if fold(name) == fold(wanted)), None)


def find_text_columns(names: Sequence[str], wanted: Sequence[str], trained: Sequence[str]) -> tuple[str, ...]:
    for choice in [wanted] if wanted else [trained, *([name] for name in TEXT_NAMES)]:
        found = tuple(column for name in choice if (column := find_column(names, name)) is not None)
        if found and len(found) == len(choice):
            return found
    return ()


def choose_text_columns(
    schema: pa.Schema, wanted: Sequence[str], trained: Sequence[str], where: str = "The input"
) -> tuple[str, ...]:
    """Those asked for; else those that the model was trained on, if all are there; else a usual name."""
    chosen = find_text_columns(schema.names, wanted, trained)
    if not chosen:
        absent = [repr(name) for name in wanted if find_column(schema.names, name) is None]
        raise missing_column(
            where, f"column {absent[0]}" if absent else "text column", schema, "--text-column"
        )
    for name in chosen:
        if alike := [other for other in schema.names if other != name and fold(other) == fold(name)]:
            log.warning("%s has both %r and %r. Repeat --text-column to read both.", where, name, alike[0])
    return chosen


def missing_column(where: str, what: str, schema: pa.Schema, flag: str) -> InputError:
    shown = [repr(name[:30]) for name in schema.names[:30]] + ["..."] * (len(schema) > 30)
    prose = any(len(name) > 10 and not name.isascii() for name in schema.names)
    remedy = f"Name one with {flag}" + ", or add a header row if those are data" * prose
    return InputError(f"{where} has no {what}. Its columns are {', '.join(shown)}. {remedy}.")


def column_text(batch: pa.RecordBatch, name: str) -> pa.LargeStringArray:
    at = batch.schema.names.index(name)
    return as_text(batch.schema.field(at), batch.column(at))


def is_valid(texts: pa.LargeStringArray) -> bool:
    """Valid as a whole, with no row starting inside a character: faster than checking row by row."""
    data, starts = contents(texts), offsets(texts)
    firsts = np.frombuffer(data, np.uint8)[starts[starts < len(data)]]
    return is_utf8(data) and not np.any(firsts & 0xC0 == 0x80)


def join_text(batch: pa.RecordBatch, columns: Sequence[str], *, checked: bool = False) -> pa.LargeStringArray:
    """The columns' text, joined by a space. Null counts as blank, and damaged bytes become U+FFFD."""
    texts = [column_text(batch, name) for name in columns]
    joined = texts[0]
    if len(texts) > 1:
        import pyarrow.compute as pc

        joined = pc.binary_join_element_wise(*texts, text_scalar(" "))
    if checked or is_valid(joined):
        return joined
    rows = joined.view(pa.large_binary()).to_pylist()
    return widened(from_strings([row.decode(errors="replace") for row in rows]))
