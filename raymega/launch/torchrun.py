"""Training in processes that torchrun started, with no Ray. Rank 0 is also the driver."""

import contextlib
import os
import pickle
import signal
import threading
import uuid
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from raymega.config.schema import ClusterConfig
from raymega.data.signature import check_alike
from raymega.engine.batch_builder import building
from raymega.engine.failures import explain
from raymega.engine.feed import Build, local_feed
from raymega.engine.loop import Loop
from raymega.engine.process import tune_process
from raymega.errors import ConfigError, RaymegaError
from raymega.job.job import Job
from raymega.job.kernels import check_device
from raymega.job.messages import Ended, Heartbeat, Message, Start
from raymega.launch.opening import open_run
from raymega.launch.process_group import init_process_group, setting_up
from raymega.launch.signals import StopRequest, stop_on_signals
from raymega.parallel.mesh import Mesh
from raymega.run.folder import INFO
from raymega.run.run import Run, Summary
from raymega.storage.paths import storage_path
from raymega.tracking.reporter import Reporter


class _StoreLink:
    """Messages go through a queue in the rendezvous store, which any thread may use while collectives run."""

    def __init__(self, stop: StopRequest) -> None:
        self.stop, self._lock = stop, threading.Lock()
        self._store = dist.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]
        self._key = _from_rank_zero(f"raymega/{uuid.uuid4().hex}")

    def send(self, message: Message | Ended) -> None:
        if not isinstance(message, Heartbeat):
            with self._lock:
                self._store.queue_push(self._key, pickle.dumps(message))

    def pause_requested(self) -> bool:
        return self.stop.requested

    def deliver(self, run: Run) -> None:
        """Hand messages to the run until every rank has ended."""
        store, running = self._store.clone(), dist.get_world_size()
        while running:
            with contextlib.suppress(dist.DistStoreError):  # it timed out, during a long step
                message = pickle.loads(store.queue_pop(self._key))
                if isinstance(message, Ended):
                    running -= 1
                else:
                    run.handle(message)


def train_under_torchrun(job: Job, reporters: Sequence[Reporter], quiet: bool) -> Summary:
    with (
        building(job) as build,
        _process_group(job) as mesh,
        stop_on_signals() as stop,
        contextlib.ExitStack() as stack,
    ):
        link, run, ended = _StoreLink(stop), None, None
        while True:
            decision: Start | Summary | RaymegaError | None = None
            if mesh.world.rank == 0:
                try:
                    run = run or stack.enter_context(open_run(job, reporters, quiet))
                    decision = _decide(run, ended, stop)
                except RaymegaError as error:
                    decision = error
            decision = _from_rank_zero(decision)
            if isinstance(decision, RaymegaError):
                raise decision
            if isinstance(decision, Summary):
                return decision
            assert decision is not None
            if not (storage_path(job.config.run.dir) / INFO).stat():
                message = f"rank {mesh.world.rank} does not see run.dir={job.config.run.dir}; use a shared folder"
                raise ConfigError(message) from FileNotFoundError(INFO)
            ended = _attempt(job, decision, mesh, link, build, run)


def _decide(run: Run, ended: Ended | None, stop: StopRequest) -> Start | Summary:
    if run.is_complete() if ended is None else run.ended(ended):
        return run.summary()
    if ended is not None and ended.reason == "paused":
        raise run.interruption(stop.signal or signal.SIGTERM)
    return run.next_start()


def _attempt(job: Job, start: Start, mesh: Mesh, link: _StoreLink, build: Build, run: Run | None) -> Ended:
    failures: list[BaseException] = []

    def deliver(run: Run) -> None:
        try:
            link.deliver(run)
        except BaseException as error:
            failures.append(error)
            link.stop.ask(signal.SIGTERM)

    postman = threading.Thread(target=deliver, args=(run,), name="raymega-record", daemon=True)
    if run is not None:
        postman.start()
    try:
        ended = Loop(job, start, mesh, link, build).run(local_feed)
    except Exception as error:
        link.send(Ended("paused", 0))
        if run is not None:
            postman.join(5)  # the last lines of the record, if the other ranks failed too
        if (explained := explain(error)) is None or explained is error:
            raise
        raise explained from error
    link.send(ended)
    if run is not None:
        postman.join()
    if failures:
        raise failures[0]
    return ended


@contextlib.contextmanager
def _process_group(job: Job) -> Iterator[Mesh]:
    config, size = job.config, int(os.environ["WORLD_SIZE"])
    workers, replica = config.cluster.workers, config.layout.replica_size
    if size % replica:
        raise ConfigError(f"torchrun started {size} ranks, which is no multiple of the {replica} that hold the model")
    low, high = (size, size) if workers == "auto" else (workers, workers) if isinstance(workers, int) else workers
    if not low <= size <= high and os.environ["RANK"] == "0":
        print(f"torchrun started {size} ranks, so cluster.workers={workers} does not apply.", flush=True)
    for key in ("max_restarts", "grow_seconds", "silence_seconds"):
        if getattr(config.cluster, key) != getattr(ClusterConfig, key) and os.environ["RANK"] == "0":
            print(f"torchrun does the restarting, so cluster.{key} does not apply.", flush=True)
    if config.run.nsight and "NSYS_PROFILING_SESSION_ID" not in os.environ:
        raise ConfigError("with run.nsight under torchrun, start it as `nsys profile torchrun ...`")
    if config.cluster.preemption_notices != "none":
        raise ConfigError("cluster.preemption_notices needs Ray; under torchrun, set it to none and send SIGTERM")
    gpu = torch.cuda.is_available() if config.cluster.device == "auto" else config.cluster.device == "cuda"
    if gpu and (wanted := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > (found := torch.cuda.device_count()):
        raise ConfigError(f"{wanted} ranks share a node with {found} GPUs; start fewer, or set cluster.device=cpu")
    check_device(config, gpu)
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if gpu else torch.device("cpu")
    if config.cluster.threads_per_worker != "auto":
        torch.set_num_threads(config.cluster.threads_per_worker)
    tune_process(job, device)
    own, timeout = not dist.is_initialized(), timedelta(seconds=config.cluster.hang_seconds)
    with setting_up():
        if own:
            init_process_group(device, timeout)
        mesh = Mesh.build(device, config.layout, timeout)
    fingerprints = [job.data.fingerprint] * size
    dist.all_gather_object(fingerprints, job.data.fingerprint)
    check_alike(config.data, fingerprints)
    yield mesh
    if own:  # not after an error: it would wait for peers that are inside a collective
        dist.destroy_process_group()


def _from_rank_zero(value: Any) -> Any:
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]
