"""One driver at a time in a run folder. A dead driver blocks nobody."""

import contextlib
import errno
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from typing import IO, Any

from raymega.errors import CheckpointError, TrainingError
from raymega.patience import patiently
from raymega.storage import LocalPlace, Place

RENEW_SECONDS = 3.0
EXPIRY_SECONDS = 15.0


class RunLock:
    """The kernel's lock where there is one, which ends with the process; elsewhere a lease that must be renewed."""

    def __init__(self, run_dir: Place) -> None:
        self._dir, self._lease = run_dir, run_dir / ".lease"
        self._holder = {"version": 1, "host": socket.gethostname(), "pid": os.getpid(), "token": uuid.uuid4().hex}
        self._released, self._lost = threading.Event(), False
        self._file = self._lock_file(run_dir) if isinstance(run_dir, LocalPlace) else None
        if self._file is None:
            self._take_lease()
            self._renewer = threading.Thread(target=self._renew, name="raymega-lease", daemon=True)
            self._renewer.start()

    def check(self) -> None:
        """Raise if another driver took over while this one could not reach the storage."""
        if not self.held():
            raise TrainingError(f"another driver has taken over {self._dir}, so this one stops")

    def held(self) -> bool:
        return self._file is not None or self._still_mine()

    def release(self) -> None:
        self._released.set()
        if self._file is not None:
            self._file.close()
            return
        self._renewer.join(RENEW_SECONDS)
        # Marked, not deleted: a driver that was cut off must still learn that another came after it.
        self._rewrite(released=True)

    def _lock_file(self, run_dir: LocalPlace) -> IO[str] | None:
        run_dir.path.mkdir(parents=True, exist_ok=True)
        file = (run_dir.path / ".lock").open("a+")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            with file:
                file.seek(0)
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    raise self._refusal(_parse(file.read())) from None
            return None  # a network file system mounted without locks
        file.truncate(0)
        file.write(json.dumps(self._holder))
        file.flush()
        return file

    def _take_lease(self) -> None:
        first, deadline = self._read(), time.monotonic() + EXPIRY_SECONDS
        while _may_be_live(first) and time.monotonic() < deadline:
            time.sleep(0.5)
            if _may_be_live(now := self._read()) and now != first:
                raise self._refusal(now)
            first = now
        self._write()
        time.sleep(0.5)  # of two drivers that write at once, the later wins
        if not self._still_mine():
            raise self._refusal(self._read())

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            self._rewrite(released=False)

    def _rewrite(self, released: bool) -> None:
        """Tried once: a write that waited out an outage could land on the lease of a newer driver."""

        def rewrite() -> None:
            if self._still_mine():
                self._write(released)

        with contextlib.suppress(OSError):
            patiently(rewrite, self._lease, at_most=0)

    def _still_mine(self) -> bool:
        self._lost = self._lost or self._read().get("token", self._holder["token"]) != self._holder["token"]
        return not self._lost

    def _read(self) -> dict[str, Any]:
        try:
            return _parse(self._lease.read())
        except FileNotFoundError:
            return {}

    def _write(self, released: bool = False) -> None:
        self._lease.write(json.dumps(self._holder | {"time": time.time(), "released": released}).encode())

    def _refusal(self, holder: dict[str, Any]) -> CheckpointError:
        who = f" (process {holder['pid']} on {holder['host']})" if "pid" in holder else ""
        return CheckpointError(f"{self._dir} is in use by another driver{who}; stop that one, or set another run.dir")


def _may_be_live(lease: dict[str, Any]) -> bool:
    """Clocks differ between hosts, so only a lease long out of date is taken without watching it."""
    return not lease.get("released") and time.time() - lease.get("time", 0) < 20 * EXPIRY_SECONDS


def _parse(text: str | bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        return {}
