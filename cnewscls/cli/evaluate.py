"""`cnewscls evaluate`."""

import json
import logging
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from cnewscls.cli.options import json_option, model_option, options_from
from cnewscls.cli.terminal import print_json, show_progress
from cnewscls.errors import CnewsclsError, UsageError, without_secrets
from cnewscls.settings.fields import Settings, setting
from cnewscls.settings.reading import ReadOptions
from cnewscls.settings.scoring import RuntimeOptions

if TYPE_CHECKING:
    from cnewscls.inference.scorer import Scorer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluateOptions(Settings):
    target_precision: float = setting(
        0.99, "Find the threshold at which this share of the kept rows is right.", low=0, high=1, metavar="P"
    )
    save_thresholds: str | None = setting(
        None, "Write a threshold for each label that gives it the target precision.", metavar="FILE.json"
    )
    sublabel_column: str | None = setting(
        None, "The column with the labels' second level.  [default: the model's]", metavar="NAME"
    )
    by: str | None = setting(None, "Also score each value of this column apart.", metavar="COLUMN")
    against: str | None = setting(
        None, "Compare row by row, and exit with 1 if significantly worse than it.", metavar="OLD_MODEL"
    )
    report: str | None = setting(None, "Also write a self-contained page.", metavar="FILE.html")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.report is not None and not self.report.lower().endswith((".html", ".htm")):
            raise UsageError(f"--report takes a name that ends in .html, not {self.report!r}.")
        if self.save_thresholds is not None and not self.save_thresholds.lower().endswith(".json"):
            raise UsageError(
                f"--save-thresholds takes a name that ends in .json, not {self.save_thresholds!r}."
            )


@click.command("evaluate")
@click.argument("data")
@model_option
@json_option
@options_from(EvaluateOptions, ReadOptions, RuntimeOptions)
def command(data: str, model: str, as_json: bool, **values: Any) -> None:
    """Score a model on a labelled file.

    \b
    Example:
      cnewscls evaluate cnews/cnews.test.txt --report report.html
      cnewscls evaluate labelled.csv --by publisher --against old-model
    """
    options, reading, runtime = (
        EvaluateOptions.pick(values),
        ReadOptions.pick(values),
        RuntimeOptions.pick(values),
    )
    from cnewscls.bundle import model_files
    from cnewscls.evaluation.evaluate import evaluate
    from cnewscls.evaluation.report import render_report
    from cnewscls.formats.atomic import EVALUATION_REPORT, check_writes, open_own, side_inputs, thresholds_of

    models = [*model_files(model), *(model_files(options.against) if options.against else [])]
    check_writes(
        [("the report", options.report), ("the thresholds", options.save_thresholds)],
        [("the input", data), *side_inputs(data, reading), *models],
    )
    scorer = _load(model, runtime)
    old = None if options.against is None else _load(options.against, runtime)
    report = open_own(options.report, EVALUATION_REPORT) if options.report else nullcontext()
    saved = (
        open_own(options.save_thresholds, thresholds_of(scorer.labels))
        if options.save_thresholds
        else nullcontext()
    )
    with report as page, saved as thresholds, show_progress() as progress:
        result = evaluate(
            data,
            scorer,
            reading,
            target_precision=options.target_precision,
            by_label=options.save_thresholds is not None,
            sublabel_column=options.sublabel_column,
            by=options.by,
            old=old,
            progress=progress,
        )
        if thresholds is not None:
            thresholds.write(_thresholds(result.metrics["target"]))
        if page is not None:
            progress("Explaining the mistakes", None)
            page.write(render_report(result, scorer, without_secrets(click.format_filename(data))).encode())
    if as_json:
        print_json(result.metrics)
    else:
        _print(result.metrics)
    for path in filter(None, (options.report, options.save_thresholds)):
        logger.info("Wrote %s.", path)
    if old and result.metrics["against"]["verdict"] == "worse":
        raise CnewsclsError(
            f"{model} is significantly worse than {options.against} on {data}. Keep the old model."
        )


def _load(folder: str, runtime: RuntimeOptions) -> "Scorer":
    from cnewscls.bundle import read_manifest
    from cnewscls.inference.scorer import Scorer

    if runtime.precision != "fp32" or "fp32" in read_manifest(folder).exports:
        return Scorer.load(folder, runtime)
    from cnewscls.training.stages import checkpoint_scorer

    logger.info("%s has not been exported, so its checkpoint is scored.", folder)
    return checkpoint_scorer(folder, runtime.device)


def _thresholds(target: dict[str, Any]) -> bytes:
    if unmet := [label for label, kept in target["labels"].items() if not kept["rows"]]:
        logger.warning(
            "No threshold gives %g%% precision here for: %s. Their threshold is 1, which keeps no row.",
            *(100 * target["precision"], ", ".join(unmet)),
        )
    found = {label: kept["threshold"] for label, kept in target["labels"].items()}
    return json.dumps(found, ensure_ascii=False, indent=1).encode() + b"\n"


def _print(metrics: dict[str, Any]) -> None:
    from cnewscls.cli.tables import print_metrics, print_table
    from cnewscls.evaluation import tables

    print_metrics(metrics)
    click.echo()
    print_table(tables.coverage_table(metrics))
    click.echo(tables.target_advice(metrics["target"]))
    if "labels" in metrics["target"]:
        click.echo()
        print_table(tables.threshold_table(metrics["target"]))
    if "by" in metrics:
        click.echo()
        print_table(tables.group_table(metrics["by"]))
    if "against" in metrics:
        click.echo(f"\n{tables.verdict(metrics)}")
