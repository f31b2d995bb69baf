"""An evaluation as one HTML page, with no script and nothing to fetch."""

from importlib import resources

from cnewscls.evaluation import tables
from cnewscls.evaluation.charts import axis, heat_map, line_chart
from cnewscls.evaluation.elements import Markup, element
from cnewscls.evaluation.evaluate import Evaluation, Mistake
from cnewscls.evaluation.explain import explain
from cnewscls.evaluation.metrics import Metrics
from cnewscls.evaluation.shading import shaded_text
from cnewscls.inference.scorer import Scorer

HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def render_report(evaluation: Evaluation, scorer: Scorer, data: str) -> str:
    metrics = evaluation.metrics
    title = f"Evaluation on {data}"
    about = f"{scorer.manifest.architecture} · {len(scorer.labels)} classes · model {scorer.model_hash[:12]}"
    sections = [
        element("header", element("h1", title), element("p", about)),
        *_summary(metrics),
        _pair(
            _section("Classes", _table(tables.class_table(metrics))),
            _section(
                "Confusion",
                heat_map(*tables.confusion_rows(metrics)),
                note="True classes down, answers across.",
            ),
        ),
        *_groups(metrics),
        _confidence(metrics),
        *_training(scorer.manifest.history),
        _mistakes(evaluation.mistakes, scorer),
    ]
    style = Markup(resources.files(__package__).joinpath("report.css").read_text("utf-8"))
    head = element("head", HEAD, element("title", title), element("style", style))
    return "<!doctype html>\n" + element("html", head, element("body", *sections), lang="en") + "\n"


def _summary(metrics: Metrics) -> list[Markup]:
    figures = (
        (
            "Accuracy",
            tables.percent(metrics["accuracy"]),
            f"95% interval {tables.between(metrics['accuracy_interval'])}",
        ),
        ("Macro F1", tables.percent(metrics["macro_f1"]), "Each class counts the same"),
        ("Calibration error", tables.percent(metrics["ece"]), "Confidence against accuracy"),
        ("Rows", f"{metrics['rows']:,}", f"{round(metrics['rows'] * (1 - metrics['accuracy'])):,} wrong"),
    )
    tiles = [
        element("div", element("span", name), element("b", value), element("small", detail))
        for name, value, detail in figures
    ]
    notes = ([tables.verdict(metrics)] if "against" in metrics else []) + tables.caveats(metrics)
    return [element("div", *tiles, class_="tiles"), *(element("p", note, class_="notice") for note in notes)]


def _groups(metrics: Metrics) -> list[Markup]:
    if "by" not in metrics:
        return []
    return [_section(f"By {metrics['by']['column']}", _table(tables.group_table(metrics["by"])))]


def _confidence(metrics: Metrics) -> Markup:
    bins = [(part["confidence"], part["accuracy"]) for part in metrics["calibration"]]
    kept = [(part["coverage"], part["accuracy"]) for part in metrics["coverage"] if part["rows"]]
    calibration = line_chart(
        "Calibration (a larger dot has more rows)",
        axis("Confidence", [0, 1], percent=True),
        axis("Accuracy", [0, 1], percent=True),
        {"Model": bins},
        guide=[(0, 0), (1, 1)],
        rows=[part["rows"] for part in metrics["calibration"]],
    )
    coverage = line_chart(
        "Accuracy of the rows above a threshold",
        axis("Coverage", [1, *(share for share, _ in kept)], percent=True),
        axis("Accuracy", [1, *(accuracy for _, accuracy in kept)], percent=True),
        {"Model": kept},
    )
    thresholds = element("details", element("summary", "Thresholds"), _table(tables.coverage_table(metrics)))
    return _section(
        "Confidence", _pair(calibration, coverage), thresholds, note=tables.target_advice(metrics["target"])
    )


def _training(history: list[dict[str, float]]) -> list[Markup]:
    if not history:
        return []
    epoch, train, validation, accuracy = (
        [entry[key] for entry in history] for key in ("epoch", "train_loss", "val_loss", "val_accuracy")
    )
    epochs = axis("Epoch", epoch, finest=1)
    losses = {
        "Training": list(zip(epoch, train, strict=True)),
        "Validation": list(zip(epoch, validation, strict=True)),
    }
    charts = (
        line_chart("Loss", epochs, axis("Loss", [0, *train, *validation]), losses),
        line_chart(
            "Validation accuracy",
            epochs,
            axis("Accuracy", accuracy, percent=True),
            {"Validation": list(zip(epoch, accuracy, strict=True))},
        ),
    )
    return [_section("Training", _pair(*charts))]


def _mistakes(mistakes: list[Mistake], scorer: Scorer) -> Markup:
    items = [
        element(
            "article",
            element(
                "h3",
                element("span", mistake.label, class_="label right"),
                " taken for ",
                element("span", mistake.predicted, class_="label wrong"),
                element("small", f"confidence {mistake.confidence:.1%} · row {mistake.row}"),
            ),
            shaded_text(explain(scorer, mistake.text, mistake.predicted)),
        )
        for mistake in mistakes
    ]
    note = "The darker a word, the more the answer rests on it." if items else "No scored row is wrong."
    return _section("Most confident mistakes", *items, note=note)


def _section(title: str, *content: Markup, note: str = "") -> Markup:
    return element("section", element("h2", title), element("p", note, class_="note"), *content)


def _pair(*halves: Markup) -> Markup:
    return element("div", *halves, class_="pair")


def _table(rows: tables.Table) -> Markup:
    header = element("tr", *(element("th", cell) for cell in rows[0]))
    body = (element("tr", *(element("td", cell) for cell in row)) for row in rows[1:])
    return element("div", element("table", header, *body, class_="figures"), class_="scroll")
