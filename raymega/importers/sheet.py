"""A file's named settings, each of which ends up with an entry in the draft."""

import math
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from raymega.config.check import UNFILLED
from raymega.errors import UserError
from raymega.importers.draft import Draft, Fate

Kind = Callable[[Any], Any]  # reads a value, or raises ValueError with what was expected
_LARGEST = 2**63


@dataclass(frozen=True)
class Cell:
    value: Any  # with UNFILLED in place of each part that is unknown
    line: int | None = None
    file: str = ""  # a side file; empty for the imported one
    unknown: str = ""  # why the value is not known, and how to supply it


def number(value: Any) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(found := float(value)) and abs(found) < _LARGEST:
            return found
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("a number")


def whole(value: Any) -> int:
    if not number(value).is_integer():
        raise ValueError("a whole number")
    return value if isinstance(value, int) else int(number(value))


def count(value: Any) -> int:
    if whole(value) < 1:
        raise ValueError("a whole number above 0")
    return whole(value)


def switch(value: Any) -> bool:
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return str(value).lower() in ("true", "1")


def list_of(length: int, kind: Kind) -> Kind:
    def read(value: Any) -> list[Any]:
        items = value.split() if isinstance(value, str) else value
        if not isinstance(items, list) or len(items) != length:
            raise ValueError(f"a list of {length} numbers")
        return [kind(item) for item in items]

    return read


def unfilled(value: Any) -> str:
    """Return a path in the form that `train` refuses by name, if any part of it is unknown."""
    text = str(value)
    return text if UNFILLED not in text or text.startswith(UNFILLED) else f"{UNFILLED} {text}"


class Sheet:
    """Settings by name. A null counts as absent, so that the dialect's default applies."""

    def __init__(self, draft: Draft, file: str, cells: Mapping[str, Cell], *, joint: str = ": ") -> None:
        self.draft, self.file, self.cells, self._joint = draft, file, cells, joint
        self._open = dict.fromkeys(cells)

    def __contains__(self, name: str) -> bool:
        return name in self.cells and self.cells[name].value is not None

    def pending(self, prefix: str = "") -> list[str]:
        return [name for name in self._open if name.startswith(prefix)]

    def first(self, *names: str) -> str:
        """Return the one of several spellings that the file uses."""
        return next((name for name in names if name in self), names[0])

    def get(self, name: str, kind: Kind, default: Any = None) -> Any:
        """Read a value that must be known, without accounting for it."""
        if name not in self:
            return default
        cell = self.cells[name]
        if cell.unknown:
            raise self.error(name, f"is needed, but {cell.unknown}")
        try:
            return kind(cell.value)
        except ValueError as error:
            raise self.error(name, f"is {reprlib.repr(cell.value)}; make it {error}") from None

    def take(self, name: str, key: str, kind: Kind, default: Any = None) -> Any:
        """Map a setting to `key`. If it is absent, assume `default`, unless that is None."""
        if (value := self.get(name, kind, default)) is not None:
            self.give(name, {key: value})
        return value

    def need(self, name: str, key: str, kind: Kind) -> Any:
        if name not in self:
            raise self.error(name, "is not set, and has no default; add it")
        return self.take(name, key, kind)

    def path(self, name: str, key: str, *, required: bool = False, listed: bool = False) -> str | None:
        """Like `take`, but what is unknown is left for the user to fill in."""
        if name not in self and not required:
            return None
        value = unfilled(self.cells[name].value) if name in self else UNFILLED
        self.give(name, {key: [value] if listed else value})
        return value

    def give(self, name: str, values: dict[str, Any]) -> None:
        """Record `values` as what a setting stands for, or as what its absence does."""
        if name not in self:
            self._open.pop(name, None)
            for key, value in values.items():
                self.draft.assume(key, value, f"{name} is not set")
        elif self.cells[name].unknown:
            self.draft.values.update(values)
            self.note("unknown", name, f"fill in {', '.join(values)}: {self.cells[name].unknown}")
        else:
            self._open.pop(name, None)
            self.draft.map(self.label(name), values, self._line(name))

    def note(self, fate: Fate, name: str, detail: str) -> None:
        self._open.pop(name, None)
        self.draft.note(fate, self.label(name), detail, self._line(name))

    def skip(self, name: str, why: str) -> None:
        if name in self._open:
            self.note("not needed", name, why)

    def only(self, name: str, kind: Kind, supported: Any, lacking: str) -> None:
        """Account for a setting of which raymega has just one value."""
        if self.get(name, kind, supported) == supported:
            self.skip(name, "raymega always works this way")
        else:
            self.note("unsupported", name, lacking)

    def choose(self, name: str, key: str, table: Mapping[str, Any], default: str) -> str:
        """Map one of several words, and return it. Any other is unsupported, and gives the default's value."""
        word = str(self.get(name, str, default)).lower()
        if word in table:
            self.give(name, {key: table[word]})
        else:
            self.note("unsupported", name, f"raymega has {', '.join(table)}; {key} is {table[default]} instead")
            self.draft.values[key] = table[default]
        return word

    def close(self, reasons: Iterable[tuple[str, str]] = ()) -> None:
        """Account for all that is left. `reasons` pairs patterns of names with why those are not needed."""
        rules = [(re.compile(pattern), why) for pattern, why in reasons]
        for name in self.pending():
            if why := next((why for pattern, why in rules if pattern.fullmatch(name)), ""):
                self.skip(name, why)
            elif name not in self:
                self.skip(name, "it is null")
            else:
                self.note("not understood", name, "raymega does not know this setting, and leaves it out")

    def label(self, name: str) -> str:
        if name not in self.cells:
            return f"{name} (by default)"
        cell = self.cells[name]
        value = "null" if cell.value is None else str(cell.value)
        value = value if len(value) <= 160 else f"{value[:157]}..."
        label = name if cell.value is True and name.startswith("-") else f"{name}{self._joint}{value}"
        return f"{label} ({cell.file})" if cell.file else label

    def error(self, name: str, problem: str) -> UserError:
        cell = self.cells.get(name, Cell(None))
        return UserError(f"{cell.file or self.file}{f', line {cell.line}' if cell.line else ''}: {name} {problem}")

    def _line(self, name: str) -> int | None:
        return self.cells[name].line if name in self.cells and not self.cells[name].file else None
