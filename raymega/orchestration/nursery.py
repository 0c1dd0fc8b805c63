"""A process that has imported torch, and forks a fresh rank whenever one is wanted.

Nearly all of a cold start is imports, so a fork makes restarts cheap. And a rank that is merely killed needs no
way out of a broken collective, on gloo or on NCCL. The nursery itself never touches a GPU.
"""

import contextlib
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection, wait

_OUTPUT_BYTES = 4000


class Child:
    """A forked rank, seen from its host."""

    def __init__(self, nursery: Connection) -> None:
        self._nursery = nursery
        (self.control, control), (self.data, data) = Pipe(), Pipe()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        nursery.send("fork")
        for handle in (control, data, self._stacks, self._output):
            reduction.send_handle(nursery, handle.fileno(), None)
        control.close()
        data.close()
        self.pid: int = nursery.recv()

    def kill(self) -> None:
        self._nursery.send("kill")

    def wait(self) -> tuple[int, bool, str]:
        """Return the exit code, whether `kill` was the cause, and the end of what the child printed."""
        code, killed = self._nursery.recv()
        self._output.seek(max(0, os.fstat(self._output.fileno()).st_size - _OUTPUT_BYTES))
        with self._output, self._stacks:
            return code, killed, self._output.read().decode(errors="replace")

    def stack(self) -> str:
        """Return the main thread's stack, or nothing if the process is frozen."""
        with contextlib.suppress(OSError, ValueError):  # it has just ended
            os.kill(self.pid, signal.SIGUSR1)
            time.sleep(0.5)
            self._stacks.seek(0)
            return self._stacks.read().decode(errors="replace").strip().rpartition("\n\n")[2]
        return ""


class Nursery:
    def __init__(self, preload: Sequence[str]) -> None:
        self._connection, theirs = Pipe()
        # No thread pool may exist at the fork. Each rank sets its own thread count afterwards.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-m", __name__, str(theirs.fileno()), *preload]
        self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment, start_new_session=True)
        theirs.close()

    def ready(self) -> str | None:
        """Wait for the imports, and return what went wrong with them."""
        return self._connection.recv()

    def fork(self) -> Child:
        """One child lives at a time: `wait` for the last before asking for the next."""
        return Child(self._connection)


def _serve(host: Connection, preload: Sequence[str]) -> None:
    try:
        for name in preload:
            importlib.import_module(name)
        from raymega.orchestration.rank import main
    except ImportError as error:
        host.send(f"its Python cannot import what a rank needs ({error})")
        return
    host.send(None)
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
                main(Connection(control), Connection(data), stacks)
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
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])), sys.argv[2:])
    os._exit(0)
