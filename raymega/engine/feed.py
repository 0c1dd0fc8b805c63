"""Getting each step's micro-batches to a rank ahead of time."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

from raymega.data.batch import BatchSplitter, MicroBatch
from raymega.job.job import Job, Replay
from raymega.job.progress import Progress

T = TypeVar("T")


@dataclass(frozen=True)
class StepData:
    step: int
    samples: range  # of the whole global batch
    splitter: BatchSplitter
    batches: list[MicroBatch]  # this replica's
    streamed: bool = False  # built by Ray Data, not by the rank's own builder


@dataclass(frozen=True)
class BatchRequest:
    split: Literal["train", "valid"]
    progress: Progress  # says where a changed blend took over
    splitter: BatchSplitter
    samples: range  # of the whole global batch
    replay: Replay | None = None
    micro_batches: tuple[int, int | None] = (0, None)  # the first of this replica's, and one past the last


Build = Callable[[BatchRequest], list[MicroBatch]]
Load = Callable[[BatchSplitter, range], list[MicroBatch]]  # from a global batch's samples to this replica's part
# Given a way to load, the rank's current splitter and the steps to come, yields their data in order.
Feed = Callable[[Load, Callable[[], BatchSplitter], Iterable[tuple[int, range]]], Iterator[StepData]]


def build_batches(job: Job, request: BatchRequest) -> list[MicroBatch]:
    job = job.during(request.replay)
    dataset = job.training_data(request.progress) if request.split == "train" else job.evaluation_set
    return request.splitter.load(dataset, request.samples, slice(*request.micro_batches))


def local_feed(
    load: Load, current_splitter: Callable[[], BatchSplitter], steps: Iterable[tuple[int, range]]
) -> Iterator[StepData]:
    for step, samples in steps:
        splitter = current_splitter()
        yield StepData(step, samples, splitter, load(splitter, samples))


def prefetch(items: Iterable[T], depth: int = 2) -> Generator[T, None, None]:
    """Yield `items`, which another thread fetches up to `depth` ahead. Its errors are raised here."""
    # An item is wrapped in a tuple, to tell it from an error and from the None that ends the queue.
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
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item[0]
    finally:
        closed.set()
        while not ready.empty():  # frees a producer that waits for room
            ready.get_nowait()
