"""The training, validation and test rows."""

import dataclasses
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

from cnewscls.errors import InputError
from cnewscls.settings.training import TrainSettings
from cnewscls.task import MultiLabelTask, Task
from cnewscls.training import checks
from cnewscls.training.corpus import Corpus, CorpusReader, among
from cnewscls.training.recipe import most_validation_rows

logger = logging.getLogger(__name__)

MAX_LABELS = 1000
HELD_OUT_SHARE = 0.1
FEW_LABELS = 2000  # with a crawl, fewer labelled rows than this are cross-validated, and none is held out
CORRECTION_WEIGHT = 4.0


@dataclass(frozen=True)
class Splits:
    task: Task
    train: Corpus
    rows: np.ndarray  # those of `train` that are not held out
    val: Corpus
    held: Corpus | None  # more rows for fitting a cascade, where validation has few
    test: Corpus | None
    # Where there are too few labels to hold any out, `val` is part of the crawl, and these are its targets.
    soft_targets: np.ndarray | None = None

    @property
    def taught(self) -> bool:
        """Whether the validation rows have the teacher's labels, and so say nothing about accuracy."""
        return self.soft_targets is not None

    @cached_property
    def val_targets(self) -> np.ndarray:
        return self.task.encode(self.val.labels) if self.soft_targets is None else self.soft_targets

    def with_rows(self, more: Corpus) -> "Splits":
        """More rows to learn from, which are never held out."""
        rows = np.concatenate([self.rows, len(self.train) + np.arange(len(more))])
        return dataclasses.replace(self, train=Corpus.join([self.train, more]), rows=rows)

    def fingerprint(self) -> str:
        parts = []
        for corpus in (self.train, self.val):
            targets = self.task.encode(corpus.labels)
            places = np.where(targets.any(axis=1), targets.argmax(axis=1), -1)
            parts += [corpus.digests.tobytes(), (targets if self.task.multi_label else places).tobytes()]
        return xxhash.xxh3_128_hexdigest(b"".join(parts) + repr(self.task.labels).encode())


def with_default_paths(settings: TrainSettings) -> TrainSettings:
    if settings.train or settings.labels or (settings.init_from and settings.corrections):
        return settings
    train, val, test = (_cnews_file(split) for split in ("train", "val", "test"))
    if train:
        return dataclasses.replace(
            settings, train=(train,), val=settings.val or val, test=settings.test or test
        )
    if settings.corrections:
        return settings
    raise InputError(
        "There is no cnews/cnews.train.txt here. Pass --train with a labelled file, "
        "or --labels with the classes' names and --unlabelled with a crawl."
    )


def read_splits(
    settings: TrainSettings, reader: CorpusReader, columns: tuple[str, ...], group_duplicates: bool = True
) -> Splits:
    """`reader.labels` keep their places, and `columns` are the text columns to prefer."""
    old = reader.labelled(settings.train, columns)
    columns = old.text_columns or columns
    val, test = (reader.labelled([path], columns) if path else None for path in (settings.val, settings.test))
    train = _corrected(old, reader.labelled(settings.corrections, columns)) if settings.corrections else old
    task = _task(settings, reader.labels, train)
    checks.describe(task, train, {"validation": val, "test": test}, reader.labels)
    rows, random = np.arange(len(train)), np.random.default_rng(settings.seed)
    targets, most = task.encode(train.labels), most_validation_rows(settings, val or train)
    groups = train.digests if group_duplicates else rows

    def take_out(rows: np.ndarray, most: int) -> tuple[np.ndarray, Corpus]:
        # Corrections are too few to spare, unless they are all that there is.
        free = rows[train.weights[rows] == 1] if (train.weights == 1).any() else rows
        out = hold_out(
            free[np.sort(np.unique(groups[free], return_index=True)[1])], targets, task, most, random
        )
        return rows[~among(groups[rows], groups[out])], train.take(out)

    if val is None and settings.unlabelled and len(train) < FEW_LABELS:
        return Splits(task, train, rows, train.take(rows[:0]), None, test)
    if val is None:
        rows, val = take_out(rows, most)
        logger.info("Holding out %d rows for validation.", len(val))
        if not val:
            logger.warning("There are too few rows to hold any out, so validation uses the training rows.")
            val = train
    elif settings.arch == "encoder" and len(val) > most:
        logger.info("An encoder is slow to score with, so %d of the validation rows are used.", most)
        val = val.take(np.sort(random.permutation(len(val))[:most]))
    if settings.val and not task.encode(val.labels).any():
        raise InputError(f"{settings.val} has none of the training labels. Check --label-column.")
    checks.check_validation(val)
    held = None
    if settings.cascade and len(val) < most and len(rows) and not settings.unlabelled:
        rows, held = take_out(rows, most - len(val))
    return Splits(task, train, rows, val, held or None, test)


