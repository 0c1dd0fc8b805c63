"""Finding the input files, working out how to read each, and reading them as one stream."""

import difflib
import gzip
import os
import re
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, cast

from raymega.data.lines import TOO_LONG
from raymega.errors import ConfigError, DataError
from raymega.prepare.options import Format, PrepareOptions
from raymega.prepare.readers import choose_document_rule, read_json_lines, read_parquet, read_plain_text, read_table
from raymega.prepare.rows import EMPTY, Document, Row, Skip, Source
from raymega.storage.text import HEAD_BYTES, detect_encoding

_FORMATS: dict[str, Format] = {
    ".txt": "text",
    ".text": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}
_READERS = {"text": read_plain_text, "jsonl": read_json_lines, "csv": read_table, "parquet": read_parquet}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Office file; unpack it, or save it as text or CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; decompress it, or use gzip",
    b"\xfd7zXZ": "compressed with xz; decompress it, or use gzip",
    b"BZh91AY": "compressed with bzip2; decompress it, or use gzip",
    b"%PDF-": "a PDF; extract its text first",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}
_TRIAL_ROWS = 100


def find_sources(options: PrepareOptions) -> tuple[list[Source], list[str]]:
    """Return the files to read, in order, and notes for the user. Each is tried, so a bad one is refused now."""
    paths: list[Path] = []
    notes = []
    for given in options.inputs:
        found, ignored = _expand(Path(given).expanduser(), any_name=options.format is not None)
        paths += found
        if ignored:
            notes.append(
                f"left out {len(ignored)} file(s) of unknown type in {given}, such as {ignored[0].name}; "
                "--format reads them all"
            )
    sources = [_describe(path, options) for path in paths]
    _check_options_apply(options, {source.format for source in sources})
    empty = [source.path for source in sources if not _has_text(source)]
    if len(empty) == len(sources):
        raise DataError(f"there is no text in {', '.join(options.inputs[:3])}")
    if empty:
        notes.append(f"{len(empty)} file(s) hold no text, such as {empty[0]}")
    return sources, notes


class RowStream:
    """The rows of all sources, in order. `bytes_read` tells how far iteration has come."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._finished_bytes = 0
        self._file: IO[bytes] | None = None
        self.total_bytes = sum(source.size for source in sources)

    @property
    def bytes_read(self) -> int:
        return self._finished_bytes + (self._file.tell() if self._file else 0)

    def __iter__(self) -> Generator[tuple[str, Row]]:
        for source in self._sources:
            with _opened(source.path) as (self._file, stream):
                for row in _READERS[source.format](source, stream):
                    yield source.path, row
            self._file = None
            self._finished_bytes += source.size


@contextmanager
def _opened(path: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yield a file and its decompressed content. Failures to read either become errors that name it."""
    try:
        with open(path, "rb") as file:
            gzipped = file.peek(2)[:2] == b"\x1f\x8b"
            yield file, cast(IO[bytes], gzip.GzipFile(fileobj=file)) if gzipped else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{path} is a truncated or damaged gzip file ({error}); fetch it again") from None
    except UnicodeError as error:
        raise DataError(f"{path} cannot be decoded ({error}); save it as UTF-8, or set --encoding") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}") from None


def _expand(path: Path, *, any_name: bool) -> tuple[list[Path], list[Path]]:
    """Return the files that an input stands for, and those in it that are left out."""
    if os.path.isfile(path):
        return [path], []
    if not os.path.exists(path):
        near = difflib.get_close_matches(path.name, [entry.name for entry in path.parent.glob("*")], 1)
        raise DataError(f"input {path} does not exist" + (f"; did you mean {path.parent / near[0]}?" if near else ""))
    if not path.is_dir():
        raise DataError(f"input {path} is a pipe or device, but is read more than once; save it to a file first")
    files = list(_walk(path, frozenset()))
    wanted = [file for file in files if any_name or _suffix(file) in ("", *_FORMATS)]
    if not wanted:
        raise DataError(f"folder {path} has no file ending in {', '.join(_FORMATS)}; --format reads other names")
    return wanted, sorted(set(files) - set(wanted))


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if folder.resolve() in ancestors:  # a loop of links
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise DataError(f"folder {folder} cannot be read: {error.strerror}") from None
    for entry in entries:
        # Markers such as Spark's _SUCCESS are no part of a corpus, nor is the output of an earlier run.
        if entry.name.startswith((".", "_")) or entry.suffix in (".bin", ".idx", ".tokenizer"):
            continue
        if entry.is_dir():
            yield from _walk(entry, ancestors | {folder.resolve()})
        elif entry.is_file():
            yield entry


def _suffix(path: Path) -> str:
    return Path(re.sub(r"\.gz(ip)?$", "", path.name.lower())).suffix


def _describe(path: Path, options: PrepareOptions) -> Source:
    with _opened(str(path)) as (_, stream):
        head = stream.read(HEAD_BYTES)
        encoding = detect_encoding(head)
        if encoding == "utf-8" and options.encoding:  # a byte-order mark knows better
            encoding = options.encoding
        kind = options.format or _guess_format(path, head, encoding)
        if kind != "parquet":
            _refuse_binary(path, head, encoding)
        source = Source(str(path), path.stat().st_size, kind, encoding, options.text_key or "text")
        if kind != "text":
            return source
        stream.seek(0)
        return replace(source, documents=options.documents or choose_document_rule(source, stream))


def _guess_format(path: Path, head: bytes, encoding: str) -> Format:
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    looks_like_json = re.match(r'\s*\{\s*"[^"\n]*"\s*:', head.decode(encoding, "replace"))
    return _FORMATS.get(_suffix(path), "jsonl" if looks_like_json else "text")


def _refuse_binary(path: Path, head: bytes, encoding: str) -> None:
    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise DataError(f"{path} is {what}")
    text = head.decode(encoding, "replace")
    if len(re.findall("[\0-\x08]", text)) > max(2, len(text) // 100):
        raise DataError(f"{path} is a binary file; the input must be text, JSON Lines, CSV or Parquet")


def _check_options_apply(options: PrepareOptions, formats: set[Format]) -> None:
    if options.documents is not None and "text" not in formats:
        raise ConfigError("--documents is for plain text, and no input is; elsewhere each row is a document")
    if options.text_key is not None and formats == {"text"}:
        raise ConfigError("--text-key is for JSON Lines, CSV and Parquet, but the input is plain text; see --format")
    if options.encoding is not None and formats == {"parquet"}:
        raise ConfigError("--encoding is not for Parquet, whose text is always UTF-8")


def _has_text(source: Source) -> bool:
    """Try the start of a file. If every row there is bad, the fault lies with the file and not with a row."""
    faults: list[Skip] = []
    tried = 0
    with closing(iter(RowStream([source]))) as rows:
        for _, row in islice(rows, _TRIAL_ROWS):
            if isinstance(row, Document):
                return True
            tried += 1
            if row.reason != EMPTY:
                faults.append(row)
            if row.reason.startswith(TOO_LONG):
                break
    if faults:
        unit = "row" if source.format == "parquet" else "line"
        raise DataError(f"{source.path}, {unit} {faults[0].line}: {faults[0].reason}")
    return tried == _TRIAL_ROWS
