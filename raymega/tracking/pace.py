"""The speed of the latest steps."""

from collections import deque

from raymega.tracking.reporter import Record

_STEPS = 50


class Pace:
    def __init__(self) -> None:
        self.num_steps = 0  # since the workers started
        self._recent: deque[tuple[int, float]] = deque(maxlen=_STEPS)

    def restart(self) -> None:
        self.num_steps = 0

    def add(self, record: Record) -> None:
        self.num_steps += 1
        if self.num_steps <= 2:  # the first step pays for start-up, so it counts only until there is a second
            self._recent.clear()
        self._recent.append((record["tokens"], record["seconds"]))

    def rates(self) -> tuple[float, float] | None:
        """Return the tokens in a second, and the seconds of a step."""
        seconds = sum(seconds for _, seconds in self._recent)
        return (sum(tokens for tokens, _ in self._recent) / seconds, seconds / len(self._recent)) if seconds else None
