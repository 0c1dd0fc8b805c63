"""`raymega import`, and Megatron's flags on `raymega train`."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from raymega.cli.arguments import Json
from raymega.config.schema import Config
from raymega.display import printable, say
from raymega.errors import UserError


def import_(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A shell script, a launch.json or a NeMo YAML.")],
    out: Annotated[Path, typer.Option(metavar="CONFIG.yaml", help="The config to write.")],
    preset: Annotated[str | None, typer.Option(metavar="NAME", help="One of the file's configurations.")] = None,
    var: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A variable that the file reads; 1=VALUE for $1.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a config that was edited.")] = False,
    as_json: Json = False,
) -> None:
    """Turn another tool's launch file into a config, and report on it. Nothing in the file is run."""
    from raymega.importers.detect import import_file
    from raymega.importers.launch_file import LaunchFile
    from raymega.importers.output import render, write
    from raymega.importers.report import report, report_data

    if out.resolve() == Path(file).resolve():
        raise UserError(f"--out is the launch file itself, {file}; choose another")
    try:
        conversion, config = import_file(LaunchFile.read(file, dict(map(_variable, var or ())), preset))
    except UserError as error:
        raise UserError(printable(str(error))) from None
    if write(render(conversion, config, file), out, force):
        say(f"raymega: replaced the earlier {out}", sys.stderr)
    if as_json:
        print(json.dumps(report_data(conversion, config, file, str(out)), indent=2))
    else:
        print(report(conversion, config, file, str(out)))


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise UserError(f"--var {text} is not NAME=VALUE; write, for example, --var DATA_DIR=/data")
    return name, value


def config_from_flags(arguments: list[str]) -> Config:
    """Return what Megatron's flags and any overrides among them ask for, and warn of what is left out."""
    from raymega.config.load import load_config
    from raymega.importers.detect import finish
    from raymega.importers.megatron import convert_flags
    from raymega.importers.report import warnings

    ranks = os.environ.get("WORLD_SIZE", "") if "LOCAL_RANK" in os.environ else ""
    conversion, overrides = convert_flags(arguments, int(ranks) if ranks.isdecimal() else None)
    config = finish(conversion, "megatron")
    if os.environ.get("RANK", "0") == "0":
        for warning in warnings(conversion):
            say(f"raymega: {warning}", sys.stderr)
    return load_config(config, overrides)


def without_local_rank(arguments: list[str]) -> list[str]:
    """Drop what torch.distributed.launch and deepspeed put before the command. They set LOCAL_RANK too."""
    return arguments[1:] if arguments and arguments[0].startswith(("--local_rank=", "--local-rank=")) else arguments
