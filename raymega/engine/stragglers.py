"""Naming a rank that keeps the others waiting."""

import statistics
from collections.abc import Sequence

STEPS = 10  # in a row
FACTOR = 1.5
MIN_SECONDS = 0.1


class Stragglers:
    def __init__(self, num_ranks: int) -> None:
        self._streaks = [0] * num_ranks
        self._named: set[int] = set()

    def observe(self, seconds: Sequence[float]) -> list[int]:
        """Take each rank's time for data and forward in one step; return the ranks newly found to be slow."""
        usual = statistics.median_low(seconds)
        limit = max(FACTOR * usual, usual + MIN_SECONDS)
        self._streaks = [n + 1 if own > limit else 0 for n, own in zip(self._streaks, seconds, strict=True)]
        found = [rank for rank, n in enumerate(self._streaks) if n >= STEPS and rank not in self._named]
        self._named.update(found)
        return found
