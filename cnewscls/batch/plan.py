"""All that decides what a job writes. It is small, and travels to a cluster's workers."""

import dataclasses
import json
from dataclasses import dataclass

import xxhash

from cnewscls.settings.job import JobOptions
from cnewscls.settings.reading import ReadOptions
from cnewscls.settings.scoring import ColumnOptions


@dataclass(frozen=True)
class Plan:
    labels: tuple[str, ...]
    trained_columns: tuple[str, ...]
    model_hash: str
    reading: ReadOptions
    columns: ColumnOptions
    job: JobOptions

    @property
    def predictions_key(self) -> str:
        """Changes with whatever changes a prediction column; not with workers, device or batch size."""
        return digest(self.model_hash, self.trained_columns, self.reading, self.columns)

    @property
    def output_key(self) -> str:
        """Changes with whatever changes an output file."""
        return digest(
            self.predictions_key, self.job.output_format, self.job.keep_columns, self.job.spreadsheet_safe
        )


def digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, default=dataclasses.asdict, sort_keys=True).encode())
