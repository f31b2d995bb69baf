"""Tables of text cells: split at a separator, or from a sheet. So 007, long ids and NA stay as they are.

`Splitter` defines what a file's rows are. pyarrow's reader is many times faster, but it ends a row at a
lone CR and lets a stray quote merge rows, so it reads only the blocks that have neither.
"""

import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError
from cnewscls.formats.arrays import arrow_file, from_bytes, from_numpy, offsets
from cnewscls.formats.source import (
    NULL,
    Layout,
    Part,
    Request,
    Source,
    check_width,
    empty_source,
    find_label_column,
    find_text_columns,
    fold,
    grouped,
    is_review_sheet,
    string_schema,
)
from cnewscls.formats.streams import BLOCK_BYTES, Block, Text

log = logging.getLogger(__name__)

HEADER_ROWS = 30  # how far down the header may be
MAX_ROW_CHARS = 128 << 20  # how far a row is followed over lines
LINE_CHARS = 100  # what holding one more line costs
SAMPLE_WIDTH = 32  # stands for the number of columns, until that is known

# An escaped character is hidden from the splitting as a lone surrogate, which valid text never holds.
_HIDDEN = 0xDC00
_HIDDEN_CHARACTER = re.compile("[\udc00-\udc7f]")
_ESCAPES = {"spark": re.compile(r'\\([\\"])'), "mysql": re.compile(r"\\([^N])")}
_ESCAPED = dict(zip("0bfnrtvZ", "\0\b\f\n\r\t\v\x1a", strict=True))
_INSIDE_QUOTES = re.compile(r'[^"]*(?:""[^"]*)*')
_SPACES = re.compile(" *")
_STARTS_SPACE = np.isin(np.arange(256), [*range(0x21), 0xC2, 0xE1, 0xE2, 0xE3])  # by its first byte

Line = tuple[int, str]  # its number in the file, and its text without the line feed
Row = tuple[int, list[str]]  # its number in the file, and its cells


