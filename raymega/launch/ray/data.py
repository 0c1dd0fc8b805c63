"""Ray Data builds a rank's batches ahead of time. It runs the data function; it never chooses who gets what.

Each reader is one read task that lasts as long as the rank, so it opens the data once. Batches come out as they are
finished, each with its step, and the rank puts them in order.
"""

import os
import pickle
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray
from ray.data import DataContext, Datasource, ExecutionResources, ReadTask
from ray.data._internal.cluster_autoscaler import ClusterAutoscaler
from ray.data._internal.execution import streaming_executor
from ray.data.block import BlockMetadata

from raymega.engine.feed import StepData
from raymega.job.job import Job
from raymega.job.progress import Progress
from raymega.launch.protocol import RequestBatches

_CLAIM_SECONDS = 0.5  # of building: each block costs Ray Data some milliseconds
_CLAIM_TOKENS = 2**19
_MOST_CLAIM_STEPS = 128
_CLAIMS_AHEAD = 4  # for each reader
_METRICS_SECONDS = 300.0
_AMPLE = 2**50  # of any resource: it is the queue that bounds what the readers hold


@dataclass(frozen=True)
class Reader:
    """What a read task runs."""

    pickled_job: "ray.ObjectRef[bytes]"  # stored once: SQuAD's is megabytes
    progress: Progress
    request: RequestBatches
    queue: Any  # a `StepQueue`

    def __call__(self) -> Iterator[pa.Table]:
        try:
            for built in self._build():
                yield pa.table({"steps": pa.array([pickle.dumps(built)], pa.large_binary())})
        except Exception as error:  # which Ray Data would retry, and then bury under its own advice
            yield pa.table({"error": [f"{type(error).__name__}: {error}"]})

    def _build(self) -> Iterator[list[tuple[int, bytes]]]:
        job: Job = pickle.loads(ray.get(self.pickled_job))  # Ray would retry for ever if its own unpickling raised
        dataset = job.training_data(self.progress)
        splitter = self.request.splitter
        count = self._steps_per_claim(job)
        most_ahead = _CLAIMS_AHEAD * self.request.readers * count
        batches = job.batches(self.request.step, self.request.samples)
        while steps := ray.get(self.queue.claim.remote(count, most_ahead)):
            built = []
            for wanted in steps:
                samples = next(samples for step, samples in batches if step == wanted)
                data = StepData(wanted, samples, splitter, splitter.load(dataset, samples), streamed=True)
                built.append((wanted, pickle.dumps(data)))
            yield built

    def _steps_per_claim(self, job: Job) -> int:
        step_tokens = job.config.train.global_batch * job.config.data.seq_len / self.request.splitter.num_replicas
        limits = _CLAIM_SECONDS / self.request.build_seconds, _CLAIM_TOKENS / step_tokens, _MOST_CLAIM_STEPS
        return max(1, int(min(limits)))


class _Readers(Datasource):
    def __init__(self, reader: Reader, count: int) -> None:
        super().__init__()
        self.reader = reader
        self.count = count

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *args: Any, **kwargs: Any) -> list[ReadTask]:
        metadata = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        return [ReadTask(self.reader.__call__, metadata) for _ in range(self.count)]


class _NoRequests(ClusterAutoscaler):
    """Readers hold no resources, so they have nothing to ask of the coordinator that all executions would share.

    Its rounds take seconds with a few hundred executions, and its requests would start nodes that no rank can use.
    """

    def try_trigger_scaling(self) -> None:
        pass

    def on_executor_shutdown(self) -> None:
        pass

    def get_total_resources(self) -> ExecutionResources:
        return ExecutionResources(cpu=_AMPLE, gpu=0, object_store_memory=_AMPLE, memory=_AMPLE)


def configure_worker() -> None:
    """Set up Ray Data in a worker's process, which runs no execution but those of `read`."""
    os.environ["RAY_DATA_USAGE_DISABLED"] = "1"  # its collector is an actor that would keep this node from idling
    vars(streaming_executor)["create_cluster_autoscaler"] = lambda *_, **__: _NoRequests()
    streaming_executor.StreamingExecutor.UPDATE_METRICS_INTERVAL_S = _METRICS_SECONDS  # they all go to one actor
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # nothing else turns retries off
    context = DataContext.get_current()
    context.enable_progress_bars = False
    context.target_max_block_size = 1  # so that a reader holds nothing back to fill a block
    context.execution_no_progress_timeout_s = -1  # readers wait while the rank evaluates
    context.issue_detectors_config.detectors = []  # to which a long task is a hanging one


def read(reader: Reader, nodes: Sequence[str]) -> Iterator[tuple[int, bytes]]:
    """Run a reader for each entry of `nodes`, in one execution. Yield each step with its pickled `StepData`."""
    # The workers may hold every CPU, so a reader that asked for one might never run.
    first, *others = (
        ray.data.read_datasource(
            _Readers(reader, count),
            num_cpus=0,
            override_num_blocks=count,
            label_selector={"ray.io/node-id": node},
            ray_remote_args={"max_retries": 0},  # a retry takes its first blocks for repeats, and drops them
        )
        for node, count in Counter(nodes).items()
    )
    for bundle in (first.union(*others) if others else first).iter_internal_ref_bundles():
        for table in ray.get(list(bundle.block_refs)):
            for row in table.to_pylist():
                if "error" in row:
                    raise RuntimeError(row["error"])
                yield from pickle.loads(row["steps"])
