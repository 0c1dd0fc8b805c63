"""Building batches in another process, so that the thread that launches kernels has the interpreter to itself.

torch's DataLoader rewrites the text of a dataset's errors, and forks only once CUDA and its threads are running.
ProcessPoolExecutor cannot kill a worker, and waits for ever on one that dies in the middle of a reply.
"""

import ctypes
import gc
import multiprocessing
import pickle
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch

from raymega.data.batch import MicroBatch
from raymega.engine.feed import BatchRequest, build_batches
from raymega.engine.job import Job

_PR_SET_PDEATHSIG = 1


class BuilderTraceback(Exception):
    """Shown as the cause of a dataset's error: frames cannot be pickled."""


@dataclass(frozen=True)
class _Failure:
    error: BaseException | None  # None if pickling would change it
    traceback: str


class BatchBuilder:
    """A forked process that lives while the `with` block does.

    Enter the block before starting CUDA, a process group or any thread: a fork copies their locks and sockets, but not
    the threads that own them. The datasets are inherited and not pickled, so their classes may be defined anywhere.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._lock = job, threading.Lock()

    def __enter__(self) -> "BatchBuilder":
        context = multiprocessing.get_context("fork")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._job, theirs, self._connection), name="raymega-data")
        self._process.start()
        theirs.close()
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.join()

    def build(self, request: BatchRequest) -> list[MicroBatch]:
        """Callable from any thread. It waits without holding the interpreter."""
        with self._lock:
            try:
                self._connection.send(request)
                reply = self._connection.recv()
            except (EOFError, OSError):
                raise ChildProcessError(f"the process that builds batches ended with {self._ending()}") from None
        if not isinstance(reply, _Failure):
            return reply
        if reply.error is None:
            return build_batches(self._job, request)  # samples are pure functions, so this raises the same error
        raise reply.error from BuilderTraceback(f"\n{reply.traceback}")

    def _ending(self) -> str:
        self._process.join()
        code = self._process.exitcode
        return signal.Signals(-code).name if code is not None and code < 0 else f"status {code}"


def _serve(job: Job, connection: Connection, other_end: Connection) -> None:
    other_end.close()  # so that the rank's death closes the pipe
    if sys.platform == "linux":  # which a busy builder would not notice
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # These go to a whole process group, and the rank needs batches until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # a collection would copy the rank's pages, and could run the destructors of its objects
    torch.set_num_threads(1)  # for datasets that use torch: OpenMP's pool does not survive a fork
    try:
        while True:
            connection.send_bytes(_reply(job, connection.recv()))
    except (EOFError, ConnectionError):
        pass  # the rank has ended


def _reply(job: Job, request: BatchRequest) -> bytes:
    try:
        return pickle.dumps(build_batches(job, request))
    except BaseException as error:
        return pickle.dumps(_Failure(error if _survives_pickling(error) else None, traceback.format_exc()))


def _survives_pickling(error: BaseException) -> bool:
    """Not so if its class is local or came through cloudpickle, or if its constructor takes other arguments."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        return False
    return type(copy) is type(error) and str(copy) == str(error)
