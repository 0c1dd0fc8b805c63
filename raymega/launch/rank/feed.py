"""A rank's side of Ray Data: asking for enough readers, and taking their batches in order."""

import math
import pickle
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Never

from raymega.data.batch import BatchSplitter
from raymega.engine.feed import Load, StepData
from raymega.launch.protocol import RankToWorker, RequestBatches, TakingStep

# Starting Ray Data takes several processes some seconds each. A rank that is short of data asks at once, if it has
# more than that to gain. Any other waits until the run is under way, and does not ask if it is nearly over.
_START_SECONDS = 10.0
_RESTART_SECONDS = 120.0  # after a fault or a resize, since another may follow and readers end with their rank
_NEARLY_OVER_SECONDS = 45.0
_ASK_AGAIN_SECONDS = 30.0
_TELL_SECONDS = 0.1
_FEWEST_TIMINGS = 3
_MOST_TIMINGS = 8
_MARGIN = 1.5
_MOST_READERS = 32


class StreamedFeed:
    """Takes each step from Ray Data if it has arrived, and otherwise builds it: the stream never holds a step up."""

    def __init__(
        self,
        send: Callable[[RankToWorker], None],
        batches: "Connection[Never, tuple[int, bytes]]",
        last_step: int,
        work_seconds: Callable[[], float | None],
        restarted: bool = False,
    ) -> None:
        self._under_way_seconds = _RESTART_SECONDS if restarted else _START_SECONDS
        self._send = send
        self._batches = batches
        self._last_step = last_step
        self._work_seconds = work_seconds
        self._arrived: dict[int, bytes] = {}
        self._build_timings: deque[float] = deque(maxlen=_MOST_TIMINGS)
        self._work_timings: deque[float] = deque(maxlen=_MOST_TIMINGS)
        self._asked_at: float | None = None
        self._told_at = 0.0

    def __call__(
        self, load: Load, current_splitter: Callable[[], BatchSplitter], steps: Iterable[tuple[int, range]]
    ) -> Iterator[StepData]:
        began = time.monotonic()
        splitter = current_splitter()
        for step, samples in steps:
            if current_splitter() != splitter:  # the readers build the old shares, so new ones are asked for
                splitter = current_splitter()
                self._asked_at = None
            data = self._take(step)
            self._tell(step, at_once=data is None)
            if data is None or data.splitter != splitter:
                build_began = time.perf_counter()
                data = StepData(step, samples, splitter, load(splitter, samples))
                self._build_timings.append(time.perf_counter() - build_began)
                self._ask_if_worthwhile(data, under_way=time.monotonic() - began > self._under_way_seconds)
            yield data

    def _take(self, step: int) -> StepData | None:
        while step not in self._arrived and self._batches.poll():
            number, pickled = self._batches.recv()
            if number >= step:
                self._arrived[number] = pickled
        return pickle.loads(self._arrived.pop(step)) if step in self._arrived else None

    def _tell(self, step: int, at_once: bool) -> None:
        if self._asked_at is not None and (at_once or time.monotonic() - self._told_at > _TELL_SECONDS):
            self._told_at = time.monotonic()
            self._send(TakingStep(step))

    def _ask_if_worthwhile(self, built: StepData, under_way: bool) -> None:
        if (work_seconds := self._work_seconds()) is not None:
            self._work_timings.append(work_seconds)
        if len(self._work_timings) < _FEWEST_TIMINGS:
            return
        if self._asked_at is not None and time.monotonic() - self._asked_at < _ASK_AGAIN_SECONDS:
            return
        build = statistics.median(self._build_timings)
        work = min(self._work_timings)  # the first steps are slow
        steps_left = self._last_step - built.step
        is_long = under_way and steps_left * max(build, work) > _NEARLY_OVER_SECONDS
        if is_long or steps_left * (build - work) > _START_SECONDS:
            self._asked_at = time.monotonic()
            readers = min(_MOST_READERS, math.ceil(_MARGIN * build / work))
            self._send(RequestBatches(built.splitter, built.step, built.samples.stop, self._last_step, readers, build))
