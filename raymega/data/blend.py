"""Which source each position of a stream draws from, in exact integer arithmetic."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from math import lcm


class Blend:
    """An even interleaving of sources in proportion to their weights.

    The sources are the leaves of a balanced binary tree, and each node deals its positions to its two halves. With
    integer weights, every run of `sum(weights)` positions holds exactly `weights[j]` samples of source `j`.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self._sums = [0, *accumulate(_integers(weights))]

    def locate(self, position: int) -> tuple[int, int]:
        """Return the source of `position`, and how many samples that source gave before it."""
        low, high = 0, len(self._sums) - 1
        while high - low > 1:
            middle = (low + high) // 2
            left = self._dealt_left(position, low, high)
            if self._dealt_left(position + 1, low, high) > left:
                position, high = left, middle
            else:
                position, low = position - left, middle
        return low, position

    def counts(self, positions: int) -> list[int]:
        """Return how many of the first `positions` samples each source gives."""
        return self._counts(positions, 0, len(self._sums) - 1)

    def _counts(self, positions: int, low: int, high: int) -> list[int]:
        if high - low == 1 or positions == 0:
            return [positions] * (high - low)
        middle = (low + high) // 2
        left = self._dealt_left(positions, low, high)
        return self._counts(left, low, middle) + self._counts(positions - left, middle, high)

    def _dealt_left(self, positions: int, low: int, high: int) -> int:
        """Return how many of its first `positions` the node over sources [low, high) deals to its left half."""
        sums = self._sums
        total = sums[high] - sums[low]
        return (positions * (sums[(low + high) // 2] - sums[low]) + total // 2) // total


def quotas(weights: Sequence[float], sizes: Sequence[int], total: int) -> list[int]:
    """Share `total` samples by weight, taking at most `sizes[j]` from source `j`. The others make up a shortfall."""
    shares = _integers(weights)
    weight_left = sum(shares)
    taken = [0] * len(sizes)
    # Those that run out first go first, so that what they cannot give falls to the rest.
    weighted = [source for source, share in enumerate(shares) if share]
    for source in sorted(weighted, key=lambda source: Fraction(sizes[source], shares[source])):
        taken[source] = min(sizes[source], round(Fraction(total * shares[source], weight_left)))
        total -= taken[source]
        weight_left -= shares[source]
    return taken


def _integers(weights: Sequence[float]) -> list[int]:
    """Scale weights to integers. Going through their decimal form makes 0.1, 0.3 the same blend as 1, 3."""
    fractions = [Fraction(str(weight)) for weight in weights]
    scale = lcm(*(fraction.denominator for fraction in fractions))
    return [int(fraction * scale) for fraction in fractions]
