"""A loss curve drawn in text."""

import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Point = tuple[int, float]
Dot = tuple[int, int]  # column from the left, row from the top


@dataclass(frozen=True)
class _Glyphs:
    bits: tuple[tuple[int, ...], ...]  # a cell's dots, by row and column
    cells: str  # by the sum of a cell's bits
    frame: str  # side, side with a tick, corner, base, base with a tick


_BRAILLE = _Glyphs(((1, 8), (2, 16), (4, 32), (64, 128)), " " + "".join(map(chr, range(0x2801, 0x2900))), "│┤└─┬")
_ASCII = _Glyphs(((1,), (2,)), " '.:", "|++-+")
_MIN_WIDTH = 24
_MIN_HEIGHT = 5


def plot(points: Sequence[Point], width: int = 72, height: int = 14) -> str:
    """Draw (step, value) points in `height` lines of `width` characters (at least 5 of 24), axes included.

    Points that share a column are averaged, and values that are not finite are left out: with none, the result is
    empty. The drawing is ASCII unless standard output is UTF-8.
    """
    finite = sorted(point for point in points if math.isfinite(point[1]))
    if not finite:
        return ""
    encoding = getattr(sys.stdout, "encoding", None) or "ascii"
    glyphs = _BRAILLE if encoding.lower().replace("-", "") == "utf8" else _ASCII
    width = max(width, _MIN_WIDTH)
    num_rows = max(height, _MIN_HEIGHT) - 2
    low = min(value for _, value in finite)
    high = max(value for _, value in finite)
    if low == high:
        padding = max(0.5, abs(low) / 2)
        low -= padding
        high += padding
    labels = _value_labels(low, high, num_rows)
    margin = max(map(len, labels)) + 1
    num_columns = width - margin - 1
    rows = _draw(finite, low, high, num_columns, num_rows, glyphs)
    lines = [
        f"{label} ".rjust(margin) + glyphs.frame[bool(label)] + row for label, row in zip(labels, rows, strict=True)
    ]
    lines += [" " * margin + line for line in _step_axis(finite[0][0], finite[-1][0], num_columns, glyphs)]
    return "\n".join(line.rstrip() for line in lines)


def _value_labels(low: float, high: float, num_rows: int) -> list[str]:
    decimals = max(0, 2 - math.floor(math.log10(high - low)))
    style = f".{decimals}f" if decimals <= 6 and max(abs(low), abs(high)) < 1e6 else ".2e"
    last = num_rows - 1
    num_gaps = max(1, last // 3)
    marked = {round(gap * last / num_gaps) for gap in range(num_gaps + 1)}
    return [format(high - (high - low) * row / last, style) if row in marked else "" for row in range(num_rows)]


def _draw(points: list[Point], low: float, high: float, num_columns: int, num_rows: int, glyphs: _Glyphs) -> list[str]:
    down = len(glyphs.bits)  # dots in a cell
    across = len(glyphs.bits[0])
    first = points[0][0]
    span = max(1, points[-1][0] - first)
    columns = defaultdict(list)
    for step, value in points:
        columns[round((step - first) / span * (num_columns * across - 1))].append((high - value) / (high - low))
    # A row's label is the value at its middle.
    dots = [(x, round(sum(ys) / len(ys) * (num_rows - 1) * down) + (down - 1) // 2) for x, ys in columns.items()]
    cells = [[0] * num_columns for _ in range(num_rows)]
    for x, y in _joined(dots):
        cells[y // down][x // across] |= glyphs.bits[y % down][x % across]
    return ["".join(glyphs.cells[cell] for cell in row) for row in cells]


def _joined(dots: list[Dot]) -> Iterator[Dot]:
    for (x0, y0), (x1, y1) in itertools.pairwise(dots):
        length = max(x1 - x0, abs(y1 - y0))
        yield from ((x0 + round((x1 - x0) * i / length), y0 + round((y1 - y0) * i / length)) for i in range(length))
    yield dots[-1]


def _step_axis(first: int, last: int, num_columns: int, glyphs: _Glyphs) -> list[str]:
    span = max(1, last - first)
    most_ticks = max(2, num_columns // (len(f"{last:,}") + 6))
    round_numbers = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    gap = next(number for number in round_numbers if number * most_ticks >= span)
    base = [glyphs.frame[2]] + [glyphs.frame[3]] * num_columns
    labels = ""
    for step in (first, *range(first - first % gap + gap, last + 1, gap)):
        column = 1 + round((step - first) / span * (num_columns - 1))
        label = f"{step:,}"
        start = max(0, min(column - len(label) // 2, num_columns + 1 - len(label)))
        if not labels or start > len(labels):
            base[column] = glyphs.frame[4]
            labels = labels.ljust(start) + label
    return ["".join(base), labels]
