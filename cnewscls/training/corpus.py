"""Rows in memory, cleaned: labelled files, an editor's corrections, and a sample of a crawl."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import xxhash

from cnewscls.errors import InputError, without_secrets
from cnewscls.evaluation.metrics import gold_labels
from cnewscls.formats.labelled import LabelRules, read_labelled
from cnewscls.formats.reader import open_inputs
from cnewscls.formats.sheets import text_key, without_cut_marker
from cnewscls.settings.progress import Progress
from cnewscls.settings.reading import ReadOptions
from cnewscls.text.cleaning import MAX_TEXT_BYTES, Cleaner
from cnewscls.text.legibility import illegible
from cnewscls.text.rows import offsets_of, text_array
from cnewscls.text.utf8 import buffers, from_buffers

logger = logging.getLogger(__name__)

CRAWL_ROWS, CRAWL_BYTES = 100_000, 160 << 20  # the most that is kept of a crawl
# `row` is the number that messages give, `cut` says that the text was longer than what is kept, and `key`
# is the raw text's `text_key`, where there are corrections to match.
FACTS = np.dtype([("file", object), ("row", np.int64), ("cut", bool), ("weight", float), ("key", np.uint64)])


@dataclass(frozen=True)
class Corpus:
    texts: pa.LargeStringArray  # none is empty
    labels: np.ndarray  # a tuple of names for each row
    facts: np.ndarray
    text_columns: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, texts: pa.LargeStringArray, labels: np.ndarray | None = None, weights: np.ndarray | float = 1
    ) -> Self:
        facts = np.zeros(len(texts), FACTS)
        facts["weight"] = weights
        return cls(texts, np.fromiter([()] * len(texts), object) if labels is None else labels, facts)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        parts = [part for part in parts if part] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        return cls(
            pa.concat_arrays([part.texts for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.facts for part in parts]),
            parts[0].text_columns,
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(buffers(self.texts)[1])

    @property
    def weights(self) -> np.ndarray:
        return self.facts["weight"]

    @cached_property
    def digests(self) -> np.ndarray:
        data, offsets = buffers(self.texts)
        spans = pairwise(offsets.tolist())
        return np.fromiter((xxhash.xxh3_64_intdigest(data[a:b].data) for a, b in spans), np.uint64, len(self))

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.texts.take(rows), self.labels[rows], self.facts[rows], self.text_columns)

    def shared_with(self, other: Self) -> np.ndarray:
        """Which rows have a text that `other` has."""
        return among(self.digests, other.digests)

    def without(self, rows: np.ndarray) -> Self:
        return self.take(np.flatnonzero(~rows)) if rows.any() else self


def among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.isin(values, others, kind="sort")  # numpy 2.0's other kind overflows on 64-bit hashes


@dataclass(frozen=True)
class CorpusReader:
    options: ReadOptions
    rules: LabelRules
    cleaner: Cleaner
    max_chars: int
    labels: tuple[str, ...]  # those that are known before any row is read
    with_keys: bool

    def labelled(self, paths: Sequence[str], columns: tuple[str, ...]) -> Corpus:
        """`columns` are the text columns to prefer."""
        # One growing buffer: joining the batches at the end would hold the text twice.
        data, used = bytearray(), tuple[str, ...]()
        sizes, labels, facts = [np.zeros(0, np.int64)], [np.zeros(0, object)], [np.zeros(0, FACTS)]
        for path in paths:
            before = len(data)
            for part in self._parts(path, used or columns):
                text, offsets = buffers(part.texts)
                data += text[offsets[0] : offsets[-1]].data
                sizes.append(part.sizes)
                labels.append(part.labels)
                facts.append(part.facts)
                used = used or part.text_columns
            if len(data) == before:
                raise InputError(f"{path} has no rows with both a label and text.")
        texts = from_buffers(np.frombuffer(data, np.uint8), offsets_of(np.concatenate(sizes)))
        return Corpus(texts, np.concatenate(labels), np.concatenate(facts), used)

    def crawl(self, paths: Sequence[str], columns: tuple[str, ...], progress: Progress) -> Corpus:
        """The distinct texts with the lowest digests, lowest first: a random sample, in flat memory."""
        parts, limit, seen, used = [Corpus.of(text_array([]))], np.iinfo(np.uint64).max, 0, tuple[str, ...]()
        for path in paths:
            for source in open_inputs(path, self.options, labels=self.labels, trained_columns=columns):
                used = used or (source.text_columns if source.has_header else ())
                for batch in source.batches():
                    part = Corpus.of(self.cleaner(source.texts(batch), self.max_chars).texts)
                    parts.append(part.without((part.sizes == 0) | (part.digests > limit)))
                    seen += len(part)
                    progress(f"Sampling the crawl: {seen:,} rows read", None)
                    if (
                        sum(map(len, parts)) > 2 * CRAWL_ROWS
                        or sum(p.texts.nbytes for p in parts) > 1.5 * CRAWL_BYTES
                    ):
                        parts, limit = self._lowest(parts, limit)
        sample = self._lowest(parts, limit)[0][0]
        if not sample:
            raise InputError(f"{paths[0]} has no text to learn from. Check --unlabelled and --text-column.")
        noise = illegible(sample.texts, np.arange(len(sample)))
        sample = sample.without(noise) if noise.mean() < 0.5 else sample
        logger.info("Unlabelled rows: %d, of which a sample of %d distinct texts is kept.", seen, len(sample))
        return Corpus(sample.texts, sample.labels, sample.facts, used)

    @staticmethod
    def _lowest(parts: list[Corpus], limit: int) -> tuple[list[Corpus], int]:
        whole = Corpus.join(parts)
        digests, rows = np.unique(whole.digests, return_index=True)
        count = min(CRAWL_ROWS, int(np.searchsorted(whole.sizes[rows].cumsum(), CRAWL_BYTES)))
        return [whole.take(rows[:count])], int(digests[count - 1]) if count < len(rows) else limit

    def _parts(self, path: str, columns: tuple[str, ...]) -> Iterator[Corpus]:
        blank = 0
        with read_labelled(
            path, self.options, labels=self.labels, trained_columns=columns, rules=self.rules
        ) as source:
            for batch in source.batches():
                facts, texts = np.zeros(len(batch), FACTS), batch["text"]
                if self.with_keys:
                    facts["key"] = [text_key(text) for text in texts.to_pylist()]
                if source.is_sheet:
                    texts = text_array([without_cut_marker(text) for text in texts.to_pylist()])
                cleaned = self.cleaner(texts, self.max_chars)
                for row in np.flatnonzero(cleaned.oversized):
                    self._refuse_oversized(path, batch["row"][row].as_py())
                files = gold_labels(batch["file"]) if "file" in batch.schema.names else None
                facts["file"] = without_secrets(path) if files is None else [name for (name,) in files]
                facts["row"], facts["cut"], facts["weight"] = batch["row"], cleaned.cut, 1
                part = Corpus(cleaned.texts, gold_labels(batch["label"]), facts, source.text_columns)
                blank += int(((part.sizes == 0) & np.logical_not(cleaned.oversized)).sum())
                yield part.without(part.sizes == 0)
        if blank:
            logger.info(
                "%s: skipped %d rows that hold only markup or white space.", without_secrets(path), blank
            )

    def _refuse_oversized(self, path: str, row: int) -> None:
        problem = f"{without_secrets(path)}, row {row}: the text is over {MAX_TEXT_BYTES >> 20} MiB."
        if not self.options.skip_bad_rows:
            raise InputError(f"{problem} Fix the row, or pass --skip-bad-rows.")
        logger.warning("%s Skipped.", problem)
