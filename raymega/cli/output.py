"""Printing a command's result, for a reader or for a program."""

import json
from collections.abc import Iterable
from typing import Any

from raymega.display import printable


def show(data: Any, lines: Iterable[str], as_json: bool) -> None:
    """The lines may quote a user's files, so they are kept from steering the terminal."""
    print(json.dumps(data) if as_json else "\n".join(map(printable, lines)), flush=True)
