"""Excel workbooks. Cells are read as text. The library holds a whole sheet in memory."""

import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any

from cnewscls.errors import InputError
from cnewscls.formats.source import Request, Source
from cnewscls.formats.streams import Stream
from cnewscls.formats.tables import HEADER_ROWS, Row, find_header, read_table

MAX_UNPACKED_BYTES = 2 << 30


def read(stream: Stream, request: Request) -> Source:
    try:
        import python_calamine as calamine
    except ImportError:
        raise InputError(
            f"{stream.name} is a workbook. Run `pip install python-calamine`, or save it as CSV."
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
    return read_table(f"{stream.name}, sheet {sheet.name!r}", _rows(sheet), request, lambda: None, "row")


def _within_limits(stream: Stream) -> Any:
    file = stream.random_access()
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
    return [cells for _, cells in islice(_rows(sheet), HEADER_ROWS)]


def _rows(sheet: Any) -> Iterator[Row]:
    if sheet.start is None:
        return
    for number, values in enumerate(sheet.iter_rows(), 1):
        cells = [value if isinstance(value, str) else _spelled(value) for value in values[-sheet.width :]]
        if any(map(str.strip, cells)):
            yield number, cells


def _spelled(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e21:
        return str(int(value))
    return str(value)
