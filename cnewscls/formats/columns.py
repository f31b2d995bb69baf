"""Which columns hold the text and the label, and the text itself."""

import logging
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError
from cnewscls.formats.arrays import contents, from_strings, is_utf8, offsets, text_scalar, widened
from cnewscls.formats.values import as_text

log = logging.getLogger(__name__)

TEXT_NAMES = ("text", "content", "sentence", "正文", "内容")
LABEL_NAMES = ("label", "labels", "category", "class", "标签", "类别", "分类")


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
