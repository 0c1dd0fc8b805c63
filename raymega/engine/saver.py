"""Writing this rank's part of a checkpoint, while training goes on."""

import math
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import torch

from raymega.checkpoint.store import Store
from raymega.checkpoint.tensors import write_slices
from raymega.engine.staging import staging_buffers
from raymega.errors import LostFolder
from raymega.job.messages import Heartbeat, Link, ShardWritten
from raymega.job.progress import Progress
from raymega.parallel.mesh import Group
from raymega.parallel.parameters import TensorSlice
from raymega.storage.retry import with_retries


class Saver:
    """One save is in flight at a time. Ranks exchange nothing: the driver commits when it has every part."""

    def __init__(self, store: Store, token: str, world: Group, link: Link) -> None:
        self.store, self.token, self.world, self.link = store, token, world, link
        self._writer = ThreadPoolExecutor(1, "raymega-save")
        self._pending: Future[None] | None = None
        self._copies: dict[str, torch.Tensor] = {}

    def save(self, state: Mapping[str, TensorSlice], progress: Progress, background: bool) -> None:
        began = time.perf_counter()
        self.wait()
        pieces = {name: piece for name, piece in state.items() if piece.owned and piece.data.numel()}
        if background:
            pieces = self._snapshot(pieces)
            self._pending = self._writer.submit(self._write, pieces, progress, began, time.perf_counter() - began)
        else:
            self._write(pieces, progress, began, None)

    def wait(self) -> None:
        if self._pending is not None:
            self._pending.result()

    def _snapshot(self, pieces: Mapping[str, TensorSlice]) -> dict[str, TensorSlice]:
        """The buffers are kept: faulting in fresh memory would take longer than the copy."""
        if not self._copies:
            self._copies = staging_buffers({name: piece.data for name, piece in pieces.items()})
        for name, piece in pieces.items():
            self._copies[name].copy_(piece.data, non_blocking=True)
        if any(piece.data.is_cuda for piece in pieces.values()):
            torch.cuda.synchronize()
        return {name: replace(piece, data=self._copies[name]) for name, piece in pieces.items()}

    def _write(self, pieces: Mapping[str, TensorSlice], progress: Progress, began: float, stall: float | None) -> None:
        file, error = self.store.rank_file(progress.step, self.token, self.world.rank), None
        diverged = False
        # A background save that waited for the store would hold up the next one, and training with it.
        wait = math.inf if stall is None else 0
        try:
            size, index = with_retries(
                lambda: write_slices(file, pieces, lambda: self.link.send(Heartbeat())), file, wait
            )
        except (OSError, FloatingPointError, LostFolder) as failure:
            size, index, error, diverged = 0, {}, str(failure), isinstance(failure, FloatingPointError)
        seconds = time.perf_counter() - began
        stall = seconds if stall is None else stall
        rank, num_ranks = self.world.rank, self.world.size
        self.link.send(ShardWritten(progress, rank, num_ranks, file.name, size, index, stall, seconds, error, diverged))
