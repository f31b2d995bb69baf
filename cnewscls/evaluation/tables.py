"""Metrics in words and cells, the same for the terminal and for the report. A table's first row is its header."""

from cnewscls.evaluation.metrics import Metrics

Table = list[list[str]]
MOST_NAMED = 10


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"


def between(bounds: list[float]) -> str:
    return " to ".join(map(percent, bounds))


def class_table(metrics: Metrics) -> Table:
    return [["Class", "Precision", "Recall", "F1", "Rows"]] + [
        [
            name,
            percent(scores["precision"] if scores["predicted"] else None),
            percent(scores["recall"] if scores["support"] else None),
            percent(scores["f1"] if scores["support"] else None),
            f"{scores['support']:,}",
        ]
        for name, scores in metrics["per_class"].items()
    ]


def confusion_rows(metrics: Metrics) -> tuple[list[str], dict[str, list[int]]]:
    """The columns' names, and the counts of each class that has rows."""
    confusion, unscored = metrics["confusion"], bool(metrics["unscored"])
    rows = zip(confusion["actual"], confusion["counts"], confusion["unscored"], strict=True)
    counts = {name: row + [left] * unscored for name, row, left in rows if left or any(row)}
    return confusion["predicted"] + ["(unscored)"] * unscored, counts


def caveats(metrics: Metrics) -> list[str]:
    """What a reader must know to read the scores rightly."""
    notes = []
    if unknown := metrics["unknown_labels"]:
        rows = sum(metrics["per_class"][name]["support"] for name in unknown)
        notes.append(f"Labels that the model does not know count as wrong ({_rows(rows)}): {_some(unknown)}.")
    if metrics["unscored"]:
        notes.append(
            f"Texts that are empty once cleaned, or oversized, count as wrong ({_rows(metrics['unscored'])})."
        )
    if absent := metrics["absent_labels"]:
        notes.append(f"Classes with no rows here are left out of macro F1: {_some(absent)}.")
    return notes


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def _some(names: list[str]) -> str:
    more = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
