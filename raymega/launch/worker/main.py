"""What a Ray Train worker runs: it hosts one rank at a time, feeds it, and passes its messages on."""

import contextlib
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import ray
import ray.train

from raymega.engine.feed import prefetch
from raymega.errors import UserError
from raymega.hardware import available_cores
from raymega.job.messages import Event, Heartbeat, Metrics, Output, Start
from raymega.launch import protocol
from raymega.launch.ray.data import windows
from raymega.launch.ray.mailbox import DRIVER, Envelope, Mailbox
from raymega.launch.worker.fork_server import Child, ForkServer
from raymega.launch.worker.oom import OomWatch
from raymega.launch.worker.preemption import await_notice
from raymega.launch.worker.readiness import NodeUnready, open_job

_ROUTINE_SECONDS = 0.5  # how long routine messages may wait for company: each delivery costs milliseconds
_LAST_WORDS_SECONDS = 10.0


def host_name(crew: str, index: int) -> str:
    return f"{crew}/{index}"


def host_main(crew: str, mailbox: Mailbox, job: bytes, sharded: bool) -> None:
    name = host_name(crew, ray.train.get_context().get_world_rank())
    try:
        _Host(name, mailbox, job, sharded).serve()
    except Exception:
        _crash(name, mailbox)


class _Host:
    def __init__(self, name: str, mailbox: Mailbox, job: bytes, sharded: bool) -> None:
        self.name, self.mailbox, self.pickled_job = name, mailbox, job
        # FSDP imports the compiler at its first step, which would otherwise be paid at every restart.
        self.nursery = ForkServer(
            name.partition("/")[0],
            ["torch.distributed.fsdp", "torch.distributed.pipelining", "torch._dynamo"] if sharded else [],
        )
        self.address = ray.util.get_node_ip_address()
        self.outbox: queue.SimpleQueue[Envelope] = queue.SimpleQueue()
        self.token = ""  # of the last start
        self.child: Child | None = None
        self.relay: threading.Thread | None = None
        self.oom = OomWatch()

    def serve(self) -> None:
        self._spawn(self._post)
        self._introduce()
        while True:
            self.oom.look()
            for letter in self.mailbox.collect(self.name, timeout=1.0):
                self._obey(letter)

    def _introduce(self) -> None:
        try:
            self.job = open_job(self.pickled_job)
            problem = self.nursery.ready()
        except NodeUnready as error:
            problem = str(error)
        except UserError as error:
            self._say("", protocol.Refused(error))
            return
        node, gpu = ray.get_runtime_context().get_node_id(), next(map(str, ray.get_gpu_ids()), None)
        self._say("", protocol.Hello(node, self.address, available_cores(), os.getpid(), problem, gpu))
        if not problem and self.job.config.cluster.preemption_notices != "none":
            self._spawn(self._watch)

    def _obey(self, letter: Envelope) -> None:
        order = letter.body
        if isinstance(order, protocol.Launch):
            self._launch(order)
        elif isinstance(order, protocol.Halt) and self.child is not None:
            self.child.kill()
            self._say(letter.token, protocol.Halting())
        elif isinstance(order, protocol.Pause | protocol.Inspect) and self.child is not None:
            with contextlib.suppress(OSError):
                self.child.control.send(order)
            if isinstance(order, protocol.Inspect):
                self._say(letter.token, protocol.Stack(self.child.stack()))

    def _launch(self, launch: protocol.Launch) -> None:
        if self.child is not None and self.relay is not None:
            self.child.kill()
            self.relay.join()
        self.token = launch.start.token
        self.child = child = self.nursery.fork(lambda data: self._say(launch.start.token, Output(launch.rank, data)))
        self._say(launch.start.token, protocol.Launched(child.pid))
        with contextlib.suppress(OSError):  # it is already dead, which the relay will report
            child.control.send((self.pickled_job, launch, self.address, _gpu_index()))
        self.relay = self._spawn(self._relay, child, launch.start)

    def _relay(self, child: Child, start: Start) -> None:
        with contextlib.suppress(EOFError, OSError):
            while message := child.control.recv():
                if isinstance(message, protocol.RequestBatches):
                    self._spawn(self._stream, child, start, message)
                else:
                    self._say(start.token, message)
        self._say(start.token, protocol.Exited(*child.wait(), out_of_memory=self.oom.just_killed()))

    def _stream(self, child: Child, start: Start, request: protocol.RequestBatches) -> None:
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
        self._say("", protocol.Notice(await_notice(cluster.preemption_notices, cluster.metadata_url, warn)))

    def _say(self, token: str, body: Any) -> None:
        self.outbox.put(Envelope(self.name, token, body))

    def _post(self) -> None:
        while True:
            letters, deadline = [self.outbox.get()], time.monotonic() + _ROUTINE_SECONDS
            with contextlib.suppress(queue.Empty):
                while isinstance(letters[-1].body, Metrics | Heartbeat):
                    letters.append(self.outbox.get(timeout=max(0.0, deadline - time.monotonic())))
            self.mailbox.post([(DRIVER, letter) for letter in letters])

    def _spawn(self, function: Callable[..., None], *args: Any) -> threading.Thread:
        def run() -> None:
            try:
                function(*args)
            except BaseException:
                _crash(self.name, self.mailbox)

        thread = threading.Thread(target=run, name=f"raymega{function.__name__}", daemon=True)
        thread.start()
        return thread


def _crash(name: str, mailbox: Mailbox) -> NoReturn:
    """Tell Ray's log and the driver of the exception being handled, and end: a half-dead host would hang the run."""
    try:
        trace = traceback.format_exc()
        with contextlib.suppress(OSError):  # the log's disk may be full
            print(trace, file=sys.stderr, flush=True)
        # The thread that posts may be the one that failed, and the driver may be out of reach.
        letters = [(DRIVER, Envelope(name, "", protocol.Crashed(trace)))]
        sender = threading.Thread(target=mailbox.post, args=(letters,), daemon=True)
        sender.start()
        sender.join(_LAST_WORDS_SECONDS)
    finally:
        os._exit(1)


def _gpu_index() -> int | None:
    """Ray Train shows each worker all of the run's GPUs on its node, so that NCCL can use the links between them."""
    if not (own := ray.get_gpu_ids()):
        return None
    return os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(str(own[0]))
