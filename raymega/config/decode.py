"""Plain data to typed settings, strictly, and back."""

import dataclasses
import difflib
import math
import reprlib
import types
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from raymega.config.schema import AppliedPreset, Config
from raymega.errors import ConfigError

T = TypeVar("T")

_BOUNDS = {
    "at_least": lambda value, bound: value >= bound,
    "above": lambda value, bound: value > bound,
    "at_most": lambda value, bound: value <= bound,
    "below": lambda value, bound: value < bound,
}
_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}


class SettingError(ConfigError):
    """A fault in one setting. Whoever read the file adds the line."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class _Mismatch(Exception):
    """The value is not of the type being tried."""


def decode(cls: type[T], data: Any, path: str = "") -> T:
    """Build the dataclass `cls` from nested mappings. `path` is its dotted key."""
    return cls(**decode_fields(cls, data, path))


def decode_fields(cls: type, data: Any, path: str) -> dict[str, Any]:
    """Return the checked values of those fields of `cls` that `data` has."""
    data = {} if data is None else data
    if not isinstance(data, Mapping):
        raise SettingError(f"{path or 'the config'} must be a mapping of keys to values, not {_show(data)}", path)
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}
    values = {}
    for name, value in data.items():
        key = _join(path, name)
        if name not in fields:
            raise SettingError(_unknown(key, path, fields), key)
        hint = hints(cls)[name]
        try:
            values[name] = _convert(hint, value, key)
        except _Mismatch:
            raise SettingError(_mismatch(key, hint, value), key) from None
        _check_bounds(key, values[name], fields[name].metadata.get("bounds", {}))
    return values


def encode(value: Any) -> Any:
    """Return settings as plain data that `decode`, YAML and JSON all accept."""
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, AppliedPreset):
        return None  # its values are written out
    if hasattr(value, "__fspath__"):
        return value.__fspath__()
    return value.item() if hasattr(value, "item") else value  # NumPy's scalars


def flatten(data: Mapping[str, Any], path: str = "") -> dict[str, Any]:
    """Return nested mappings as one, with dotted keys."""
    flat = {}
    for name, value in data.items():
        key = _join(path, name)
        flat.update(flatten(value, key) if isinstance(value, Mapping) else {key: value})
    return flat


def settings(cls: type = Config, path: str = "") -> Iterator[tuple[str, type, dataclasses.Field[Any]]]:
    """Yield the dotted key, owning class and declaration of every setting."""
    for field in dataclasses.fields(cls):
        key = _join(path, field.name)
        sections = _sections(hints(cls)[field.name])
        if not sections:
            yield key, cls, field
        for section in sections:
            yield from settings(section, key)


def describe(hint: Any) -> str:
    """Return a type in the words of an error message."""
    origin = get_origin(hint)
    args = get_args(hint)
    if origin is Literal:
        return " | ".join(map(str, args))
    if origin in (Union, types.UnionType):
        return ", or ".join(map(describe, args))
    if origin is tuple and args[-1] is not ...:
        kind = "a pair" if len(args) == 2 else f"a list of {len(args)}"
        return f"{kind} (each {describe(args[0])})"
    if origin in (tuple, list):
        return f"a list (each {describe(args[0])})"
    return _NAMES.get(hint, "a mapping")


@cache
def hints(cls: type) -> dict[str, Any]:
    return get_type_hints(cls)


def _sections(hint: Any) -> list[Any]:
    options = get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)
    return [option for option in options if dataclasses.is_dataclass(option)]


def _convert(hint: Any, value: Any, key: str) -> Any:
    origin = get_origin(hint)
    args = get_args(hint)
    if sections := _sections(hint):
        if value is None and type(None) in args:
            return None
        return decode(_by_kind(sections, value, key), value, key)
    if origin in (Union, types.UnionType):
        for option in args:
            try:
                return _convert(option, value, key)
            except _Mismatch:
                continue
        raise _Mismatch
    if origin is Literal:
        if isinstance(value, str) and value in args:
            return value
        raise _Mismatch
    if origin is tuple:
        return _convert_list(args, value, key)
    if origin is list:
        return list(_convert_list((args[0], ...), value, key))
    if origin is dict and isinstance(value, Mapping):
        return {str(name): item for name, item in value.items()}
    return _convert_scalar(hint, value)


def _convert_list(args: tuple[Any, ...], value: Any, key: str) -> tuple[Any, ...]:
    items = value if isinstance(value, list | tuple) else [value]  # one path needs no brackets
    if args[-1] is not ... and len(items) != len(args):
        raise _Mismatch
    kinds = args[:1] * len(items) if args[-1] is ... else args
    return tuple(_convert(kind, item, key) for kind, item in zip(kinds, items, strict=True))


def _convert_scalar(hint: Any, value: Any) -> Any:
    if hint in (bool, type(None)) or isinstance(value, bool):
        if type(value) is hint:
            return value
    elif hint is str and isinstance(value, str | int):
        return str(value)
    elif hint in (int, float) and isinstance(value, int | float | str):
        try:
            number = float(value)
        except (ValueError, OverflowError):
            raise _Mismatch from None
        if hint is float and math.isfinite(number):
            return value if isinstance(value, int) and abs(value) < 2**53 else number
        if hint is int and number.is_integer():
            return value if isinstance(value, int) else int(number)
    raise _Mismatch


def _by_kind(sections: list[Any], value: Any, key: str) -> Any:
    if len(sections) == 1 or not isinstance(value, Mapping) or "kind" not in value:
        return sections[0]
    kinds = {kind: section for section in sections for kind in get_args(hints(section)["kind"])}
    if not isinstance(value["kind"], str) or value["kind"] not in kinds:
        raise SettingError(_mismatch(f"{key}.kind", Literal[tuple(kinds)], value["kind"]), f"{key}.kind")
    return kinds[value["kind"]]


def _check_bounds(key: str, value: Any, bounds: Mapping[str, float]) -> None:
    for item in value if isinstance(value, tuple) else (value,):
        for name, bound in bounds.items():
            if isinstance(item, int | float) and not _BOUNDS[name](item, bound):
                raise SettingError(f"{key} must be {name.replace('_', ' ')} {bound}, not {item}", key)


def _mismatch(key: str, hint: Any, value: Any) -> str:
    message = f"{key} must be {describe(hint)}, not {_show(value)}"
    close = difflib.get_close_matches(str(value)[:40].lower(), describe(hint).split(" | "), n=1)
    return f"{message}; did you mean {close[0]}?" if close and isinstance(value, str) else message


def _unknown(key: str, path: str, siblings: Mapping[str, Any]) -> str:
    name = key.removeprefix(path).lstrip(".")
    known = {dotted: owner for dotted, owner, _ in reversed(list(settings()))}
    if key in known and path == "task":
        return f"{key} belongs to task.kind={known[key]().kind}, not to this task; remove it or change task.kind"
    if key in known:
        return f"{key} must be nested in a file: write `{name.split('.')[0]}:` and indent the rest under it"
    wanted = name.lower().replace("-", "_")
    near = [dotted for dotted in reversed(known) if dotted.endswith(f".{wanted}")]
    near += [_join(path, match) for match in difflib.get_close_matches(wanted, siblings, n=1)]
    if near:
        return f"unknown key {key}; did you mean {near[0]}?"
    return f"unknown key {key}; {path or 'a config'} has the keys {', '.join(siblings)}"


def _join(path: str, name: Any) -> str:
    return f"{path}.{name}" if path else str(name)


def _show(value: Any) -> str:
    short = reprlib.Repr()
    short.maxlevel = 2
    return "null" if value is None else short.repr(value)
