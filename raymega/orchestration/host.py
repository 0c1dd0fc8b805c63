"""What a Ray Train worker runs: it hosts one rank at a time, feeds it, and passes its messages on."""

import contextlib
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
import ray.train

from raymega.cores import available_cores
from raymega.engine.feed import prefetch
from raymega.engine.job import Job
from raymega.engine.messages import Event, Metrics, Output, Start, Tick
from raymega.errors import StorageDown, UserError
from raymega.orchestration import orders
from raymega.orchestration.mailbox import DRIVER, Letter, Mailbox
from raymega.orchestration.notices import await_notice
from raymega.orchestration.nursery import Child, Nursery
from raymega.orchestration.stream import windows
from raymega.run.folder import INFO
from raymega.storage import place

_ROUTINE_SECONDS = 0.5  # how long routine messages may wait for company: each delivery costs milliseconds


def host_name(crew: str, index: int) -> str:
    return f"{crew}/{index}"


def host_main(crew: str, mailbox: Mailbox, job: bytes, sharded: bool) -> None:
    _Host(host_name(crew, ray.train.get_context().get_world_rank()), mailbox, job, sharded).serve()


class _Host:
    def __init__(self, name: str, mailbox: Mailbox, job: bytes, sharded: bool) -> None:
        self.name, self.mailbox, self.pickled_job = name, mailbox, job
        # FSDP imports the compiler at its first step, which would otherwise be paid at every restart.
        self.nursery = Nursery(
            name.partition("/")[0],
            ["torch.distributed.fsdp", "torch.distributed.pipelining", "torch._dynamo"] if sharded else [],
        )
        self.address = ray.util.get_node_ip_address()
        self.outbox: queue.SimpleQueue[Letter] = queue.SimpleQueue()
        self.token = ""  # of the last start
        self.child: Child | None = None
        self.relay: threading.Thread | None = None

    def serve(self) -> None:
        _spawn(self._post)
        problem = self._open_job() or self.nursery.ready()
        self._say(
            "",
            orders.Hello(
                ray.get_runtime_context().get_node_id(), self.address, available_cores(), os.getpid(), problem
            ),
        )
        if not problem and self.job.config.cluster.preemption_notices != "none":
            _spawn(self._watch)
        while True:
            for letter in self.mailbox.collect(self.name, timeout=1.0):
                self._obey(letter)

    def _open_job(self) -> str | None:
        """Return why this node cannot take part, if it cannot."""
        try:
            self.job: Job = pickle.loads(self.pickled_job)
            self.job.data.train.samples([0])
        except UserError as error:
            return f"it cannot read the data ({error}). Put the shards on a disk that all nodes share, or in s3:// or gs://"
        try:
            seen = (place(self.job.config.run.dir) / INFO).stat()
        except StorageDown:
            raise  # not this node's fault, so it counts as a crash and is retried
        except OSError as error:
            return f"it cannot read run.dir={self.job.config.run.dir} ({error}). Give every node access to it"
        if not seen:
            return (
                f"it does not see run.dir={self.job.config.run.dir}. "
                "Set run.dir to a folder that all nodes share, or to s3:// or gs://"
            )
        return None

    def _obey(self, letter: Letter) -> None:
        order = letter.body
        if isinstance(order, orders.Launch):
            self._launch(order)
        elif isinstance(order, orders.Halt) and self.child is not None:
            self.child.kill()
            self._say(letter.token, orders.Halting())
        elif isinstance(order, orders.Pause | orders.Inspect) and self.child is not None:
            with contextlib.suppress(OSError):
                self.child.control.send(order)
            if isinstance(order, orders.Inspect):
                self._say(letter.token, orders.Stack(self.child.stack()))

    def _launch(self, launch: orders.Launch) -> None:
        if self.child is not None and self.relay is not None:
            self.child.kill()
            self.relay.join()
        self.token = launch.start.token
        self.child = child = self.nursery.fork(lambda data: self._say(launch.start.token, Output(launch.rank, data)))
        self._say(launch.start.token, orders.Launched(child.pid))
        with contextlib.suppress(OSError):  # it is already dead, which the relay will report
            child.control.send((self.pickled_job, launch, self.address, _gpu_index()))
        self.relay = _spawn(self._relay, child, launch.start)

    def _relay(self, child: Child, start: Start) -> None:
        with contextlib.suppress(EOFError, OSError):
            while message := child.control.recv():
                if isinstance(message, orders.Hungry):
                    _spawn(self._stream, child, start, message)
                else:
                    self._say(start.token, message)
        self._say(start.token, orders.Exited(*child.wait()))

    def _stream(self, child: Child, start: Start, request: orders.Hungry) -> None:
        try:
            dataset = self.job.training_data(start.progress)
            with contextlib.closing(prefetch(windows(self.job, dataset, request), depth=1)) as ahead:
                for window in ahead:
                    for step in window:
                        child.data.send_bytes(step)
        except ConnectionError:
            pass  # the rank has ended
        except Exception as error:
            reason = str(error).strip().rpartition("\n")[2]
            message = f"Ray Data stopped on {self.address} ({reason}); the worker builds its own batches."
            self._say(start.token, Event("stream_failed", message, {"level": "warning"}))

    def _watch(self) -> None:
        def warn(problem: str) -> None:
            self._say(self.token, Event("notices_failed", f"On {self.address}, {problem}.", {"level": "warning"}))

        cluster = self.job.config.cluster
        self._say("", orders.Notice(await_notice(cluster.preemption_notices, cluster.metadata_url, warn)))

    def _say(self, token: str, body: Any) -> None:
        self.outbox.put(Letter(self.name, token, body))

    def _post(self) -> None:
        while True:
            letters, deadline = [self.outbox.get()], time.monotonic() + _ROUTINE_SECONDS
            with contextlib.suppress(queue.Empty):
                while isinstance(letters[-1].body, Metrics | Tick):
                    letters.append(self.outbox.get(timeout=max(0.0, deadline - time.monotonic())))
            self.mailbox.post([(DRIVER, letter) for letter in letters])


def _spawn(function: Callable[..., None], *args: Any) -> threading.Thread:
    """Start a thread whose failure ends the host: a host that is half alive would hang the run."""

    def run() -> None:
        try:
            function(*args)
        except BaseException:
            os._exit(1)

    thread = threading.Thread(target=run, name=f"raymega{function.__name__}", daemon=True)
    thread.start()
    return thread


def _gpu_index() -> int | None:
    """Ray Train shows each worker all of the run's GPUs on its node, so that NCCL can use the links between them."""
    if not (own := ray.get_gpu_ids()):
        return None
    return os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(str(own[0]))
