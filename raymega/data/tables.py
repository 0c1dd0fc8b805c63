"""Streaming reader for CSV and TSV, as spreadsheets and scripts write them."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self

from raymega.data.lines import MAX_CHARACTERS, TOO_LONG, Lines, match_key, missing_key
from raymega.errors import DataError

BAD_QUOTE = "a quote is unclosed or misplaced"
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, commas are text whether quoted or not
_HEADER_SEARCH_LINES = 30

_Header = tuple[str, list[str], list[int]]  # the delimiter, the header's cells and the columns' places
Rows = Iterator[tuple[int, list[str] | str]]  # each record's first line number, with its cells or what is wrong


@dataclass(frozen=True)
class Table:
    """Which columns to read, and what is known of the file's form. What is None is worked out from its start."""

    columns: Sequence[str | int]  # by name, or counted from 0
    remedy: str  # for a column that is not there
    separator: str | None = None
    header_lines: int | None = None
    quoting: bool = True
    forgiving: bool = False  # in TSV, take a stray quote for text

    def rows(self, path: str, lines: Lines) -> Rows:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
        if (found := self._header(path, lines)) is None:
            return
        delimiter, header, places = found
        for count, (number, cells) in enumerate(_records(_Feed(lines), delimiter, self.quoting, self.forgiving)):
            if not (count or header or self.separator) and set(_DELIMITERS[1:]) & set("".join(cells[:1])):
                yield number, "with no header, the separator cannot be told; set data.separator"
            elif isinstance(cells, str):
                yield number, cells
            elif cells == header or not "".join(cells).strip():
                continue  # tables joined with `cat` repeat the header
            elif len(cells) <= max(places):
                yield number, f"there is no column {max(places)}, counting from 0; is the separator another?"
            elif header and self.quoting and "".join(cells[len(header) :]).strip():
                yield (
                    number,
                    f"more than the {len(header)} fields of the header; is a quote missing, or the header a title?",
                )
            else:
                yield number, [cells[place] for place in places]

    def _header(self, path: str, lines: Lines) -> _Header | None:
        """Consume lines through the header. Return None for a file with nothing in it."""
        if self.header_lines is None:
            candidates = islice(((number, line) for number, line in lines if line != "\n"), _HEADER_SEARCH_LINES)
        else:
            candidates = islice(deque(islice(lines, self.header_lines), maxlen=1), 1)
        numbers, widest = [column for column in self.columns if isinstance(column, int)], list[str]()
        for number, line in candidates:
            if line is None:
                raise DataError(f"{path}, line {number}: {TOO_LONG}")
            splits = {mark: next(_parser([line], mark, self.quoting)) for mark in self.separator or _DELIMITERS}
            for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
                if places := self._places(cells, f"{path}, line {number}"):
                    return self.separator or (delimiter if len(cells) > 1 else _NO_DELIMITER), cells, places
                if _filled(widest) < 2 and _filled(cells) > _filled(widest):
                    widest = cells
            if numbers and self.header_lines is None and _filled(widest):  # only a name tells a header from a title
                raise DataError(
                    f"{path}, line {number}: the header has no column {numbers[0]}; if that line is a title, "
                    "give data.column as a name, or set data.header_lines"
                )
        if numbers and self.header_lines is not None:
            return self.separator or ",", [], numbers
        if not _filled(widest):
            return None
        absent = next(column for column in self.columns if _place(column, widest, path) is None)
        raise DataError(f"{path} needs a header row, and has {missing_key(absent, 'column', widest, self.remedy)}")

    def _places(self, cells: list[str], where: str) -> list[int] | None:
        places = [place for column in self.columns if (place := _place(column, cells, where)) is not None]
        return places if len(places) == len(self.columns) else None


def _place(column: str | int, header: list[str], where: str) -> int | None:
    if isinstance(column, int):
        padded_title = len(header) > 1 and not _filled(header[1:])  # as a spreadsheet saves one
        return column if column < len(header) and not padded_title else None
    names = match_key(column, header)
    if len(names) > 1:
        raise DataError(f"{where}: two columns are named {column!r}; rename one")
    return header.index(names[0]) if names else None


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _parser(lines: Iterable[str], delimiter: str, quoting: bool, strict: bool = False) -> Iterator[list[str]]:
    if not quoting:
        return csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ", strict=strict)


class _Feed:
    """Lines for the CSV parser. Those of the current record are kept, so that they can be parsed again."""

    def __init__(self, lines: Lines) -> None:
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


def _records(feed: _Feed, delimiter: str, quoting: bool, forgiving: bool) -> Rows:
    """Yield each record's first line number with its cells, or with the reason that it has none."""
    parser = _parser(feed, delimiter, quoting, strict=True)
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
            elif delimiter == "\t" and forgiving:  # most TSV has no quoting, and its quotes are text
                yield number, line.rstrip("\n").split("\t")
            else:
                yield number, BAD_QUOTE
        else:
            yield feed.record[0][0], cells
