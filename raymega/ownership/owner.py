"""Taking a folder, keeping it, and giving it up. A dead driver blocks nobody."""

import contextlib
import errno
import fcntl
import io
import json
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import IO, Any

from raymega.errors import CheckpointError, LostFolder
from raymega.ownership.claim import LEASE, OWNER_DIR, Claim, read_lease
from raymega.ownership.conditional import Conflict, bucket_of
from raymega.storage.paths import LocalPath, ObjectPath, StoragePath
from raymega.storage.retry import with_retries

RENEW_SECONDS = 3.0
EXPIRY_SECONDS = 15.0
SETTLE_SECONDS = 0.5  # in a store that ignores conditions, the later of two drivers that write at once wins
_LEASE_BYTES = 512  # one size, so that a read that a renewal overtakes is still whole
_KEEP = "keep"  # a file in the token folder, touched so that no cleanup job takes the folder for empty or old
_BOOT = Path("/proc/sys/kernel/random/boot_id")


class Owner:
    """Holds a lease, which it renews. Every change to the folder goes through `folder`.

    On a disk it also holds the kernel's lock, which ends with the process. That shows at once whether an earlier
    driver on the same machine is alive. It shows nothing about another machine: NFS may lock on each alone.
    """

    def __init__(self, root: StoragePath) -> None:
        self.claim = Claim(root, uuid.uuid4().hex)
        self.folder = self.claim.folder
        self.contested = False  # whether the driver before may still be alive
        self._holder = {"version": 1, "host": socket.gethostname(), "pid": os.getpid(), "token": self.claim.token}
        self._holder["boot"] = _BOOT.read_text().strip() if _BOOT.exists() else ""
        self._lost: LostFolder | None = None
        self._released = threading.Event()
        self._lock: IO[str] | None = None
        self._renewer = threading.Thread(target=self._renew, name="raymega-lease", daemon=True)
        try:
            if isinstance(root, LocalPath):
                self._take_disk(root.path)
            else:
                assert isinstance(root, ObjectPath)
                self._take_bucket(root / LEASE)
        except BaseException as error:
            self._unlock()
            if isinstance(error, LostFolder):
                raise self._refusal(read_lease(root)) from None
            raise
        self._renewer.start()

    def check(self) -> None:
        """Raise `LostFolder` if a renewal has found the folder lost. This asks the storage nothing."""
        if self._lost is not None:
            raise self._lost

    def release(self) -> None:
        self._released.set()
        self._renewer.join(RENEW_SECONDS)
        self._write_lease(released=True)
        self._unlock()

    def _take_disk(self, root: Path) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self._lock = self._lock_file(root / ".lock")
        owner_dir = root / OWNER_DIR
        for name in _names(owner_dir):
            if (owner_dir / name).is_file():
                (owner_dir / name).unlink(missing_ok=True)
        tokens = _names(owner_dir)
        lease = read_lease(self.claim.root)
        lease_has_token = lease.get("token") in tokens
        same_machine = all(lease.get(key) == self._holder[key] for key in ("host", "boot"))
        dead = lease_has_token and same_machine and self._lock is not None
        if tokens and not lease_has_token:  # its lease is about to be written
            lease = lease | {"released": False, "time": time.time()}
        if not dead and (tokens or "boot" not in lease):  # the drivers of version 1 had a lease, but no token folder
            self._wait_for_expiry(lease)
        self.contested = bool(tokens) and not dead
        for token in tokens:
            _remove_token_folder(owner_dir / token)
        # A folder can replace only an empty one, so of two drivers that get here at once, one fails.
        draft = root / f"{OWNER_DIR}-{self.claim.token}"
        (draft / self.claim.token).mkdir(parents=True)
        try:
            (draft / self.claim.token / _KEEP).touch()
            draft.rename(owner_dir)
        except OSError as error:
            _remove_token_folder(draft / self.claim.token)
            draft.rmdir()
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                raise self._refusal(read_lease(self.claim.root)) from None
            raise
        (self.folder / LEASE).write(self._lease(released=False))

    def _lock_file(self, path: Path) -> IO[str] | None:
        file = path.open("a+")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            file.close()
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise self._refusal(read_lease(self.claim.root)) from None
            return None  # a file system that has no locks
        return file

    def _take_bucket(self, lease: ObjectPath) -> None:
        bucket = bucket_of(lease)
        root = self.claim.root
        last = self._wait_for_expiry(read_lease(root))

        def take() -> None:
            tag = bucket.tag(lease.key)
            if read_lease(root) == last:
                with contextlib.suppress(Conflict):
                    bucket.put(lease.key, io.BytesIO(self._lease(released=False)), tag)

        for _ in range(2):  # a store that has no conditions refuses the first
            with_retries(take, lease)
        time.sleep(SETTLE_SECONDS)
        self.claim.prove()

    def _wait_for_expiry(self, lease: dict[str, Any]) -> dict[str, Any]:
        """Watch a lease until it is given up or has expired, and return it. One that is renewed refuses this driver."""
        deadline = time.monotonic() + EXPIRY_SECONDS
        first = last = read_lease(self.claim.root)
        while _may_be_live(lease) and time.monotonic() < deadline:
            time.sleep(0.5)
            last = read_lease(self.claim.root)
            if last != first:
                if _may_be_live(last):
                    raise self._refusal(last)
                break
        return last

    def _renew(self) -> None:
        root = self.claim.root
        while self._lost is None and not self._released.wait(RENEW_SECONDS):
            self._write_lease(released=False)
            if isinstance(root, LocalPath):
                with contextlib.suppress(OSError):
                    os.utime(root.path / OWNER_DIR / self.claim.token / _KEEP)

    def _write_lease(self, released: bool) -> None:
        try:
            with contextlib.suppress(OSError):
                with_retries(lambda: (self.folder / LEASE).write(self._lease(released)), LEASE, at_most=0)
        except LostFolder as error:
            self._lost = error

    def _unlock(self) -> None:
        root = self.claim.root
        if isinstance(root, LocalPath):
            with contextlib.suppress(OSError):
                _remove_token_folder(root.path / OWNER_DIR / self.claim.token)
                (root.path / OWNER_DIR).rmdir()
        if self._lock is not None:
            self._lock.close()

    def _lease(self, released: bool) -> bytes:
        return json.dumps(self._holder | {"time": time.time(), "released": released}).ljust(_LEASE_BYTES).encode()

    def _refusal(self, holder: dict[str, Any]) -> CheckpointError:
        who = f" (process {holder['pid']} on {holder['host']})" if "pid" in holder and not holder["released"] else ""
        return CheckpointError(
            f"{self.claim.root} is in use by another driver{who}; stop that one, or set another run.dir"
        )


def _may_be_live(lease: dict[str, Any]) -> bool:
    """Clocks differ between hosts, so only a lease long out of date is taken without watching it."""
    return not lease.get("released") and time.time() - lease.get("time", 0) < 20 * EXPIRY_SECONDS


def _remove_token_folder(folder: Path) -> None:
    for name in _names(folder):
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(FileNotFoundError):
        folder.rmdir()


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []
