"""A process that has imported torch, and forks a fresh rank whenever one is wanted.

Nearly all of a cold start is imports, so a fork makes restarts cheap. And a rank that is merely killed needs no
way out of a broken collective, on gloo or on NCCL. The nursery itself never touches a GPU.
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
from typing import Any

from raymega.launch.rank.output import Capture
from raymega.launch.signals import JOB_ENDINGS


class Child:
    """A forked rank, seen from its host."""

    def __init__(self, nursery: Connection, on_output: Callable[[bytes], None]) -> None:
        self._nursery = nursery
        (self.control, control), (self.data, data) = Pipe(), Pipe()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        self._output = Capture(on_output)
        nursery.send("fork")
        for handle in (control.fileno(), data.fileno(), self._stacks.fileno(), self._output.writing):
            reduction.send_handle(nursery, handle, None)
        control.close()
        data.close()
        os.close(self._output.writing)
        self.pid: int = nursery.recv()

    def kill(self) -> None:
        self._nursery.send("kill")

    def wait(self) -> tuple[int, bool, str]:
        """Return the exit code, whether `kill` was the cause, and the end of what the child printed."""
        code, killed = self._nursery.recv()
        self._stacks.close()
        return code, killed, self._output.finish()

    def stack(self) -> str:
        """Return the main thread's stack, or nothing if the process is frozen."""
        with contextlib.suppress(OSError, ValueError):  # it has just ended
            os.kill(self.pid, signal.SIGUSR1)
            time.sleep(0.5)
            self._stacks.seek(0)
            return self._stacks.read().decode(errors="replace").strip().rpartition("\n\n")[2]
        return ""


class ForkServer:
    """One host's nursery. Hosts on a machine that give the same `name` share the imports, and the memory for them."""

    def __init__(self, name: str, preload: Sequence[str]) -> None:
        folder = Path("/tmp", f"raymega-{name}")  # a socket's path must be short
        try:
            self._connection = _connect(folder, preload)
        except OSError:  # the one that was there has just ended
            self._connection = _connect(Path(tempfile.mkdtemp(prefix="raymega-", dir="/tmp")), preload)
        self._connection.send((dict(os.environ), os.getcwd()))

    def ready(self) -> str | None:
        """Wait for the imports, and return what went wrong with them."""
        return self._connection.recv()

    def fork(self, on_output: Callable[[bytes], None]) -> Child:
        """One child lives at a time: `wait` for the last before asking for the next."""
        return Child(self._connection, on_output)


def _connect(folder: Path, preload: Sequence[str]) -> Connection:
    """Connect to the process that does the imports, starting it if this host is the first to ask."""
    folder.mkdir(0o700, exist_ok=True)
    if (info := folder.lstat()).st_uid != os.getuid() or info.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private")
    address = str(folder / "socket")
    with (folder / "lock").open("w") as lock, socket.socket(socket.AF_UNIX) as server:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(address):
            server.bind(address)
            server.listen(1024)
            # No thread pool may exist at a fork. Each rank sets its own thread count afterwards.
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
            command = [sys.executable, "-m", __name__, str(server.fileno()), *preload]
            subprocess.Popen(command, pass_fds=[server.fileno()], env=environment, start_new_session=True)
        client = socket.socket(socket.AF_UNIX)
        client.connect(address)
    return Connection(client.detach())


def _import_and_share(server: socket.socket, preload: Sequence[str]) -> None:
    """Fork a nursery for each host that connects, until none of them is left."""
    problem = None
    try:
        for name in [*preload, "raymega.launch.rank.main"]:
            importlib.import_module(name)
    except ImportError as error:
        problem = f"its Python cannot import what a rank needs ({error})"
    gc.freeze()  # or each child's first collection would touch, and so copy, all that was imported
    living: list[Any] = []
    while ready := wait([server, *living], None if living else 0):
        living = [pipe for pipe in living if pipe not in ready]
        if server in ready:
            (ended, alive), host = os.pipe(), Connection(server.accept()[0].detach())
            if os.fork() == 0:
                try:
                    server.close()
                    _serve(host, problem)
                finally:
                    os._exit(0)
            host.close()
            os.close(alive)
            living.append(ended)


def _serve(host: Connection, problem: str | None) -> None:
    environment, folder = host.recv()
    os.environ.update(environment)  # above all, which GPUs it may see
    os.chdir(folder)
    host.send(problem)
    from raymega.launch.rank.main import main

    while True:
        if host.recv() != "fork":
            continue  # a kill that came too late
        control, data, stacks, output = handles = [reduction.recv_handle(host) for _ in range(4)]
        ended, alive = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                host.close()
                os.dup2(output, 1)
                os.dup2(output, 2)
                sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # it ends by being killed
                main(Connection(control), Connection(data), stacks)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        for handle in (*handles, alive):
            os.close(handle)
        try:
            host.send(pid)
            killed = ended not in wait([host, ended])  # an order, or the end of the host
        finally:
            os.kill(pid, signal.SIGKILL)
        os.close(ended)
        host.send((os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), killed))


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_ENDINGS)  # its ranks are to save first; each unblocks them
    listener = socket.socket(fileno=int(sys.argv[1]))
    try:
        _import_and_share(listener, sys.argv[2:])
    finally:
        shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)
    os._exit(0)
