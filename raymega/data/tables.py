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

_Header = tuple[str, list[str], list[int]]  # the delimiter, the header's cells and the columns' indices
Rows = Iterator[tuple[int, list[str] | str]]  # each record's first line number, with its cells or what is wrong


@dataclass(frozen=True)
class CsvReader:
    """Reads some columns of a table. A setting that is None is worked out from the start of the file."""

    columns: Sequence[str | int]  # by name, or counted from 0
    remedy: str  # for a column that is not there
    separator: str | None = None
    header_lines: int | None = None
    quoting: bool = True
    forgiving: bool = False  # in TSV, take a stray quote for text

    def rows(self, path: str, lines: Lines) -> Rows:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
        found = self._header(path, lines)
        if found is None:
            return
        delimiter, header, indices = found
        separator_is_assumed = not header and not self.separator
        for count, (number, cells) in enumerate(_records(_LineBuffer(lines), delimiter, self.quoting, self.forgiving)):
            if count == 0 and separator_is_assumed and set(_DELIMITERS[1:]) & set("".join(cells[:1])):
                yield number, "with no header, the separator cannot be told; set data.separator"
            elif isinstance(cells, str):
                yield number, cells
            elif cells == header or not "".join(cells).strip():
                continue  # tables joined with `cat` repeat the header
            elif len(cells) <= max(indices):
                yield number, f"there is no column {max(indices)}, counting from 0; is the separator another?"
            elif header and self.quoting and "".join(cells[len(header) :]).strip():
                yield (
                    number,
                    f"more than the {len(header)} fields of the header; is a quote missing, or the header a title?",
                )
            else:
                yield number, [cells[index] for index in indices]

    def _header(self, path: str, lines: Lines) -> _Header | None:
        """Consume lines through the header. Return None for a file with nothing in it."""
        if self.header_lines is None:
            candidates = islice(((number, line) for number, line in lines if line != "\n"), _HEADER_SEARCH_LINES)
        else:
            candidates = islice(deque(islice(lines, self.header_lines), maxlen=1), 1)
        numbers = [column for column in self.columns if isinstance(column, int)]
        widest: list[str] = []
        for number, line in candidates:
            if line is None:
                raise DataError(f"{path}, line {number}: {TOO_LONG}")
            splits = {mark: next(_parser([line], mark, self.quoting)) for mark in self.separator or _DELIMITERS}
            for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
                if indices := self._column_indices(cells, f"{path}, line {number}"):
                    if len(cells) <= 1:
                        delimiter = _NO_DELIMITER
                    return self.separator or delimiter, cells, indices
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
        absent = next(column for column in self.columns if _column_index(column, widest, path) is None)
        raise DataError(f"{path} needs a header row, and has {missing_key(absent, 'column', widest, self.remedy)}")

    def _column_indices(self, cells: list[str], where: str) -> list[int] | None:
        found = [_column_index(column, cells, where) for column in self.columns]
        indices = [index for index in found if index is not None]
        return indices if len(indices) == len(self.columns) else None


def _column_index(column: str | int, header: list[str], where: str) -> int | None:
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


class _LineBuffer:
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


def _records(buffer: _LineBuffer, delimiter: str, quoting: bool, forgiving: bool) -> Rows:
    """Yield each record's first line number with its cells, or with the reason that it has none."""
    parser = _parser(buffer, delimiter, quoting, strict=True)
    while True:
        buffer.record.clear()
        try:
            cells = next(parser)
        except StopIteration:
            return
        except csv.Error:
            buffer.resume_after_first_line()  # so that a stray quote costs one line, not all that it swallowed
            number, line = buffer.record[0]
            if line is None:
                yield number, TOO_LONG
            elif delimiter == "\t" and forgiving:  # most TSV has no quoting, and its quotes are text
                yield number, line.rstrip("\n").split("\t")
            else:
                yield number, BAD_QUOTE
        else:
            yield buffer.record[0][0], cells
