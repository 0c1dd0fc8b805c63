"""The `raymega` command."""

import sys
from typing import Annotated

import typer

from raymega import __version__
from raymega.cli.demo import demo
from raymega.cli.evaluate import evaluate
from raymega.cli.exits import exit_status
from raymega.cli.export import export
from raymega.cli.importing import import_, without_local_rank
from raymega.cli.plan import plan
from raymega.cli.prepare import prepare
from raymega.cli.rehearse import drill, verify
from raymega.cli.train import sweep, train

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (demo, prepare, plan, sweep, export, verify, drill):
    app.command()(command)
app.command(context_settings={"ignore_unknown_options": True})(train)  # those are Megatron's flags
app.command("import")(import_)
app.command("eval")(evaluate)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"raymega {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Elastic, Megatron-style training on Ray. Start with `raymega demo`."""


def main() -> None:
    with exit_status():
        app(without_local_rank(sys.argv[1:]), prog_name="raymega")
