"""Cutting a script into words, operators and redirections."""

import re
from dataclasses import dataclass
from typing import Literal

MAX_NESTING = 40
MAX_TOKENS = 50_000

_GAP = re.compile(r"(?:[ \t]|\\\n)+|#[^\n]*")
_OPERATOR = re.compile(r";;&|;;|;&|&&|\|\||\|&|[;&|()\n]")
_REDIRECT = re.compile(r"(\d?(?:<<<|<<-|<<|>>|>&|<&|>\||<>|[<>](?!\())|&>>?)(?:[ \t]|\\\n)*")
_PLAIN = re.compile(r"[^ \t\n;&|()<>'\"`$\\]+")
_HERE = re.compile(r"(?<!<)<<-?[ \t]*['\"\\]?([A-Za-z_]\w*+)[^\n]{0,1000}\n")
_TEST_END = re.compile(r"\s\]\](?![^\s;&|)])")
_CLOSERS = {"(": ")", "{": "}", "[": "]"}


class ShellError(Exception):
    """The script cannot be interpreted. Whoever knows the file's name adds it."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


@dataclass
class Token:
    kind: Literal["word", "operator", "redirect"]
    text: str  # for a redirection, its target
    line: int
    operator: str = ""
    body: str = ""  # of a here-document


def tokenize(text: str, line: int = 1) -> list[Token]:
    tokens: list[Token] = []
    waiting: list[Token] = []  # here-documents, whose bodies start on the next line
    at = 0
    while at < len(text):
        if gap := _GAP.match(text, at):
            end = gap.end()
        else:
            try:
                token, end = _token(text, at, line)
            except ShellError as error:
                raise ShellError(str(error), line) from None
            tokens.append(token)
            if len(tokens) > MAX_TOKENS:
                raise ShellError(f"the script has over {MAX_TOKENS:,} words", line)
            if token.operator.lstrip("0") in ("<<", "<<-"):
                waiting.append(token)
            while waiting and token.text == "\n":
                end = _read_body(text, end, waiting.pop(0))
        line += text.count("\n", at, end)
        at = end
    return tokens


def _token(text: str, at: int, line: int) -> tuple[Token, int]:
    if redirect := _REDIRECT.match(text, at):
        end = _word_end(text, redirect.end())
        if end == redirect.end():
            raise ShellError(f"nothing follows `{redirect[1]}`")
        return Token("redirect", text[redirect.end() : end], line, redirect[1]), end
    if text.startswith("((", at):
        end = closing(text, at)
    elif text.startswith(("[[ ", "[[\t", "[[\n"), at):
        found = _TEST_END.search(text, at)
        if not found:
            raise ShellError("this `[[` is never closed")
        end = found.end()
    elif operator := _OPERATOR.match(text, at):
        return Token("operator", operator[0], line), operator.end()
    else:
        end = max(_word_end(text, at), at + 1)
    return Token("word", text[at:end], line), end


def _word_end(text: str, at: int) -> int:
    start = at
    while at < len(text):
        if plain := _PLAIN.match(text, at):
            at = plain.end()
        elif text[at] in "'\"`$\\" or (text[at] == "(" and at > start and text[at - 1] in "=@!+*?"):
            at = closing(text, at)
        elif text.startswith(("<(", ">("), at):
            at = closing(text, at + 1)
        else:
            break
    return at


def _read_body(text: str, at: int, token: Token) -> int:
    name = re.sub(r"['\"\\]", "", token.text)
    tabs = token.operator.endswith("-")
    last = re.compile(rf"^[ \t]*{re.escape(name)}[ \t]*$\n?", re.MULTILINE).search(text, at)
    body = text[at : last.start() if last else len(text)]
    token.body = re.sub(r"(?m)^\t+", "", body) if tabs else body
    return last.end() if last else len(text)


def closing(text: str, at: int, depth: int = 0, quoted: bool = False) -> int:
    """Return the end of the quotation, escape, expansion or bracket that opens at `at`."""
    if depth > MAX_NESTING:
        raise ShellError(f"quotes and brackets nest over {MAX_NESTING} deep")
    opener = text[at]
    after = text[at + 1 : at + 2]
    if opener == "\\":
        return min(at + 2, len(text))
    if opener == "$" and after in _CLOSERS:
        return closing(text, at + 1, depth + 1, quoted)
    if opener == "$" and (after != "'" or quoted):
        return at + 1
    if opener in "$'`":
        pattern = {"$": r"\$'(?:[^'\\]|\\.)*+'", "'": r"'[^']*+'", "`": r"`(?:[^`\\]|\\.)*+`"}[opener]
        if found := re.compile(pattern, re.DOTALL).match(text, at):
            return found.end()
    elif (end := _nested_end(text, at, depth, opener == '"' or (quoted and opener == "{"))) is not None:
        return end
    raise ShellError(f"a {opener} is never closed")


def _nested_end(text: str, at: int, depth: int, quoted: bool) -> int | None:
    opener = text[at]
    closer = _CLOSERS.get(opener, opener)
    nested = "\\$`" + ('"' if quoted else "\"'" + opener)
    at += 1
    while at < len(text):
        char = text[at]
        here = _HERE.match(text, at) if opener == "(" and char == "<" else None
        if char == closer:
            return at + 1
        if char in nested:
            at = closing(text, at, depth + 1, quoted)
        elif opener == "(" and char == "#" and text[at - 1] in " \t\n(":
            at = text.find("\n", at) % (len(text) + 1)
        elif here:
            last = re.compile(rf"^[ \t]*{here[1]}\b", re.MULTILINE).search(text, here.end())
            if last is None:
                return None
            at = last.end()
        else:
            at += 1
    return None
