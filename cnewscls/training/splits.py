"""The training, validation and test rows, and what is wrong with them."""

import dataclasses
import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from cnewscls.errors import InputError
from cnewscls.settings.reading import ReadOptions
from cnewscls.settings.training import TrainSettings
from cnewscls.text.cleaning import Cleaner
from cnewscls.training.corpus import Corpus, read_corpus
from cnewscls.training.defaults import reading_limit

logger = logging.getLogger(__name__)

MAX_LABELS = 1000
HELD_OUT_SHARE = 0.1
HELD_OUT_ROWS = 10_000  # more would add little to a choice or a fit


@dataclass(frozen=True)
class Splits:
    labels: tuple[str, ...]
    train: Corpus
    rows: np.ndarray  # those of `train` that are not held out
    val: Corpus
    held: Corpus | None  # more rows for fitting a cascade, where validation has few
    test: Corpus | None

    def fingerprint(self) -> str:
        parts = [
            part
            for corpus in (self.train, self.val)
            for part in (corpus.digests, corpus.targets(self.labels))
        ]
        return xxhash.xxh3_128_hexdigest(
            b"".join(part.tobytes() for part in parts) + repr(self.labels).encode()
        )


def with_default_paths(settings: TrainSettings) -> TrainSettings:
    if settings.train:
        return settings
    train, val, test = (_cnews_file(split) for split in ("train", "val", "test"))
    if not train:
        raise InputError("There is no cnews/cnews.train.txt here. Pass --train with a labelled file.")
    return dataclasses.replace(settings, train=(train,), val=settings.val or val, test=settings.test or test)


def read_splits(
    settings: TrainSettings, options: ReadOptions, cleaner: Cleaner, known: tuple[str, ...]
) -> Splits:
    """`known` are the labels of the model that training goes on from; they keep their places."""
    limit = reading_limit(settings)
    train = read_corpus(settings.train, options, cleaner, limit)
    val, test = (
        read_corpus([path], options, cleaner, limit, train.text_columns) if path else None
        for path in (settings.val, settings.test)
    )
    labels = known + tuple(sorted(set(train.labels) - set(known)))
    if len(labels) > MAX_LABELS:
        raise InputError(
            f"{settings.train[0]} has {len(labels)} labels, such as {labels[0][:20]!r}; "
            f"the limit is {MAX_LABELS}. Check --label-column."
        )
    describe(train, {"validation": val, "test": test}, labels)
    rows, random = np.arange(len(train)), np.random.default_rng(settings.seed)
    targets = train.targets(labels)
    if val is None:
        rows, out = hold_out(rows, targets, HELD_OUT_ROWS, random)
        logger.info("Holding out %d rows for validation.", len(out))
        if not len(out):
            logger.warning("There are too few rows to hold any out, so validation uses the training rows.")
        val = train.take(out if len(out) else rows)
    if (val.targets(labels) < 0).all():
        raise InputError(f"{settings.val} has none of the training labels. Check --label-column.")
    held = None
    if settings.cascade and len(val) < HELD_OUT_ROWS:
        rows, out = hold_out(rows, targets, HELD_OUT_ROWS - len(val), random)
        held = train.take(out) if len(out) else None
    return Splits(labels, train, rows, val, held, test)


def hold_out(
    rows: np.ndarray, targets: np.ndarray, most: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Rows kept and rows held out, stratified. A class too small to share stays whole."""
    share = min(HELD_OUT_SHARE, most / len(rows))
    classes = (random.permutation(rows[targets[rows] == target]) for target in np.unique(targets[rows]))
    out = np.sort(np.concatenate([members[: round(share * len(members))] for members in classes]))
    return np.setdiff1d(rows, out), out


def describe(train: Corpus, others: dict[str, Corpus | None], labels: tuple[str, ...]) -> None:
    counts = Counter(train.labels)
    logger.info(
        "Training rows: %d (%s).", len(train), ", ".join(f"{label} {counts[label]}" for label in labels)
    )
    if len(labels) == 1:
        logger.warning(
            "Every row has the label %r, so the model can give no other. Check --label-column.", labels[0]
        )
    pairs = np.unique(np.stack([train.digests, train.targets(labels).astype(np.uint64)], axis=1), axis=0)
    _, labels_a_text = np.unique(pairs[:, 0], return_counts=True)
    logger.info(
        "Duplicate rows: %d. Texts under two labels or more: %d.",
        len(train) - len(pairs),
        (labels_a_text > 1).sum(),
    )
    for name, other in others.items():
        if other is not None:
            # numpy 2.0's other kind overflows on 64-bit hashes.
            shared = np.isin(other.digests, train.digests, kind="sort").sum()
            logger.info(
                "%s rows: %d, of which %d are also training rows.", name.capitalize(), len(other), shared
            )
            if unknown := sorted(set(other.labels) - set(labels)):
                logger.warning(
                    "Labels of %s rows that no training row has: %s.", name, ", ".join(unknown[:20])
                )


def _cnews_file(split: str) -> str | None:
    paths = (Path("cnews", f"cnews.{split}.txt{suffix}") for suffix in ("", ".zst", ".gz", ".bz2", ".xz"))
    return next((str(path) for path in paths if path.is_file()), None)
