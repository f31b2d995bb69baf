"""How a job runs, and what it writes."""

from dataclasses import dataclass

from cnewscls.settings.fields import Settings, setting
from cnewscls.settings.reading import OUTPUT_FORMATS


@dataclass(frozen=True)
class RunOptions(Settings):
    """What `classify` and `segment` share."""

    workers: int | None = setting(
        None, "Threads to work on.  [default: all usable cores]", low=1, metavar="N"
    )
    overwrite: bool = setting(False, "Replace an existing output, once the new one is whole.")


@dataclass(frozen=True)
class JobOptions(RunOptions):
    output_format: str | None = setting(
        None, "The output's format.  [default: by its suffix; tsv for stdout]", choices=OUTPUT_FORMATS
    )
    keep_finished: bool = setting(
        False, "In a folder, keep the files that an earlier model labelled, and label only the others."
    )
    keep_columns: tuple[str, ...] = setting(
        (), "Copy only these input columns. Repeat it, or use commas.", metavar="NAMES"
    )
    spreadsheet_safe: bool = setting(False, "In CSV and TSV, text that starts like a formula stays text.")
    summary: str | None = setting(None, "Write the job's figures as JSON.", metavar="FILE.json")
    scheduler: str | None = setting(
        None, "Run on the Dask cluster at this address; `local` starts one.", metavar="ADDRESS"
    )
