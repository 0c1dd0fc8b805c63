"""Choosing the spans to hide, as NeMo does, and laying them out for an encoder and a decoder."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import sqrt
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from raymega.config.schema import SpanLengths
from raymega.keys import Draws

Longs = NDArray[np.int64]
_GRAIN = 2**24  # chances are whole numbers of 1 / _GRAIN


@dataclass(frozen=True)
class Corruption:
    """One way to hide spans. Their lengths are counted in units, which are words or tokens."""

    rate: float
    distribution: SpanLengths
    least: int
    mean: float
    most: int
    whole_word: bool = False

    @property
    def mean_length(self) -> float:
        """The mean after clipping."""
        return self.least + float((_GRAIN - self._thresholds).sum()) / _GRAIN

    def budget(self, length: int, longest: int) -> int:
        """Return how many of `length` tokens to hide, where no text has more than `longest`."""
        return max(1, min(int(self.rate * longest), round(self.rate * length)))

    def choose(
        self, edges: Sequence[int], budget: int, most_spans: int, room: int, draws: Draws
    ) -> list[tuple[int, int]]:
        """Return at least one (start, stop), in order. `edges` holds the start of each unit, then the text's length.

        Units are visited in random order. Each begins a span, which is shortened to fit the budget, though not below
        `least`, and dropped if it overlaps an earlier one. The spans and a sentinel for each must fit in `room`.
        """
        num_units = len(edges) - 1
        raw = draws.raw(num_units)
        order = raw.argsort(kind="stable")
        # The high bits have set the order, so the low ones are still unused.
        lengths = self.least + self._thresholds.searchsorted(raw[order] % np.uint64(_GRAIN), "right")
        hidden = bytearray(edges[-1])
        spans = []
        least = min(self.least, budget)
        left = min(budget, room - 1)
        for first, last in zip(order.tolist(), np.minimum(order + lengths, num_units).tolist(), strict=True):
            start = edges[first]
            stop = edges[last]
            if stop - start > left:
                if left < least:
                    continue
                stop = edges[bisect_right(edges, start + left, first, last) - 1]
            if stop == start or hidden.find(1, start, stop) >= 0:
                continue
            hidden[start:stop] = b"\1" * (stop - start)
            spans.append((start, stop))
            room -= stop - start + 1
            left = min(left - (stop - start), room - 1)
            if left <= 0 or len(spans) == most_spans:
                break
        start = edges[order.item(0)]  # for when every word is longer than the budget, as in a script without spaces
        return sorted(spans) or [(start, start + left)]

    @cached_property
    def _thresholds(self) -> NDArray[np.uint64]:
        """The chance that a span has at most `least`, `least + 1`, ... units."""
        lengths = range(self.least, self.most)
        if self.distribution == "geometric":
            chances = [1 - (1 - 1 / self.mean) ** length for length in lengths]
        else:  # a draw is rounded down
            chances = [NormalDist(self.mean, sqrt(self.mean)).cdf(length + 1) for length in lengths]
        return np.array([round(_GRAIN * chance) for chance in chances], np.uint64)


def corrupt(text: Longs, spans: list[tuple[int, int]], sentinels: Longs) -> tuple[Longs, Longs]:
    """Return the text with a sentinel in place of each span, and the spans with each one's sentinel before it."""
    starts, stops = np.array(spans).T
    marks = np.zeros(len(text) + 1, np.int64)
    marks[starts] = 1
    marks[stops] -= 1
    hidden = marks[:-1].cumsum() > 0
    # Row i holds the sentinel that may come before token i, and then the token; each side picks its cells.
    cells = np.empty((len(text), 2), np.int64)
    cells[starts, 0] = sentinels[: len(spans)]
    cells[:, 1] = text
    picked = np.zeros(cells.shape, np.bool_)
    picked[starts, 0] = True
    picked[:, 1] = ~hidden
    source = cells[picked]
    picked[:, 1] = hidden
    return source, cells[picked]


def prefix_length(length: int, mean: float, chance: float) -> int:
    """Return how many of `length` tokens the encoder sees of a text that the decoder continues: never all."""
    last = length - 1
    deviations = NormalDist().inv_cdf(max(chance, 2.0**-53))
    return min(last, max(0, int(mean * last * (1 + deviations))))
