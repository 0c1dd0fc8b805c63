"""The process that trains, under Ray. It talks only to its host, and imports no Ray."""

import faulthandler
import os
import pickle
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from raymega.data.batch import BatchSplitter
from raymega.engine.batch_builder import BatchBuilder
from raymega.engine.failures import cause_of, explain, is_hardware
from raymega.engine.feed import Build, Load, StepData
from raymega.engine.loop import Loop
from raymega.engine.process import tune_process
from raymega.job.job import Job
from raymega.job.messages import Ended, Heartbeat
from raymega.launch.process_group import SetupError, init_process_group, setting_up
from raymega.launch.protocol import Activity, Failed, Inspect, Launch, Listening, RequestBatches
from raymega.launch.signals import JOB_ENDINGS
from raymega.launch.worker.interfaces import use_interface_of
from raymega.launch.worker.readiness import require_run_folder
from raymega.parallel.mesh import Mesh, count_collectives

_TICK_SECONDS = 0.5
# Starting Ray Data takes several processes some seconds each. It waits until the run is under way, and is not worth
# starting for a run that is nearly over.
_UNDER_WAY_SECONDS, _NEARLY_OVER_SECONDS = 10.0, 45.0


class _HostLink:
    def __init__(self, control: Connection, data: Connection) -> None:
        self._control, self._data, self._lock = control, data, threading.Lock()
        self._ticked, self._paused = 0.0, threading.Event()
        self.phase: Callable[[], str] = lambda: "starting"

    def send(self, message: Any) -> None:
        if isinstance(message, Heartbeat):
            if time.monotonic() - self._ticked < _TICK_SECONDS:
                return
            self._ticked = time.monotonic()
        with self._lock:
            self._control.send(message)

    def pause_requested(self) -> bool:
        return self._paused.is_set()

    def pause(self, *_: object) -> None:
        self._paused.set()

    def listen(self) -> None:
        try:
            while True:
                if isinstance(self._control.recv(), Inspect):
                    self.send(Activity(self.phase(), count_collectives()))
                else:
                    self.pause()
        finally:
            os._exit(1)  # the host is gone

    def feed(
        self, last: int, load: Load, splitter: BatchSplitter, steps: Iterable[tuple[int, range]]
    ) -> Iterator[StepData]:
        """Take each step from Ray Data if it has arrived, and otherwise build it: the stream never holds a step up."""
        began, asked = time.monotonic(), False
        held: StepData | None = None
        for count, (step, samples) in enumerate(steps):
            elapsed = time.monotonic() - began
            if not asked and elapsed > _UNDER_WAY_SECONDS and elapsed * (last - step) > _NEARLY_OVER_SECONDS * count:
                asked = True
                self.send(RequestBatches(splitter, step, samples.stop))
            while (held is None or held.step < step) and self._data.poll():
                held = self._data.recv()
            yield held if held and held.step == step else StepData(step, samples, load(samples))


def main(control: Connection, data: Connection, stacks: int) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, stacks)
    link = _HostLink(control, data)
    for number in JOB_ENDINGS:
        signal.signal(number, link.pause)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_ENDINGS)
    pickled_job, launch, address, gpu = control.recv()
    try:
        job = pickle.loads(pickled_job)
        with BatchBuilder(job, pickled_job) as builder:
            threading.Thread(target=link.listen, name="raymega-orders").start()
            require_run_folder(job)
            link.send(_train(job, launch, address, gpu, link, builder.build))
    except BaseException as error:
        link.send(_failure(error))
    threading.Event().wait()  # leaving before the driver halts every rank would break the others' collectives


def _failure(error: BaseException) -> Failed:
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, SetupError):
        if error.__cause__ is None or not is_hardware(error.__cause__):
            return Failed(str(error), trace, "setup")
        error = error.__cause__
    summary = "".join(traceback.format_exception_only(error)).strip()
    return Failed(summary, trace, cause_of(error), explain(error))


def _train(job: Job, launch: Launch, address: str, gpu: int | None, link: _HostLink, build: Build) -> Ended:
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    torch.set_num_threads(launch.threads)
    tune_process(job, device)
    # The driver must see a hang first: it can name the rank, and it knows when a slow peer is making progress.
    timeout = timedelta(seconds=4 * job.config.cluster.hang_seconds + 600)
    link.phase = lambda: "connecting"
    with setting_up():
        if launch.num_ranks > 1:
            _join(launch, address, device, timeout, link)
        mesh = Mesh.build(device, job.config.layout, timeout)
    link.phase = lambda: "building"
    loop = Loop(job, launch.start, mesh, link, build)
    link.phase = lambda: loop.engine.stopwatch.phase
    return loop.run(partial(link.feed, job.last_step))


def _join(launch: Launch, address: str, device: torch.device, timeout: timedelta, link: _HostLink) -> None:
    """Form the process group on the address that Ray uses. Left to itself, torch listens on every interface."""
    use_interface_of(address)
    if launch.rendezvous is None:
        server = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port = server.getsockname()[1]
        store = dist.TCPStore(address, port, None, True, timeout, False, master_listen_fd=server.detach())
        link.send(Listening((address, port)))
    else:
        store = dist.TCPStore(*launch.rendezvous, timeout=timeout)
    init_process_group(device, timeout, store=store, rank=launch.rank, world_size=launch.num_ranks)
