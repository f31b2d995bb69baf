"""Tables on stdout. They are padded by display width and never cut: a narrow terminal wraps them."""

from collections.abc import Sequence
from typing import Any

import click
from rich.cells import cell_len

from cnewscls.cli.terminal import printable
from cnewscls.evaluation import tables


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first column is aligned left, the others right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        click.echo("  ".join([row[0] + gaps[0], *map(str.__add__, gaps[1:], row[1:])]).rstrip())


def print_metrics(metrics: dict[str, Any]) -> None:
    print_table(tables.class_table(metrics))
    if note := tables.class_note(metrics):
        click.echo(note)
    _print_confusion(metrics)
    title, detail = tables.score_title(metrics), tables.score_detail(metrics)
    micro = f"micro F1 {metrics['micro_f1']:.2%}, " if metrics.get("multi_label") else ""
    click.echo(
        f"\n{title} {tables.score(metrics)} ({detail}), rows {metrics['rows']:,}.\n"
        f"Macro F1 {metrics['macro_f1']:.2%}, {micro}calibration error {metrics['ece']:.2%}."
    )
    if parent := metrics.get("parent"):
        click.echo(
            f"At the first level: {title.lower()} {tables.score(parent)}, "
            f"macro F1 {parent['macro_f1']:.2%}, micro F1 {parent['micro_f1']:.2%}."
        )
    for note in tables.caveats(metrics):
        click.echo(printable(note))


def print_unlabelled(found: dict[str, Any]) -> None:
    """Each class's share of a crawl, and some typical texts. A stored model has none of those."""
    for label, share in found["label_shares"].items():
        click.echo(f"{printable(label)}: {share:.1%}")
        for example in found.get("examples", {}).get(label, []):
            click.echo(f"    {printable(example)}")


def _print_confusion(metrics: dict[str, Any]) -> None:
    if tables.fits_matrix(metrics):
        caption = "Confusion matrix (a row for each true class, a column for each answer):"
        names, counts = tables.confusion_rows(metrics)
        table = [["", *names], *([name, *map(str, row)] for name, row in counts.items())]
    else:
        caption, table = tables.confused_pairs(metrics)
    click.echo(f"\n{caption}")
    print_table(table)
