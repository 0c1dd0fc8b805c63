"""A JSON Lines file that survives crashes, on a disk or in object storage."""

import contextlib
import json
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from raymega.patience import patiently
from raymega.storage import LocalPlace, Place
from raymega.tracking.reporter import Record

_UPLOAD_SECONDS = 10.0
_CLOSE_SECONDS = 30.0


def read_records(file: Place, prefix: bytes = b"") -> Iterator[Record]:
    """Yield the lines that are whole. A crash can tear the last one."""
    with contextlib.suppress(FileNotFoundError), file.reader() as reader:
        for line in reader if file.local else reader.read().splitlines(keepends=True):
            with contextlib.suppress(ValueError):
                if line.endswith(b"\n") and isinstance(record := json.loads(line.removeprefix(prefix)), dict):
                    yield record


class Journal:
    """Objects cannot be appended to, so there the lines go to a temporary file that is uploaded now and then.

    `owned` is asked before each upload, which would otherwise replace the file of a driver that has taken over.
    Each line starts with `prefix`.
    """

    def __init__(self, file: Place, owned: Callable[[], bool] = lambda: True, prefix: bytes = b"") -> None:
        self._owned, self._prefix = owned, prefix
        self._file, self._lock, self._closed = file, threading.Lock(), threading.Event()
        self._unwritten = b""
        self._uploaded = True
        if isinstance(file, LocalPlace):
            self._local = file
        else:
            self._local = LocalPlace(Path(tempfile.mkdtemp(prefix="raymega-")) / file.name)
        self.replace(read_records(file, prefix))
        if not file.local:
            threading.Thread(target=self._upload_now_and_then, name="raymega-journal", daemon=True).start()

    def records(self) -> Iterator[Record]:
        return read_records(self._local, self._prefix)

    def append(self, record: Record) -> None:
        """A line that a full disk refuses is kept for the next call."""
        self._unwritten += self._prefix + _line(record)
        with contextlib.suppress(OSError):
            self._write()

    def replace(self, records: Iterable[Record]) -> None:
        self._write()
        self._local.write(b"".join(self._prefix + _line(record) for record in records))
        self._uploaded = False

    def sync(self) -> None:
        """Make every line durable, or raise `OSError`."""
        self._write()
        if self._file.local:
            with self._local.reader() as file:
                os.fsync(file.fileno())
        else:
            patiently(self._upload, self._file)

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            patiently(self.sync, self._file, at_most=_CLOSE_SECONDS)
        if not self._file.local:
            shutil.rmtree(self._local.path.parent, ignore_errors=True)

    def _write(self) -> None:
        if self._unwritten:
            with self._local.path.open("ab", buffering=0) as file:
                while self._unwritten:
                    self._unwritten = self._unwritten[file.write(self._unwritten) :]
            self._uploaded = False

    def _upload(self) -> None:
        with self._lock:
            if self._uploaded or not self._owned():
                return
            self._uploaded = True  # first: a line that arrives during the upload resets it
            try:
                self._file.write(self._local.read())
            except OSError:
                self._uploaded = False
                raise

    def _upload_now_and_then(self) -> None:
        pause = _UPLOAD_SECONDS
        while not self._closed.wait(pause):
            began = time.monotonic()
            with contextlib.suppress(OSError):
                patiently(self._upload, self._file, at_most=0)
            pause = max(_UPLOAD_SECONDS, 20 * (time.monotonic() - began))


def _line(record: Record) -> bytes:
    return json.dumps(record, allow_nan=False).encode() + b"\n"
