"""Naming a rank that keeps the others waiting."""

import statistics
from collections.abc import Sequence

STEPS = 10  # in a row
FACTOR = 1.5
MIN_SECONDS = 0.1


class StragglerDetector:
    def __init__(self, num_ranks: int, stage_size: int) -> None:
        self._stage_size = stage_size  # only ranks that hold the same layers can be compared
        self._streaks = [0] * num_ranks
        self._reported: set[int] = set()

    def observe(self, seconds: Sequence[float]) -> list[int]:
        """Take each rank's time for data and forward in one step; return the ranks newly found to be slow."""
        for first in range(0, len(seconds), self._stage_size):
            stage = seconds[first : first + self._stage_size]
            usual = statistics.median_low(stage)
            for rank, own in enumerate(stage, first):
                if own > max(FACTOR * usual, usual + MIN_SECONDS):
                    self._streaks[rank] += 1
                else:
                    self._streaks[rank] = 0
        found = [rank for rank, streak in enumerate(self._streaks) if streak >= STEPS and rank not in self._reported]
        self._reported.update(found)
        return found
