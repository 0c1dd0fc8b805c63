"""Reader for Megatron's `.bin`/`.idx` pairs, in the current (MMIDIDX) and the old (TNTIDX) layout."""

import contextlib
import difflib
import hashlib
import mmap
import os
import struct
import time
from bisect import bisect_right
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raymega.data.cache import Snapshot
from raymega.data.mapping import MappedFile
from raymega.data.signature import FileMonitor, FileSignature
from raymega.errors import DataError, DataUnreachable
from raymega.storage.paths import ObjectPath, object_path

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # codes 6 and 7 are floats
_OLD_MAGIC = b"TNTIDX\0\0"
_OLD_HEADER = struct.Struct("<8s6Q")  # magic, version, dtype code, item size, sequences, sizes, documents + 1

_PROBES = 128
_PROBE_BYTES = 2**17
_CHECK_SECONDS = 1.0


@dataclass(frozen=True)
class _Index:
    dtype: np.dtype[Any]
    sizes: NDArray[np.integer]
    starts: NDArray[np.int64]
    start_unit: int  # what one token adds to `starts`: MMIDIDX counts bytes, TNTIDX counts tokens
    document_index: NDArray[np.int64]


class Shard:
    """A memory-mapped corpus. Opening reads a few pages whatever its size, and nothing is ever written.

    It is pickled with the signatures of its files, so another process opens the same content or none.

    The format leaves `sizes` and `document_index` unaligned. NumPy copies such arrays whole in some calls,
    `searchsorted` among them, so slice them first.
    """

    def __init__(
        self, prefix: str, snapshot: Snapshot | None = None, signatures: dict[str, FileSignature] | None = None
    ) -> None:
        if remote := object_path(prefix):
            snapshot = snapshot or _find_objects(remote)
            name = min(snapshot.files).removesuffix(".bin")
            self.prefix = str(snapshot.folder / name)
            self._local = str(snapshot.fetch() / name)
        else:
            self.prefix = self._local = _find(prefix)
        self._snapshot = snapshot
        self.monitors = {
            suffix: FileMonitor(self._local + suffix, self._name(suffix), signatures[suffix] if signatures else None)
            for suffix in (".idx", ".bin")
        }
        self._idx, self._bin = map(_map, self.monitors.values())
        self._check_read()
        self._checked_at = time.monotonic()
        self._bin.advise(mmap.MADV_RANDOM)  # samples are shuffled, so read-ahead is wasted
        index = _parse(self._idx.view(), f"{self.prefix}.idx")
        self._starts = index.starts
        self._start_unit = index.start_unit
        self.sizes = index.sizes  # [sequences]
        self.document_index = index.document_index  # [documents + 1]; document d is sequences [d] to [d + 1]
        self.num_sequences = len(self.sizes)
        self.num_documents = len(self.document_index) - 1
        self.num_tokens = self.start(self.num_sequences - 1) + int(self.sizes[-1]) if self.num_sequences else 0
        self._check(index.dtype.itemsize)
        self.tokens: NDArray[np.integer] = np.frombuffer(self._bin.view(), index.dtype)  # [tokens]
        self.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.prefix, self._snapshot, self.signatures)

    def __repr__(self) -> str:
        return f"Shard({self.prefix!r})"

    @property
    def signatures(self) -> dict[str, FileSignature]:
        return {suffix: monitor.signature for suffix, monitor in self.monitors.items()}

    def check_unchanged(self) -> None:
        for monitor in self.monitors.values():
            monitor.check()

    def check_periodically(self) -> None:
        """Check while reading samples: the driver sees neither a node's own copy, nor a change that is undone."""
        if time.monotonic() - self._checked_at >= _CHECK_SECONDS:
            with contextlib.suppress(OSError):  # the mapping may stay valid through a file system's outage
                self.check_unchanged()
            self._checked_at = time.monotonic()

    def start(self, sequence: int) -> int:
        """Return where a sequence begins in `tokens`. One past the last sequence gives `num_tokens`."""
        if sequence == self.num_sequences:
            return self.num_tokens
        return self._starts.item(sequence) // self._start_unit

    def sequence(self, index: int) -> NDArray[np.integer]:
        start = self.start(index)
        return self.tokens[start : start + int(self.sizes[index])]

    def will_read(self, start: int, stop: int) -> None:
        """Fetch these tokens in one request. With no read-ahead, each page would be one of its own."""
        self._bin.advise(mmap.MADV_WILLNEED, start * self.tokens.itemsize, stop * self.tokens.itemsize)

    def release(self) -> None:
        """Give up the pages that were read so far, which add up in a large blend. They stay in the system's cache."""
        for mapping in (self._idx, self._bin):
            mapping.advise(mmap.MADV_DONTNEED)

    def fingerprint(self) -> str:
        """Digest the content: all of a file up to 16 MiB, and 16 MiB spread evenly over a larger one."""
        digest = hashlib.sha256()
        for suffix, buffer in ((".idx", self._idx), (".bin", self._bin)):
            size = len(buffer)
            digest.update(size.to_bytes(8, "little"))
            offsets = list(range(0, min(size, _PROBES * _PROBE_BYTES), _PROBE_BYTES))
            if size > _PROBES * _PROBE_BYTES:
                offsets = [probe * (size - _PROBE_BYTES) // (_PROBES - 1) for probe in range(_PROBES)]
            # Through the mapping, which is advised against read-ahead, each page would be a request of its own.
            with open(self._local + suffix, "rb", buffering=0) as file:
                for offset in offsets:
                    digest.update(os.pread(file.fileno(), _PROBE_BYTES, offset))
        self._check_read()
        return digest.hexdigest()[:32]

    def _name(self, suffix: str) -> str:
        if self._snapshot is None:
            return self._local + suffix
        return f"{self.prefix.partition('?')[0]}{suffix} (copied to {self._local}{suffix})"

    def _check_read(self) -> None:
        for monitor in self.monitors.values():
            monitor.check_read()

    def _check(self, item_size: int) -> None:
        count = self.num_sequences
        documents = self.document_index
        probes = range(0, count - 1, max(1, count // 8))
        contiguous = self.start(0) == 0 and all(self.start(i + 1) - self.start(i) == self.sizes[i] for i in probes)
        if not contiguous or len(documents) == 0 or documents[0] != 0 or documents[-1] != count:
            raise DataError(f"{self.prefix}.idx is damaged: its tables disagree; copy or prepare it again")
        expected = self.num_tokens * item_size
        if len(self._bin) != expected:
            cause = "is truncated or belongs" if len(self._bin) < expected else "belongs"
            raise DataError(
                f"{self.prefix}.bin has {len(self._bin):,} bytes but {self.prefix}.idx describes {expected:,}: "
                f"it {cause} to another index; copy or prepare both files again"
            )


class Excerpt(NamedTuple):
    """A stretch of a shard's tokens."""

    shard: Shard
    start: int
    stop: int

    @property
    def documents(self) -> range:
        """The documents that it touches, counted from 0."""
        return range(self._document_at(self.start), self._document_at(self.stop - 1) + 1)

    def _document_at(self, token: int) -> int:
        shard = self.shard
        numbers = range(shard.num_documents)
        return bisect_right(numbers, token, key=lambda number: shard.start(shard.document_index.item(number))) - 1


def _find(given: str) -> str:
    """Return the prefix that the user means, which they may have written with `.bin` or `.idx`."""
    prefix = os.path.expanduser(given)
    if prefix.endswith((".bin", ".idx")) and not os.path.exists(f"{prefix}.idx"):
        prefix = prefix[:-4]
    missing = [prefix + suffix for suffix in (".bin", ".idx") if not os.path.exists(prefix + suffix)]
    if len(missing) == 1:
        raise DataUnreachable(f"{missing[0]} is missing; a shard needs both its .bin and its .idx")
    if missing:
        raise DataUnreachable(f"no shard at {prefix}: {prefix}.bin and .idx do not exist; {_advice(Path(prefix))}")
    return prefix


def _find_objects(given: ObjectPath) -> Snapshot:
    name = given.name[:-4] if given.name.endswith((".bin", ".idx")) else given.name
    names = (f"{name}.bin", f"{name}.idx")
    found = Snapshot.take(given.parent, names)
    if missing := [str(given.parent / name) for name in names if name not in found.files]:
        raise DataError(f"there is no {' and no '.join(missing)}; a shard needs both its .bin and its .idx")
    return found


def _advice(path: Path) -> str:
    if os.path.isfile(path):
        return f"if this is raw text, tokenize it first with `raymega prepare {path} --out PREFIX --tokenizer ...`"
    if os.path.isdir(path):
        near = sorted(index.with_suffix("") for index in path.glob("*.idx"))
    elif os.path.isdir(path.parent):
        names = sorted(index.stem for index in path.parent.glob("*.idx"))
        # Megatron appends _text_document or _text_sentence to the prefix that it is given.
        longer = [name for name in names if name.startswith(path.name)]
        near = [path.parent / name for name in longer or difflib.get_close_matches(path.name, names)]
    else:
        return f"there is no folder {path.parent.absolute()}"
    return f"did you mean {' or '.join(map(str, near[:3]))}?" if near else "`raymega prepare` makes them from text"


def _map(monitor: FileMonitor) -> MappedFile:
    try:
        mapping = MappedFile(monitor.path)
    except OSError as error:
        raise DataUnreachable(f"{monitor.name} cannot be read: {error.strerror}") from None
    if len(mapping) < 1024 and mapping.view()[:23] == b"version https://git-lfs":
        raise DataError(f"{monitor.name} is a Git LFS pointer, not the data; run `git lfs pull`")
    return mapping


def _parse(buffer: memoryview, path: str) -> _Index:
    if buffer[: len(_OLD_MAGIC)] == _OLD_MAGIC:
        return _parse_old(buffer, path)
    if not MAGIC.startswith(buffer[: len(MAGIC)]):
        raise DataError(f"{path} is not a Megatron index: it starts with neither MMIDIDX nor TNTIDX")
    _, version, code, count, bounds = _header(HEADER, buffer, path)
    dtype = _dtype(version, code, path)
    end = HEADER.size + 12 * count + 8 * bounds
    _check_length(buffer, path, end, end + count)  # nothing but the length announces the optional modes
    sizes = np.frombuffer(buffer, "<i4", count, HEADER.size)
    starts = np.frombuffer(buffer, "<i8", count, HEADER.size + 4 * count)
    documents = np.frombuffer(buffer, "<i8", bounds, HEADER.size + 12 * count)
    return _Index(dtype, sizes, starts, dtype.itemsize, documents)


def _parse_old(buffer: memoryview, path: str) -> _Index:
    _, version, code, _, count, num_sizes, bounds = _header(_OLD_HEADER, buffer, path)
    dtype = _dtype(version, code, path)
    _check_length(buffer, path, _OLD_HEADER.size + 8 * (2 * (count + 1) + num_sizes + bounds))
    if num_sizes != count:
        raise DataError(f"{path} holds tensors of several dimensions, not sequences of tokens")
    tables = np.frombuffer(buffer, "<i8", offset=_OLD_HEADER.size)
    _, starts, sizes, documents = np.split(tables, [count + 1, 2 * count + 2, 3 * count + 2])
    return _Index(dtype, sizes, starts[:-1], 1, documents)


def _header(layout: struct.Struct, buffer: memoryview, path: str) -> tuple[Any, ...]:
    if len(buffer) < layout.size:
        raise DataError(f"{path} is truncated: {len(buffer)} bytes is less than a header; copy or prepare it again")
    return layout.unpack_from(buffer)


def _dtype(version: int, code: int, path: str) -> np.dtype[Any]:
    if version != 1:
        raise DataError(f"{path} has format version {version}; only version 1 is known")
    if code not in DTYPES:
        raise DataError(f"{path} has dtype code {code}, which is not an integer type, so it holds no token ids")
    return np.dtype(DTYPES[code])


def _check_length(buffer: memoryview, path: str, *allowed: int) -> None:
    if len(buffer) not in allowed:
        raise DataError(
            f"{path} is {'truncated' if len(buffer) < max(allowed) else 'damaged'}: it has {len(buffer):,} bytes "
            f"where its header calls for {allowed[0]:,}; copy or prepare it again"
        )
