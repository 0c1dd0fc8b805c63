"""Writing a rank's boxes as a safetensors file, and filling any boxes from any such files."""

import contextlib
import json
import math
import zlib
from collections.abc import Callable, Mapping
from typing import IO

import torch

from raymega.checkpoint.manifest import Manifest, Stored, StoredTensor, read_box
from raymega.errors import CheckpointError
from raymega.parallel.parameters import TensorSlice
from raymega.storage.paths import StoragePath

_DTYPES = {"F32": torch.float32, "F64": torch.float64}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_WRITE_BYTES = 2**24


def write_slices(
    file: StoragePath, pieces: Mapping[str, TensorSlice], heartbeat: Callable[[], None]
) -> tuple[int, dict[str, StoredTensor]]:
    """Return the file's size and its index. The safetensors library cannot stream, so the header is written here."""
    header, end = {}, 0
    for name, piece in pieces.items():
        span = [end, end := end + piece.data.nbytes]
        header[name] = {"dtype": _NAMES[piece.data.dtype], "shape": list(piece.data.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    index, position = {}, 8 + len(text)
    with file.writer() as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for name, piece in pieces.items():
            data = piece.data.cpu().contiguous()
            if not all(math.isfinite(bound) for bound in data.aminmax()):
                raise FloatingPointError(f"{name} is not finite")
            checksum = _write(out, data.numpy().data.cast("B"), heartbeat)
            box = Stored(list(piece.offset), list(data.shape), file.name, position, data.nbytes, checksum)
            index[name] = StoredTensor(list(piece.shape), _NAMES[data.dtype], [box])
            position += data.nbytes
    return position, index


def _write(out: IO[bytes], data: memoryview, heartbeat: Callable[[], None]) -> int:
    checksum = 0
    for start in range(0, len(data), _WRITE_BYTES):
        part = data[start : start + _WRITE_BYTES]
        checksum = zlib.crc32(part, checksum)
        out.write(part)
        heartbeat()
    return checksum


def read_slices(
    folder: StoragePath, manifest: Manifest, pieces: Mapping[str, TensorSlice], heartbeat: Callable[[], None]
) -> None:
    """Fill each piece in place, reading only the stored boxes that overlap it."""
    with contextlib.ExitStack() as stack:
        files: dict[str, IO[bytes]] = {}
        for name, piece in pieces.items():
            stored = manifest.tensors.get(name)
            if stored is None or tuple(stored.shape) != piece.shape:
                found = f"with shape {stored.shape}" if stored else "nowhere"
                raise CheckpointError(f"the model needs {name} with shape {list(piece.shape)}; {folder} has it {found}")
            for box in stored.boxes:
                if overlap := _overlap(piece, box):
                    if box.file not in files:
                        files[box.file] = stack.enter_context((folder / box.file).reader())
                    data = torch.frombuffer(read_box(folder, files[box.file], box), dtype=_DTYPES[stored.dtype])
                    piece.data[overlap[0]].copy_(data.view(box.shape)[overlap[1]])
                    heartbeat()


def _overlap(piece: TensorSlice, box: Stored) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """Return the common part, as slices of the piece and of the box."""
    target, source = [], []
    for wanted, start, size in zip(piece.box, box.offset, box.shape, strict=True):
        low, high = max(wanted.start, start), min(wanted.stop, start + size)
        if low >= high:
            return None
        target.append(slice(low - wanted.start, high - wanted.start))
        source.append(slice(low - start, high - start))
    return tuple(target), tuple(source)
