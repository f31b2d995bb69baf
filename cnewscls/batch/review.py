"""`review`: one pass over a feed, to draw a sample of its rows for an editor to label."""

import heapq
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from cnewscls.batch.file import wanted_columns
from cnewscls.batch.job import Location
from cnewscls.batch.summary import Meter
from cnewscls.bundle import model_files
from cnewscls.errors import InputError, without_secrets
from cnewscls.formats.atomic import check_writes, open_output, side_inputs
from cnewscls.formats.location import join
from cnewscls.formats.reader import open_inputs
from cnewscls.formats.sheets import (
    COLUMNS,
    UNSURE_COLUMN,
    Cells,
    check_sheet_name,
    fit_cell,
    text_key,
    write_sheet,
)
from cnewscls.formats.source import Part, Source, articles_of, column_names, fold, join_text
from cnewscls.inference.scorer import Scorer
from cnewscls.parallel import Pool, ordered_map
from cnewscls.settings.fields import default_model, reject_unknown
from cnewscls.settings.machine import usable_cores
from cnewscls.settings.progress import Progress, silent
from cnewscls.settings.reading import ReadOptions
from cnewscls.settings.review import ReviewOptions
from cnewscls.settings.scoring import RuntimeOptions

FEWEST_SCORED = 100  # rows in one call, so that a feed of blank texts is not scored row by row


def review(
    input: Location,
    output: Location,
    *,
    model: Location | None = None,
    progress: Progress = silent,
    **options: Any,
) -> dict[str, Any]:
    """Write a sample of a file, folder or glob for an editor to label, as `cnewscls review` does.

    `options` are the command's flags, such as `rows=200` or `unsure=True`. The result has `output`,
    its number of `rows`, the number of `input_rows`, and whether the sample is `random`.
    """
    reject_unknown(options, ReviewOptions, ReadOptions, RuntimeOptions)
    input, sheet, model = os.fspath(input), os.fspath(output), model or default_model()
    sampling, reading = ReviewOptions.pick(options), ReadOptions.pick(options)
    check_sheet_name(sheet)
    check_writes(
        [("the sheet", sheet)], [("the input", input), *side_inputs(input, reading), *model_files(model)]
    )
    with open_output(sheet, overwrite=sampling.overwrite) as sink:
        scorer = Scorer.load(model, RuntimeOptions.pick(options))
        columns = scorer.manifest.text_columns
        with closing(open_inputs(input, reading, labels=scorer.labels, trained_columns=columns)) as sources:
            first = next(sources)
            kept = _kept(first, sampling.keep_columns)
            sample, meter = Sample(sampling.rows), Meter(progress)
            batches = _batches(chain([first], sources), kept, meter)
            suggest = partial(_suggest, scorer, reading)
            if sampling.unsure:
                _draw_least_confident(batches, suggest, sample)
            else:
                _draw_at_random(batches, suggest, sample, np.random.default_rng(sampling.seed))
        header, rows = [*COLUMNS, *map(_sheet_column, kept)], sample.in_order()
        if not rows:
            raise InputError(f"{input} has no text to review. Check the path and --text-column.")
        if sampling.unsure:
            header, rows = [*header, UNSURE_COLUMN], [[*row, rank] for rank, row in enumerate(rows, 1)]
        write_sheet(sink, sheet, header, rows, scorer.labels)
    return {
        "output": without_secrets(sheet),
        "rows": len(rows),
        "input_rows": meter.rows,
        "random": not sampling.unsure,
    }


class Suggestions(NamedTuple):
    texts: pa.LargeStringArray  # as the model was given them
    labels: list[str]
    confidences: np.ndarray  # NaN for a blank or oversized text, which the sheet leaves out


Suggest = Callable[[pa.LargeStringArray], Suggestions]


