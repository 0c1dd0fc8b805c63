"""What a Ray Train worker runs: it forks one rank at a time, streams its batches, and relays its messages."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, assert_never

import ray
import ray.train

from raymega.data.filling import Filler
from raymega.errors import UserError
from raymega.hardware import available_cores
from raymega.job.messages import Event, Output
from raymega.launch import protocol
from raymega.launch.protocol import Envelope
from raymega.launch.ray.data import configure_worker
from raymega.launch.ray.mailbox import Mailbox
from raymega.launch.ray.spare import Seat
from raymega.launch.worker.fork_server import ForkServer, RankProcess
from raymega.launch.worker.keeper import Keeper, save_copies
from raymega.launch.worker.oom import OomMonitor
from raymega.launch.worker.outbox import Outbox
from raymega.launch.worker.preemption import wait_for_notice
from raymega.launch.worker.readiness import NodeUnready, open_job
from raymega.launch.worker.stream import BatchStream
from raymega.snapshots.holder import Holder
from raymega.snapshots.link import CopyBegun, CopyFilled, DropCopies, RankToHolder

_CRASH_REPORT_SECONDS = 10.0
# FSDP imports the compiler at its first step, which would otherwise be paid at every restart.
_SHARDING_MODULES = ("torch.distributed.fsdp", "torch.distributed.pipelining", "torch._dynamo")


@dataclass(frozen=True)
class WorkerSetup:
    """What the workers of one cohort have in common."""

    group: str
    cohort: str
    mailbox: Mailbox
    pickled_job: bytes
    sharded: bool  # whether the run can ever have several stages or replicas
    secret: bytes
    joining: bool  # others are training meanwhile


def worker_name(cohort: str, index: int) -> str:
    return f"{cohort}/{index}"


def worker_main(setup: WorkerSetup) -> None:
    """The training function that Ray Train is given. It never returns."""
    name = worker_name(setup.cohort, ray.train.get_context().get_world_rank())
    try:
        configure_worker()
        node = ray.get_runtime_context().get_node_id()
        # Nodes in containers may share /tmp, and a rank must be born into its own node's network and devices.
        fork_server = ForkServer(f"{setup.group}-{node}", _SHARDING_MODULES if setup.sharded else ())
        Worker(name, node, setup, fork_server).serve()
    except Exception:
        _crash(name, setup.mailbox)


class Worker:
    def __init__(self, name: str, node: str, setup: WorkerSetup, fork_server: ForkServer) -> None:
        self._name = name
        self._node = node
        self._setup = setup
        self._mailbox = setup.mailbox
        self._fork_server = fork_server
        self._pickled_job = setup.pickled_job
        self._address = ray.util.get_node_ip_address()
        self._gpu = next(map(str, ray.get_gpu_ids()), None)
        self._outbox = Outbox(setup.mailbox.send_to_driver)
        self._oom_monitor = OomMonitor()
        self._holder = Holder(self._address, setup.secret)
        self._control_lock = threading.Lock()
        # Of the last rank. They change only after its relay has ended.
        self._request: protocol.StartRank | None = None
        self._rank: RankProcess | None = None
        self._keeper: Keeper | None = None
        self._relay_thread: threading.Thread | None = None
        self._stream: BatchStream | None = None  # the relay's own

    def serve(self) -> None:
        self._spawn("send", self._outbox.deliver)
        self._spawn("holder", self._holder.serve)
        self._report_ready()
        while True:
            self._oom_monitor.poll()
            for message in self._mailbox.receive_from_driver(self._name, timeout=1.0):
                self._dispatch(message)

    def _relay(self, rank: RankProcess) -> None:
        """Take the rank's messages until it exits."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._dispatch(rank.control.recv())
        if self._stream is not None:
            self._stream.close()
            self._stream = None
        code, killed, output = rank.wait()
        self._send(protocol.RankExited(code, killed, output, self._oom_monitor.just_killed()), self._token)

    def _dispatch(self, message: protocol.DriverToWorker | protocol.RankToWorker) -> None:
        """Handle a message from the driver, on the main thread, or from the rank, on the relay's."""
        match message:
            case protocol.StartRank():
                self._start_rank(message)
            case protocol.PauseRank():
                self._send_to_rank(self._rank, message)
            case protocol.KillRank():
                self._kill_rank()
            case protocol.InspectRank():
                self._inspect_rank(message)
            case protocol.ListCopies():
                held = self._holder.copies()
                self._send(protocol.CopiesHeld({copy: sealed.table_crc32 for copy, sealed in held.items()}))
            case protocol.SaveCopies():
                self._spawn("save", lambda: self._send(save_copies(self._holder, message)))
            case CopyBegun() | CopyFilled() | DropCopies():
                self._keep(message)
            case protocol.ForwardToDriver():
                self._send(message.message, self._token, message.can_wait)
            case protocol.RequestBatches():
                self._add_readers(message)
            case protocol.TakingStep():
                assert self._stream is not None
                self._stream.advance(message.step)
            case _:
                assert_never(message)

    def _start_rank(self, request: protocol.StartRank) -> None:
        if self._rank is not None and self._relay_thread is not None:
            self._rank.kill()
            self._relay_thread.join()
        token = request.start.token
        self._request = request
        self._keeper = Keeper(self._holder, request, self._outbox.flush, self._send, self._setup.secret)
        self._rank = self._fork_server.fork(
            on_output=lambda data: self._send(Output(request.rank, data), token),
            buffer_fds=[buffer.file.fileno() for buffer in self._keeper.buffers],
        )
        self._send(protocol.RankStarted(self._rank.pid), token)
        gpu_index = None if self._gpu is None else request.node_gpus.index(self._gpu)
        held_bytes = sum(sealed.buffer.size for sealed in self._holder.copies().values())
        setup = protocol.RankSetup(self._pickled_job, request, self._address, gpu_index, self._setup.secret, held_bytes)
        self._send_to_rank(self._rank, setup)
        self._relay_thread = self._spawn("relay", partial(self._relay, self._rank))

    def _keep(self, message: RankToHolder) -> None:
        assert self._keeper is not None
        rank = self._rank
        if (replicate := self._keeper.handle(message)) is not None:
            self._spawn("replicate", lambda: self._send_to_rank(rank, replicate()))

    def _kill_rank(self) -> None:
        if self._rank is not None:
            self._rank.kill()
            self._send(protocol.KillAcknowledged(), self._token)

    def _inspect_rank(self, request: protocol.InspectRank) -> None:
        if self._rank is not None:
            self._send_to_rank(self._rank, request)
            self._send(protocol.RankStack(self._rank.stack()), self._token)

    def _add_readers(self, request: protocol.RequestBatches) -> None:
        assert self._rank is not None and self._request is not None
        if self._stream is not None and self._stream.splitter != request.splitter:
            self._stream.close()
            self._stream = None
        if self._stream is None:
            warn = partial(self._warn_of_stream, self._token)
            seat = Seat(self._node, self._request.rank, self._request.num_ranks, self._request.num_on_node)
            progress = self._request.start.progress
            self._stream = BatchStream(self._pickled_job, progress, request, seat, self._rank.batches, warn)
        self._spawn("stream", partial(self._stream.add_readers, request))

    def _warn_of_stream(self, token: str, reason: str) -> None:
        message = f"Ray Data stopped on {self._address} ({reason}); the worker builds its own batches."
        self._send(Event("stream_failed", message, {"level": "warning"}), token)

    def _report_ready(self) -> None:
        try:
            self._job = open_job(self._pickled_job)
            if self._setup.joining and self._job.data.objects:
                self._spawn("cache", Filler(self._job.data.objects).fill)
            problem = self._fork_server.wait_for_imports()
        except NodeUnready as error:
            problem = str(error)
        except UserError as error:
            self._send(protocol.JobRejected(error))
            return
        cores, holder = available_cores(), self._holder.endpoint
        self._send(protocol.WorkerReady(self._node, self._address, cores, os.getpid(), problem, self._gpu, holder))
        if not problem and self._job.config.cluster.preemption_notices != "none":
            self._spawn("preemption", self._watch_for_preemption)

    def _watch_for_preemption(self) -> None:
        def warn(problem: str) -> None:
            self._send(Event("notices_failed", f"On {self._address}, {problem}.", {"level": "warning"}), self._token)

        cluster = self._job.config.cluster
        notice = wait_for_notice(cluster.preemption_notices, cluster.metadata_url, warn)
        self._send(protocol.PreemptionNotice(notice))

    @property
    def _token(self) -> str:
        return "" if self._request is None else self._request.start.token

    def _send_to_rank(self, rank: RankProcess | None, message: protocol.WorkerToRank) -> None:
        if rank is not None:
            with self._control_lock, contextlib.suppress(OSError):  # it has exited, which the relay reports
                rank.control.send(message)

    def _send(self, message: protocol.WorkerToDriver, token: str = "", can_wait: bool = False) -> None:
        """Queue a message for the driver. Callable from any thread."""
        self._outbox.put(Envelope(self._name, message, token), can_wait)

    def _spawn(self, name: str, function: Callable[[], None]) -> threading.Thread:
        """Start a thread whose exception ends the whole worker."""

        def run() -> None:
            try:
                function()
            except BaseException:
                _crash(self._name, self._mailbox)

        thread = threading.Thread(target=run, name=f"raymega-{name}", daemon=True)
        thread.start()
        return thread


def _crash(name: str, mailbox: Mailbox) -> NoReturn:
    """Report the current exception to Ray's log and the driver, and exit: a half-dead worker would hang the run."""
    try:
        trace = traceback.format_exc()
        with contextlib.suppress(OSError):  # the log's disk may be full
            print(trace, file=sys.stderr, flush=True)
        # The thread that sends may be the one that failed, and the driver may be out of reach.
        envelopes = [Envelope(name, protocol.WorkerCrashed(trace))]
        sender = threading.Thread(target=mailbox.send_to_driver, args=(envelopes,), daemon=True)
        sender.start()
        sender.join(_CRASH_REPORT_SECONDS)
    finally:
        os._exit(1)
