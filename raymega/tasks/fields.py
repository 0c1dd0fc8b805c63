"""The settings of a task that keeps a built-in `task.kind`, spelled so that a resume can compare them."""

import hashlib
import inspect
import json
import os
from collections.abc import Mapping, Set
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import numpy as np

from raymega.config.recipe import TASK_FIELDS

_LONGEST = 200  # characters; a longer value is kept as a digest
_DEEPEST = 8  # levels of nesting, which also ends a cycle
_SCALARS = (bool, int, float, str)


def field_fingerprint(task: object) -> dict[str, str]:
    """Return entries for `Datasets.fingerprint`. No value is refused: one with no lasting spelling counts by type."""
    entries = {TASK_FIELDS: type(task).__name__}
    for name, value in _settings(task).items():
        text = json.dumps(_plain(value, _DEEPEST), sort_keys=True)
        entries[f"{TASK_FIELDS}.{name}"] = text if len(text) <= _LONGEST else _digest(text.encode())
    return entries


def _settings(task: object) -> dict[str, Any]:
    """The constructor's arguments and the class's constants. Other attributes may be caches that `load` fills."""
    classes = type(task).__mro__[:-1]
    names = {name for cls in classes for name, value in vars(cls).items() if isinstance(value, (*_SCALARS, tuple))}
    arguments: set[str] = set()
    for cls in classes:
        constructor = vars(cls).get("__init__")
        if inspect.isfunction(constructor):
            arguments.update(list(inspect.signature(constructor).parameters)[1:])
    names |= arguments
    if is_dataclass(task):
        names -= {field.name for field in fields(task) if not (field.init and field.compare)}
    settings = {}
    for name in sorted(names):
        owner = task if name in arguments else type(task)
        if not name.startswith("_") and hasattr(owner, name):
            settings[name] = getattr(owner, name)
    return settings


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if value is None or isinstance(value, _SCALARS):
        return value
    if isinstance(value, Enum | range | os.PathLike):
        return str(value)
    if isinstance(value, bytes):
        return _digest(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [value.shape, str(value.dtype), _digest(value.tobytes())]
    if depth and is_dataclass(value) and not isinstance(value, type):
        value = _settings(value)
    if depth and isinstance(value, Mapping):
        return {str(_plain(key, depth - 1)): _plain(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple | Set):
        items = [_plain(item, depth - 1) for item in value]
        return sorted(items, key=str) if isinstance(value, Set) else items
    if inspect.isroutine(value) or inspect.isclass(value):
        return f"<{value.__name__}>"
    return f"<{type(value).__name__}>"


def _digest(data: bytes) -> str:
    return f"digest {hashlib.sha256(data).hexdigest()[:16]}"
