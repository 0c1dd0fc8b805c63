"""Finds the files that a launch file names, and cleans a file's text of what a browser or a chat added to it."""

import os
import re
from pathlib import Path, PurePosixPath

from raymega.storage.text import read_text

MAX_BYTES = 2**20

# `<Specify path>`, but neither `<in >out` nor `<<END>file`.
PLACEHOLDER = re.compile(r"(?<!<)<[A-Za-z][\w ./,:'-]{0,120}(?<! )>")

_TITLE = re.compile(r"[\w@+-][\w@+./-]{0,300}\.(sh|bash|slurm|sbatch|json|ya?ml|txt):?")
_PAGE_WORDS = re.compile(
    r"\d+ lines\b.*|[\d.]+ ?(B|[KM]i?B|Bytes)|Bash|Shell|JSON|YAML|Raw|Blame|Copy( code)?|Executable File|·"
)
_SPACES = str.maketrans({"\ufeff": None, "\u200b": None, "\u00a0": " ", "\u202f": " "})
_HEAD_LINES = 20


def clean(text: str) -> str:
    """Return `text` with no title, page residue, table bars, code fence or typographic punctuation.

    Every line keeps its number.
    """
    text = text.replace("\r\n", "\n").replace("\r", "\n").translate(_SPACES)
    text = re.sub(r"“([^“”\n]*)”", r'"\1"', text)
    text = re.sub(r"‘([^‘’\n]*)’", r"'\1'", text)
    text = re.sub(r"(?<!\S)[–—](?=[a-z])", "--", text)
    text = re.sub(r"\\[ \t]+(?=\n)", r"\\", text)
    lines = text.split("\n")
    _blank_head(lines)
    barred = sum(line.strip() == "|" for line in lines) >= 3
    for index, line in enumerate(lines):
        if re.fullmatch(r"```\w*", line.strip()):
            lines[index] = ""
        elif barred and line.strip() == "|":
            lines[index] = "\\" if index and lines[index - 1].endswith("\\") else ""
    return "\n".join(lines)


def _blank_head(lines: list[str]) -> None:
    for index, line in enumerate(lines[:_HEAD_LINES]):
        if _TITLE.fullmatch(line.strip()) or _PAGE_WORDS.fullmatch(line.strip()):
            lines[index] = ""
        elif line.strip():
            return


def find_side_file(path: str, script_path: str | os.PathLike[str]) -> Path | None:
    """Look from the working folder, from the script's folder, and by bare name beside the script.

    Only a regular file within the size limit counts, since a pipe or a device could block or never end.
    """
    folder = Path(script_path).parent
    for candidate in (Path(path), folder / path, folder / PurePosixPath(path).name):
        try:
            if candidate.is_file() and candidate.stat().st_size <= MAX_BYTES:
                return candidate
        except (OSError, ValueError):
            continue
    return None


def read_side_file(path: str, script_path: str | os.PathLike[str]) -> str | None:
    """Return the cleaned text of the file that `find_side_file` finds."""
    found = find_side_file(path, script_path)
    return None if found is None else clean(read_text(found, limit=MAX_BYTES, what="side file"))
