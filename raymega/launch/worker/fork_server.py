"""A process that has imported torch, and forks a fresh rank whenever its worker wants one.

Nearly all of a cold start is imports, so a fork makes restarts cheap. And a rank that is merely killed needs no
way out of a broken collective, on gloo or on NCCL. A fork server never touches a GPU.

One process on each node does the imports (this file is its program). It forks a server for each worker, and each
server forks that worker's ranks.
"""

import contextlib
import fcntl
import gc
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from raymega.launch.signals import TERMINATION_SIGNALS
from raymega.launch.worker.output import OutputCapture

if TYPE_CHECKING:
    from raymega.launch.protocol import RankToWorker, WorkerToRank

# In the worker.


class RankProcess:
    """A worker's handle on a forked rank."""

    control: "Connection[WorkerToRank, RankToWorker]"
    batches: Connection  # takes a step and its pickled `StepData`

    def __init__(self, server: Connection, on_output: Callable[[bytes], None], buffer_fds: Sequence[int]) -> None:
        self._server = server
        self.control, rank_control = Pipe()
        self.batches, rank_batches = Pipe()
        self._stack_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._output = OutputCapture(on_output)
        fds = [rank_control.fileno(), rank_batches.fileno(), self._stack_file.fileno(), self._output.write_fd]
        fds += buffer_fds
        server.send(len(fds))
        for fd in fds:
            reduction.send_handle(server, fd, None)
        rank_control.close()
        rank_batches.close()
        os.close(self._output.write_fd)
        self.pid: int = server.recv()

    def kill(self) -> None:
        self._server.send("kill")

    def wait(self) -> tuple[int, bool, str]:
        """Return the exit code, whether `kill` was the cause, and the end of what the rank printed."""
        code, killed = self._server.recv()
        self._stack_file.close()
        return code, killed, self._output.finish()

    def stack(self) -> str:
        """Return the main thread's stack, or nothing if the process is frozen."""
        with contextlib.suppress(OSError, ValueError):  # it has just exited
            os.kill(self.pid, signal.SIGUSR1)
            time.sleep(0.5)
            self._stack_file.seek(0)
            return self._stack_file.read().decode(errors="replace").strip().rpartition("\n\n")[2]
        return ""


class ForkServer:
    """A worker's handle on its fork server. Workers of one machine and `name` share the imports, and their memory."""

    def __init__(self, name: str, preload: Sequence[str]) -> None:
        folder = Path("/tmp", f"raymega-{name}")  # a socket's path must be short
        try:
            self._connection = _connect(folder, preload)
        except OSError:  # the process that was there has just exited
            self._connection = _connect(Path(tempfile.mkdtemp(prefix="raymega-", dir="/tmp")), preload)
        self._connection.send((dict(os.environ), os.getcwd()))

    def wait_for_imports(self) -> str | None:
        """Return what went wrong with them, if anything did."""
        return self._connection.recv()

    def fork(self, on_output: Callable[[bytes], None], buffer_fds: Sequence[int]) -> RankProcess:
        """Start a rank. One lives at a time: `wait` for the last before asking for the next."""
        return RankProcess(self._connection, on_output, buffer_fds)


def _connect(folder: Path, preload: Sequence[str]) -> Connection:
    """Connect to the process that does the imports, starting it if this worker is the first to ask."""
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private")
    address = str(folder / "socket")
    with (folder / "lock").open("w") as lock, socket.socket(socket.AF_UNIX) as listener:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(address):
            listener.bind(address)
            listener.listen(1024)
            # No thread pool may exist at a fork. Each rank sets its own thread count afterwards.
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
            command = [sys.executable, "-m", __name__, str(listener.fileno()), *preload]
            subprocess.Popen(command, pass_fds=[listener.fileno()], env=environment, start_new_session=True)
        client = socket.socket(socket.AF_UNIX)
        client.connect(address)
    return Connection(client.detach())


# In the process that does the imports, and in its forks. Each learns that a child has exited from a pipe whose
# writing end only that child holds.


def _import_and_accept(listener: socket.socket, preload: Sequence[str]) -> None:
    """Fork a server for each worker that connects, until none of them is left."""
    problem = None
    try:
        for name in [*preload, "raymega.launch.rank.main"]:
            importlib.import_module(name)
    except ImportError as error:
        problem = f"its Python cannot import what a rank needs ({error})"
    gc.freeze()  # or each child's first collection would touch, and so copy, all that was imported
    sentinels: list[Any] = []  # of the servers that are running
    while ready := wait([listener, *sentinels], None if sentinels else 0):
        sentinels = [sentinel for sentinel in sentinels if sentinel not in ready]
        if listener in ready:
            sentinel, child_end = os.pipe()
            worker = Connection(listener.accept()[0].detach())
            if os.fork() == 0:
                try:
                    listener.close()
                    _serve(worker, problem)
                finally:
                    os._exit(0)
            worker.close()
            os.close(child_end)
            sentinels.append(sentinel)


def _serve(worker: Connection, problem: str | None) -> None:
    environment, folder = worker.recv()
    os.environ.update(environment)
    os.chdir(folder)
    worker.send(problem)
    while True:
        num_fds = worker.recv()
        if num_fds == "kill":
            continue  # it came too late
        fds = [reduction.recv_handle(worker) for _ in range(num_fds)]
        sentinel, child_end = os.pipe()
        pid = os.fork()
        if pid == 0:
            _become_rank(worker, *fds)
        for fd in (*fds, child_end):
            os.close(fd)
        try:
            worker.send(pid)
            killed = sentinel not in wait([worker, sentinel])  # the worker asked for it, or has died
        finally:
            os.kill(pid, signal.SIGKILL)
        os.close(sentinel)
        _, status = os.waitpid(pid, 0)
        worker.send((os.waitstatus_to_exitcode(status), killed))


def _become_rank(
    worker: Connection, control_fd: int, batches_fd: int, stack_fd: int, output_fd: int, *buffer_fds: int
) -> NoReturn:
    try:
        from raymega.launch.rank.main import rank_main

        worker.close()
        os.dup2(output_fd, 1)
        os.dup2(output_fd, 2)
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # it ends by being killed
        rank_main(Connection(control_fd), Connection(batches_fd), stack_fd, buffer_fds)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _main(listener_fd: int, preload: Sequence[str]) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, TERMINATION_SIGNALS)  # the ranks are to save first; each unblocks them
    listener = socket.socket(fileno=listener_fd)
    try:
        _import_and_accept(listener, preload)
    finally:
        shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    _main(int(sys.argv[1]), sys.argv[2:])
