"""`cnewscls train`."""

import shlex
from pathlib import Path
from typing import Any

import click

from cnewscls.cli.options import given, model_option, options_from
from cnewscls.cli.terminal import printable, show_progress
from cnewscls.errors import without_secrets
from cnewscls.settings.fields import field_types
from cnewscls.settings.labels import LabelOptions
from cnewscls.settings.reading import ReadOptions
from cnewscls.settings.training import TrainSettings

GROUPS = {
    "Labelled data": "train val test corrections class_weights",
    "Few labels, or none": "unlabelled labels classes other encoder",
    "Several labels, and levels": " ".join(field_types(LabelOptions)),
    "The model": "model arch cascade network_share init_from",
    "The run": "config resume overwrite device seed help",
    "Reading files": " ".join(field_types(ReadOptions)),
    "Text and words": "clean max_chars max_tokens segmenter pkuseg_model user_dict vocab_size min_count",
    "Recurrent networks": "cell layers embedding_dim hidden_size stride projection vectors window",
    "Optimisation": "epochs patience batch_size learning_rate warmup_steps clip_norm dropout",
}


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {option.name: option.get_help_record(ctx) for option in self.get_params(ctx)}
        for title, names in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([record for name in names.split() if (record := records.get(name))])


@click.command("train", cls=GroupedCommand)
@model_option
@click.option("--config", metavar="FILE.toml", help="Read settings from a file. Flags override them.")
@click.option("--resume", is_flag=True, help="Continue an interrupted training.")
@click.option("--overwrite", is_flag=True, help="Replace an existing model, once the new one is finished.")
@options_from(TrainSettings, ReadOptions)
def command(model: str, config: str | None, resume: bool, overwrite: bool, **values: Any) -> None:
    """Train a model on many labelled texts, a few, or none.

    With no --train and no --labels, it reads cnews/cnews.{train,val,test}.txt, compressed or not.

    \b
    Examples:
      cnewscls train --train news.csv --text-column title --text-column body --cascade
      cnewscls train --train few.csv --unlabelled crawl/ --arch ngram \\
                     --encoder google-bert/bert-base-chinese
      cnewscls train --labels 体育,财经,科技 --unlabelled crawl/
    """
    from cnewscls.bundle import private_folder
    from cnewscls.cli.tables import print_metrics, print_unlabelled
    from cnewscls.training.run import train

    with show_progress() as progress:
        metrics = train(
            model=model, config=config, resume=resume, overwrite=overwrite, progress=progress, **given(values)
        )
    folder, steps = printable(shlex.quote(model)), ""
    if split := next((split for split in ("test", "validation") if split in metrics), None):
        click.echo(f"On the {split} rows:")
        print_metrics(metrics[split])
    else:
        rows, crawl = metrics["unlabelled"]["rows"], (*values["unlabelled"], "CRAWL")[0]
        click.echo(f"Each class's share of {rows:,} texts of the crawl, with typical examples:")
        print_unlabelled(metrics["unlabelled"])
        click.echo("\nThere are no labelled rows to test it on, so its accuracy is unknown.")
        review = printable(
            shlex.join(["cnewscls", "review", without_secrets(crawl), "check.xlsx", "--model", model])
        )
        steps = f"\nThen, to measure its accuracy, label a sample: {review}"
    if (private := private_folder(Path(model))).exists():
        click.echo(f"Keep {printable(str(private))} to yourself: it holds some of your texts.", err=True)
    click.echo(
        f"The model is in {printable(model)}. Next: cnewscls export-onnx --model {folder}{steps}", err=True
    )
