"""A command's flags, or a JSON side file, as a `Sheet`."""

import re
from pathlib import PurePosixPath

from raymega.config.check import UNFILLED
from raymega.config.decode import flatten
from raymega.importers.draft import Draft
from raymega.importers.launch import Launch
from raymega.importers.loose_json import parse_json
from raymega.importers.sheet import Cell, Sheet
from raymega.importers.shell import Word
from raymega.importers.source import Source


def word_cell(word: Word) -> Cell:
    return Cell(f"{UNFILLED} {word.text}" if word.unknown else word.text, word.line, unknown=word.unknown or "")


def flag_sheet(source: Source, launch: Launch, draft: Draft, switches: str) -> Sheet:
    """Read flags as argparse does: the last of a name wins. Those that match `switches` take no value."""
    groups: list[tuple[str, int, list[Word]]] = []
    for word in launch.arguments:
        if flag := re.fullmatch(r"(--[\w-]+)(?:(=)(.*))?", word.text, re.DOTALL):
            groups.append((flag[1], word.line, [Word(flag[3], word.line, word.unknown)] if flag[2] else []))
        elif groups and _takes(groups[-1][0], groups[-1][2], word, switches):
            groups[-1][2].append(word)
        elif word.unknown:
            draft.note("unknown", word.text, f"it may hold more flags: {word.unknown}", word.line)
        else:
            draft.note("not understood", word.text, "it belongs to no flag", word.line)
    cells: dict[str, Cell] = {}
    for name, line, words in groups:
        if name in cells:
            draft.note("not needed", f"{name} {cells[name].value}", "a later one replaces it", cells[name].line)
        unknown = next((word.unknown for word in words if word.unknown), None)
        joined = Word(" ".join(word.text for word in words), line, unknown)
        cells[name] = word_cell(joined) if words else Cell(True, line)
    return Sheet(draft, source.path, cells, joint=" ")


def _takes(flag: str, values: list[Word], word: Word, switches: str) -> bool:
    return not re.fullmatch(switches, flag) and not (values and word.unknown)


def json_sheet(source: Source, path: str, draft: Draft) -> Sheet | None:
    """Return the side file at `path`, or None if it is not found."""
    text = source.side_text(path.removeprefix(f"{UNFILLED} "))
    if text is None:
        return None
    name = PurePosixPath(path).name
    cells = {}
    for key, value in flatten(parse_json(text, path)).items():
        at = text.find(f'"{key.rpartition(".")[2]}"', max(0, text.find(f'"{key.partition(".")[0]}"')))
        cells[key] = Cell(value, text.count("\n", 0, at) + 1 if at >= 0 else None, name)
    return Sheet(draft, name, cells)


def side_sheet(source: Source, flags: Sheet, name: str) -> Sheet | None:
    """Open the JSON file that a flag names, and account for the flag."""
    sheet = json_sheet(source, str(flags.cells[name].value), flags.draft) if name in flags else None
    if sheet is not None:
        flags.note("mapped", name, f"{sheet.file} is read")
    elif name in flags:
        flags.note("unknown", name, "the file was not found; put it beside the script")
    return sheet