def _suggest(scorer: Scorer, reading: ReadOptions, texts: pa.LargeStringArray) -> Suggestions:
    """Of a web page, the editor gets the article too. Extraction is slow, so it waits until here."""
    texts = articles_of(texts, Counter()) if reading.extract_article else texts
    scores = scorer.score(texts)
    labels = list(map(scorer.task.separator.join, scores.labels_by_row()))
    return Suggestions(texts, labels, scorer.task.certainty(scores.probabilities))


@dataclass(frozen=True)
class Batch:
    source: Source
    part: Part
    texts: pa.LargeStringArray  # as stored
    kept: Sequence[str]

    def cells(self, at: int, text: str, suggested: str) -> Cells:
        """One row of the sheet."""
        row, file = self.part.batch.slice(at, 1), self.source.name
        if self.source.unit == "file":
            file = join(file, row["file"][0].as_py())
        file = file.encode(errors="surrogateescape").decode(errors="backslashreplace")
        kept = (fit_cell(join_text(row, [name])[0].as_py()) for name in self.kept)
        return [file, int(self.part.numbers[at]), fit_cell(text), suggested, "", *kept]


class Sample:
    """The rows with the lowest priorities so far, no two of which have the same key."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._heap: list[tuple[float, int, Cells]] = []  # negated priorities, so that the next to go is first
        self._keys: set[int] = set()

    @property
    def limit(self) -> float:
        """A row gets in if its priority is below this."""
        return -self._heap[0][0] if len(self._heap) == self.size else math.inf

    def wants(self, priority: float, key: int) -> bool:
        return priority < self.limit and key not in self._keys

    def add(self, priority: float, key: int, cells: Cells) -> None:
        if len(self._heap) == self.size:
            self._keys.remove(heapq.heappop(self._heap)[1])
        heapq.heappush(self._heap, (-priority, key, cells))
        self._keys.add(key)

    def in_order(self) -> list[Cells]:
        """Lowest priority first, so the top of a random sample is a random sample too."""
        return [cells for _, _, cells in sorted(self._heap, reverse=True)]


def _draw_at_random(
    batches: Iterable[Batch], suggest: Suggest, sample: Sample, random: np.random.Generator
) -> None:
    """Each row's priority is a random number. Only the rows that may get in are scored."""
    step, before = max(sample.size, FEWEST_SCORED), 0
    for batch in batches:
        priorities = random.random(len(batch.texts))
        waiting = np.argsort(priorities)
        while len(waiting := waiting[priorities[waiting] < sample.limit]):
            taken, waiting = waiting[:step], waiting[step:]
            suggestions = suggest(batch.texts.take(taken))
            for at, text, label, confidence in zip(taken.tolist(), *suggestions, strict=True):
                if not np.isnan(confidence) and sample.wants(priorities[at], before + at):
                    sample.add(priorities[at], before + at, batch.cells(at, text.as_py(), label))
        before += len(batch.texts)


def _draw_least_confident(batches: Iterable[Batch], suggest: Suggest, sample: Sample) -> None:
    """A text is taken once, or a crawler's error page could fill the sheet."""
    with Pool.of_threads(usable_cores()) as pool:
        scored = ordered_map(pool, suggest, ((batch, batch.texts) for batch in batches), taper=False)
        for batch, [(texts, labels, confidences)] in scored:
            for at in np.argsort(confidences, kind="stable").tolist():
                if not confidences[at] < sample.limit:
                    break
                text = texts[at].as_py()
                if sample.wants(confidences[at], key := text_key(text)):
                    sample.add(confidences[at], key, batch.cells(at, text, labels[at]))


def _batches(sources: Iterable[Source], kept: Sequence[str], meter: Meter) -> Iterator[Batch]:
    for source in sources:
        for part in source.numbered():
            if len(part.batch):
                yield Batch(source, part, source.stored_texts(part.batch), _kept(source, kept))
                meter.count(len(part.batch), None)


def _kept(source: Source, wanted: Sequence[str]) -> list[str]:
    return wanted_columns(source.name, column_names(source.schema, source.paths), wanted)


def _sheet_column(name: str) -> str:
    return f"input_{name}" if fold(name) in (*COLUMNS, UNSURE_COLUMN) else name
