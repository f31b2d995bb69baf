import shlex
from typing import Any

import click

from cnewscls.cli.options import given, model_option, options_from
from cnewscls.cli.terminal import show_progress
from cnewscls.settings.reading import ReadOptions
from cnewscls.settings.training import TrainSettings


@click.command("train")
@model_option
@click.option("--config", metavar="FILE.toml", help="Settings from a file; flags override them.")
@click.option("--resume", is_flag=True, help="Go on with an interrupted training.")
@click.option("--overwrite", is_flag=True, help="Replace an existing model, once the new one is finished.")
@options_from(TrainSettings, ReadOptions)
def command(model: str, config: str | None, resume: bool, overwrite: bool, **values: Any) -> None:
    """Train a model on labelled text.

    With no --train it reads cnews/cnews.{train,val,test}.txt, compressed or not.

    \b
    Example:
      cnewscls train --train news.csv --text-column title --text-column body --cascade
    """
    from cnewscls.cli.tables import print_metrics
    from cnewscls.training.run import train

    with show_progress() as progress:
        metrics = train(
            model=model, config=config, resume=resume, overwrite=overwrite, progress=progress, **given(values)
        )
    split = "test" if "test" in metrics else "validation"
    click.echo(f"On the {split} rows:")
    print_metrics(metrics[split])
    click.echo(f"The model is in {model}. Next: cnewscls export-onnx --model {shlex.quote(model)}", err=True)
