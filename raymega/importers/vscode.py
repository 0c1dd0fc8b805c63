"""VS Code's launch.json, with a configuration that debugs Megatron."""

import re
import shlex
from dataclasses import replace
from typing import Any

from raymega.errors import UserError
from raymega.importers import megatron
from raymega.importers.cleaning import PLACEHOLDER
from raymega.importers.draft import Draft
from raymega.importers.launch import Launch, unwrap
from raymega.importers.loose_json import parse_json
from raymega.importers.megatron.launcher import account_for_environment
from raymega.importers.shell import Command, Word
from raymega.importers.source import Source

_VARIABLE = re.compile(r"\$\{(?:\w+:)?([\w.]+)\}")


def matches(source: Source) -> bool:
    code = "".join(line for line in source.text.split("\n") if not line.lstrip().startswith("//")).lstrip()
    return bool(re.match(r"\{\s*[\"/]|/\*", code) and re.search(r"\"(configurations|args)\"\s*:", code))


def convert(source: Source) -> Draft:
    data = parse_json(source.text, source.path)
    listed = data.get("configurations", [data])
    found = {
        str(entry.get("name", index)): (entry, launch)
        for index, entry in enumerate(listed if isinstance(listed, list) else [], 1)
        if isinstance(entry, dict) and (launch := _launch(entry, source)) and megatron.is_megatron(launch)
    }
    if not found:
        raise UserError(f"{source.path} has no configuration that runs Megatron; import the training script instead")
    name = source.preset or next(iter(found))
    if name not in found:
        raise UserError(f"{source.path} has no Megatron configuration {name!r}; use --preset with one of {list(found)}")
    entry, launch = found[name]
    draft = megatron.convert_launch(launch, replace(source, text=""))  # JSON is no script, and writes no side file
    draft.dialect += " in launch.json"
    if len(found) > 1 and not source.preset:
        draft.findings.append(f"This is the configuration {name!r}. --preset takes another of {list(found)}.")
    if isinstance(entry.get("env"), dict):
        account_for_environment(draft, entry["env"])
    if others := [key for key in entry if key not in ("module", "program", "args")]:
        draft.note("not needed", ", ".join(others), "they set up the debugger")
    return draft


def _launch(entry: dict[str, Any], source: Source) -> Launch | None:
    arguments = entry.get("args", [])
    try:
        arguments = shlex.split(arguments) if isinstance(arguments, str) else list(arguments)
    except (ValueError, TypeError):
        raise UserError(f"{source.path}: `args` of {entry.get('name')!r} is malformed; make it a list") from None
    start = ["python", "-m", entry["module"]] if "module" in entry else ["python", entry.get("program", "")]
    words, at = [], max(0, source.text.find(f'"{entry.get("name")}"'))
    line = source.text.count("\n", 0, at) + 1
    for text in map(str, [*start, *arguments]):
        if text != "python" and (found := source.text.find(f'"{text}"', at)) >= 0:
            line, at = line + source.text.count("\n", at, found), found
        words.append(_word(text, line, source))
    return unwrap(Command(tuple(words), words[0].line))


def _word(text: str, line: int, source: Source) -> Word:
    text = _VARIABLE.sub(lambda found: source.variables.get(found[1], found[0]), text)
    if found := _VARIABLE.search(text):
        return Word(text, line, f"{found[0]} on line {line} is VS Code's; give it with --var {found[1]}=VALUE")
    found = PLACEHOLDER.search(text)
    return Word(text, line, f"{found[0]} is a placeholder, on line {line}" if found else None)
