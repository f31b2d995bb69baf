"""`cnewscls audit`."""

from typing import Any

import click

from cnewscls.cli.options import options_from
from cnewscls.cli.terminal import show_progress
from cnewscls.settings.reading import ReadOptions
from cnewscls.settings.training import LabelOptions


@click.command("audit")
@click.argument("data")
@click.argument("out")
@click.option("--overwrite", is_flag=True, help="Replace OUT if it exists.")
@options_from(LabelOptions, ReadOptions)
def command(data: str, out: str, overwrite: bool, **values: Any) -> None:
    """Rank the rows of a labelled file, the most probably mislabelled first. It needs no model.

    OUT's suffix chooses its format.

    \b
    Example:
      cnewscls audit cnews/cnews.train.txt suspects.csv
    """
    reading, labels = ReadOptions.pick(values), LabelOptions.pick(values)
    from cnewscls.training.audit import audit

    with show_progress() as progress:
        audit(data, out, reading, labels, overwrite=overwrite, progress=progress)
