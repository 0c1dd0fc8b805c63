"""The tree of a script's statements.

tree-sitter-bash supplies the grammar, but it misreads some ordinary words (`$a/$b-$c`, a comment in backticks) and
hangs a redirection on a whole `&&` list. So it is shown an outline of the script in which each word is just `x`.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

from raymega.importers.shell.tokens import MAX_NESTING, ShellError, Token, tokenize

_OPENERS = {"if", "then", "elif", "else", "while", "until", "do", "{", "!"}  # a command may follow these
_KEYWORDS = _OPENERS | {"fi", "done", "}", "for", "case", "esac", "function"}


@dataclass
class SyntaxNode:
    kind: str  # tree-sitter's name for it
    line: int
    children: list["SyntaxNode"] = field(default_factory=list)
    words: list[Token] = field(default_factory=list)  # of a command or a leaf
    redirects: list[Token] = field(default_factory=list)

    def all(self, *kinds: str) -> list["SyntaxNode"]:
        return [child for child in self.children if child.kind in kinds]


def parse(text: str, line: int = 1) -> SyntaxNode:
    tokens = tokenize(text, line)
    tokens.append(Token("operator", "\n", tokens[-1].line if tokens else line))
    outline = ""
    owners = []  # the index of the token that each character of the outline came from
    for index, part in enumerate(_outline(tokens)):
        outline += part
        owners += [index] * len(part)
    root = _parser().parse(outline.encode()).root_node
    if root.has_error:
        token = tokens[owners[min(_first_error(root), len(owners) - 1)]]
        near = f" at {token.text[:40]!r}" if token.text.strip() else ""
        raise ShellError(f"this is not valid shell{near}, or a block is never closed", token.line)
    return _convert(root, tokens, owners, 0) if root.child_count else SyntaxNode("program", line)


@functools.cache
def _parser() -> Any:
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


def _outline(tokens: list[Token]) -> list[str]:
    parts: list[str] = []
    starts = True  # whether a command may start here
    recent = ["", ""]  # the last two parts
    for index, token in enumerate(tokens):
        if token.kind == "operator":
            part, starts = token.text, True
        elif token.kind == "redirect":
            part = "x" if starts and recent[1] != ")" else ""
            starts = False
        elif token.text == "in" and recent[0] in ("for", "case"):
            part, starts = "in", recent[0] == "case"
        elif token.text in _KEYWORDS and (starts or (token.text == "{" and recent[0] == "function")):
            part, starts = token.text, token.text in _OPENERS
        elif token.text == "do" and recent[0] == "for":
            part, starts = "; do", True
        elif token.text == "time" and starts and tokens[index + 1].text in ("(", "{"):
            part = ""
        else:
            part, starts = "x", False
        recent = [recent[1], part] if part else recent
        parts.append(part if part in ("", "\n") else f"{part} ")
    return parts


def _first_error(node: Any) -> int:
    while not node.is_error:
        faulty = [child for child in node.children if child.has_error]
        if not faulty:
            break
        node = faulty[0]
    return int(node.start_byte)


def _convert(raw: Any, tokens: list[Token], owners: list[int], depth: int) -> SyntaxNode:
    first = owners[raw.start_byte]
    last = owners[raw.end_byte - 1] + 1
    node = SyntaxNode(raw.type, tokens[first].line)
    if depth > 2 * MAX_NESTING:
        raise ShellError(f"statements nest over {MAX_NESTING} deep", node.line)
    end = last
    while end < len(tokens) and tokens[end].kind == "redirect":
        end += 1
    if raw.type == "command" or not raw.child_count:
        node.words = [token for token in tokens[first:last] if token.kind == "word"]
    else:
        children = [child for child in raw.children if child.end_byte > child.start_byte]
        node.children = [_convert(child, tokens, owners, depth + 1) for child in children]
    if raw.type not in ("list", "pipeline", "negated_command", "program"):
        own = tokens[first if raw.type == "command" else last : end]
        node.redirects = [token for token in own if token.kind == "redirect"]
    return node
