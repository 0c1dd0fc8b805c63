"""Capturing what a rank prints, in its worker."""

import contextlib
import os
import threading
import time
from collections.abc import Callable

from raymega.run.logs import MAX_BYTES

_TAIL_BYTES = 4000
_SEND_SECONDS = 0.5


class OutputCapture:
    """Copies a pipe to this process's standard error, which Ray keeps, and hands it to `send` at a bounded rate."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        read_fd, self.write_fd = os.pipe()
        self._send = send
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._unsent = b""
        self._tail = b""
        for work in (lambda: self._read(read_fd), self._send_periodically):
            threading.Thread(target=work, name="raymega-output", daemon=True).start()

    def finish(self) -> str:
        """Send the rest, and return the end of the output. A process that the rank started may still hold the pipe."""
        self._ended.wait(_SEND_SECONDS)
        self._flush()
        return self._tail.decode(errors="replace")

    def _read(self, pipe: int) -> None:
        with open(pipe, "rb", buffering=0) as file:
            while data := file.read(2**16):
                with self._lock:
                    self._unsent = (self._unsent + data)[-MAX_BYTES - 1 :]  # the log says that it was cut
                    self._tail = (self._tail + data)[-_TAIL_BYTES:]
                with contextlib.suppress(OSError):  # a full disk must not stop the rank, which waits for this pipe
                    os.write(2, data)
        self._ended.set()

    def _send_periodically(self) -> None:
        while not self._ended.is_set():
            time.sleep(_SEND_SECONDS)
            self._flush()

    def _flush(self) -> None:
        with self._lock:
            if self._unsent:
                self._send(self._unsent)
            self._unsent = b""
