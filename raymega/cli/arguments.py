"""Arguments that several commands share."""

from typing import Annotated

import typer

ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG.yaml", help="The job.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[key=value]...", help="Settings to change, such as optim.lr=1e-4.", show_default=False),
]
RunFolder = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, or one of its checkpoints.", show_default=False)
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
