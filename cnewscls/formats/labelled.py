"""Labelled rows from any format, for training, evaluating and auditing."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cnewscls.errors import InputError
from cnewscls.formats import folders
from cnewscls.formats.arrays import from_numpy, from_strings, to_numpy
from cnewscls.formats.lines import (
    CLASS_FILE,
    FASTTEXT_PREFIX,
    MAX_LABEL_CHARS,
    find_class_list,
    read_class_list,
    tidy_label,
)
from cnewscls.formats.location import is_many, join, list_files
from cnewscls.formats.reader import open_source
from cnewscls.formats.source import LABEL_NAMES, Part, Request, Source, find_column, join_text, missing_column
from cnewscls.settings.reading import ReadOptions

log = logging.getLogger(__name__)

_VISIBLE = r"[^\s\p{Z}\p{Cc}\x{FEFF}]"


class LabelledSource:
    """Batches of `text`, `label`, `row`, `keep:<name>` and, from `many` files, `file`.

    `blank` and `bad` are complete after the last.
    """

    def __init__(self, sources: Iterator[Source], keep: Sequence[str], many: bool) -> None:
        first = next(sources)
        self._sources, self._keep, self._many = chain([first], sources), keep, many
        self.text_columns = first.text_columns if first.has_header else ()
        self.bad = first.request.bad
        self.blank = 0

    def batches(self) -> Iterator[pa.RecordBatch]:
        for source in self._sources:
            labels = _Labels(source)
            kept = {f"keep:{name}": _column(source, name, "its exact name") for name in self._keep}
            for part in source.parts:
                texts = source.texts(part.batch)
                present = to_numpy(pc.match_substring_regex(texts, _VISIBLE))
                self.blank += int((~present).sum())
                names, usable = labels.of(part, present)
                columns = {"text": texts, "label": names, "row": from_numpy(part.numbers.astype(np.int64))}
                columns |= {
                    key: join_text(part.batch, [name]).cast(pa.string()) for key, name in kept.items()
                }
                if self._many:
                    columns["file"] = _files(source, part)
                batch = pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))
                if usable.any():
                    yield batch if usable.all() else batch.filter(from_numpy(usable))
        for message in self.bad:
            log.warning("Skipped %s", message)
        if self.bad or self.blank:
            log.info("Skipped rows: %d bad, %d with blank text.", len(self.bad), self.blank)


@contextmanager
def read_labelled(
    path: str,
    options: ReadOptions,
    *,
    labels: Sequence[str] = (),
    trained_columns: Sequence[str] = (),
    keep: Sequence[str] = (),
) -> Iterator[LabelledSource]:
    """A file, a folder or glob of labelled files, or one folder a class."""
    with ExitStack() as stack:
        request = Request(options, labels, trained_columns, needs_labels=True)
        yield LabelledSource(_sources(path, request, stack), keep, is_many(path))


def _sources(path: str, request: Request, stack: ExitStack) -> Iterator[Source]:
    paths = [path]
    if is_many(path):
        root, names = list_files(path)
        names = [name for name in names if name.rpartition("/")[2] != CLASS_FILE]
        if not names:
            raise InputError(f"{path} holds no files. Check the path.")
        if folders.holds_classes(root, names, request):
            yield folders.read(root, names, request)
            return
        paths = [join(root, name) for name in names]
    for one in paths:
        yield open_source(one, request, stack)
        stack.close()


def _files(source: Source, part: Part) -> pa.StringArray:
    if source.unit == "file":
        return from_strings([join(source.name, name) for name in part.batch["file"].to_pylist()])
    return from_strings([source.name] * len(part.batch))


def _column(source: Source, name: str, flag: str) -> str:
    found = find_column(source.schema.names, name)
    if found is None:
        raise missing_column(source.name, f"column {name!r}", source.schema, flag)
    return found


class _Labels:
    """One file's labels. Each distinct value is tidied and judged once a batch."""

    def __init__(self, source: Source) -> None:
        self.source, self.column = source, _label_column(source)
        self.classes: dict[str, str] | None = None

    def of(self, part: Part, wanted: np.ndarray) -> tuple[pa.StringArray, np.ndarray]:
        """Each row's label, and which of the wanted rows have a good one. The others are rejected."""
        encoded = join_text(part.batch, [self.column]).dictionary_encode()
        labels, codes = (
            [tidy_label(label) for label in encoded.dictionary.to_pylist()],
            to_numpy(encoded.indices),
        )
        if self.classes is None and any(labels):
            self.classes = self._class_list(labels)
        faults = [self._fault(label) for label in labels]
        faulty = wanted & np.array([fault is not None for fault in faults])[codes]
        for at in np.flatnonzero(faulty):
            unsplit = not self.source.has_header and not part.batch[self.column][at].is_valid
            cause = "no label was found (not label<TAB>text? See --format)" if unsplit else faults[codes[at]]
            self.source.request.reject(self.source.place(part.numbers[at]), str(cause))
        names = [(self.classes or {}).get(label, label) for label in labels]
        return from_strings(names).take(encoded.indices), wanted & ~faulty

    def _class_list(self, labels: list[str]) -> dict[str, str]:
        """A list that was only found is used for numbered labels, unless the model's are numbers too."""
        request = self.source.request
        numbered = 2 * sum(label.isdigit() for label in labels) >= len(labels)
        if not request.options.class_list and (not numbered or set(labels) & set(request.labels)):
            return {}
        path = find_class_list(self.source.name, request.options)
        if path:
            log.info("%s: numbered labels are named by %s.", self.source.name, path)
        return read_class_list(path)

    def _fault(self, label: str) -> str | None:
        if not label:
            return "the label is empty"
        if len(label) > MAX_LABEL_CHARS:
            return f"the label {label[:20]!r}... is longer than the limit of {MAX_LABEL_CHARS} characters"
        if FASTTEXT_PREFIX in label:
            return "the row has several labels"
        if self.classes and label not in self.classes and label not in self.classes.values():
            return f"the label {label!r} is not in the class list (0 to {len(self.classes) - 1})"
        return None


def _label_column(source: Source) -> str:
    wanted = source.request.options.label_column
    if wanted is not None:
        found: str | None = _column(source, wanted, "--label-column")
    else:
        found = next(filter(None, (find_column(source.schema.names, name) for name in LABEL_NAMES)), None)
    if found is None:
        raise missing_column(source.name, "label column", source.schema, "--label-column")
    if found in source.text_columns:
        raise InputError(
            f"{source.name}: {found!r} is both text and label. Check --text-column and --label-column."
        )
    if source.has_header:
        log.info("%s: the label is in %r.", source.name, found)
    return found
