"""Reading a SQuAD file, and finding each answer in its context."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from raymega.data.cache import Snapshot
from raymega.display import format_bytes
from raymega.errors import DataError, UserError
from raymega.storage.paths import object_path
from raymega.storage.text import read_text

MAX_FILE_BYTES = 2**28

Status = Literal["exact", "repaired", "ambiguous", "absent", "unanswerable"]
_SURROGATE = re.compile("[\ud800-\udfff]")
_KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number", bool: "true or false"}


class Question(NamedTuple):
    id: str
    text: str
    answers: tuple[str, ...]  # what a prediction is compared with
    status: Status
    span: tuple[int, int] | None  # the characters of the answer to learn
    v2: bool  # whether v2.0's rules hold, under which there may be no answer


class Paragraph(NamedTuple):
    context: str
    questions: list[Question]


@dataclass(frozen=True)
class SquadFile:
    path: str
    v2: bool
    articles: list[list[Paragraph]]

    def fingerprint(self) -> str:
        """A digest of the content, however the JSON was laid out."""
        return hashlib.sha256(json.dumps(self.articles).encode()).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class _JsonObject:
    """A JSON object that knows where it is, for messages."""

    path: str
    key_path: str  # such as "data[0].paragraphs[2]."
    content: dict[str, Any]

    def get(self, key: str, kind: type, *, optional: bool = False) -> Any:
        value = self.content.get(key)
        if value is None and optional:
            return None
        if key not in self.content:
            where = self.key_path[:-1] or "the top level"
            raise DataError(f'{self.path}: {where} has no "{key}"; is it in SQuAD format?')
        value = _coerce(value, kind)
        if type(value) is not kind:
            raise self._mismatch(key, kind, value)
        return value

    def children(self, key: str, *, optional: bool = False) -> Iterator["_JsonObject"]:
        for number, child in enumerate(self.get(key, list, optional=optional) or ()):
            if not isinstance(child, dict):
                raise self._mismatch(f"{key}[{number}]", dict, child)
            yield _JsonObject(self.path, f"{self.key_path}{key}[{number}].", child)

    def _mismatch(self, key: str, kind: type, value: Any) -> DataError:
        found = _KINDS[type(value)] if isinstance(value, dict | list) else json.dumps(value)[:40]
        return DataError(f"{self.path}: {self.key_path}{key} must be {_KINDS[kind]}, not {found}")


def read_squad(path: str) -> SquadFile:
    """Read a file on a disk or in object storage. It is v2.0 if it says so, or if any question is marked impossible."""
    root = _JsonObject(path, "", _parse(path))
    articles = [list(article.children("paragraphs")) for article in root.children("data")]
    questions = [question for article in articles for paragraph in article for question in paragraph.children("qas")]
    if not questions:
        raise DataError(f"{path} holds no question")
    v2 = bool(re.match(r"[vV]?2(\.|$)", str(root.content.get("version"))))
    v2 = v2 or any(question.get("is_impossible", bool, optional=True) for question in questions)
    return SquadFile(path, v2, [[_paragraph(paragraph, v2) for paragraph in article] for article in articles])


def locate(context: str, answer: str, start: int) -> tuple[Status, tuple[int, int] | None]:
    """Find an answer's characters. A wrong offset is repaired only where one place alone can be meant."""
    words = answer.split()
    if not words:
        return "absent", None
    if start >= 0 and context.startswith(answer, start):
        return "exact", (start + len(answer) - len(answer.lstrip()), start + len(answer.rstrip()))
    found = [match.span() for match in re.finditer(r"\s+".join(map(re.escape, words)), context)]
    near = [(first, stop) for first, stop in found if start >= 0 and first < start + len(answer) and start < stop]
    spans = near or [span for span in found if not any(_inside_word(context, edge) for edge in span)]
    if len(spans) == 1:
        return "repaired", spans[0]
    return ("ambiguous" if spans else "absent"), None


def _inside_word(text: str, edge: int) -> bool:
    """The 11 in 2011 is no answer. Only ASCII is judged, since many scripts do not part their words."""
    pair = text[max(0, edge - 1) : edge + 1]
    return len(pair) == 2 and pair.isascii() and pair.isalnum()


def _paragraph(node: _JsonObject, v2: bool) -> Paragraph:
    context = node.get("context", str)
    return Paragraph(context, [_question(question, context, v2) for question in node.children("qas")])


def _question(node: _JsonObject, context: str, v2: bool) -> Question:
    impossible = node.get("is_impossible", bool, optional=True)
    answers = [(a.get("text", str), a.get("answer_start", int)) for a in node.children("answers", optional=impossible)]
    status: Status = "unanswerable"
    span = None
    unanswerable = impossible or (impossible is None and v2 and not answers)
    if not unanswerable:
        found = [locate(context, text, start) for text, start in answers] or [("absent", None)]
        status, span = min(found, key=lambda match: (match[0] != "exact", match[1] is None))  # exact, then repaired
    texts = tuple(text for text, _ in answers)
    return Question(node.get("id", str), node.get("question", str).strip(), texts, status, span, v2)


def _coerce(value: Any, kind: type) -> Any:
    """Undo what a trip through a spreadsheet or a data frame does to types."""
    if kind is str and type(value) is str:
        # Half an emoji is valid JSON, but no tokenizer takes it. Its stand-in keeps the offsets.
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if kind is str and type(value) is int:
        return str(value)
    if kind is int and type(value) in (str, float):
        whole = re.fullmatch(r" *(-?\d{1,12})(\.0*)? *", str(value))
        return int(whole[1]) if whole else value
    if kind is bool and type(value) in (str, int):
        return {"true": True, "1": True, "false": False, "0": False}.get(str(value).lower(), value)
    return value


def _parse(path: str) -> dict[str, Any]:
    text = _text(path)
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        advice = "; a SQuAD file is one JSON object, not JSON Lines" if error.msg == "Extra data" else ""
        raise DataError(f"{path}, line {error.lineno}, column {error.colno}: not JSON ({error.msg}){advice}") from None
    except (RecursionError, ValueError):
        raise DataError(f"{path} is nested too deeply, or holds too long a number, to be a SQuAD file") from None
    if not isinstance(content, dict):
        raise DataError(f'{path} must hold one JSON object, with the articles under "data"')
    return content


def _text(path: str) -> str:
    remote = object_path(path)
    if not remote:
        return read_text(path, limit=MAX_FILE_BYTES, what="SQuAD file")
    snapshot = Snapshot.take(remote.parent, [remote.name])
    if not snapshot.files:
        raise DataError(f"SQuAD file {path} does not exist")
    if snapshot.files[remote.name].size > MAX_FILE_BYTES:
        raise DataError(f"SQuAD file {path} is over the limit of {format_bytes(MAX_FILE_BYTES)}; is it the right file?")
    copy = snapshot.fetch() / remote.name
    try:
        return read_text(copy, limit=MAX_FILE_BYTES, what="SQuAD file")
    except UserError as error:
        raise DataError(str(error).replace(str(copy), path)) from None
