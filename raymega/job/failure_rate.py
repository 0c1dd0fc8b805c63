"""How often to save, given the failures that sent the run back to a checkpoint."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class SaveCost:
    stall_seconds: float  # that training waits
    write_seconds: float

    def best_interval(self, seconds_between_failures: float) -> float:
        """Young's optimum, in seconds. One save cannot begin before the last has ended."""
        return max(math.sqrt(2 * self.stall_seconds * seconds_between_failures), self.write_seconds)


@dataclass(frozen=True)
class FailureRate:
    failures: int
    seconds: float  # from the first of them to the start of these ranks
    cost: SaveCost | None  # of the run's last save

    def save_seconds(self, elapsed: float, cost: SaveCost | None) -> float:
        """Return the time between saves, which grows while no failure comes. With no cost known, a save is due."""
        cost = cost or self.cost
        return cost.best_interval((self.seconds + elapsed) / (self.failures - 1)) if cost else 0.0
