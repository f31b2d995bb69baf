"""Finding rows that are probably mislabelled: each is scored by an n-gram model that never saw it."""

import logging

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError, without_secrets
from cnewscls.formats.atomic import check_writes, open_output, side_inputs
from cnewscls.formats.labelled import read_labelled
from cnewscls.formats.writer import open_writer, output_format
from cnewscls.settings.progress import Progress, silent
from cnewscls.settings.reading import ReadOptions
from cnewscls.text.cleaning import Cleaner
from cnewscls.text.utf8 import buffers
from cnewscls.training.defaults import TEXT_CHARS
from cnewscls.training.ngram import out_of_fold

logger = logging.getLogger(__name__)

SCHEMA = pa.schema(
    [
        ("row", pa.int64()),
        ("label", pa.string()),
        ("suggested_label", pa.string()),
        ("score", pa.float64()),
        ("text", pa.large_string()),
    ]
)
ROWS_A_WRITE = 4096


def audit(
    data: str, out: str, reading: ReadOptions, *, overwrite: bool = False, progress: Progress = silent
) -> None:
    """Write every row of `data` to `out`, worst first. Rows with no text to score come last."""
    format = output_format(out)
    check_writes([("the output", out)], [("the input", data), *side_inputs(data, reading)])
    with open_output(out, overwrite=overwrite) as sink:
        rows = _read(data, reading, progress)
        progress(f"Scoring {len(rows):,} rows out of fold", None)
        suggested, scores = _judge(data, rows)
        order = np.argsort(-scores, kind="stable")
        files = ["file"] if "file" in rows.schema.names else []
        schema = pa.schema([*map(rows.schema.field, files), *SCHEMA])
        with open_writer(sink, out, schema, format=format, spreadsheet_safe=True) as writer:
            for part in np.split(order, range(ROWS_A_WRITE, len(order), ROWS_A_WRITE)):
                taken, score = rows.take(part), pa.array(scores[part].round(4), from_pandas=True)
                columns = [taken["row"], taken["label"], suggested[part], score, taken["text"]]
                writer.write(pa.record_batch([*taken.select(files).columns, *columns], schema=schema))
    doubted = np.count_nonzero(scores > 0)
    logger.info(
        f"Another label fits better for {doubted:,} of {len(rows):,} rows. They come first in %s.",
        without_secrets(out),
    )


def _read(data: str, reading: ReadOptions, progress: Progress) -> pa.RecordBatch:
    batches = []
    with read_labelled(data, reading) as source:
        for batch in source.batches():
            batches.append(batch)
            progress(f"Reading {data}", None)
    if not sum(map(len, batches)):
        raise InputError(f"{data} has no labelled rows. Check the path, or pass --format.")
    return pa.concat_batches(batches)


def _judge(data: str, rows: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
    """Each row's best label, and by how much the best other label beats its own; None and NaN if unscored."""
    texts = Cleaner.create(clean=True)(rows["text"], TEXT_CHARS).texts
    usable = np.flatnonzero(np.diff(buffers(texts)[1]))
    if len(usable) < len(rows):
        texts = texts.take(usable)
    labels, targets = np.unique(rows["label"].to_numpy(zero_copy_only=False)[usable], return_inverse=True)
    _check_labels(data, len(labels), len(usable))
    logits = out_of_fold(texts, targets, len(labels), seed=0)
    suggested, scores = np.full(len(rows), None), np.full(len(rows), np.nan)
    suggested[usable] = labels[logits.argmax(axis=1)]
    own = (np.arange(len(usable)), targets)
    given = logits[own]
    logits[own] = -np.inf
    scores[usable] = logits.max(axis=1) - given
    return suggested, scores


def _check_labels(data: str, labels: int, rows: int) -> None:
    if labels < 2:
        raise InputError(
            f"{data} has text under fewer than two labels, so no row can be under the wrong one."
        )
    if rows < 2 * labels:
        raise InputError(
            f"{data} has {labels:,} labels for {rows:,} rows: too few to judge a row by the others. "
            "Add rows, or check --label-column."
        )
