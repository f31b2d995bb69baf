"""Labels as tools store them, turned into names: lists, joined strings, numbers and levels."""

import ast
import json
import logging
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError
from cnewscls.formats.source import Part, Source, join_text
from cnewscls.formats.streams import Stream, Text
from cnewscls.settings.labels import LabelOptions
from cnewscls.settings.reading import ReadOptions

log = logging.getLogger(__name__)

MAX_LABEL_CHARS = 100
MAX_CELL_CHARS = 100_000  # a longer cell is not searched for labels
CLASS_FILE = "class.txt"
UNDECLARED = "is not one of --labels"
FASTTEXT_PREFIX = "__label__"
_FORMULA_ERROR = re.compile(r"#(N/A|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC)!|NAME\?)|Err:\d+")
_NESTED = re.compile(r"""\s*(\[\s*(["'\]{[]|-?\d+(\.\d+)?\s*[],]|null).*|\{\s*["'].*\})\s*""", re.DOTALL)
_JOINER = re.compile(r"[|,，#;；、]")


@dataclass(frozen=True)
class LabelRules:
    multi_label: bool = False
    label_separator: str = "|"
    level_separator: str | None = None
    sublabel_column: str | None = None
    declared: Mapping[str, str] = field(default_factory=dict)  # from each accepted spelling to its label

    @classmethod
    def of(cls, options: LabelOptions, declared: Mapping[str, str] | None = None) -> Self:
        several, between = options.multi_label, options.label_separator
        return cls(several, between, options.levels, options.sublabel_column, declared or {})


class _Judged(NamedTuple):
    names: list[str]
    cause: str | None = None  # why a row with these labels is a bad row
    remedy: str = "Fix the row"


def tidy_label(label: str) -> str:
    """A spreadsheet's 3.0 is the label 3. A BOM lies inside files that were joined end to end."""
    label = label.replace("\ufeff", "").strip().strip('"').removeprefix(FASTTEXT_PREFIX)
    return "" if label == "\\N" else re.sub(r"^(-?\d+)\.0+$", r"\1", label)


def read_class_list(stream: Stream | None, options: ReadOptions) -> dict[str, str]:
    """Each class's name by its number, from `--class-list` or from a class.txt beside the input."""
    with ExitStack() as stack:
        found = (
            Stream(options.class_list, stack) if options.class_list else stream and stream.beside(CLASS_FILE)
        )
        if not found:
            return {}
        names = list(filter(None, (line.strip() for _, line in Text(found, ReadOptions()).lines())))
    log.info("Numbered labels are named by %s.", found.name)
    for form in (r"(?P<number>\d+)[\s,:=]+(?P<name>\D.*)", r"(?P<name>.*[^\s,:=])[\t,:=] *(?P<number>\d+)"):
        pairs = [pair for name in names if (pair := re.fullmatch(form, name[: 2 * MAX_LABEL_CHARS]))]
        if len({pair["number"] for pair in pairs}) == len(names):
            return {pair["number"]: pair["name"] for pair in pairs}
    return {str(number): name for number, name in enumerate(names)}


