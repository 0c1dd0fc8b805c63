"""What each rank prints, in the run folder's logs/."""

import contextlib
import threading
from functools import partial

from raymega.errors import LostFolder
from raymega.storage.paths import StoragePath
from raymega.storage.retry import with_retries

FOLDER = "logs"
MAX_BYTES = 2**18  # of each rank's log
WRITE_SECONDS = 3.0
_CUT = b"[Earlier output was dropped.]\n"


class RankLogs:
    """Keeps the end of each rank's output, across restarts. A thread writes it, so the driver never waits."""

    def __init__(self, run_dir: StoragePath) -> None:
        self._folder = run_dir / FOLDER
        self._unwritten: dict[int, bytes] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._write_periodically, name="raymega-logs", daemon=True)
        self._thread.start()

    def file(self, rank: int) -> StoragePath:
        return self._folder / f"rank-{rank:05d}.log"

    def add(self, rank: int, data: bytes) -> None:
        with self._lock:
            self._unwritten[rank] = _bounded(self._unwritten.get(rank, b"") + data)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(10 * WRITE_SECONDS)

    def _write_periodically(self) -> None:
        last = False
        while not last:
            last = self._closed.wait(WRITE_SECONDS)
            with self._lock:
                taken, self._unwritten = self._unwritten, {}
            for rank, data in taken.items():
                try:
                    with_retries(partial(self._append, rank, data), self._folder, at_most=0)
                except LostFolder:
                    return
                except OSError:  # a full disk, or a store that is down
                    with self._lock:
                        self._unwritten[rank] = _bounded(data + self._unwritten.get(rank, b""))

    def _append(self, rank: int, data: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            data = self.file(rank).read() + data
        self.file(rank).write(_bounded(data))


def _bounded(data: bytes) -> bytes:
    return data if len(data) <= MAX_BYTES else _CUT + data[len(_CUT) - MAX_BYTES :]
