"""VS Code's launch.json, with a configuration that debugs Megatron."""

import re
import shlex
from dataclasses import replace
from typing import Any

from raymega.errors import UserError
from raymega.importers import megatron
from raymega.importers.conversion import Conversion
from raymega.importers.launch_command import LaunchCommand, unwrap
from raymega.importers.launch_file import LaunchFile
from raymega.importers.loose_json import parse_json
from raymega.importers.megatron.launcher import account_for_environment
from raymega.importers.shell import Command, Word
from raymega.importers.text import PLACEHOLDER

_VARIABLE = re.compile(r"\$\{(?:\w+:)?([\w.]+)\}")


def matches(launch_file: LaunchFile) -> bool:
    code = "".join(line for line in launch_file.text.split("\n") if not line.lstrip().startswith("//")).lstrip()
    return bool(re.match(r"\{\s*[\"/]|/\*", code) and re.search(r"\"(configurations|args)\"\s*:", code))


def convert(launch_file: LaunchFile) -> Conversion:
    data = parse_json(launch_file.text, launch_file.path)
    listed = data.get("configurations", [data])
    found = {}
    for index, entry in enumerate(listed if isinstance(listed, list) else [], 1):
        launch = _launch(entry, launch_file) if isinstance(entry, dict) else None
        if launch and megatron.is_megatron(launch):
            found[str(entry.get("name", index))] = entry, launch
    if not found:
        raise UserError(
            f"{launch_file.path} has no configuration that runs Megatron; import the training script instead"
        )
    name = launch_file.preset or next(iter(found))
    if name not in found:
        raise UserError(
            f"{launch_file.path} has no Megatron configuration {name!r}; use --preset with one of {list(found)}"
        )
    entry, launch = found[name]
    conversion = megatron.convert_launch(
        launch, replace(launch_file, text="")
    )  # JSON is no script, and writes no side file
    conversion.dialect += " in launch.json"
    if len(found) > 1 and not launch_file.preset:
        conversion.findings.append(f"This is the configuration {name!r}. --preset takes another of {list(found)}.")
    if isinstance(entry.get("env"), dict):
        account_for_environment(conversion, entry["env"])
    if others := [key for key in entry if key not in ("module", "program", "args")]:
        conversion.note("not needed", ", ".join(others), "they set up the debugger")
    return conversion


def _launch(entry: dict[str, Any], launch_file: LaunchFile) -> LaunchCommand | None:
    arguments = entry.get("args", [])
    try:
        arguments = shlex.split(arguments) if isinstance(arguments, str) else list(arguments)
    except (ValueError, TypeError):
        raise UserError(f"{launch_file.path}: `args` of {entry.get('name')!r} is malformed; make it a list") from None
    start = ["python", "-m", entry["module"]] if "module" in entry else ["python", entry.get("program", "")]
    words = []
    at = max(0, launch_file.text.find(f'"{entry.get("name")}"'))
    line = launch_file.text.count("\n", 0, at) + 1
    for text in map(str, [*start, *arguments]):
        found = launch_file.text.find(f'"{text}"', at)
        if text != "python" and found >= 0:
            line += launch_file.text.count("\n", at, found)
            at = found
        words.append(_word(text, line, launch_file))
    return unwrap(Command(tuple(words), words[0].line))


def _word(text: str, line: int, launch_file: LaunchFile) -> Word:
    text = _VARIABLE.sub(lambda found: launch_file.variables.get(found[1], found[0]), text)
    if found := _VARIABLE.search(text):
        return Word(text, line, f"{found[0]} on line {line} is VS Code's; give it with --var {found[1]}=VALUE")
    found = PLACEHOLDER.search(text)
    return Word(text, line, f"{found[0]} is a placeholder, on line {line}" if found else None)
