"""Naming a rank that keeps the others waiting."""

import statistics
from collections.abc import Sequence

STEPS = 10  # in a row
FACTOR = 1.5
MIN_SECONDS = 0.1


class Stragglers:
    def __init__(self, num_ranks: int, stage_size: int) -> None:
        self._stage_size = stage_size  # only ranks that hold the same layers can be compared
        self._streaks = [0] * num_ranks
        self._named: set[int] = set()

    def observe(self, seconds: Sequence[float]) -> list[int]:
        """Take each rank's time for data and forward in one step; return the ranks newly found to be slow."""
        for first in range(0, len(seconds), self._stage_size):
            usual = statistics.median_low(stage := seconds[first : first + self._stage_size])
            for rank, own in enumerate(stage, first):
                self._streaks[rank] = self._streaks[rank] + 1 if own > max(FACTOR * usual, usual + MIN_SECONDS) else 0
        found = [rank for rank, n in enumerate(self._streaks) if n >= STEPS and rank not in self._named]
        self._named.update(found)
        return found
