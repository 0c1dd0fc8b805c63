"""Resolves `${...}` in NeMo's YAML. What lies outside the file stays unknown, unless `--var` gives it.

OmegaConf parses and evaluates each value, but no config object is made. One would call the resolvers that are
registered for the whole process, such as `oc.env` and those of a program that also imports NeMo. OmegaConf's grammar
visitor is given our own two callbacks instead, so that registry is neither read nor changed.
"""

import math
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from raymega.config.check import UNFILLED
from raymega.config.load import MAX_VALUES, parse_yaml
from raymega.errors import UserError
from raymega.importers.settings import Setting, number

MAX_DEPTH = 32  # of a chain of references
MAX_LENGTH = 2**13  # of one value that holds an interpolation
MAX_PARSED = 2**18  # characters that the parser may have to read, over the whole file
MAX_EXPANDED = 2**22  # characters that interpolations give, over the whole file
_MOUNT = "training."  # where NeMo's launcher puts a training config
_ONE_REFERENCE = re.compile(r"\$\{([^{}]*)\}")
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "multiply": operator.mul,
    "sum": operator.add,
    "subtract": operator.sub,
    "int_div": operator.floordiv,
    "divide_floor": operator.floordiv,
    "divide_ceil": lambda a, b: math.ceil(a / b),
}


@dataclass(frozen=True)
class _SameAs:
    """The value of a setting that copies another."""

    key: str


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
        reference = _ONE_REFERENCE.fullmatch(setting.value) if isinstance(setting.value, str) else None
        section = _absolute(reference[1], key) if reference else None
        if section in sections and len(copied) < MAX_VALUES:
            for inner in sections[section]:
                copied.setdefault(key + inner.removeprefix(section), replace(setting, value=_SameAs(inner)))
        else:
            copied[key] = setting
    return copied


def _absolute(reference: str, key: str) -> str:
    name = reference.strip().lstrip(".")
    dots = len(reference.strip()) - len(name)
    return ".".join([*key.split(".")[:-dots], name]) if dots else name.removeprefix(_MOUNT)


class _Resolver:
    """Resolves each setting once. `gaps` collects the reasons why a part of one is unknown."""

    def __init__(self, raw: dict[str, Setting], variables: Mapping[str, str], file: str) -> None:
        self.raw = raw
        self._variables = variables
        self._file = file
        self._done: dict[str, Setting] = {}
        self._active: list[str] = []  # the keys being resolved, each of which refers to the next
        self._parsed = 0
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
        if isinstance(value, _SameAs):
            return self._counted(self._look_up(value.key, gaps))
        if isinstance(value, list):
            # A list is a level of its own for relative references.
            return [self._value(item, f"{key}.item", gaps) for item in value]
        if value == UNFILLED:
            gaps.append(f"the file leaves it open; add --var {key}=...")
        if isinstance(value, str) and "}" in value.partition("${")[2]:
            return self._interpolate(value, key, gaps)
        return value

    def _interpolate(self, text: str, key: str, gaps: list[str]) -> Any:
        from omegaconf.errors import OmegaConfBaseException
        from omegaconf.grammar_parser import parse
        from omegaconf.grammar_visitor import GrammarVisitor

        def on_reference(reference: Any, memo: Any) -> Any:
            name = reference if isinstance(reference, str) else reference.raw  # OmegaConf 2.3 passes a string
            return self._counted(self._look_up(_absolute(name, key), gaps))

        def on_resolver(name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> Any:
            # An argument is taken as it is written, so that a default of `007` is not turned into 7.
            texts = [str(arg) if "${" in written else written for arg, written in zip(args, args_str, strict=True)]
            return self._counted(self._call(name, [each.strip(" '\"") for each in texts] or [""], gaps))

        self._check_parsing_cost(text)
        try:
            with warnings.catch_warnings(action="ignore"):  # OmegaConf warns of an empty argument
                return GrammarVisitor(on_reference, on_resolver, memo=None).visit(parse(text))
        except UserError:  # a limit that a callback met; it is a ValueError too
            raise
        except RecursionError:
            raise self._error("nests interpolations too deeply") from None
        except (OmegaConfBaseException, ValueError):
            return self._unresolved(text, gaps)

    def _look_up(self, name: str, gaps: list[str]) -> Any:
        if name in self.raw:
            found = self.setting(name)
            if found.unknown:
                gaps.append(found.unknown)
            return found.value
        if name in self._variables:
            return self._variables[name]
        gaps.append(f"${{{name}}} is not defined in the file; add --var {name}=...")
        return UNFILLED

    def _call(self, name: str, arguments: list[str], gaps: list[str]) -> Any:
        """Stand in for every resolver: `--var` is the environment, and only NeMo's arithmetic is worked out."""
        if name in ("oc.env", "env"):
            if arguments[0] in self._variables or len(arguments) > 1:
                default = ",".join(arguments[1:])
                return self._variables.get(arguments[0], None if default == "null" else default)
            gaps.append(f"it comes from the environment; add --var {arguments[0]}=...")
            return UNFILLED
        try:
            result = number(_ARITHMETIC[name](*map(number, arguments)))
        except (KeyError, TypeError, ValueError, ArithmeticError):
            return self._unresolved(f"${{{name}:{','.join(arguments)}}}", gaps)
        return int(result) if result.is_integer() else result

    def _unresolved(self, text: str, gaps: list[str]) -> str:
        gaps.append(f"{text} cannot be worked out; add --var {self._active[-1]}=...")
        return UNFILLED

    def _check_parsing_cost(self, text: str) -> None:
        """OmegaConf's parser is slow, and may read a character again for each bracket that is open around it."""
        if len(text) > MAX_LENGTH:
            raise self._error(f"holds an interpolation and is over {MAX_LENGTH:,} characters long")
        depth = 0
        for char in text:
            if char in "{[":
                depth += 1
            elif char in "}]":
                depth = max(0, depth - 1)
            self._parsed += max(1, depth)
        if self._parsed > MAX_PARSED:
            raise self._error("takes the file over the limit on the number and nesting of interpolations")

    def _counted(self, value: Any) -> Any:
        """Return an interpolation's value, after counting it towards the limit."""
        self._expanded += len(str(value))
        if self._expanded > MAX_EXPANDED:
            raise self._error(f"takes the interpolations over {MAX_EXPANDED:,} characters")
        return value

    def _error(self, problem: str) -> UserError:
        key = self._active[-1]
        setting = self.raw[key]
        return UserError(f"{setting.file or self._file}, line {setting.line}: {key} {problem}; write the value out")
