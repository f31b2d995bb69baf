"""Labelled rows from any format, for training, evaluating and auditing."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cnewscls.errors import InputError, without_secrets
from cnewscls.formats import sampling
from cnewscls.formats.labels import UNDECLARED, LabelColumn, LabelRules, joiner_of
from cnewscls.formats.location import is_many, join
from cnewscls.formats.reader import open_sources
from cnewscls.formats.source import (
    Part,
    Request,
    Source,
    column_names,
    find_column,
    find_label_column,
    is_review_sheet,
    join_text,
    missing_column,
)
from cnewscls.formats.writer import without_formula_guard
from cnewscls.settings.reading import ReadOptions

__all__ = ["LabelRules", "LabelledSource", "read_labelled"]

log = logging.getLogger(__name__)

_VISIBLE = r"[^\s\p{Z}\p{Cc}\x{FEFF}]"
_ONE_LABEL = LabelRules()
_CLASS_ROWS = 3  # a label with fewer rows, all of them bad, is more likely a slip than a class


class LabelledSource:
    """Batches of `text`, `label`, `row`, `keep:<name>` and, from a folder, a glob or a zip, `file`.

    A sheet that has what they need adds `weight`, `by_llm` and `chosen`, which `sampling.py` explains.
    `blank`, `bad`, `unfilled`, `unchecked`, `is_sheet` and `column_names` are complete after the last batch.
    """

    def __init__(self, path: str, sources: Iterator[Source], keep: Sequence[str], rules: LabelRules) -> None:
        first = next(sources)
        self._name, self._keep, self._rules = without_secrets(path), keep, rules
        self._sources, self._request = chain([first], sources), first.request
        self._many = is_many(path) or not first.stream or first.stream.location != path
        self._rows, self._kept = 0, Counter[str]()
        self.is_sheet = is_review_sheet(first.schema.names)
        # A sheet's `text` says nothing about the columns of the feed that it was drawn from.
        self.text_columns = first.text_columns if first.has_header and not self.is_sheet else ()
        self.column_names: list[str] = list(first.schema.names)
        self.bad = first.request.bad
        self.blank = self.unfilled = 0
        self.unchecked = Counter[str]()  # the weight of each suggested class that has no filled row

    def batches(self) -> Iterator[pa.RecordBatch]:
        for source in self._sources:
            self.column_names[:] = dict.fromkeys([*self.column_names, *source.schema.names])
            yield from self._batches(source)
        for message in self.bad:
            log.warning("Skipped %s", message)
        if self.bad or self.blank:
            log.info("Skipped rows: %d bad, %d with blank text.", len(self.bad), self.blank)
        if self.unfilled:
            log.info("Skipped %d rows of the sheet whose label is not filled in.", self.unfilled)
        self._check_outcome()

    def _batches(self, source: Source) -> Iterator[pa.RecordBatch]:
        sheet = is_review_sheet(source.schema.names)
        self.is_sheet |= sheet
        rules = replace(self._rules, sublabel_column=None) if sheet else self._rules
        labels = LabelColumn(source, _label_columns(source, rules, sheet), rules, self._kept)
        kept = {f"keep:{name}": _column(source, name, "its exact name") for name in self._keep}
        weighted = sampling.is_weighted(source)
        for part in _whole(source) if weighted else source.numbered():
            texts, cells = source.texts(part.batch), labels.cells(part)
            if sheet and source.unit == "line":
                texts, cells = without_formula_guard(texts), [without_formula_guard(cells[0])]
            wanted = _visible(texts)
            self.blank += int((~wanted).sum())
            if sheet:
                self.unfilled += int((wanted & ~_visible(cells[0])).sum())
                wanted = wanted & _visible(cells[0])
            names, usable = labels.read(part, cells, wanted)
            self._rows += int(usable.sum())
            columns = {"text": texts, "label": names, "row": part.numbers.astype(np.int64)}
            columns |= {key: join_text(part.batch, [name]).cast(pa.string()) for key, name in kept.items()}
            columns |= sampling.origins(source, part, cells[0])
            if weighted:
                columns["weight"], unchecked = sampling.weights(source, part, usable, rules.label_separator)
                self.unchecked += unchecked
            if self._many:
                columns["file"] = _files(source, part)
            batch = pa.record_batch(columns)
            if usable.any():
                yield batch if usable.all() else batch.filter(usable)

    def _check_outcome(self) -> None:
        """Some faults show only in all the rows together."""
        if self.is_sheet and not self._rows and not self.bad:
            raise InputError(
                f"{self._name}: no row has a label yet. Fill in the `label` column, and save it."
            )
        # Rows of other labels than those of --labels are left out at the user's wish.
        declared = self._rules.declared.values()
        bad = [message for message in self.bad if not message.endswith(f"{UNDECLARED}.")]
        lost = [name for name, rows in self._request.bad_labels.items() if rows >= _CLASS_ROWS]
        if len(bad) > self._rows:
            raise self._too_much_skipped(f"{len(bad):,} of its {len(bad) + self._rows:,} rows", bad[0])
        if lost := [
            name for name in lost if name and name not in self._kept and (not declared or name in declared)
        ]:
            raise self._too_much_skipped(f"every row of the class {lost[0]!r}", self.bad[0])
        if declared:
            return
        labels = set(self._kept)
        for label in sorted(labels - set(self._request.labels)):
            if joiner := joiner_of(label, labels, self._rules):
                self._request.warn(
                    f"{self._name}: the label {label!r} is made of other labels. If its rows have several, "
                    f"train with --multi-label --label-separator '{joiner}'."
                )
                break

    def _too_much_skipped(self, what: str, first: str) -> InputError:
        return InputError(
            f"{self._name}: --skip-bad-rows would leave out {what}. The first bad row is {first} "
            "Fix the rows, or choose the classes with `train --labels`."
        )


@contextmanager
def read_labelled(
    path: str,
    options: ReadOptions,
    *,
    labels: Sequence[str] = (),
    trained_columns: Sequence[str] = (),
    keep: Sequence[str] = (),
    rules: LabelRules = _ONE_LABEL,
) -> Iterator[LabelledSource]:
    """A file; or a folder, glob or zip that holds labelled files, or one folder a class."""
    request = Request(options, labels, trained_columns, needs_labels=True)
    with closing(open_sources(path, request)) as sources:
        yield LabelledSource(path, sources, keep, rules)


def _whole(source: Source) -> list[Part]:
    """All the rows as one part, if there are any."""
    parts = [part for part in source.numbered() if len(part.batch)]
    batches, numbers = [part.batch for part in parts], [part.numbers for part in parts]
    return [Part(pa.concat_batches(batches), np.concatenate(numbers))] if parts else []


def _visible(texts: pa.LargeStringArray) -> np.ndarray:
    return pc.match_substring_regex(texts, _VISIBLE).to_numpy(zero_copy_only=False)


def _files(source: Source, part: Part) -> pa.StringArray:
    if source.unit == "file":
        return pa.array([join(source.name, name) for name in part.batch["file"].to_pylist()], pa.string())
    return pa.repeat(source.name, len(part.batch))


def _column(source: Source, name: str, flag: str) -> str:
    names = column_names(source.schema, source.paths)
    found = find_column(names, name)
    if found is None:
        raise missing_column(source.name, f"column {name!r}", names, flag)
    return found


def _label_columns(source: Source, rules: LabelRules, sheet: bool) -> list[str]:
    wanted = ("label",) if sheet else source.request.options.label_columns
    names = column_names(source.schema, source.paths)
    found = find_label_column(names, wanted)
    if found is None:
        what = f"column {wanted[0]!r}" if wanted else "label column"
        raise missing_column(source.name, what, names, "--label-column")
    if found in source.text_columns:
        raise InputError(
            f"{source.name}: {found!r} is both text and label. Check --text-column and --label-column."
        )
    if source.has_header:
        log.info("%s: the label is in %r.", source.name, found)
    if rules.sublabel_column:
        return [found, _column(source, rules.sublabel_column, "--sublabel-column")]
    return [found]
