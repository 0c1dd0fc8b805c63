"""Getting each step's micro-batches to a rank ahead of time."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from raymega.data.batch import MicroBatch, Share
from raymega.data.sample import Dataset

T = TypeVar("T")


@dataclass(frozen=True)
class StepData:
    step: int
    samples: range  # of the whole global batch
    batches: list[MicroBatch]  # this replica's
    streamed: bool = False  # built by Ray Data, not by the rank


# Given a rank's share and the steps to come, yields their data in order.
Feed = Callable[[Dataset, Share, Iterable[tuple[int, range]]], Iterator[StepData]]


def local_feed(dataset: Dataset, share: Share, steps: Iterable[tuple[int, range]]) -> Iterator[StepData]:
    for step, samples in steps:
        yield StepData(step, samples, share.load(dataset, samples))


def prefetch(items: Iterable[T], depth: int = 2) -> Generator[T, None, None]:
    """Yield `items`, which another thread computes up to `depth` ahead. Its errors are raised here."""
    ready: queue.Queue[tuple[T] | BaseException | None] = queue.Queue(depth)
    closed = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put((item,))
                if closed.is_set():
                    return
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=produce, name="raymega-prefetch", daemon=True).start()
    try:
        while isinstance(item := ready.get(), tuple):
            yield item[0]
        if item is not None:
            raise item
    finally:
        closed.set()
        while not ready.empty():  # frees a producer that waits for room
            ready.get_nowait()
