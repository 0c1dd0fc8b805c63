"""`raymega export`."""

from dataclasses import asdict
from typing import Annotated

import typer

from raymega.cli.arguments import Json, show


def export(
    run: Annotated[str, typer.Argument(metavar="RUN_DIR", help="A run folder, or one checkpoint.", show_default=False)],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.", show_default=False)],
    as_json: Json = False,
) -> None:
    """Write a model and its tokenizer for Hugging Face transformers, and check its logits."""
    import raymega

    done = raymega.export(run, out)
    lines = [f"Wrote step {done.step} to {done.folder} as {done.class_name}; logits agree to {done.difference:.1e}."]
    if not done.has_tokenizer:
        lines.append("The run had no tokenizer, so the folder has none.")
    show(asdict(done) | {"folder": str(done.folder)}, lines, as_json)