def read(text: Text, request: Request, layout: Layout) -> Source:
    def reject(number: int, cause: str) -> None:
        place = f"{text.name}, line {number}"
        if cause == "escaped quote":
            raise InputError(f'{place}: a quote is written \\", as Spark does. Pass --dialect spark.')
        if cause == "escaped separator":
            raise InputError(
                f"{place}: a backslash escapes a separator or a line break, as in a database's dump. "
                "Pass --dialect mysql."
            )
        if cause == "open quote":
            request.reject(place, "a quote is opened and not closed")

    splitter = Splitter(text.blocks(max(BLOCK_BYTES, request.budget(layout.width) // 8)), layout, reject)

    def later_parts(source: Source) -> Iterator[Part]:
        while block := splitter.next_block():
            if quick := _read_with_pyarrow(block, layout, source.schema):
                part, splitter.unread = quick
                yield part
            else:
                yield from _parts(source, splitter.rows_of(block), layout)

    return read_table(text.name, splitter.rows(), request, layout, text.stream.fraction, later_parts)


def read_table(
    name: str,
    rows: Iterator[Row],
    request: Request,
    layout: Layout,
    fraction: Callable[[], float | None],
    later_parts: Callable[[Source], Iterable[Part]] | None = None,
) -> Source:
    """`later_parts` may read what follows the first rows in a faster way."""
    unit = "row" if layout.format == "workbook" else "line"
    top = list(islice(rows, HEADER_ROWS))
    if not any(filled(cells) for _, cells in top) and not layout.columns:
        return empty_source(name, request)
    names, top = (list(layout.columns), top) if layout.columns else _take_header(name, unit, top, request)
    source = Source(name, request, string_schema(_unique(names)), (), fraction, unit)
    later = later_parts(source) if later_parts else _parts(source, rows, layout)
    source.parts = _without_headers(source, names, chain(_parts(source, top, layout), later))
    return source


def filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def find_header(rows: Sequence[list[str]], request: Request) -> int | None:
    """The first row that names the text column. Only narrower rows, such as a title, may be above it."""
    widest = 0
    for at, cells in enumerate(rows[:HEADER_ROWS]):
        if widest < max(filled(cells), 2):
            names = [cell[:200] for cell in cells]
            named = find_text_columns(names, request.options.text_columns, request.trained_columns)
            if named or (request.needs_labels and is_review_sheet(names)):
                return at
        widest = max(widest, filled(cells))
    return None


def likely_header(rows: Sequence[list[str]]) -> int:
    """The row whose cells to list when no text column is found."""
    return next((at for at, cells in enumerate(rows[:HEADER_ROWS]) if filled(cells) > 1), 0)


class Splitter:
    """Lines to rows.

    A quote quotes only where it is closed as spreadsheets close it. Elsewhere it is part of the text, as in
    the TSV that scripts write, where a headline may well start with one. `report` hears of each row that
    has a "stray quote", an "open quote", an "escaped quote" or an "escaped separator".
    """

    def __init__(self, blocks: Iterable[Block], layout: Layout, report: Callable[[int, str], None]) -> None:
        self.layout, self.report = layout, report
        self.unread: Block | None = None  # the start of a row, which the next block completes
        self._blocks = iter(blocks)
        self._waiting: deque[Line] = deque()
        self._taken: list[Line] = []  # the lines of the row that is being split
        self._size = 0  # and their characters
        self._escape = _ESCAPES.get(layout.dialect)
        self._opening = re.compile(f'(?:^|{re.escape(layout.separator)}){" *" * layout.spaced}"')

    def rows(self) -> Iterator[Row]:
        while self._waiting or self._refill():
            if row := self._row():
                yield row

    def next_block(self) -> Block | None:
        """Text that starts a row, and that no row has been made of."""
        if self._waiting:
            lines, self._waiting = self._waiting, deque()
            return Block("".join(f"{line}\n" for _, line in lines).encode(), lines[0][0])
        start, block, self.unread = self.unread, next(self._blocks, None), None
        return Block(start.data + block.data, start.first_line) if start and block else start or block

    def rows_of(self, block: Block) -> Iterator[Row]:
        """The rows that start in this block."""
        self._waiting = deque(block.lines())
        last = self._waiting[-1][0]
        while self._waiting and self._waiting[0][0] <= last:
            if row := self._row():
                yield row

    def _refill(self) -> bool:
        if block := next(self._blocks, None):
            self._waiting.extend(block.lines())
        return bool(block)

    def _row(self) -> Row | None:
        self._taken, self._size = [], 0
        number, layout = self._waiting[0][0], self.layout
        line = self._take() or ""
        if not line.strip():
            return None
        first = len(self._taken)
        if layout.quoted and '"' in line and self._opening.search(line):
            cells = self._quoted(line)
            cells = None if self._merges_rows() else cells
            if len(cells or ()) != layout.width and self._spark_can_read(line):
                self.report(number, "escaped quote")
            if cells is not None:
                return number, cells
            self._waiting.extendleft(reversed(self._taken[first:]))
            if layout.separator in (",", ";") and line.count('"') % 2:
                self.report(number, "open quote")
                return None
            self.report(number, "stray quote")
        cells = self._unquoted(line.rstrip("\r"))
        if "\\" in line and layout.dialect != "mysql" and self._continues(cells):
            self.report(number, "escaped separator")
        return number, cells

    def _take(self) -> str | None:
        """The next line with its escapes hidden. In a dump, a backslash at its end joins the one after."""
        pieces: list[str] = []
        while self._size <= MAX_ROW_CHARS and (self._waiting or self._refill()):
            self._taken.append(self._waiting.popleft())
            line = self._taken[-1][1]
            self._size += len(line) + LINE_CHARS
            if not self._escape or "\\" not in line:
                return "".join([*pieces, line]) if pieces else line
            body = line.removesuffix("\r")
            hidden = self._escape.sub(_hidden, body)
            if self.layout.dialect != "mysql" or not hidden.endswith("\\"):
                return "".join([*pieces, hidden, line[len(body) :]])
            pieces += [hidden[:-1], chr(_HIDDEN + ord("\n"))]
        return "".join(pieces) if pieces else None

    def _unquoted(self, line: str) -> list[str]:
        layout = self.layout
        if layout.width == 1:
            cells = [line]
        else:  # prose holds spaces, so at a space the last column takes the rest
            cells = line.split(layout.separator, layout.width - 1 if layout.separator == " " else -1)
        cells = [cell.lstrip(" ") for cell in cells] if layout.spaced else cells
        return [self._restored(cell, quoted=False) for cell in cells] if self._escape else cells

    def _quoted(self, line: str) -> list[str] | None:
        """The row's cells, or None if a quote is not closed just before a separator or a line's end."""
        separator, cells, at, end = self.layout.separator, [], 0, len(line.rstrip("\r"))
        while True:
            at = _end_of(_SPACES, line, at) if self.layout.spaced else at
            if not line.startswith('"', at):
                stop = end if (stop := line.find(separator, at, end)) < 0 else stop
                cells.append(self._restored(line[at:stop], quoted=False))
            else:
                pieces, at = [], at + 1
                while (stop := _end_of(_INSIDE_QUOTES, line, at)) == len(line):
                    pieces.append(line[at:])
                    # Past the last column it is no row, and following every such line would be quadratic.
                    following = self._take() if len(cells) < (self.layout.width or SAMPLE_WIDTH) else None
                    if following is None:
                        return None
                    line, at, end = following, 0, len(following.rstrip("\r"))
                cell = "\n".join([*pieces, line[at:stop]]).replace('""', '"')
                cells.append(self._restored(cell, quoted=True))
                stop += 1
            if stop >= end:
                return cells
            if not line.startswith(separator, stop):
                return None
            at = stop + len(separator)

    def _restored(self, cell: str, quoted: bool) -> str:
        if not self._escape:
            return cell
        if self.layout.dialect == "spark" and not quoted:  # it doubles a backslash only within quotes
            cell = cell.replace(chr(_HIDDEN + ord("\\")), "\\\\")
        return _HIDDEN_CHARACTER.sub(lambda found: chr(ord(found[0]) - _HIDDEN), cell)

    def _merges_rows(self) -> bool:
        """Two stray quotes in a TSV can look like one quoted field, but then each line is a whole row."""
        separator, width = self.layout.separator, self.layout.width
        if separator in (",", ";") or width < 2 or len(self._taken) < 2:
            return False
        return all(line.count(separator) == width - 1 for _, line in self._taken if line.strip())

    def _spark_can_read(self, line: str) -> bool:
        if self._escape or r"\"" not in line:
            return False
        block, faults = Block(f"{line}\n".encode(), 1), []
        spark = Splitter([block], replace(self.layout, dialect="spark"), lambda *fault: faults.append(fault))
        return [len(cells) for _, cells in spark.rows()] == [self.layout.width] and not faults

    def _continues(self, cells: list[str]) -> bool:
        """Whether a backslash at a cell's end explains why this line, or the next, is no whole row."""
        width = self.layout.width
        if len(cells) > width > 1:
            return len(cells) - sum(cell.endswith("\\") for cell in cells[:-1]) <= width
        if width < 2 or not cells[-1].endswith("\\") or not (self._waiting or self._refill()):
            return False
        following = self._waiting[0][1].replace(f"\\{self.layout.separator}", "")
        return len(cells) < width or (bool(following.strip()) and self.layout.separator not in following)


def _hidden(escape: re.Match[str]) -> str:
    character = _ESCAPED.get(escape[1], escape[1])
    return chr(_HIDDEN + ord(character)) if character.isascii() else character


def _end_of(pattern: re.Pattern[str], line: str, start: int) -> int:
    return found.end() if (found := pattern.match(line, start)) else start


def _take_header(name: str, unit: str, top: list[Row], request: Request) -> tuple[list[str], list[Row]]:
    found = find_header([cells for _, cells in top], request)
    at = likely_header([cells for _, cells in top]) if found is None else found
    number, header = top[at]
    check_width(f"{name}, {unit} {number}", len(header))
    if found:
        log.info("%s: the header is in %s %d; what is above it is left out.", name, unit, number)
    # Unnamed, empty columns at the right come from a separator that ends each line.
    used = (column + 1 for _, cells in top[at:] for column, cell in enumerate(cells[: len(header)]) if cell)
    return header[: max(used, default=1)], top[at + 1 :]


def _unique(header: list[str]) -> Iterator[str]:
    seen = Counter[str]()
    for cell in header:
        name = cell
        while seen[name]:
            name = f"{cell}.{seen[cell]}"
            seen[cell] += seen[name] > 0
        seen[name] += 1
        yield name


def _parts(source: Source, rows: Iterable[Row], layout: Layout) -> Iterator[Part]:
    null = NULL if layout.has_nulls else None
    for numbers, group in grouped(_fitting(source, rows, layout), source.request, len(source.schema)):
        columns = [
            from_bytes([None if cell == null else cell.encode() for cell in cells])
            for cells in zip(*group, strict=True)
        ]
        yield Part(pa.RecordBatch.from_arrays(columns, schema=source.schema), numbers)


def _fitting(source: Source, rows: Iterable[Row], layout: Layout) -> Iterator[tuple[int, list[str], int]]:
    names, request = source.schema.names, source.request
    width, label = len(names), find_label_column(names, request.options.label_columns)
    for number, cells in rows:
        if width > 1 and not any(map(str.strip, cells)):
            continue
        if len(cells) == width or (len(cells) > width and not filled(cells[width:])):
            yield number, cells[:width], sum(map(len, cells)) + width
            continue
        expected = "--column-names has" if layout.columns else "the header has"
        cause = f"{expected} {width} fields and this row {len(cells)} (are quotes missing?)"
        # The surplus is in the text, so a label at either end is still in its place.
        edges = {names[0]: cells[0].strip(), names[-1]: cells[-1].strip()} if len(cells) > width else {}
        labels = [edges[label]] if label in edges and edges[label].isalpha() else []
        request.reject(source.place(number), cause, labels=labels)


def _without_headers(source: Source, header: list[str], parts: Iterable[Part]) -> Iterator[Part]:
    """Files that were joined end to end have the header again. `classify` keeps even that row."""
    names, size, warned = list(map(fold, header)), len("".join(header).encode()), False
    for part in parts:
        sizes = sum(np.diff(offsets(column)) for column in part.batch.columns)
        is_data = np.ones(len(part.batch), bool)
        # It may come with a byte order mark, which also keeps the first name's quotes from coming off.
        for at in np.flatnonzero((sizes == size) | (sizes == size + 3) | (sizes == size + 5)).tolist():
            if _folded(part.batch.column(0)[at]) not in names:
                continue
            cells, place = (
                [_folded(column[at]) for column in part.batch.columns],
                source.place(part.numbers[at]),
            )
            if cells != names and sorted(cells) == sorted(names):
                raise InputError(f"{place}: the header comes again, in another order. Split the file there.")
            is_data[at] = cells != names
            if cells == names and not warned:
                fate = "left out" if source.request.needs_labels else "labelled like any other row"
                source.request.warn(f"{place}: the header comes again. Each repeated header is {fate}.")
                warned = True
        if source.request.needs_labels and not is_data.all():
            part = Part(part.batch.filter(from_numpy(is_data)), part.numbers[is_data])
        if len(part.batch):
            yield part


def _folded(cell: pa.Scalar) -> str:
    return fold(cell.as_py() or "").strip('"')


def _read_with_pyarrow(block: Block, layout: Layout, schema: pa.Schema) -> tuple[Part, Block | None] | None:
    """The block's whole rows and what is left of it, or None if `Splitter` might find other rows."""
    from pyarrow import csv

    data, separator = block.data, layout.separator.encode()
    if len(data) > 16 * BLOCK_BYTES or layout.spaced or layout.width != len(schema) or separator == b" ":
        return None
    if data.startswith("\ufeff".encode()) or (b"\\" in data and _has_escapes(data, layout)):
        return None
    if len(separator) > 1:
        if b"\x1f" in data:
            return None
        data, separator = data.replace(separator, b"\x1f"), b"\x1f"
    codes = np.frombuffer(data, np.uint8)
    if b"\r" in data and (codes[np.flatnonzero(codes == ord("\r")) + 1] != ord("\n")).any():
        return None
    feeds = np.flatnonzero(codes == ord("\n"))
    quotes = _quotes_of_fields(codes, separator[0]) if layout.quoted and b'"' in data else feeds[:0]
    if quotes is None:
        return None
    ends = np.flatnonzero(np.searchsorted(quotes, feeds) % 2 == 0) if len(quotes) else np.arange(len(feeds))
    if not len(ends) or (len(ends) < len(feeds) and layout.separator not in (",", ";")):
        return None
    size, lines = int(feeds[ends[-1]]) + 1, int(ends[-1]) + 1
    try:
        table = csv.read_csv(
            arrow_file(memoryview(data)[:size]),
            csv.ReadOptions(use_threads=False, block_size=size + 1, column_names=schema.names),
            csv.ParseOptions(
                delimiter=separator.decode(),
                quote_char='"' if len(quotes) else False,
                newlines_in_values=True,
            ),
            csv.ConvertOptions(
                column_types=schema,
                check_utf8=False,
                null_values=[NULL],
                strings_can_be_null=layout.has_nulls,
            ),
        )
    except pa.ArrowInvalid:
        return None
    batches = table.to_batches()
    if len(batches) != 1 or len(table) != len(ends) or _has_blank_row(batches[0]):
        return None
    left = Block(block.data[size:], block.first_line + lines) if size < len(data) else None
    return Part(batches[0], block.first_line + np.concatenate([[0], ends[:-1] + 1])), left


def _has_escapes(data: bytes, layout: Layout) -> bool:
    """Whether a backslash is, or may be, more than text."""
    if layout.dialect in _ESCAPES:
        return data.count(b"\\") > data.count(NULL.encode())
    return re.search(rb"\\(?:[\r\n]|%b)" % re.escape(layout.separator.encode()), data) is not None


def _quotes_of_fields(codes: np.ndarray, separator: int) -> np.ndarray | None:
    """Where the quotes are, if all of them quote; no places if none does; and None if only some do."""
    quotes = np.flatnonzero(codes == ord('"'))
    before, after = codes[quotes - 1], codes[quotes + 1]  # the block ends with a line feed
    opens = (before == separator) | (before == ord("\n"))
    if not opens.any():
        return quotes[:0]
    closes = (after == separator) | (after == ord("\n")) | (after == ord("\r"))
    regular = (opens | (before == ord('"')))[::2].all() and (closes | (after == ord('"')))[1::2].all()
    return quotes if regular else None


def _has_blank_row(batch: pa.RecordBatch) -> bool:
    rows = np.arange(len(batch))
    for column in batch.columns:
        bounds, data = offsets(column), np.frombuffer(column.buffers()[2] or b" ", np.uint8)
        rows = rows[(bounds[rows] == bounds[rows + 1]) | _STARTS_SPACE[data.take(bounds[rows], mode="clip")]]
        if not len(rows):
            return False
    columns = batch.columns
    return any(not any((column[at].as_py() or "").strip() for column in columns) for at in rows.tolist())
