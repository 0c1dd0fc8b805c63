"""Passing Ray Data's batches to one rank, for as long as that rank lives."""

import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import ray
from ray.exceptions import NodeDiedError

from raymega.job.progress import Progress
from raymega.launch.protocol import RequestBatches
from raymega.launch.ray.data import Reader, read
from raymega.launch.ray.spare import Seat, place_readers
from raymega.launch.ray.step_queue import StepQueue

_MOST_FAILURES = 3  # in a row
_SENDING = threading.Lock()  # a stream that was replaced may still write to the same pipe
_SOUND_SECONDS = 600.0  # an execution that lasted so long ends a row: a long run may lose many nodes that only read


class BatchStream:
    """One execution serves the rank to its end. Another joins it only if the rank asks for more readers."""

    def __init__(
        self,
        pickled_job: bytes,
        progress: Progress,
        request: RequestBatches,
        seat: Seat,
        batches: Connection,
        on_failure: Callable[[str], None],
    ) -> None:
        self.splitter = request.splitter
        self._pickled_job = ray.put(pickled_job)
        self._progress = progress
        self._seat = seat
        self._batches = batches
        self._on_failure = on_failure
        here = {"ray.io/node-id": seat.node}
        actor_class = ray.remote(StepQueue).options(num_cpus=0, label_selector=here)
        self._queue: Any = actor_class.remote(request.step, request.last_step)
        self._running: Counter[str] = Counter()  # readers on each node
        self._failures = 0
        self._closed = False
        self._placing = threading.Lock()

    def advance(self, step: int) -> None:
        self._queue.advance.remote(step)

    def close(self) -> None:
        """Each reader ends at its next claim."""
        self._closed = True
        self._queue.close.remote()

    def add_readers(self, request: RequestBatches) -> None:
        """Start as many as are missing, and pass on what they build until they end."""
        began = time.monotonic()
        nodes: Counter[str] = Counter()
        try:
            with self._placing:
                nodes = self._place_missing(request.readers)
                self._running += nodes
            if nodes and not self._closed:
                reader = Reader(self._pickled_job, self._progress, request, self._queue)
                for built in read(reader, list(nodes.elements())):
                    self._send(built)
        except Exception as error:
            with self._placing:
                self._failures = 1 if time.monotonic() - began > _SOUND_SECONDS else self._failures + 1
                self._running -= nodes
            if not self._closed:
                self._on_failure(_reason(error))

    def _place_missing(self, count: int) -> Counter[str]:
        missing = count - self._running.total()
        if missing <= 0 or self._failures >= _MOST_FAILURES:
            return Counter()
        is_last_try = self._failures == _MOST_FAILURES - 1  # another node may have only a part of the data
        placed = place_readers(count, self._seat, self._pickled_job, only_here=is_last_try)
        return Counter(list((Counter(placed) - self._running).elements())[:missing])

    def _send(self, built: tuple[int, bytes]) -> None:
        with _SENDING:
            try:
                self._batches.send_bytes(pickle.dumps(built))
            except OSError:  # the rank has exited
                self.close()


def _reason(error: Exception) -> str:
    if isinstance(error, NodeDiedError):  # whose text is a paragraph of advice
        return "a reader's node was lost"
    return str(error).strip().rpartition("\n")[2]
