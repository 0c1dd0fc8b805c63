"""The shell's 64-bit integer arithmetic."""

import operator
import re
from collections.abc import Callable
from functools import partial

from raymega.importers.shell.state import ShellState
from raymega.importers.shell.tokens import MAX_NESTING

_TOKEN = re.compile(r"\d[\w#.]*|[A-Za-z_]\w*|\+\+|--|\*\*|<<|>>|&&|\|\||[-+*/%<>=!]=|\S")


class Incalculable(Exception):
    """The expression has no known value. The message says why."""


def _wrap_int64(value: int) -> int:
    return (int(value) + 2**63) % 2**64 - 2**63


def _base_of(digits: str) -> int:
    if digits.startswith("0x"):
        return 16
    return 8 if digits.startswith("0") else 10


def _divide(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)  # towards zero, as in C


_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda a, b: a << b % 64, ">>": lambda a, b: a >> b % 64},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda a, b: a - b * _divide(a, b)},
    {"**": lambda a, b: pow(a, b, 2**64) if b >= 0 else 1 // 0},
]
_BINARY = {name: (level, function) for level, names in enumerate(_LEVELS) for name, function in names.items()}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": int, "!": operator.not_, "~": operator.invert}
_UNARY |= {"--": int, "++": int}
_ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=", "%=")


def calculate(state: ShellState, text: str) -> str:
    """Return the value of an expression whose `$` expansions are done, or an unknown."""
    try:
        return str(_Expression(state, text, 0).value())
    except Incalculable as error:
        result = state.unknown(f"$(({text.strip()}))", str(error))
        for found in re.finditer(r"\b([A-Za-z_]\w*+)\s*+(?:[-+*/%]?=(?!=)|\+\+|--)|(?:\+\+|--)([A-Za-z_]\w*)", text):
            state.set(found[1] or found[2], result)
        return result


class _Expression:
    def __init__(self, state: ShellState, text: str, depth: int) -> None:
        if why := state.why(text):
            raise Incalculable(why)
        self.state = state
        self.depth = depth
        self.tokens = ["", "", *reversed(_TOKEN.findall(text))]
        state.spend(len(self.tokens) // 4)

    def value(self) -> int:
        try:
            result = self._sequence() if self.tokens[-1] else 0
            self._expect("")
        except (ZeroDivisionError, ValueError, IndexError):
            raise Incalculable(f"the arithmetic on line {self.state.line} is not valid on whole numbers") from None
        return result

    def _expect(self, token: str) -> None:
        if self.tokens.pop() != token:
            raise ValueError(token)

    def _sequence(self) -> int:
        result = self._binary(0)
        if self.tokens[-1] == "?":
            self.tokens.pop()
            first = self._nested(self._sequence)
            self._expect(":")
            second = self._nested(self._sequence)
            result = first if result else second
        if self.tokens[-1] == ",":
            self.tokens.pop()
            return self._nested(self._sequence)
        return result

    def _nested(self, read: Callable[[], int]) -> int:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise Incalculable(f"the arithmetic on line {self.state.line} nests over {MAX_NESTING} deep")
        result = read()
        self.depth -= 1
        return _wrap_int64(result)

    def _binary(self, least: int) -> int:
        left = self._nested(self._operand)
        while self.tokens[-1] in _BINARY and _BINARY[self.tokens[-1]][0] >= least:
            name = self.tokens.pop()
            level, function = _BINARY[name]
            right_level = level if name == "**" else level + 1  # only `**` associates to the right
            right = self._nested(partial(self._binary, right_level))
            left = _wrap_int64(function(left, right))
        return left

    def _operand(self) -> int:
        token = self.tokens.pop()
        if token == "(":
            result = self._sequence()
            self._expect(")")
            return result
        if token in ("++", "--") and self.tokens[-1].isidentifier():
            name = self.tokens.pop()
            return self._store(name, self._load(name) + (1 if token == "++" else -1))
        if token in _UNARY:
            return _UNARY[token](self._nested(self._operand))
        if token.isidentifier():
            return self._variable(token)
        base, _, digits = token.rpartition("#")
        return int(digits, int(base) if base else _base_of(digits))

    def _variable(self, name: str) -> int:
        if self.tokens[-1] in _ASSIGNMENTS:
            sign = self.tokens.pop()[:-1]
            right = self._binary(0)
            return self._store(name, _BINARY[sign][1](self._load(name), right) if sign else right)
        value = self._load(name)
        if self.tokens[-1] in ("++", "--"):
            self._store(name, value + (1 if self.tokens.pop() == "++" else -1))
        return value

    def _load(self, name: str) -> int:
        text = self.state.get(name)
        return _Expression(self.state, self.state.unset(name) if text is None else text, self.depth + 1).value()

    def _store(self, name: str, value: int) -> int:
        value = _wrap_int64(value)
        self.state.set(name, str(value))
        return value
