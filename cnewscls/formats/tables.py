"""Rows of cells, from CSV, TSV or a sheet: finding the header, and making batches of strings."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TypeVar

import numpy as np
import pyarrow as pa

from cnewscls.formats.arrays import from_bytes
from cnewscls.formats.columns import check_width, find_text_columns, is_review_sheet, string_schema
from cnewscls.formats.source import Part, Request, Source, empty_source

log = logging.getLogger(__name__)

HEADER_ROWS = 30  # how far down the header may be
LONE_CR = "\udcff"  # stands for a CR that ends no line, which the csv module would take for a line's end

Row = tuple[int, list[str]]  # its number in the file, and its cells
T = TypeVar("T")


def filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def find_header(rows: Sequence[list[str]], request: Request) -> int | None:
    """The first row that names the text column. Only narrower rows, such as a title, may be above it."""
    widest = 0
    for at, cells in enumerate(rows):
        names = [cell[:200] for cell in cells]
        named = find_text_columns(names, request.options.text_columns, request.trained_columns)
        if widest < max(filled(cells), 2) and (named or (request.needs_labels and is_review_sheet(names))):
            return at
        widest = max(widest, filled(cells))
    return None


def likely_header(rows: Sequence[list[str]]) -> int:
    """The row whose cells to list when no text column is found."""
    return next((at for at, cells in enumerate(rows) if filled(cells) > 1), 0)


def read_table(
    name: str, rows: Iterator[Row], request: Request, fraction: Callable[[], float | None], unit: str
) -> Source:
    top = list(islice(rows, HEADER_ROWS))
    if not any(filled(cells) for _, cells in top):
        return empty_source(name, request)
    found = find_header([cells for _, cells in top], request)
    at = likely_header([cells for _, cells in top]) if found is None else found
    number, header = top[at]
    check_width(f"{name}, {unit} {number}", len(header))
    if found:
        log.info("%s: the header is in %s %d; what is above it is left out.", name, unit, number)
    # Unnamed, empty columns at the right come from a separator that ends each line.
    width = max(
        column + 1 for _, cells in top[at:] for column, cell in enumerate(cells[: len(header)]) if cell
    )
    source = Source(name, request, string_schema(_unique(header[:width])), (), fraction, unit)
    source.parts = _parts(source, _fitting(source, chain(top[at + 1 :], rows)))
    return source


def grouped(rows: Iterable[tuple[int, T, int]], request: Request) -> Iterator[tuple[np.ndarray, list[T]]]:
    """Rows, given with their numbers and sizes in characters, gathered into parts of a batch."""
    numbers, group, total = [], [], 0
    for number, row, size in rows:
        numbers.append(number)
        group.append(row)
        total += size
        if total >= request.batch_bytes // 12 or len(group) >= request.batch_rows:
            yield np.array(numbers), group
            numbers, group, total = [], [], 0
    if group:
        yield np.array(numbers), group


def _unique(header: list[str]) -> Iterator[str]:
    seen = Counter[str]()
    for cell in header:
        name = cell = cell.replace(LONE_CR, "\r")
        while seen[name]:
            name = f"{cell}.{seen[cell]}"
            seen[cell] += seen[name] > 0
        seen[name] += 1
        yield name


def _fitting(source: Source, rows: Iterable[Row]) -> Iterator[tuple[int, list[str], int]]:
    width = len(source.schema)
    for number, cells in rows:
        if width > 1 and not any(map(str.strip, cells)):
            continue
        if len(cells) == width or (len(cells) > width and not filled(cells[width:])):
            yield number, cells[:width], sum(map(len, cells)) + width
        else:
            cause = f"the header has {width} fields and this row {len(cells)} (are quotes missing?)"
            source.request.reject(source.place(number), cause)


def _parts(source: Source, rows: Iterable[tuple[int, list[str], int]]) -> Iterator[Part]:
    for numbers, group in grouped(rows, source.request):
        columns = [_column(cells) for cells in zip(*group, strict=True)]
        yield Part(pa.RecordBatch.from_arrays(columns, schema=source.schema), numbers)


def _column(cells: Sequence[str]) -> pa.StringArray:
    return from_bytes([cell.replace(LONE_CR, "\r").encode() for cell in cells])
