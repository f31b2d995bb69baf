"""Labelled rows in memory, cleaned."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import xxhash

from cnewscls.errors import InputError
from cnewscls.formats.labelled import read_labelled
from cnewscls.settings.reading import ReadOptions
from cnewscls.text.cleaning import MAX_TEXT_BYTES, Cleaner
from cnewscls.text.rows import offsets_of
from cnewscls.text.utf8 import buffers, from_buffers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    texts: pa.LargeStringArray  # none is empty
    labels: np.ndarray  # of str objects
    cut: np.ndarray  # whether the text was longer than what is kept
    text_columns: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(buffers(self.texts)[1])

    @cached_property
    def digests(self) -> np.ndarray:
        data, offsets = buffers(self.texts)
        spans = pairwise(offsets)
        return np.fromiter((xxhash.xxh3_64_intdigest(data[a:b].data) for a, b in spans), np.uint64, len(self))

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        """Each row's place in `labels`, or -1."""
        places = {label: place for place, label in enumerate(labels)}
        return np.fromiter((places.get(label, -1) for label in self.labels), np.int64, len(self))

    def take(self, rows: np.ndarray) -> "Corpus":
        return Corpus(self.texts.take(rows), self.labels[rows], self.cut[rows], self.text_columns)


def read_corpus(
    paths: Sequence[str],
    options: ReadOptions,
    cleaner: Cleaner,
    max_chars: int,
    columns: tuple[str, ...] = (),
) -> Corpus:
    """`columns` are the text columns to prefer."""
    # One growing buffer: joining the batches at the end would hold the text twice.
    data, sizes, cut, labels = bytearray(), [], [], []
    for path in paths:
        blank, before = 0, len(data)
        with read_labelled(path, options, trained_columns=columns) as source:
            for batch in source.batches():
                cleaned = cleaner(batch["text"], max_chars)
                for row in np.flatnonzero(cleaned.oversized):
                    _oversized(path, batch["row"][row].as_py(), options)
                text, offsets = buffers(cleaned.texts)
                kept = np.diff(offsets) > 0
                data += text.data
                sizes.append(np.diff(offsets)[kept])
                cut.append(cleaned.cut[kept])
                labels.append(batch["label"].to_numpy(zero_copy_only=False)[kept])
                blank += int((~(kept | cleaned.oversized)).sum())
            columns = columns or source.text_columns
        if blank:
            logger.info("%s: skipped %d rows that hold only markup or white space.", path, blank)
        if len(data) == before:
            raise InputError(f"{path} has no rows with both a label and text.")
    texts = from_buffers(np.frombuffer(data, np.uint8), offsets_of(np.concatenate(sizes)))
    return Corpus(texts, np.concatenate(labels), np.concatenate(cut), columns)


def _oversized(path: str, row: int, options: ReadOptions) -> None:
    problem = f"{path}, row {row}: the text is over {MAX_TEXT_BYTES >> 20} MiB."
    if not options.skip_bad_rows:
        raise InputError(f"{problem} Fix the row, or pass --skip-bad-rows.")
    logger.warning("%s Skipped.", problem)