class LabelColumn:
    """One file's labels. Each distinct value is tidied and judged once a batch."""

    def __init__(self, source: Source, columns: list[str], rules: LabelRules, kept: Counter[str]) -> None:
        """`columns` are the label's and perhaps the sublabel's. `kept` counts the good rows of each label."""
        self.source, self.columns, self.rules, self.kept = source, columns, rules, kept
        self.classes: dict[str, str] | None = None
        self.accepted = {*source.request.labels, *rules.declared, *rules.declared.values()}
        self.seen = self.accepted | set(kept)

    def cells(self, part: Part) -> list[pa.LargeStringArray]:
        return [join_text(part.batch, [name]) for name in self.columns]

    def read(
        self, part: Part, cells: list[pa.LargeStringArray], wanted: np.ndarray
    ) -> tuple[pa.Array, np.ndarray]:
        """Each row's labels, and which of the wanted rows have good ones. The others are rejected."""
        values, codes = _distinct(cells)
        items = [[self._items(cell) for cell in value] for value in values]
        firsts = {item for value in items for item in value[0]}
        self.seen |= firsts
        if self.classes is None and firsts:
            self.classes = self._class_names(firsts)
        self._check_numbering(firsts)
        judged = [self._judged(*value) for value in items]
        faulty = wanted & np.array([one.cause is not None for one in judged])[codes]
        for at in np.flatnonzero(faulty).tolist():
            self._reject(part, at, judged[codes[at]])
        good = wanted & ~faulty
        for one, rows in zip(judged, np.bincount(codes[good], minlength=len(judged)).tolist(), strict=True):
            self.kept.update(dict.fromkeys(one.names if rows else (), rows))
        return self._array([one.names for one in judged]).take(codes), good

    def _items(self, cell: str) -> list[str]:
        """The labels in one cell, as they are stored."""
        if len(cell) > MAX_CELL_CHARS:
            return [cell]
        if _NESTED.fullmatch(cell) and cell not in self.accepted:
            items = _listed(cell)
        elif self.rules.multi_label:
            items = re.split(f"{re.escape(self.rules.label_separator)}|(?={FASTTEXT_PREFIX})", cell)
        else:
            items = cell.split(FASTTEXT_PREFIX)
        return list(filter(None, map(tidy_label, items)))

    def _class_names(self, labels: set[str]) -> dict[str, str]:
        """Names that were only found are for numbered labels, unless the model's are numbers too."""
        source = self.source
        options = source.request.options
        numbered = 2 * sum(label.lstrip("-").isdigit() for label in labels) >= len(labels)
        if options.class_list:
            return read_class_list(None, options)
        if not numbered or labels & self.accepted:
            return {}
        return _stored_names(source.schema, self.columns[0]) or read_class_list(source.stream, options)

    def _check_numbering(self, labels: set[str]) -> None:
        """Skipping the last class's rows would leave every other row with its neighbour's name."""
        classes = self.classes or {}
        last = str(len(classes))
        if "0" in classes and "0" not in self.seen and last in labels - classes.keys() - self.accepted:
            raise InputError(
                f"{self.source.name}: the labels run from 1 to {last}, but the class list counts from 0. "
                f"Put each name's number before it in the list, as in `1 {classes['0']}`."
            )

    def _judged(self, items: list[str], sublabels: list[str] | None = None) -> _Judged:
        rules = self.rules
        if self.classes and items == ["-1"] and "-1" not in self.classes:
            return _Judged([], "the row has no label (-1)")
        if len(items) > 2 and set(items) <= {"0", "1"}:
            return _Judged([], "the label is a list of 0 and 1 flags", "Store the labels' names")
        for item in items + (sublabels or []):
            if fault := self._fault(item, numbered=item in items):
                return fault
        names = [item if item in rules.declared else (self.classes or {}).get(item, item) for item in items]
        if sublabels:
            if len(names) not in (1, len(sublabels)):
                return _Judged([], f"the row has {len(names)} labels for its {len(sublabels)} sublabels")
            pairs = zip(names if len(names) > 1 else names * len(sublabels), sublabels, strict=True)
            names = [(rules.level_separator or "-").join(pair) for pair in pairs]
        if between := rules.level_separator:
            names = [between.join(filter(None, map(str.strip, name.split(between, 1)))) for name in names]
        names = list(dict.fromkeys(rules.declared.get(name, name) for name in names if name))
        if len(names) != 1 and not rules.multi_label:
            if not names:
                return _Judged([], "the label is empty")
            return _Judged(names, "the row has several labels", "Train with --multi-label, fix the row")
        if rules.declared and (others := [name for name in names if name not in rules.declared.values()]):
            return _Judged(names, f"the label {others[0]!r} {UNDECLARED}")
        return _Judged(names)

    def _fault(self, item: str, numbered: bool) -> _Judged | None:
        if item in self.accepted and not self.classes:
            return None
        if item.startswith("{") and _NESTED.fullmatch(item):
            path = f"--label-column {self.columns[0]}.NAME"
            return _Judged([], "the label is an object with fields", f"Name one with {path}")
        if _FORMULA_ERROR.fullmatch(item):
            return _Judged(
                [], f"the label is a formula's error value, {item}", "Type the label into the cell"
            )
        if joiner := joiner_of(item, self.seen, self.rules):
            flags = f"--multi-label --label-separator '{joiner}'"
            cause = f"the row has several labels, {item[:60]!r}"
            return _Judged(item.split(joiner), cause, f"Train with {flags}, fix the row")
        if len(item) > MAX_LABEL_CHARS:
            limit = f"{MAX_LABEL_CHARS} characters"
            return _Judged([], f"the label {item[:20]!r}... is longer than the limit of {limit}")
        classes = self.classes
        if (
            numbered
            and classes
            and not (item in classes or item in classes.values() or item in self.rules.declared)
        ):
            numbers = sorted(map(int, classes))
            return _Judged(
                [item], f"the label {item!r} is not in the class list ({numbers[0]} to {numbers[-1]})"
            )
        return None

    def _reject(self, part: Part, at: int, judged: _Judged) -> None:
        source, cause = self.source, str(judged.cause)
        if not source.has_header and not part.batch[self.columns[0]][at].is_valid:
            cause = "no label was found (not label<TAB>text? See --separator and --format)"
        source.request.reject(source.place(part.numbers[at]), cause, judged.remedy, judged.names)

    def _array(self, rows: list[list[str]]) -> pa.Array:
        if self.rules.multi_label:
            return pa.array(rows, pa.list_(pa.string()))
        return pa.array([names[0] if names else "" for names in rows], pa.string())


def joiner_of(label: str, others: set[str], rules: LabelRules) -> str | None:
    """The mark that joins other labels into this one. A comma alone shows nothing, as a name may hold one."""
    found = _JOINER.search(label)
    if not found or found[0] == rules.level_separator:
        return None
    return found[0] if all(part.strip() in others for part in label.split(found[0])) else None


def _distinct(cells: list[pa.LargeStringArray]) -> tuple[list[tuple[str, ...]], np.ndarray]:
    """The different rows of one or two columns, and each row's place among them."""
    encoded = [column.dictionary_encode() for column in cells]
    values = [column.dictionary.to_pylist() for column in encoded]
    shape = tuple(map(len, values))
    keys = np.ravel_multi_index([column.indices.to_numpy() for column in encoded], shape)
    used, codes = np.unique(keys, return_inverse=True)
    columns = [
        [column[at] for at in places]
        for column, places in zip(values, np.unravel_index(used, shape), strict=True)
    ]
    return list(zip(*columns, strict=True)), codes


def _listed(cell: str) -> list[str]:
    """The items of a list, written as JSON or, by pandas in a CSV file, as Python."""
    value: Any = cell
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(cell.strip().replace("' '", "', '"))  # numpy writes no commas
            break
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    if isinstance(value, dict):
        value = value.get("choices")  # as Label Studio's short exports hold several
    return [str(item) for item in value if item is not None] if isinstance(value, list) else [cell]


def _stored_names(schema: pa.Schema, column: str) -> dict[str, str]:
    """The names that Hugging Face's `datasets` keeps in the schema, for a column of numbers or of lists."""
    try:
        feature = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return {str(number): str(name) for number, name in enumerate(feature["names"])}
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}
