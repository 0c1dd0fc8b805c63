"""Which nodes and GPUs are left out of a run, and until when."""

import time
from collections import Counter
from dataclasses import dataclass, field

FIRST_SECONDS = 30.0
_LONGEST_SECONDS = 1800.0
_FORGET_SECONDS = 3600.0  # without a failure


@dataclass(frozen=True)
class Suspect:
    node: str
    address: str = field(compare=False)
    device: str | None = None  # None for the whole node

    def __str__(self) -> str:
        node = f"the node at {self.address}"
        return node if self.device is None else f"{self.device} of {node}"


@dataclass(frozen=True)
class _Record:
    reason: str
    seconds: float  # for which it was last left out; zero if it has only failed once
    until: float


class Health:
    def __init__(self) -> None:
        self._records: dict[Suspect, _Record] = {}

    def note_failure(self, suspect: Suspect) -> None:
        self._records[suspect] = _Record("", 0.0, time.monotonic())

    def has_failed(self, suspect: Suspect) -> bool:
        record = self._records.get(suspect)
        return record is not None and time.monotonic() < record.until + _FORGET_SECONDS

    def seconds_out(self, suspect: Suspect) -> float:
        """Return for how long it was last left out, or zero."""
        return self._records[suspect].seconds if self.has_failed(suspect) else 0.0

    def is_first_time_out(self, suspect: Suspect) -> bool:
        return self.seconds_out(suspect) == FIRST_SECONDS

    def reason(self, suspect: Suspect) -> str:
        return self._records[suspect].reason

    def leave_out(self, suspect: Suspect, reason: str) -> None:
        """Each time lasts twice as long as the one before."""
        seconds = min(2 * self.seconds_out(suspect) or FIRST_SECONDS, _LONGEST_SECONDS)
        self._records[suspect] = _Record(reason, seconds, time.monotonic() + seconds)

    def left_out(self) -> list[Suspect]:
        return [suspect for suspect, record in self._records.items() if time.monotonic() < record.until]

    def nodes_out(self) -> set[str]:
        return {suspect.node for suspect in self.left_out() if suspect.device is None}

    def devices_out(self) -> Counter[str]:
        """Count them by node."""
        return Counter(suspect.node for suspect in self.left_out() if suspect.device is not None)
