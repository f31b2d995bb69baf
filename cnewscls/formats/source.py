"""What every format's reader gives: a schema, and batches bounded by bytes and rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError
from cnewscls.formats.batching import bounded
from cnewscls.formats.columns import join_text
from cnewscls.settings.reading import ReadOptions

BATCH_BYTES = 2 << 20
BATCH_ROWS = 8192
MAX_COLUMNS = 16384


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