def hold_out(
    rows: np.ndarray, targets: np.ndarray, task: Task, most: int, random: np.random.Generator
) -> np.ndarray:
    """A stratified share of the rows.

    With one label a row, a class too small to share stays whole. With several, the rarest labels choose
    first, and each with two rows or more is on both sides.
    """
    share = min(HELD_OUT_SHARE, most / len(rows))
    classes = np.column_stack([targets[rows], ~targets[rows].any(axis=1)]).T
    free, out = np.ones(len(rows), np.bool_), np.zeros(len(rows), np.bool_)
    for members in classes[np.argsort(classes.sum(axis=1), kind="stable")] if task.multi_label else classes:
        size, already = np.count_nonzero(members), np.count_nonzero(members & out)
        wanted = max(round(share * size), task.multi_label and size > 1)
        if (members & free).any():
            out[random.permutation(np.flatnonzero(members & free))[: max(0, wanted - already)]] = True
            free &= ~members
    return rows[out]


def folds(targets: np.ndarray, digests: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each row's fold: stratified, and the same for equal texts."""
    _, firsts, group = np.unique(digests, return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(np.sort(firsts))
    fold = np.empty(len(targets), np.int64)
    fold[shuffled[np.argsort(targets[shuffled].argmax(axis=1), kind="stable")]] = (
        np.arange(len(firsts)) % count
    )
    return fold[firsts[group]]


def _corrected(old: Corpus, corrections: Corpus) -> Corpus:
    """A corrected text replaces its old rows. Of two corrections of one text, the later holds."""
    keys = corrections.facts["key"]
    corrections = corrections.take(np.sort(len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]))
    corrections.facts["weight"] = CORRECTION_WEIGHT
    replaced = old.shared_with(corrections) | among(old.facts["key"], keys)
    logger.info("Corrections: %d rows, which replace %d training rows.", len(corrections), replaced.sum())
    return dataclasses.replace(
        Corpus.join([old.without(replaced), corrections]),
        text_columns=old.text_columns or corrections.text_columns,
    )


def _task(settings: TrainSettings, known: tuple[str, ...], train: Corpus) -> Task:
    distinct = set(train.labels)
    labels = known + tuple(sorted({name for names in distinct for name in names} - set(known)))
    source = (*settings.train, *settings.corrections, "--labels")[0]
    if len(labels) > MAX_LABELS:
        raise InputError(
            f"{source} has {len(labels)} labels, such as {labels[0][:20]!r}; "
            f"the limit is {MAX_LABELS}. Check --label-column."
        )
    if not labels:
        raise InputError(f"No row of {source} has a label. Check --label-column.")
    if (between := settings.levels) and not any(between in label for label in labels):
        raise InputError(
            f"No label of {source} holds {between!r}, not even {labels[0]!r}. Check --level-separator."
        )
    if settings.multi_label:
        return MultiLabelTask(labels, between, (), settings.label_separator, allows_none=() in distinct)
    return Task(labels, between)


def _cnews_file(split: str) -> str | None:
    paths = (Path("cnews", f"cnews.{split}.txt{suffix}") for suffix in ("", ".zst", ".gz", ".bz2", ".xz"))
    return next((str(path) for path in paths if path.is_file()), None)
