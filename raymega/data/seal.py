"""What a file held when a run opened it, and whether it still does.

A seal has nothing that differs from one mount to another, so it travels to every process. A watch belongs to one.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from raymega.data.cache import build_once, cache_folder
from raymega.errors import DataError, DataUnreachable, UserError
from raymega.storage.paths import LocalPath
from raymega.storage.versioned import read_versioned, write_versioned

SMALL_BYTES = 2**24  # a file up to this size is worth reading whole at every start
_PROBES, _PROBE_BYTES = 8, 2**13
_VERSION, _DIGEST_FILE = 1, "digest.json"  # of what the cache holds
_REMEDY = "restore it and run the same command, or set another run.dir to train on the new data"


@dataclass(frozen=True)
class Seal:
    size: int
    mtime_ns: int
    probes: str  # a digest of a few stretches
    sha256: str | None = None  # of the whole file, where that is known


class _State(NamedTuple):
    """Any write or replacement changes it. Inode numbers are left out: some FUSE mounts make them up as they go."""

    path: str
    size: int
    mtime_ns: int
    ctime_ns: int


def changed(name: str) -> DataError:
    return DataError(f"{name} changed after the run opened it; {_REMEDY}")


class Watch:
    """One process's view of one file. Without a seal it makes one; with one it refuses a file that does not fit."""

    def __init__(self, path: str, name: str, seal: Seal | None = None) -> None:
        self.path, self.name = path, name
        with self._reading():
            self._seen = seen = _state(path)
            self.seal: Seal = seal or Seal(seen.size, seen.mtime_ns, _probes(seen))
        if seal and not self.fits(seal):
            raise changed(name)

    def fits(self, seal: Seal) -> bool:
        """A file with another time, such as a node's own copy, is read whole if the seal has a digest of the whole."""
        with self._reading():
            return _holds(self._seen, seal, read_whole=self._seen.mtime_ns != seal.mtime_ns)

    def digest_whole(self, known: str | None = None) -> None:
        """Add a digest of the whole file to the seal, so that a new time alone is no reason to stop."""
        with self._reading():
            self.seal = replace(self.seal, sha256=known or _sha256(self._seen))

    def check(self) -> None:
        """Raise `DataError` if the content may have changed, and `OSError` if the file system does not answer.

        A file that is gone is no change: those who have it open keep what it held, and nobody else can open it.
        """
        with contextlib.suppress(FileNotFoundError):
            now = _state(self.path)
            if now == self._seen:
                return
            if not _holds(now, self.seal, read_whole=True):
                raise changed(self.name)
            if self.seal.sha256 is None and now.mtime_ns != self._seen.mtime_ns:
                raise DataError(
                    f"{self.name} was written to or touched after the run opened it, and has no whole digest to "
                    "compare; if its content is the same, run the same command, and otherwise restore it first"
                )
            self._seen = now

    def check_read(self) -> None:
        """Having read the file by its name, make sure that what was read is what was sealed."""
        with self._reading():
            self.check()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataUnreachable(f"{self.name} cannot be read: {error.strerror}") from None


def _state(path: str) -> _State:
    with open(path, "rb", buffering=0) as file:  # unlike `stat`, this makes an NFS client ask its server
        status = os.fstat(file.fileno())
    return _State(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _holds(state: _State, seal: Seal, read_whole: bool) -> bool:
    if state.size != seal.size or _probes(state) != seal.probes:
        return False
    return not read_whole or seal.sha256 is None or _sha256(state) == seal.sha256


@lru_cache(2**14)  # each of Ray Data's tasks opens every file anew
def _probes(state: _State) -> str:
    digest, last = hashlib.sha256(), max(0, state.size - _PROBE_BYTES)
    with open(state.path, "rb", buffering=0) as file:
        for probe in range(_PROBES):
            digest.update(os.pread(file.fileno(), _PROBE_BYTES, probe * last // (_PROBES - 1)))
    return digest.hexdigest()[:32]


@lru_cache(2**14)
def _sha256(state: _State) -> str:
    """One process of a node reads a large file, and leaves the answer in the cache for the others and for later."""
    if state.size > SMALL_BYTES:
        folder = cache_folder() / f"digest-{hashlib.sha256(repr(tuple(state)).encode()).hexdigest()[:32]}"

        def fill(draft: Path) -> None:
            write_versioned(LocalPath(draft / _DIGEST_FILE), _VERSION, {"sha256": read_sha256(state.path)})

        with contextlib.suppress(UserError, OSError):  # the cache only saves time
            build_once(folder, lambda built: (built / _DIGEST_FILE).is_file(), fill, state.path)
            return read_versioned(LocalPath(folder / _DIGEST_FILE), _VERSION, itemgetter("sha256"), "delete it")
    return read_sha256(state.path)


def read_sha256(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
