"""`cnewscls annotate`."""

import shlex
from typing import Any

import click

from cnewscls.cli.options import options_from
from cnewscls.cli.terminal import print_json, printable, show_progress
from cnewscls.errors import without_secrets
from cnewscls.settings.annotating import AnnotateOptions
from cnewscls.settings.reading import ReadOptions

FAILURES = {
    "refused": "The service refused",
    "no_label": "The reply was no label for",
    "rejected": "The server rejected the request for",
    "cut": "The server cut the prompt of",
    "unanswered": "The server gave no reply for",
}


@click.command("annotate")
@click.argument("input", metavar="IN")
@click.argument("output", metavar="SHEET")
@options_from(AnnotateOptions, ReadOptions)
def command(input: str, output: str, **options: Any) -> None:
    """Have an LLM label the rows that teach a model most.

    IN is anything that classify reads, and SHEET is an .xlsx or .csv file. The texts are sent to --llm-url.
    Each answer is saved as it comes, so the same command goes on after a stop, or with a larger --rows.

    \b
    Example:
      cnewscls annotate crawl/ answers.csv --classes classes.csv \\
                        --llm MODEL --llm-url http://localhost:8000/v1
    """
    from cnewscls.annotating.run import annotate

    with show_progress() as progress:
        result = annotate(input, output, progress=progress, **options)
    if options["dry_run"]:
        print_json(result["request"], indent=2)
        click.echo(
            f"Nothing was sent. {result['rows']:,} such requests would go to {printable(result['url'])}, "
            f"with about {result['estimated_tokens']:,} input tokens in all."
        )
        return
    tokens = result["tokens"]
    lines = [
        f"{output} has {result['rows']:,} rows. The LLM's labels: {_listed(result['labels'])}.",
        f"Tokens used: {tokens['input']:,} in, {tokens['output']:,} out.",
    ]
    for kind, classes in result["failures"].items():
        lines.append(
            f"{FAILURES[kind]} {sum(classes.values()):,} rows, which seem to be: {_listed(classes)}."
        )
    train = [
        "cnewscls",
        "train",
        *(word for path in (output, *options["known"]) for word in ("--train", path)),
    ]
    train += ["--classes", options["classes"], *["--multi-label"] * options["multi_label"]]
    train += ["--other", options["other"]] if options["other"] else []
    lines.append(f"Next: {shlex.join(map(without_secrets, [*train, '--arch', 'ngram']))}")
    for line in lines:
        click.echo(printable(line), err=True)


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{label} {count:,}" for label, count in counts.items())
