"""Writing this rank's shard of a checkpoint, while training goes on."""

import math
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from raymega.checkpoint.index import RankIndex
from raymega.checkpoint.store import Store
from raymega.checkpoint.tensors import owned_slices, write_slices
from raymega.errors import LostFolder
from raymega.integers import round_up
from raymega.job.failure_rate import SaveCost
from raymega.job.messages import Heartbeat, Link, ShardWritten
from raymega.job.progress import Progress
from raymega.parallel.mesh import Group
from raymega.parallel.parameters import TensorSlice
from raymega.storage.retry import with_retries

_ALIGNMENT = 64


class Saver:
    """One save is in flight at a time. Ranks exchange nothing: the driver commits when it has every shard."""

    def __init__(self, store: Store, token: str, world: Group, link: Link) -> None:
        self.store = store
        self.token = token
        self.world = world
        self.link = link
        self.cost: SaveCost | None = None  # of the last save
        self._writer = ThreadPoolExecutor(1, "raymega-save")
        self._pending: Future[None] | None = None
        self._staging: dict[str, Tensor] = {}

    def save(self, state: Mapping[str, TensorSlice], progress: Progress, background: bool) -> None:
        began = time.perf_counter()
        self.wait()
        slices = owned_slices(state)
        if background:
            slices = self._stage(slices)
            self._pending = self._writer.submit(self._write, slices, progress, began, time.perf_counter() - began)
        else:
            self._write(slices, progress, began, None)

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def wait(self) -> None:
        if self._pending is not None:
            self._pending.result()

    def _stage(self, slices: Mapping[str, TensorSlice]) -> dict[str, TensorSlice]:
        """Copy the slices to host buffers. Those are kept: faulting in fresh memory takes longer than the copy."""
        if not self._staging:
            self._staging = staging_buffers({name: tensor_slice.data for name, tensor_slice in slices.items()})
        for name, tensor_slice in slices.items():
            self._staging[name].copy_(tensor_slice.data, non_blocking=True)
        if any(tensor_slice.data.is_cuda for tensor_slice in slices.values()):
            torch.cuda.synchronize()
        return {name: replace(tensor_slice, data=self._staging[name]) for name, tensor_slice in slices.items()}

    def _write(
        self, slices: Mapping[str, TensorSlice], progress: Progress, began: float, stall_seconds: float | None
    ) -> None:
        """Write the shard and tell the driver. `stall_seconds` is None if training waits for the whole write."""
        file = self.store.rank_file(progress.step, self.token, self.world.rank)

        def write() -> RankIndex:
            return write_slices(file, self.world.rank, slices, lambda: self.link.send(Heartbeat()))

        # A background save that waited for the store would hold up the next one, and training with it.
        retry_seconds = math.inf if stall_seconds is None else 0
        error = None
        diverged = False
        try:
            index = with_retries(write, file, retry_seconds)
        except (OSError, FloatingPointError, LostFolder) as failure:
            index = None
            error = str(failure)
            diverged = isinstance(failure, FloatingPointError)
        seconds = time.perf_counter() - began
        self.cost = SaveCost(seconds if stall_seconds is None else stall_seconds, seconds)
        written = ShardWritten(
            progress=progress,
            rank=self.world.rank,
            num_ranks=self.world.size,
            index=index,
            stall_seconds=self.cost.stall_seconds,
            seconds=seconds,
            error=error,
            diverged=diverged,
        )
        self.link.send(written)


def staging_buffers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a contiguous host tensor shaped like each, pinned if they are on a GPU.

    torch rounds every pinned allocation up to a power of two, which can nearly double a tensor. So the buffers are
    cut from a few blocks whose sizes are powers of two already, the largest buffer first.
    """
    sizes = {name: round_up(tensor.nbytes, _ALIGNMENT) for name, tensor in tensors.items()}
    remaining = sum(sizes.values())
    free: list[Tensor] = []  # the unused end of each block
    buffers = {}
    for name in sorted(sizes, key=lambda name: sizes[name], reverse=True):
        tensor = tensors[name]
        size = sizes[name]
        if all(len(end) < size for end in free):
            block_bytes = max(1 << (size - 1).bit_length(), 1 << (remaining.bit_length() - 1))
            free.append(torch.empty(block_bytes, dtype=torch.uint8, pin_memory=tensor.is_cuda))
        index = next(index for index, end in enumerate(free) if len(end) >= size)
        buffers[name] = free[index][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        free[index] = free[index][size:]
        remaining -= size
    return buffers
