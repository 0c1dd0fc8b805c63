"""Reading text files that hold one record a line, whole or in a CSV column."""

import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from raymega.config.schema import DataConfig, DataFormat
from raymega.data.files import DataFile
from raymega.errors import ConfigError, DataError
from raymega.text import HEAD_BYTES, detect_encoding

Rows = Iterator[tuple[int, list[str]]]  # each with the number of its last line


@dataclass(frozen=True)
class Records:
    file: DataFile
    header_lines: int
    column: int | str | None  # None for the whole line
    separator: str = ","
    quoting: bool = True

    @classmethod
    def of(cls, path: str, kind: DataFormat, data: DataConfig) -> "Records":
        file = DataFile.find(path)
        if kind == "text":
            return cls(file, data.header_lines or 0, None)
        separator = data.separator
        if separator is None:
            separator = "\t" if file.name.lower().endswith(".tsv") else ","
        if len(separator) != 1 or separator in '"\r\n':
            raise ConfigError(f'data.separator={separator!r} must be one character, such as ";" or, for a tab, "\\t"')
        header_lines = 1 if data.header_lines is None else data.header_lines
        if isinstance(data.column, str) and not header_lines:
            raise ConfigError(f"data.column={data.column} is a name, and data.header_lines=0; give its number")
        return cls(file, header_lines, 1 if data.column is None else data.column, separator, data.quoting is not False)

    def __iter__(self) -> Iterator[str]:
        """Yield every record that is not blank."""
        lines = self._lines()
        header = list(islice(lines, self.header_lines))
        texts = (line.rstrip("\r\n") for line in lines) if self.column is None else self._cells(header, lines)
        return (text for text in texts if text.strip())

    def _lines(self) -> Iterator[str]:
        try:
            with self.file.local().open("rb") as raw:
                encoding = detect_encoding(raw.read(HEAD_BYTES))
                raw.seek(0)
                # The decoder reads ahead, so bad bytes are let through as surrogates to find the line they are on.
                with io.TextIOWrapper(raw, encoding, "surrogateescape") as text:
                    for number, line in enumerate(text, 1):
                        if "\0" in line or not (line.isascii() or _is_unicode(line)):
                            raise DataError(f"{self.file.name}, line {number}: not UTF-8 text; save the file as that")
                        yield line
        except UnicodeError:
            raise DataError(f"{self.file.name} is not valid {encoding.upper()}; save the file as UTF-8") from None
        except OSError as error:
            raise DataError(f"{self.file.name} cannot be read: {error.strerror or error}") from None

    def _cells(self, header: list[str], lines: Iterator[str]) -> Iterator[str]:
        column = self.column
        if isinstance(column, str):
            names = next(self._rows(header[-1:], len(header) - 1), (0, []))[1]
            if column not in names:
                raise DataError(f"{self.file.name} has no column {column!r}; set data.column to one of {names[:20]}")
            column = names.index(column)
        assert column is not None
        for number, cells in self._rows(lines, len(header)):
            if column < len(cells):
                yield cells[column]
            elif any(cell.strip() for cell in cells):
                raise DataError(
                    f"{self.file.name}, line {number}: there is no column {column} among its {len(cells)}; "
                    "check data.column, which counts from 0, and data.separator"
                )

    def _rows(self, lines: Iterable[str], before: int) -> Rows:
        csv.field_size_limit(2**31 - 1)
        reader = csv.reader(
            lines, delimiter=self.separator, quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE, strict=True
        )
        last = before
        try:
            for cells in reader:
                last = before + reader.line_num
                yield last, cells
        except csv.Error as error:
            raise DataError(
                f"{self.file.name}, line {last + 1}: {error}; if quotes in it are just text, set data.quoting=false"
            ) from None


def _is_unicode(line: str) -> bool:
    try:
        line.encode()
    except UnicodeEncodeError:
        return False
    return True
