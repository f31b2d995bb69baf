"""Which rows `review` draws."""

from dataclasses import dataclass

from cnewscls.settings.fields import Settings, setting


@dataclass(frozen=True)
class ReviewOptions(Settings):
    rows: int = setting(100, "The number of rows in the sheet.", low=1, high=100_000, metavar="N")
    unsure: bool = setting(False, "Take the least confident rows instead of a random sample.")
    each_class: bool = setting(
        False, "Draw about as many rows of each predicted class, with weights that `evaluate` uses."
    )
    known: tuple[str, ...] = setting(
        (), "Leave out the texts of these labelled rows or sheets. Repeatable.", metavar="PATH"
    )
    seed: int | None = setting(
        None, "Draw the same sample on every run.  [default: a new sample]", low=0, metavar="N"
    )
    keep_columns: tuple[str, ...] = setting(
        (), "Add these input columns, such as a URL. Repeat the flag, or use commas.", metavar="NAMES"
    )
    overwrite: bool = setting(False, "Replace an existing sheet, with any labels that were typed into it.")
