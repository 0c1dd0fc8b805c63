"""The failures that sent a run back to a checkpoint, read from its record so that they outlast a driver."""

import time
from collections import deque
from itertools import islice

from raymega.job.failure_rate import FailureRate, SaveCost
from raymega.run.record import RunRecorder

_REMEMBERED = 8
_SEARCHED_STARTS = 200


class Setbacks:
    def __init__(self, recorder: RunRecorder) -> None:
        self._recorder = recorder
        starts = islice(recorder.newest_first("start"), _SEARCHED_STARTS)
        self._times = deque(sorted(start["time"] for start in starts if start.get("setback")), _REMEMBERED)

    def add(self) -> None:
        self._times.append(time.time())

    def rate(self, one_more: bool) -> FailureRate | None:
        """Return None until there are two. `one_more` counts the start that is being prepared."""
        times = [*self._times, time.time()] if one_more else list(self._times)
        if len(times) < 2:
            return None
        saves = self._recorder.newest_first("checkpoint")
        save = next((save for save in saves if save["stall_seconds"]), None)  # one made from a snapshot has none
        cost = SaveCost(save["stall_seconds"], save["seconds"]) if save else None
        return FailureRate(len(times), max(0.0, time.time() - times[0]), cost)
