"""Streaming reader for CSV and TSV, as spreadsheets and scripts write them."""

import csv
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import IO, Self

from raymega.errors import DataError
from raymega.prepare.rows import (
    MAX_CHARACTERS,
    TOO_LONG,
    Row,
    Skip,
    Source,
    checked,
    match_key,
    missing_key,
    numbered_lines,
)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, commas are text whether quoted or not
_HEADER_SEARCH_LINES = 30


def read_table(source: Source, stream: IO[bytes]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    lines = numbered_lines(stream, source.encoding)
    found = _find_header(source, lines)
    if found is None:
        return
    delimiter, header = found
    column = header.index(match_key(source.text_key, header)[0])
    for number, cells in _records(_Feed(lines), delimiter):
        if isinstance(cells, str):
            yield Skip(number, cells)
        elif cells == header or not "".join(cells).strip():
            continue  # tables joined with `cat` repeat the header
        elif len(cells) <= column or "".join(cells[len(header) :]).strip():
            yield Skip(number, f"not the {len(header)} fields of the header; is a quote missing?")
        else:
            yield checked(number, cells[column])


def _find_header(source: Source, lines: Iterator[tuple[int, str | None]]) -> tuple[str, list[str]] | None:
    """Consume lines through the first that names the text column, and return its delimiter and cells."""
    widest: list[str] = []
    for number, line in islice(((n, line) for n, line in lines if line != "\n"), _HEADER_SEARCH_LINES):
        if line is None:
            raise DataError(f"{source.path}, line {number}: {TOO_LONG}")
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in _DELIMITERS}
        for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            names = match_key(source.text_key, cells)
            if len(names) > 1:
                raise DataError(f"{source.path}, line {number}: two columns are named {source.text_key!r}; rename one")
            if names:
                return delimiter if len(cells) > 1 else _NO_DELIMITER, cells
            if len(widest) < 2 and len(cells) > len(widest):
                widest = cells
    if not "".join(widest).strip():
        return None
    raise DataError(f"{source.path} needs a header row, and has {missing_key(source.text_key, 'column', widest)}")


class _Feed:
    """Lines for the CSV parser. Those of the current record are kept, so that they can be parsed again."""

    def __init__(self, lines: Iterator[tuple[int, str | None]]) -> None:
        self._lines = lines
        self._again: deque[tuple[int, str | None]] = deque()
        self.record: list[tuple[int, str | None]] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        self.record.append(self._again.popleft() if self._again else next(self._lines))
        line = self.record[-1][1]
        if line is None:
            raise csv.Error(TOO_LONG)
        return line

    def resume_after_first_line(self) -> None:
        self._again.extendleft(reversed(self.record[1:]))


def _records(feed: _Feed, delimiter: str) -> Iterator[tuple[int, list[str] | str]]:
    """Yield each record's first line number with its cells, or with the reason that it has none."""
    parser = csv.reader(feed, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        feed.record.clear()
        try:
            cells = next(parser)
        except StopIteration:
            return
        except csv.Error:
            feed.resume_after_first_line()  # so that a stray quote costs one line, not all that it swallowed
            number, line = feed.record[0]
            if line is None:
                yield number, TOO_LONG
            elif delimiter == "\t":  # most TSV has no quoting, and its quotes are text
                yield number, line.rstrip("\n").split("\t")
            else:
                yield number, "a quote is unclosed or misplaced"
        else:
            yield feed.record[0][0], cells
