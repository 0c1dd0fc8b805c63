"""The time for which the driver has been listening."""

import time

_GAP_SECONDS = 1.0
_CREDIT_SECONDS = 0.25


class AwakeClock:
    """Read it several times a second. A longer gap hardly counts.

    A driver that was suspended, or held up by its storage, has heard nothing meanwhile, which is nobody else's fault.
    """

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def now(self) -> float:
        last, self._read_at = self._read_at, time.monotonic()
        elapsed = self._read_at - last
        self._seconds += elapsed if elapsed < _GAP_SECONDS else _CREDIT_SECONDS
        return self._seconds
