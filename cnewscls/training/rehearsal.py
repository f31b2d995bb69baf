"""Rows that a model keeps, so that `--init-from` does not forget what the new rows lack."""

import dataclasses
import logging
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cnewscls import bundle
from cnewscls.evaluation.metrics import gold_labels, named
from cnewscls.training.base import BaseModel
from cnewscls.training.corpus import Corpus
from cnewscls.training.splits import Splits
from cnewscls.training.stages import checkpoint_scorer

logger = logging.getLogger(__name__)

KEPT_ROWS = 3000
LEAST_ROWS_A_LABEL = 100


def keep_rows(splits: Splits, folder: Path) -> None:
    sample = _even_sample(splits.train, KEPT_ROWS)
    labels = pa.array([list(names) for names in sample.labels], pa.list_(pa.string()))
    pq.write_table(
        pa.table({"text": sample.texts, "label": labels}), folder / bundle.REHEARSAL, compression="zstd"
    )


def with_rehearsal(splits: Splits, base: BaseModel) -> Splits:
    old = base.load(_old_rows)
    if old is None:
        logger.warning(
            "%s has no training/ folder, so its old rows cannot be rehearsed, and it may forget the classes "
            "that the new rows lack. Add some old rows with another --train.",
            base.folder,
        )
        return splits
    if 2 * np.count_nonzero(old.shared_with(splits.val)) > len(old):
        # The base kept only its validation texts, and they are to validate again. Each use gets half.
        taken = splits.val.shared_with(old) & (np.arange(len(splits.val)) % 2 == 1)
        splits = dataclasses.replace(splits, val=splits.val.without(taken))
    old = old.without(old.shared_with(splits.train) | old.shared_with(splits.val))
    old = _even_sample(old, max(len(splits.train), LEAST_ROWS_A_LABEL * len(base.manifest.labels)))
    logger.info("Rehearsing %d rows of the base model.", len(old))
    return splits.with_rows(old)


def _old_rows(folder: Path, manifest: bundle.Manifest) -> Corpus | None:
    """A model that kept no labelled rows has its validation texts, and labels those itself."""
    if (folder / bundle.REHEARSAL).exists():
        table = pq.read_table(folder / bundle.REHEARSAL)
        return Corpus.of(table["text"].combine_chunks(), gold_labels(table["label"].combine_chunks()))
    if not (folder / bundle.VALIDATION).exists():
        return None
    texts = pq.read_table(folder / bundle.VALIDATION)["text"].combine_chunks()
    scores = checkpoint_scorer(folder, "cpu").score(texts)
    rows = Corpus.of(texts, named(manifest.labels, manifest.task.decide(scores.probabilities)))
    return rows.without(~scores.scored)


def _even_sample(corpus: Corpus, count: int) -> Corpus:
    """The labels take turns, so that the rare ones are all there."""
    order, taken = np.random.default_rng(0).permutation(len(corpus)), dict[tuple[str, ...], int]()
    turns = np.empty(len(corpus), np.int64)
    for row, names in zip(order.tolist(), corpus.labels[order], strict=True):
        turns[row] = taken[names[:1]] = taken.get(names[:1], 0) + 1
    return corpus.take(np.sort(np.argsort(turns, kind="stable")[:count]))
