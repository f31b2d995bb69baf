import click

from cnewscls.cli.options import model_option
from cnewscls.settings.scoring import PRECISIONS


@click.command("export-onnx")
@model_option
@click.option(
    "--precision", type=click.Choice(PRECISIONS), default="fp32", help="fp16 is for CUDA, and int8 for CPUs."
)
@click.option(
    "--val", metavar="PATH", help="Rows to compare fp16 or int8 with fp32 on.  [default: training's own]"
)
def command(model: str, precision: str, val: str | None) -> None:
    """Export a trained model to ONNX, and check the result.

    \b
    Example:
      cnewscls export-onnx --model model --precision int8
    """
    from cnewscls.exporting.export import export_onnx

    for name, report in export_onnx(model, precision=precision, val=val).items():
        click.echo(f"{name}: {', '.join(report['paths'])} ({report['bytes'] / 1e6:.1f} MB)")
        click.echo(f"  Scores are within {report['difference']:.1e} of the checkpoint's.")
        if "agreement" in report:
            click.echo(
                f"  It gives fp32's label for {report['agreement']:.2%} of {report['rows']} validation rows."
            )
        if report.get("arithmetic_checked") is False:
            click.echo(
                "  A CPU computes in fp32, so the rounded weights were checked, but not fp16 arithmetic.\n"
                "  To check that too, run this command on a machine with a GPU."
            )
