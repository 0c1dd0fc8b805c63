"""A worker's messages for the driver, delivered in order and several at a time."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence

from raymega.launch.protocol import Envelope

_BATCHING_SECONDS = 0.5  # how long a message that can wait is held: each delivery costs milliseconds


class Outbox:
    def __init__(self, send: Callable[[Sequence[Envelope]], None]) -> None:
        self._send = send
        self._queue: queue.SimpleQueue[tuple[Envelope | threading.Event, bool]] = queue.SimpleQueue()

    def put(self, envelope: Envelope, can_wait: bool) -> None:
        self._queue.put((envelope, can_wait))

    def flush(self) -> None:
        """Return once all that was put so far has been delivered."""
        delivered = threading.Event()
        self._queue.put((delivered, False))
        delivered.wait()

    def deliver(self) -> None:
        """Run on a thread of its own, for ever."""
        while True:
            item, can_wait = self._queue.get()
            items = [item]
            deadline = time.monotonic() + _BATCHING_SECONDS
            with contextlib.suppress(queue.Empty):
                while can_wait:
                    item, can_wait = self._queue.get(timeout=max(0.0, deadline - time.monotonic()))
                    items.append(item)
            if envelopes := [each for each in items if isinstance(each, Envelope)]:
                self._send(envelopes)
            if isinstance(item, threading.Event):
                item.set()
