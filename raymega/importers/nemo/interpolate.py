"""OmegaConf's `${...}`, with NeMo's arithmetic. What lies outside the file stays unknown, unless `--var` gives it."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from raymega.config.check import UNFILLED
from raymega.config.load import MAX_VALUES, parse_yaml
from raymega.errors import UserError
from raymega.importers.settings import Setting, number

MAX_DEPTH = 32
MAX_EXPANDED = 2**22  # characters, over the whole file
_MOUNT = "training."  # where NeMo's launcher puts a training config
_INNERMOST = re.compile(r"(?<!\\)\$\{([^{}]*)\}")
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "multiply": lambda a, b: a * b,
    "sum": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "int_div": lambda a, b: a // b,
    "divide_floor": lambda a, b: a // b,
    "divide_ceil": lambda a, b: math.ceil(a / b),
}


def resolve(by_name: Mapping[str, Setting], variables: Mapping[str, str], file: str) -> dict[str, Setting]:
    """Return the settings with their interpolations worked out. A variable named like a key overrides that key."""
    given = dict(by_name)
    for name, text in variables.items():
        if name in by_name or name.startswith(("model.", "trainer.", "exp_manager.")):
            given[name] = Setting(parse_yaml(text, f"--var {name}")[0], file="--var")
    resolver = _Resolver(_copy_sections(given), variables, file)
    return {key: resolver.setting(key) for key in resolver.raw}


def _copy_sections(by_name: dict[str, Setting]) -> dict[str, Setting]:
    """Replace `decoder: ${.encoder}` by a reference to each of the encoder's keys."""
    sections: dict[str, list[str]] = {}
    for key in by_name:
        for dot in re.finditer(r"\.", key):
            sections.setdefault(key[: dot.start()], []).append(key)
    copied: dict[str, Setting] = {}
    for key, setting in by_name.items():
        match = _INNERMOST.fullmatch(setting.value) if isinstance(setting.value, str) else None
        if match and (section := _absolute(match[1], key)) in sections and len(copied) < MAX_VALUES:
            for inner in sections[section]:
                copied.setdefault(key + inner.removeprefix(section), replace(setting, value=f"${{{inner}}}"))
        else:
            copied[key] = setting
    return copied


def _absolute(reference: str, key: str) -> str:
    name = reference.strip().lstrip(".")
    dots = len(reference.strip()) - len(name)
    return ".".join([*key.split(".")[:-dots], name]) if dots else name.removeprefix(_MOUNT)


class _Resolver:
    def __init__(self, raw: dict[str, Setting], variables: Mapping[str, str], file: str) -> None:
        self.raw, self._variables, self._file = raw, variables, file
        self._done: dict[str, Setting] = {}
        self._active: list[str] = []
        self._expanded = 0

    def setting(self, key: str) -> Setting:
        if key not in self._done:
            if key in self._active or len(self._active) > MAX_DEPTH:
                return Setting(UNFILLED, unknown=f"{key} refers to itself, or through over {MAX_DEPTH} others; set it")
            self._active.append(key)
            gaps: list[str] = []
            value = self._value(self.raw[key].value, key, gaps)
            self._done[key] = replace(self.raw[key], value=value, unknown=gaps[0] if gaps else "")
            self._active.pop()
        return self._done[key]

    def _value(self, value: Any, key: str, gaps: list[str]) -> Any:
        if isinstance(value, list):
            # A list is a level of its own for relative references.
            return [self._value(item, f"{key}.item", gaps) for item in value]
        if value == UNFILLED:
            gaps.append(f"the file leaves it open; add --var {key}=...")
        if not isinstance(value, str):
            return value
        for _ in range(MAX_DEPTH):
            if match := _INNERMOST.fullmatch(value):
                return self._evaluate(match[1], key, gaps)
            value, changes = _INNERMOST.subn(lambda match: str(self._evaluate(match[1], key, gaps)), value)
            if not changes:
                return value.replace("\\${", "${")
        raise self._error(f"nests interpolations over {MAX_DEPTH} deep")

    def _evaluate(self, body: str, key: str, gaps: list[str]) -> Any:
        name, colon, rest = body.partition(":")
        arguments = [part.strip(" '\"") for part in rest.split(",")]
        value = self._call(name.strip(), arguments, gaps) if colon else self._look_up(_absolute(body, key), gaps)
        self._expanded += len(str(value))
        if self._expanded > MAX_EXPANDED:
            raise self._error(f"takes the interpolations over {MAX_EXPANDED:,} characters")
        return value

    def _look_up(self, name: str, gaps: list[str]) -> Any:
        if name in self.raw:
            found = self.setting(name)
            gaps += [found.unknown] if found.unknown else []
            return found.value
        if name in self._variables:
            return self._variables[name]
        gaps.append(f"${{{name}}} is not defined in the file; add --var {name}=...")
        return UNFILLED

    def _call(self, name: str, arguments: list[str], gaps: list[str]) -> Any:
        if name in ("oc.env", "env"):
            if arguments[0] in self._variables or len(arguments) > 1:
                default = ",".join(arguments[1:])
                return self._variables.get(arguments[0], None if default == "null" else default)
            gaps.append(f"it comes from the environment; add --var {arguments[0]}=...")
            return UNFILLED
        try:
            result = number(_ARITHMETIC[name](*map(number, arguments)))
        except (KeyError, TypeError, ValueError, ArithmeticError):
            gaps.append(f"${{{name}:{','.join(arguments)}}} cannot be worked out; add --var {self._active[-1]}=...")
            return UNFILLED
        return int(result) if result.is_integer() else result

    def _error(self, problem: str) -> UserError:
        key = self._active[-1]
        setting = self.raw[key]
        return UserError(f"{setting.file or self._file}, line {setting.line}: {key} {problem}; write the value out")
