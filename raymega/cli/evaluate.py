"""`raymega eval`."""

import json
from typing import Annotated, Literal

import typer

from raymega.cli.arguments import Json, Overrides, RunFolder


def evaluate(
    run: RunFolder,
    overrides: Overrides = None,
    split: Annotated[Literal["valid", "test"], typer.Option(help="The share of data.split to score.")] = "valid",
    as_json: Json = False,
) -> None:
    """Score a checkpoint, on any layout: loss and perplexity, or SQuAD's exact match and F1."""
    import raymega

    metrics = raymega.evaluate(run, overrides or (), split=split)
    lines = [f"{name:16}{'not finite' if value is None else f'{value:.6g}'}" for name, value in metrics.items()]
    print(json.dumps(metrics) if as_json else "\n".join(lines))
