"""The small JSON files that raymega keeps, each with the version of its format."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from raymega.errors import CheckpointError
from raymega.storage.paths import StoragePath

T = TypeVar("T")


def write_versioned(file: StoragePath, version: int, data: Mapping[str, Any]) -> None:
    file.write(json.dumps({"version": version, **data}, indent=1).encode())


def read_versioned(file: StoragePath, version: int, build: Callable[[dict[str, Any]], T], remedy: str) -> T:
    """Return what `build` makes of the other keys. `remedy` is for a file that is damaged."""
    try:
        data = json.loads(file.read())
        found = data.pop("version")
        if found <= version:
            return build(data)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise CheckpointError(f"{file} is damaged, or is not raymega's; {remedy}") from None
    raise CheckpointError(f"{file} has format version {found}, and this raymega reads {version}; upgrade it")
