"""Tables of text cells."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TypeVar

import numpy as np
import pyarrow as pa

from cnewscls.formats.arrays import from_bytes
from cnewscls.formats.source import (
    Part,
    Request,
    Source,
    check_width,
    empty_source,
    find_text_columns,
    is_review_sheet,
    string_schema,
)
from cnewscls.formats.streams import MAX_LINE_BYTES, Text

log = logging.getLogger(__name__)

HEADER_ROWS = 30  # how far down the header may be
LONE_CR = "\udcff"  # stands for a CR that ends no line, which the csv module would take for a line's end

Row = tuple[int, list[str]]  # its number in the file, and its cells
T = TypeVar("T")
# How far an open quote is followed over lines. The csv module holds four bytes a character.
MAX_QUOTED_CHARS = 128 << 20
_DELIMITERS = {"csv": ",;\t", "tsv": "\t,;"}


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


def read(text: Text, request: Request, format: str) -> Source:
    samples = {delimiter: _sample(text, delimiter) for delimiter in _DELIMITERS[format]}
    headers = {delimiter: _header(rows, request) for delimiter, rows in samples.items()}
    delimiter = max(headers, key=lambda one: (headers[one][0], filled(headers[one][1])))
    header = headers[delimiter][1]
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:] if name)

    def reject(number: int) -> None:
        request.reject(f"{text.name}, line {number}", "a quote is opened and not closed")

    rows = _Splitter(text.lines(), delimiter, len(header), spaced).rows(reject)
    return read_table(text.name, rows, request, text.stream.fraction, "line")


def has_header(text: Text, request: Request, delimiter: str) -> bool:
    return _header(_sample(text, delimiter), request)[0]


def starts_with_header(text: Text, request: Request, delimiter: str) -> bool:
    """For a file whose name does not say that it is a table: several short names, one the text's."""
    named, header = _header(_sample(text, delimiter)[:1], request)
    others = {cell.strip() for cell in header}.isdisjoint(request.labels)
    return named and others and len(header) > 1 and all(len(cell) <= 40 for cell in header)


def _sample(text: Text, delimiter: str) -> list[list[str]]:
    lines = enumerate(text.head.split("\n", 1000)[:1000])
    rows = _Splitter(lines, delimiter, 0, spaced=False).rows(lambda number: None)
    return [cells for _, cells in islice(rows, HEADER_ROWS)]


def _header(rows: list[list[str]], request: Request) -> tuple[bool, list[str]]:
    at = find_header([[cell.strip(' "') for cell in cells] for cells in rows], request)
    return at is not None, rows[likely_header(rows) if at is None else at] if rows else []


class _Splitter:
    """A quote quotes only where it is closed as spreadsheets close it. Elsewhere it is part of the text,
    as in the TSV that scripts write, where a headline may well start with one."""

    def __init__(self, lines: Iterable[tuple[int, str]], delimiter: str, width: int, spaced: bool) -> None:
        self.lines, self.delimiter, self.width, self.spaced = iter(lines), delimiter, width, spaced
        self.again: list[tuple[int, str]] = []  # read ahead and given back, the next one last
        self.taken: list[tuple[int, str]] = []
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))

    def rows(self, reject: Callable[[int], None]) -> Iterator[Row]:
        opening = re.compile(f'(?:^|{self.delimiter}){" *" * self.spaced}"')
        while entry := self._next():
            number, line = entry
            if not line.strip():
                continue
            if '"' in line and opening.search(line):
                if cells := self._quoted(entry):
                    yield number, cells
                    continue
                if self.delimiter != "\t" and line.count('"') % 2:
                    reject(number)
                    continue
            yield number, self._unquoted(line.rstrip("\r"))

    def _next(self) -> tuple[int, str] | None:
        return self.again.pop() if self.again else next(self.lines, None)

    def _unquoted(self, line: str) -> list[str]:
        if self.width == 1:
            return [line]
        cells = line.split(self.delimiter)
        return [cell.lstrip(" ") for cell in cells] if self.spaced else cells

    def _quoted(self, first: tuple[int, str]) -> list[str] | None:
        self.taken = [first]
        reader = csv.reader(
            self._following(), delimiter=self.delimiter, strict=True, skipinitialspace=self.spaced
        )
        try:
            cells = next(reader)
        except csv.Error:
            cells = None
        if cells is None or self._merges_rows():
            self.again.extend(reversed(self.taken[1:]))
            return None
        return cells

    def _following(self) -> Iterator[str]:
        size = 0
        while True:
            line = self.taken[-1][1]
            body = line.rstrip("\r")
            yield body.replace("\r", LONE_CR) + line[len(body) :] + "\n"
            size += len(line) + 100  # each line that is held costs that much
            if size > MAX_QUOTED_CHARS or not (entry := self._next()):
                return
            self.taken.append(entry)

    def _merges_rows(self) -> bool:
        """Two stray quotes in a TSV can look like one quoted field, but then each line is a whole row."""
        if self.delimiter != "\t" or self.width < 2 or len(self.taken) < 2:
            return False
        return all(line.count("\t") == self.width - 1 for _, line in self.taken if line.strip())
