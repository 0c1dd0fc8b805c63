"""Branches and loops. Where a condition cannot be decided, both ways are followed and their variables merged."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from raymega.importers.shell.arithmetic import calculate
from raymega.importers.shell.conditions import both, either, matches, negate
from raymega.importers.shell.expansion import expand, fields
from raymega.importers.shell.state import ExitStatus, ShellState, Variables
from raymega.importers.shell.syntax import SyntaxNode

Branch = Callable[[], ExitStatus]

_STATEMENTS = ("command", "list", "pipeline", "negated_command", "subshell", "function_definition")
_PREPARATIONS = tuple(f"`{name}`" for name in ("cd", "pushd", "mkdir", "source", ".", "module", "conda", "echo", "set"))


class Jump(Exception):
    """`exit`, `return`, `break` or `continue`, which is its one argument."""


def statements(nodes: Sequence[SyntaxNode]) -> list[SyntaxNode]:
    return [node for node in nodes if node.kind in _STATEMENTS or node.kind.endswith("_statement")]


class ControlFlow(ABC):
    def __init__(self, state: ShellState) -> None:
        self.state = state
        self.doubt: str | None = None
        self._jumped: list[tuple[str, Variables, str]] = []  # undecided branches that wait where their jump lands

    @abstractmethod
    def run(self, node: SyntaxNode) -> ExitStatus: ...

    def block(self, nodes: Sequence[SyntaxNode]) -> ExitStatus:
        status: ExitStatus = True
        for node in statements(nodes):
            status = self.run(node)
        return status

    def choose(self, condition: ExitStatus, line: int, yes: Branch, no: Branch) -> ExitStatus:
        if not isinstance(condition, str):
            return yes() if condition else no()
        doubt = f"the condition on line {line}, which cannot be decided: {condition.rpartition('decided: ')[2]}"
        outer_doubt = self.doubt
        before = self.state.variables
        outcomes = []
        kind = ""
        self.state.spend(len(before) // 20)
        for branch in (yes, no):
            self.state.variables = dict(before)
            self.doubt = doubt
            try:
                branch()
                outcomes.append(self.state.variables)
            except Jump as jump:
                kind = jump.args[0]
                self._jumped.append((kind, self.state.variables, doubt))
            finally:
                self.doubt = outer_doubt
        if not outcomes:
            raise Jump(kind)
        self.state.variables = outcomes[0]
        self.state.merge(outcomes[-1], doubt)
        return condition

    @contextmanager
    def catching(self, kind: str) -> Iterator[None]:
        """Catch jumps of one kind, and merge in the undecided branches that made one."""
        first = len(self._jumped)
        try:
            yield
        except Jump as jump:
            if jump.args[0] != kind:
                raise
        waiting = self._jumped[first:]
        self._jumped = self._jumped[:first]
        for jumped in waiting:
            if jumped[0] != kind:
                self._jumped.append(jumped)
            elif kind != "exit":
                self.state.merge(*jumped[1:])

    def run_list(self, node: SyntaxNode) -> ExitStatus:
        left, right = statements(node.children)
        status = self.run(left)
        outcome: list[ExitStatus] = []
        conjunction = bool(node.all("&&"))
        if conjunction and isinstance(status, str) and status.startswith(_PREPARATIONS):
            return both(status, self.run(right))  # in `cd x && train`, the script counts on success

        def second() -> ExitStatus:
            outcome.append(self.run(right))
            return outcome[0]

        self.choose(status if conjunction else negate(status), node.line, second, lambda: status)
        return (both if conjunction else either)(status, outcome[0]) if outcome else status

    def run_if(self, node: SyntaxNode, rest: Sequence[SyntaxNode] | None = None) -> ExitStatus:
        if node.kind == "else_clause":
            return self.block(node.children)
        rest = node.all("elif_clause", "else_clause") if rest is None else rest
        then = [child.kind for child in node.children].index("then")
        return self.choose(
            self.block(node.children[:then]),
            node.line,
            lambda: self.block(node.children[then:]),
            lambda: self.run_if(rest[0], rest[1:]) if rest else True,
        )

    def run_case(self, node: SyntaxNode) -> ExitStatus:
        return self._case(expand(self.state, node.children[1].words[0].text), node.all("case_item"), node.line)

    def _case(self, subject: str, items: list[SyntaxNode], line: int) -> ExitStatus:
        for index, item in enumerate(items):
            status: ExitStatus = False
            for pattern in item.all("word", "extglob_pattern"):
                status = either(status, matches(self.state, subject, pattern.words[0].text))
            if status is not False:
                matched = partial(self.block, item.children)
                unmatched = partial(self._case, subject, items[index + 1 :], line)
                return self.choose(status, line, matched, unmatched)
        return True

    def run_while(self, node: SyntaxNode) -> ExitStatus:
        until = bool(node.all("until"))
        return self._loop(node, lambda: negate(self.block(node.children)) if until else self.block(node.children))

    def run_for(self, node: SyntaxNode) -> ExitStatus:
        name = node.children[1].words[0].text
        if name.startswith("(("):
            start, test, step = [*name[2:-2].split(";"), "", ""][:3]
            self.arithmetic(start)
            return self._loop(node, lambda: self.arithmetic(test.strip() or "1"), step)
        raw = [word.words[0].text for word in node.all("word")] if node.all("in") else ['"$@"']
        items = [field for word in raw for field in fields(self.state, word)][::-1]

        def advance() -> ExitStatus:
            if not items:
                return False
            item = items.pop()
            self.state.set(name, item)
            return self.state.why(item) or True

        return self._loop(node, advance)

    def arithmetic(self, raw: str) -> ExitStatus:
        value = calculate(self.state, expand(self.state, raw, '"'))
        return self.state.why(value) or value != "0"

    def _loop(self, node: SyntaxNode, condition: Branch, step: str = "") -> ExitStatus:
        def body() -> ExitStatus:
            with self.catching("continue"):
                self.block(node.all("do_group")[0].children)
            return self.arithmetic(step)

        with self.catching("break"):
            while (status := condition()) is not False:
                self.state.spend()
                waiting = len(self._jumped)
                self.choose(status, node.line, body, lambda: True)
                if status is not True or any(kind != "exit" for kind, _, _ in self._jumped[waiting:]):
                    break  # one undecided round makes unknown all that further rounds would
        return True
