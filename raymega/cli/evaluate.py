"""`raymega eval`."""

from typing import Annotated, Literal

import typer

from raymega.cli.arguments import Json, Overrides, RunFolder, show
from raymega.display import format_table, format_value


def evaluate(
    run: RunFolder,
    overrides: Overrides = None,
    split: Annotated[Literal["valid", "test"], typer.Option(help="The share of data.split to score.")] = "valid",
    as_json: Json = False,
) -> None:
    """Score a checkpoint, on any layout: loss and perplexity, or SQuAD's exact match and F1."""
    import raymega

    metrics = raymega.evaluate(run, overrides or (), split=split)
    lines = format_table([(name, format_value(value)) for name, value in metrics.items()])
    show(metrics, lines, as_json)
