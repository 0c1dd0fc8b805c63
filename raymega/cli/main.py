"""The `raymega` command."""

import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from raymega import __version__
from raymega.cli.demo import demo
from raymega.cli.evaluate import evaluate
from raymega.cli.exits import exit_status
from raymega.cli.export import export
from raymega.cli.importing import import_, without_local_rank
from raymega.cli.inspect import inspect
from raymega.cli.plan import plan
from raymega.cli.prepare import prepare
from raymega.cli.rehearse import drill, verify
from raymega.cli.train import sweep, train
from raymega.cli.watch import report, status

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
# In the order of the work.
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo,
    "prepare": prepare,
    "import": import_,
    "plan": plan,
    "verify": verify,
    "drill": drill,
    "sweep": sweep,
    "train": train,
    "status": status,
    "inspect": inspect,
    "report": report,
    "eval": evaluate,
    "export": export,
}
for _name, _command in _COMMANDS.items():
    app.command(_name, context_settings={"ignore_unknown_options": _command is train})(_command)  # Megatron's flags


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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a corpus may have letters that the terminal lacks
    with exit_status():
        app(without_local_rank(sys.argv[1:]), prog_name="raymega")
