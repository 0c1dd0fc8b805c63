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
from raymega.integers import ceil_div
from raymega.job.job import Job
from raymega.launch.protocol import RequestBatches
from raymega.launch.ray.serialization import pickle_for_workers

# Each window is one short execution, so Ray Data's scheduler is idle nearly all the time and memory stays flat.
_FIRST_WINDOW_STEPS = 32
_WINDOW_TOKENS = 2**21
_READ_TASKS = 4


class _StepDatasource(Datasource):
    def __init__(self, dataset_ref: ray.ObjectRef, splitter: BatchSplitter, steps: list[tuple[int, range]]) -> None:
        super().__init__()
        self.dataset_ref = dataset_ref
        self.splitter = splitter
        self.steps = steps

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ReadTask]:
        steps_per_task = ceil_div(len(self.steps), parallelism)
        tasks = []
        for first in range(0, len(self.steps), steps_per_task):
            steps = self.steps[first : first + steps_per_task]
            metadata = BlockMetadata(num_rows=len(steps), size_bytes=None, exec_stats=None, input_files=None)
            tasks.append(ReadTask(_read_function(self.dataset_ref, self.splitter, steps), metadata))
        return tasks


def _read_function(
    dataset_ref: ray.ObjectRef, splitter: BatchSplitter, steps: list[tuple[int, range]]
) -> Callable[[], list[pa.Table]]:
    def build() -> list[pa.Table]:
        dataset = pickle.loads(ray.get(dataset_ref))  # Ray would retry for ever if its own unpickling raised
        rows = []
        for step, samples in steps:
            rows.append(pickle.dumps(StepData(step, samples, splitter.load(dataset, samples), streamed=True)))
        return [pa.table({"step": pa.array(rows, pa.large_binary())})]

    return build


def stream_windows(job: Job, dataset: Dataset, request: RequestBatches) -> Iterator[list[bytes]]:
    """Yield pickled `StepData`, in order, a window at a time. Readers run on this node, beside its page cache."""
    os.environ["RAY_DATA_USAGE_DISABLED"] = "1"  # its collector is an actor that would keep this node from idling
    context = DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    dataset_ref = ray.put(pickle_for_workers(dataset))  # once: SQuAD's is megabytes
    step_tokens = job.config.train.global_batch * job.config.data.seq_len // request.splitter.num_replicas
    max_window_steps = max(_READ_TASKS, _WINDOW_TOKENS // max(1, step_tokens))
    steps = job.batches(request.step, request.samples)
    window_steps = _FIRST_WINDOW_STEPS
    while window := list(islice(steps, min(window_steps, max_window_steps))):
        # The workers hold every CPU, so a reader that asked for one would never run.
        rows = ray.data.read_datasource(
            _StepDatasource(dataset_ref, request.splitter, window),
            num_cpus=0,
            concurrency=1,
            override_num_blocks=min(_READ_TASKS, len(window)),
            label_selector=this_node,
        )
        tables = rows.iter_batches(batch_size=None, batch_format="pyarrow")
        yield [row for table in tables for row in table["step"].to_pylist()]
        window_steps = min(4 * window_steps, max_window_steps)
