"""Excel workbooks. Cells are read as text. The library holds a whole sheet in memory."""

import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any

from cnewscls.errors import InputError
from cnewscls.formats.source import Layout, Request, Source, is_review_sheet
from cnewscls.formats.streams import Stream
from cnewscls.formats.tables import HEADER_ROWS, Row, find_header, read_table

MAX_UNPACKED_BYTES = 2 << 30


def read(stream: Stream, request: Request) -> Source:
    try:
        import python_calamine as calamine
    except ImportError:
        raise InputError(
            f"{stream.name} is a workbook, which needs the extra `excel`. "
            "Run `pip install python-calamine openpyxl`, or save it as CSV."
        ) from None
    try:
        book = calamine.CalamineWorkbook.from_filelike(_within_limits(stream))
        visible = [
            sheet.name for sheet in book.sheets_metadata if sheet.visible == calamine.SheetVisibleEnum.Visible
        ]
        sheet = book.get_sheet_by_name(_choose_sheet(book, visible, stream.name, request))
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{stream.name}: damaged, locked or not a workbook ({error}). Save it again, or pass --format."
        ) from error
    review = request.needs_labels and stream.head.startswith(b"PK") and any(map(is_review_sheet, _top(sheet)))
    rows = _rows(sheet, _error_cells(stream, sheet.name) if review else {})
    layout = Layout("workbook", columns=() if review else request.options.column_names)
    return read_table(f"{stream.name}, sheet {sheet.name!r}", rows, request, layout, lambda: None)


def _within_limits(stream: Stream) -> Any:
    file = stream.buffered()
    if stream.head.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                limit = f"{MAX_UNPACKED_BYTES >> 30} GiB"
                raise InputError(f"{stream.name} unpacks to more than the limit of {limit}. Save it as CSV.")
        file.seek(0)
    return file


def _choose_sheet(book: Any, visible: list[str], name: str, request: Request) -> str:
    """The one asked for, else the only one with a text column."""
    wanted, names = request.options.sheet, book.sheet_names
    if wanted is not None:
        choices = {str(number): sheet for number, sheet in enumerate(names, 1)}
        choices |= {sheet.strip().casefold(): sheet for sheet in names}
        if (key := wanted.strip().casefold()) in choices:
            return choices[key]
        problem = f"has no sheet {wanted!r}"
    elif len(visible) == 1:
        return visible[0]
    else:
        tops = {sheet: _top(book.get_sheet_by_name(sheet)) for sheet in visible}
        used = [sheet for sheet in visible if tops[sheet]] or names[:1]
        found = [sheet for sheet in used if find_header(tops.get(sheet, []), request) is not None]
        if len(found or used) == 1:
            return (found or used)[0]
        problem = (
            "has text on several sheets" if found else "has no sheet with the text column (--text-column)"
        )
    raise InputError(
        f"{name} {problem}. Its sheets are {', '.join(map(repr, names))}. Name one with --sheet."
    )


def _top(sheet: Any) -> list[list[str]]:
    return [cells for _, cells in islice(_rows(sheet, {}), HEADER_ROWS)]


def _error_cells(stream: Stream, name: str) -> dict[int, dict[int, str]]:
    """Values such as #N/A, by row and column. calamine reads them as empty, which means not filled in."""
    try:
        import openpyxl
    except ImportError:
        raise InputError(
            f"{stream.name} is a review sheet, which needs the extra `excel`. Run `pip install openpyxl`."
        ) from None
    found: dict[int, dict[int, str]] = {}
    with warnings.catch_warnings(action="ignore"):  # about the styles and extensions that it would not save
        sheet = openpyxl.load_workbook(stream.buffered(), read_only=True, data_only=True)[name]
        sheet.reset_dimensions()
        for cell in (cell for row in sheet.iter_rows() for cell in row if cell.data_type == "e"):
            found.setdefault(cell.row, {})[cell.column - 1] = str(cell.value)
    return found


def _rows(sheet: Any, errors: dict[int, dict[int, str]]) -> Iterator[Row]:
    if sheet.start is None:
        return
    left = sheet.start[1]
    merged = sorted(sheet.merged_cell_ranges or (), reverse=True)  # from 0; the next to start is last
    above: dict[int, tuple[int, str]] = {}  # for a column, the last row and the value of its merged cell
    for at, values in enumerate(sheet.iter_rows()):
        cells = [value if isinstance(value, str) else _cell_text(value) for value in values[-sheet.width :]]
        while merged and merged[-1][0][0] <= at:
            (_, column), (bottom, right) = merged.pop()
            if column == right and 0 <= column - left < len(cells):  # one merged across is a title
                above[column - left] = bottom, cells[column - left]
        if any(map(str.strip, cells)):
            hidden = {column: value for column, (bottom, value) in above.items() if at <= bottom}
            hidden |= {column - left: value for column, value in errors.get(at + 1, {}).items()}
            yield at + 1, [hidden.get(column, cell) for column, cell in enumerate(cells)] if hidden else cells


def _cell_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e21:
        return str(int(value))
    return str(value)
