"""Writing a rank's tensor slices as a safetensors file, and filling the slices of any layout from such files."""

import contextlib
import json
import math
import zlib
from collections.abc import Callable, Mapping
from typing import IO

import torch

from raymega.checkpoint.manifest import Manifest, StoredBox, StoredTensor, read_box
from raymega.errors import CheckpointError
from raymega.integers import round_up
from raymega.parallel.parameters import TensorSlice
from raymega.storage.paths import StoragePath

_DTYPES = {"F32": torch.float32, "F64": torch.float64}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_WRITE_BYTES = 2**24


def write_slices(
    file: StoragePath, slices: Mapping[str, TensorSlice], heartbeat: Callable[[], None]
) -> tuple[int, dict[str, StoredTensor]]:
    """Return the file's size and its index. The safetensors library cannot stream, so the header is written here."""
    header = _header(slices)
    index = {}
    position = len(header)
    with file.writer() as out:
        out.write(header)
        for name, tensor_slice in slices.items():
            data = tensor_slice.data.cpu().contiguous()
            if not all(math.isfinite(bound) for bound in data.aminmax()):
                raise FloatingPointError(f"{name} is not finite")
            checksum = _write(out, data.numpy().data.cast("B"), heartbeat)
            box = StoredBox(list(tensor_slice.offset), list(data.shape), file.name, position, data.nbytes, checksum)
            index[name] = StoredTensor(list(tensor_slice.shape), _NAMES[data.dtype], [box])
            position += data.nbytes
    return position, index


def _header(slices: Mapping[str, TensorSlice]) -> bytes:
    entries = {}
    start = 0
    for name, tensor_slice in slices.items():
        data = tensor_slice.data
        stop = start + data.nbytes
        entries[name] = {"dtype": _NAMES[data.dtype], "shape": list(data.shape), "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(entries).encode()
    text = text.ljust(round_up(len(text), 8))
    return len(text).to_bytes(8, "little") + text


def _write(out: IO[bytes], data: memoryview, heartbeat: Callable[[], None]) -> int:
    checksum = 0
    for start in range(0, len(data), _WRITE_BYTES):
        part = data[start : start + _WRITE_BYTES]
        checksum = zlib.crc32(part, checksum)
        out.write(part)
        heartbeat()
    return checksum


def read_slices(
    folder: StoragePath, manifest: Manifest, slices: Mapping[str, TensorSlice], heartbeat: Callable[[], None]
) -> None:
    """Fill each slice in place, reading only the stored boxes that overlap it."""
    with contextlib.ExitStack() as stack:
        files: dict[str, IO[bytes]] = {}
        for name, tensor_slice in slices.items():
            stored = manifest.tensors.get(name)
            if stored is None or tuple(stored.shape) != tensor_slice.shape:
                found = f"with shape {stored.shape}" if stored else "nowhere"
                needed = list(tensor_slice.shape)
                raise CheckpointError(f"the model needs {name} with shape {needed}; {folder} has it {found}")
            for box in stored.boxes:
                overlap = _overlap(tensor_slice, box)
                if overlap is None:
                    continue
                if box.file not in files:
                    files[box.file] = stack.enter_context((folder / box.file).reader())
                data = torch.frombuffer(read_box(folder, files[box.file], box), dtype=_DTYPES[stored.dtype])
                target, source = overlap
                tensor_slice.data[target].copy_(data.view(box.shape)[source])
                heartbeat()


def _overlap(tensor_slice: TensorSlice, box: StoredBox) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """Return the common part, as indices into the slice and into the box."""
    target, source = [], []
    for wanted, start, size in zip(tensor_slice.box, box.offset, box.shape, strict=True):
        low = max(wanted.start, start)
        high = min(wanted.stop, start + size)
        if low >= high:
            return None
        target.append(slice(low - wanted.start, high - wanted.start))
        source.append(slice(low - start, high - start))
    return tuple(target), tuple(source)
