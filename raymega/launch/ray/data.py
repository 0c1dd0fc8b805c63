"""Ray Data builds a rank's batches ahead of time. It runs the data function; it never chooses who gets what."""

import os
import pickle
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa
import ray
from ray.data import DataContext, Datasource, ReadTask
from ray.data.block import BlockMetadata

from raymega.data.batch import BatchSplitter
from raymega.data.sample import Dataset
from raymega.engine.feed import StepData
from raymega.job.job import Job
from raymega.launch.protocol import RequestBatches
from raymega.launch.ray.packing import pack

# Each window is one short execution, so Ray Data's scheduler is idle nearly all the time and memory stays flat.
_FIRST_WINDOW_STEPS = 32
_WINDOW_TOKENS = 2**21
_TASKS = 4


class _Steps(Datasource):
    def __init__(self, dataset: ray.ObjectRef, splitter: BatchSplitter, steps: list[tuple[int, range]]) -> None:
        super().__init__()
        self.dataset, self.splitter, self.steps = dataset, splitter, steps

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ReadTask]:
        size = -(-len(self.steps) // parallelism)
        parts = [self.steps[start : start + size] for start in range(0, len(self.steps), size)]
        return [
            ReadTask(
                _builder(self.dataset, self.splitter, part),
                BlockMetadata(num_rows=len(part), size_bytes=None, exec_stats=None, input_files=None),
            )
            for part in parts
        ]


def _builder(
    stored: ray.ObjectRef, splitter: BatchSplitter, steps: list[tuple[int, range]]
) -> Callable[[], list[pa.Table]]:
    def build() -> list[pa.Table]:
        dataset = pickle.loads(ray.get(stored))  # Ray would retry for ever if its own unpickling raised
        rows = [pickle.dumps(StepData(step, samples, splitter.load(dataset, samples), True)) for step, samples in steps]
        return [pa.table({"step": pa.array(rows, pa.large_binary())})]

    return build


def windows(job: Job, dataset: Dataset, request: RequestBatches) -> Iterator[list[bytes]]:
    """Yield pickled `StepData`, in order, a window at a time. Readers run on this node, beside its page cache."""
    os.environ["RAY_DATA_USAGE_DISABLED"] = "1"  # its collector is an actor that would keep this node from idling
    context = DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    stored = ray.put(pack(dataset))  # once: SQuAD's is megabytes
    step_tokens = job.config.train.global_batch * job.config.data.seq_len // request.splitter.num_replicas
    most = max(_TASKS, _WINDOW_TOKENS // max(1, step_tokens))
    steps, size = job.batches(request.step, request.samples), _FIRST_WINDOW_STEPS
    while window := list(islice(steps, min(size, most))):
        # The workers hold every CPU, so a reader that asked for one would never run.
        rows = ray.data.read_datasource(
            _Steps(stored, request.splitter, window),
            num_cpus=0,
            concurrency=1,
            override_num_blocks=min(_TASKS, len(window)),
            label_selector=here,
        )
        tables = rows.iter_batches(batch_size=None, batch_format="pyarrow")
        yield [row for table in tables for row in table["step"].to_pylist()]
        size = min(4 * size, most)
