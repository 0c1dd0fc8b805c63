"""What every reader yields, and the limits and checks that they share."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

from raymega.prepare.options import DocumentRule, Format

# A tokenizer needs about 100 bytes of memory for each character of the document that it is working on.
MAX_CHARACTERS = 2**24

EMPTY = "no text"
TOO_LONG = f"over the limit of {MAX_CHARACTERS:,} characters for a line or document"
BAD_ENCODING = "not valid Unicode; if the file is not UTF-8, set --encoding (cp1252, for one)"


@dataclass(frozen=True)
class Source:
    """An input file, and how to read it."""

    path: str
    size: int
    format: Format
    encoding: str
    text_key: str
    documents: DocumentRule = "line"


class Document(NamedTuple):
    line: int  # where it starts, from 1; the row number in Parquet
    text: str


class Skip(NamedTuple):
    line: int
    reason: str


Row = Document | Skip


def numbered_lines(stream: IO[bytes], encoding: str) -> Iterator[tuple[int, str | None]]:
    """Yield each line with its number, or None for one over the limit. Bad bytes become lone surrogates."""
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    number = 0
    try:
        while line := text.readline(MAX_CHARACTERS + 1):
            number += 1
            if len(line) <= MAX_CHARACTERS or line[-1] == "\n":
                yield number, line.removeprefix("\ufeff")  # files joined with `cat` have marks in the middle
                continue
            yield number, None
            while line and line[-1] != "\n":
                line = text.readline(2**20)
    finally:
        if not stream.closed:
            text.detach()  # or it would close the caller's stream


def checked(line: int, value: object) -> Row:
    """Make a document of `value`, if a tokenizer can take it."""
    if not isinstance(value, str):
        return Skip(line, EMPTY if value is None else f"the text is not a string but {type(value).__name__}")
    if not value or value.isspace():
        return Skip(line, EMPTY)
    if len(value) > MAX_CHARACTERS:
        return Skip(line, TOO_LONG)
    return Document(line, value) if is_unicode(value) else Skip(line, BAD_ENCODING)


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def match_key(key: str, names: Iterable[str]) -> list[str]:
    """Return the names that spell `key`: exactly, or failing that, but for letter case and surrounding spaces."""
    near = [name for name in names if name.strip().casefold() == key.casefold()]
    return [name for name in near if name == key] or near


def missing_key(key: str, kind: str, names: Iterable[str]) -> str:
    found = ", ".join(repr(name[:30]) for name in list(names)[:12]) or "none"
    return f"no {kind} {key!r} (found {found}); name the right one with --text-key"
