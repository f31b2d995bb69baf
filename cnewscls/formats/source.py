"""What every format's reader gives: a schema, its text columns, and batches bounded by bytes and rows."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError, without_secrets
from cnewscls.formats.arrays import bounded
from cnewscls.formats.columns import LABEL_NAMES, choose_text_columns, join_text, string_schema
from cnewscls.formats.streams import Stream
from cnewscls.settings.reading import ReadOptions

__all__ = ["Part", "Request", "Source", "choose_text_columns", "empty_source", "join_text"]

log = logging.getLogger(__name__)

BATCH_BYTES = 2 << 20
BATCH_ROWS = 8192
# Every batch pays for each of its columns, so a very wide table gets this many bytes a column instead.
COLUMN_BYTES = 2048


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
    bad: list[str] = field(default_factory=list)  # a message for each row that was skipped
    bad_labels: Counter[str] = field(default_factory=Counter)  # those rows' labels, where they are known
    counts: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)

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

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def numbered(self) -> Iterator[Part]:
        """One pass over the rows. A batch is over its budget of bytes only if it is a single row."""
        waiting: list[np.ndarray] = []

        def batches() -> Iterator[pa.RecordBatch]:
            for part in self.parts:
                waiting.append(part.numbers)
                yield part.batch

        budget = max(self.request.batch_bytes, COLUMN_BYTES * (len(self.schema) - 32))
        for batch in bounded(batches(), self.schema, budget, self.request.batch_rows):
            numbers = np.concatenate(waiting) if len(waiting) > 1 else waiting[0]
            waiting[:] = [numbers[len(batch) :]]
            yield Part(batch, numbers[: len(batch)])

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The same pass, without the rows' numbers."""
        return (part.batch for part in self.numbered())

    def texts(self, batch: pa.RecordBatch) -> pa.LargeStringArray:
        """`join_text` of one of these batches, without repeating the check that reading has made."""
        return join_text(batch, self.text_columns, checked=self.request.options.encoding_errors == "strict")


def empty_source(name: str, request: Request) -> Source:
    """A file without even a header has no rows, and whichever columns were asked for."""
    texts = request.options.text_columns or ("text",)
    labels = [request.options.label_column or LABEL_NAMES[0]] * request.needs_labels
    return Source(name, request, string_schema([*texts, *labels]), (), lambda: 1.0, text_columns=texts)
