"""CSV and TSV. Every column is read as text, so 007, long ids and NA come out as they went in.

pyarrow's reader is not used: it ends a row at a lone CR, lets a stray quote merge rows, and numbers
records instead of lines.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from cnewscls.formats.source import Request, Source
from cnewscls.formats.streams import MAX_LINE_BYTES, Text
from cnewscls.formats.tables import HEADER_ROWS, LONE_CR, Row, filled, find_header, likely_header, read_table

# How far an open quote is followed over lines. The csv module holds four bytes a character.
MAX_QUOTED_CHARS = 128 << 20
_DELIMITERS = {"csv": ",;\t", "tsv": "\t,;"}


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
