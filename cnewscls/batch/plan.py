"""All that decides what a job writes. It is small, and travels to a cluster's workers."""

import json
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO

import pyarrow as pa
import xxhash

from cnewscls.formats.reader import open_input
from cnewscls.formats.source import Source
from cnewscls.formats.writer import Writer, open_writer
from cnewscls.settings.fields import stored
from cnewscls.settings.job import JobOptions
from cnewscls.settings.reading import ReadOptions
from cnewscls.settings.scoring import ColumnOptions


@dataclass(frozen=True)
class Plan:
    labels: tuple[str, ...]
    trained_columns: tuple[str, ...]
    model_hashes: tuple[str, ...]  # the first is written; work that was done under any of them is recognised
    reading: ReadOptions
    columns: ColumnOptions
    job: JobOptions

    @property
    def model_hash(self) -> str:
        return self.model_hashes[0]

    @property
    def predictions_keys(self) -> list[str]:
        """These change with whatever changes a prediction column; not with workers, device or batch size."""
        return [
            digest(model, self.trained_columns, self.reading, self.columns) for model in self.model_hashes
        ]

    @property
    def output_keys(self) -> list[str]:
        """These change with whatever changes an output file."""
        writing = (self.job.output_format, self.job.keep_columns, self.job.spreadsheet_safe)
        return [digest(key, *writing) for key in self.predictions_keys]

    def open_input(self, path: str, batch_bytes: int) -> AbstractContextManager[Source]:
        labels, trained = self.labels, self.trained_columns
        return open_input(path, self.reading, labels=labels, trained_columns=trained, batch_bytes=batch_bytes)

    def open_writer(
        self, sink: BinaryIO, name: str, schema: pa.Schema, source: Source
    ) -> AbstractContextManager[Writer]:
        format, safe = self.job.output_format, self.job.spreadsheet_safe
        return open_writer(sink, name, schema, format=format, source=source, spreadsheet_safe=safe)


def digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, default=stored, sort_keys=True).encode())
