"""Fenced paths: each change first proves the driver's ownership, so a driver that has lost its folder changes nothing.

A proof alone is not enough, because a process can freeze just after it. So the storage itself refuses a stale change:

- On a disk, the owner has a token folder, `.owner/TOKEN`, and names every file by a path through it. Once a successor
  has removed the token folder, or the run's folder has gone, those paths no longer resolve.
- In a bucket, the owner notes an object's tag, then proves that the lease is its own, and then changes the object on
  condition that the tag still holds. A late change can therefore never undo a successor's.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from raymega.errors import LostFolder
from raymega.ownership.conditional import Bucket, Conflict, bucket_of
from raymega.storage.paths import LocalPath, ObjectPath, StoragePath
from raymega.storage.retry import Outage, with_retries

OWNER_DIR = ".owner"
LEASE = ".lease"
_TRIES = 5


@dataclass(frozen=True)
class Claim:
    """A driver's ownership of a folder. The driver sends it to its ranks, whose writes are fenced by it too."""

    root: StoragePath
    token: str

    @property
    def folder(self) -> StoragePath:
        return self.guard(self.root)

    def guard(self, path: StoragePath) -> StoragePath:
        """Return the same path, to be changed only while the claim holds. It may lie outside the folder."""
        if isinstance(path, LocalPath):
            return _OwnedPath(path.path, self)
        assert isinstance(path, ObjectPath)
        return _OwnedObject(path.scheme, path.bucket, path.key, path.query, self)

    def prove(self) -> None:
        """Raise `LostFolder` unless the claim holds."""
        if isinstance(self.root, LocalPath):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                os.close(os.open(self.root.path / OWNER_DIR / self.token, os.O_RDONLY))  # NFS caches a mere stat
                return
        elif read_lease(self.root).get("token") == self.token:
            return
        raise LostFolder(
            f"{self.root} was moved or deleted, or another driver has taken it over, so this one stops and changes "
            "nothing more"
        )


def read_lease(root: StoragePath) -> dict[str, Any]:
    """Return the lease, or nothing. An object that is replaced during the read may be read short, so this retries."""
    for _ in range(_TRIES):
        try:
            return dict(json.loads((root / LEASE).read()))
        except FileNotFoundError:
            break
        except (ValueError, TypeError):
            continue
    return {}


@dataclass(frozen=True)
class _OwnedPath(LocalPath):
    claim: Claim

    @contextlib.contextmanager
    def _changing(self, create: bool = False) -> Iterator[Path]:
        self.claim.prove()
        root = self.claim.root
        if not (isinstance(root, LocalPath) and self.path.is_relative_to(root.path)):
            with super()._changing(create) as path:
                yield path
            return
        fenced_root = root.path / OWNER_DIR / self.claim.token / "../.."
        relative = self.path.relative_to(root.path)
        try:
            if create and not self.path.parent.is_dir():
                for folder in reversed(relative.parents[:-1]):  # `parents=True` would recreate the token folder
                    (fenced_root / folder).mkdir(exist_ok=True)
            yield fenced_root / relative
        except OSError as error:
            self.claim.prove()
            error.filename, error.filename2 = str(self.path), None
            raise


@dataclass(frozen=True)
class _OwnedObject(ObjectPath):
    claim: Claim

    def writer(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """A stream takes no condition, so this is only for a name that no other driver uses."""
        self.claim.prove()
        return super().writer()

    def _replace(self, source: IO[bytes]) -> None:
        def put(bucket: Bucket) -> None:
            tag = bucket.tag(self.key)
            self.claim.prove()
            source.seek(0)
            bucket.put(self.key, source, tag)

        self._until_unchanged(put)

    def _delete(self) -> None:
        def delete(bucket: Bucket) -> None:
            for key in (self.key, f"{self.key}/"):  # a folder is at most a marker, and what it holds stays
                tag = bucket.tag(key)
                if tag is not None:
                    self.claim.prove()
                    bucket.delete(key, tag)
                    return

        self._until_unchanged(delete)

    def _until_unchanged(self, change: Callable[[Bucket], None]) -> None:
        """A conflict is with a successor, which the next proof shows, or with the last change of a predecessor."""
        for _ in range(_TRIES):
            with contextlib.suppress(Conflict):
                return with_retries(lambda: change(bucket_of(self)), self)
        raise Outage(f"{self} keeps being changed by something else")
