"""Progress on stderr: a bar on a terminal, otherwise a plain line now and then."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click

from cnewscls.settings.progress import Progress

SECONDS_BETWEEN_LINES = 10


@contextmanager
def show_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _lines()
        return
    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeRemainingColumn(),
    )
    with rich.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Starting", total=None)

        def update(text: str, fraction: float | None) -> None:
            bar.update(task, description=text, completed=fraction, total=None if fraction is None else 1)

        yield update


def _lines() -> Progress:
    last = time.monotonic()

    def update(text: str, fraction: float | None) -> None:
        nonlocal last
        if time.monotonic() - last >= SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            click.echo(text if fraction is None else f"{text} ({fraction:.0%})", err=True)

    return update
