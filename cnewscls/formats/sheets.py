"""Review sheets: writing one for an editor, and recognising its texts when it comes back."""

import re
from collections.abc import Sequence

import xxhash

from cnewscls.formats.source import find_column

UNSURE_COLUMN = "unsure_rank"  # only a sheet of the least confident rows has it
CELL_UNITS = 32_000  # Excel's cell holds 32,767 UTF-16 code units; the rest is room for the marker

_MARKER = re.compile(r" ?… ?\[cut ([0-9a-f]{16})\]\s*\Z")
# Spreadsheets change line ends, trim spaces, and drop the characters that XML cannot hold.
_UNSTABLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f\ufeff\ufffe\uffff]+")
_XML_ESCAPE = re.compile(r"_(?=x[0-9a-fA-F]{4}_)")  # a workbook reads `_x0041_` as `A`


def text_key(text: str) -> int:
    """An unsigned 64-bit key, the same for a raw text and for its cell, even after a cut or a new save."""
    if marker := _MARKER.search(text[-64:]):
        return int(marker[1], 16)
    # A CSV sheet has an apostrophe before a text that starts like a formula.
    return xxhash.xxh3_64_intdigest(_UNSTABLE.sub("", text).lstrip("'").encode(errors="surrogatepass"))


def without_cut_marker(text: str) -> str:
    """A cell's text without the marker that says that it was cut."""
    return text[:-64] + _MARKER.sub("", text[-64:])


def fit_cell(text: str) -> str:
    """The text or, if it is too long for a cell, its start and a marker that holds the whole text's key."""
    kept = text[:CELL_UNITS].encode("utf-16-le")[: 2 * CELL_UNITS].decode("utf-16-le", "ignore")
    while (excess := len(_escaped(kept)) - CELL_UNITS) > 0:
        kept = kept[: -(excess // 2 + 1)]
    return text if len(kept) == len(text) else f"{kept} … [cut {text_key(text):016x}]"


def is_random_sample(column_names: Sequence[str]) -> bool:
    """Whether a sheet with these columns was drawn at random, and not with `review --unsure`."""
    return find_column(column_names, UNSURE_COLUMN) is None


def _escaped(text: str) -> str:
    return _XML_ESCAPE.sub("_x005F_", text)
