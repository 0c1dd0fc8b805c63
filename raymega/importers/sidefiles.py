"""Finding the files that a launch file names."""

import os
from pathlib import Path, PurePosixPath

from raymega.importers.cleaning import clean
from raymega.storage.text import read_text

MAX_BYTES = 2**20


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
