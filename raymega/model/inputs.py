"""A micro-batch as tensors on the device, with the index tables that the kernels need."""

import math
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raymega.data.batch import MicroBatch
from raymega.data.sample import Ints
from raymega.keys import derive, fold
from raymega.model.dropout import HashNoise, Noise, StreamNoise, mix32
from raymega.parallel.mesh import Group, to_device


@dataclass(frozen=True)
class Kernels:
    """Which implementation of each device-dependent part runs. All of them also work on a CPU, for the tests."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    fused_attention: bool = False
    hashed_dropout: bool = False
    compiled: bool = False
    row_multiple: int = 16  # token counts are rounded up to this, so that kernels see few distinct shapes
    gpu_chunks: bool = False  # cut the loss as a GPU does, even on a CPU; the cut decides its collectives
    tensor: Group = field(default_factory=Group)  # which may divide the rows

    def rounded(self, num_rows: int) -> int:
        multiple = math.lcm(self.row_multiple, self.tensor.size if self.tensor.splits_rows else 1)
        return -(-num_rows // multiple) * multiple


@dataclass(frozen=True)
class Grid:
    """The way from packed rows to a padded [samples, longest] batch and back."""

    source: Tensor  # [samples, longest]: the packed row in each cell
    cell: Tensor | None  # [rows]: each row's cell; None if the two forms are the same
    real: Tensor | None  # [samples, longest]; None if no cell is padding


@dataclass(frozen=True)
class Rows:
    """Where each sample lies in a packed [rows, features] tensor. Rows past the last offset belong to none."""

    offsets: tuple[int, ...]
    positions: Tensor  # [rows]
    documents: Tensor | None  # [rows]
    grid: Grid | None  # for fused attention
    keys: tuple[int, ...] | None  # [samples], for keyed attention dropout; None when evaluating
    noise: Noise | None

    @property
    def longest(self) -> int:
        return max(stop - start for start, stop in pairwise(self.offsets))


@dataclass(frozen=True)
class Inputs:
    ids: Tensor  # [rows]
    types: Tensor | None  # [rows]
    rows: Rows
    wanted: Tensor | None  # the rows that the head reads; None for all
    outputs: Rows  # the layout of those
    firsts: Tensor  # [samples]: where each sample starts among them
    fields: dict[str, Tensor]
    decoder_ids: Tensor | None = None  # with a decoder, `outputs` is its layout


def to_inputs(batch: MicroBatch, kernels: Kernels, dropout_key: int | None) -> Inputs:
    """Copy a micro-batch to the device without waiting for it. Evaluation passes no key."""
    stream, device = batch.stream, kernels.device
    keys = None if dropout_key is None else tuple(fold(dropout_key, index) for index in batch.indices)
    num_rows, wanted = kernels.rounded(len(stream.ids)), None
    positions = _counting(stream.lengths) if stream.positions is None else stream.positions
    rows = outputs = _rows(stream.lengths, positions, stream.documents, num_rows, keys, kernels)
    if batch.wanted is not None and batch.wanted_lengths is not None:
        wanted = _copy(batch.wanted, device, kernels.rounded(len(batch.wanted)))
        outputs = _rows(batch.wanted_lengths, positions[batch.wanted], None, len(wanted), keys, kernels)
    decoder_ids = None
    if (decoder := batch.decoder) is not None:
        decoder_ids = _copy(decoder.ids, device, kernels.rounded(len(decoder.ids)))
        keys = keys and tuple(fold(key, derive("decoder")) for key in keys)
        outputs = _rows(decoder.lengths, _counting(decoder.lengths), None, len(decoder_ids), keys, kernels)
    return Inputs(
        decoder_ids=decoder_ids,
        ids=_copy(stream.ids, device, num_rows),
        types=None if stream.types is None else _copy(stream.types, device, num_rows),
        rows=rows,
        wanted=wanted,
        outputs=outputs,
        firsts=_copy(np.array(outputs.offsets[:-1]), device),
        fields={name: _copy(values, device) for name, values in batch.fields.items()},
    )


def _rows(
    lengths: Ints,
    positions: Ints,
    documents: Ints | None,
    num_rows: int,
    keys: tuple[int, ...] | None,
    kernels: Kernels,
) -> Rows:
    device, tensor, offsets = kernels.device, kernels.tensor, (0, *np.cumsum(lengths).tolist())
    noise: Noise | None = None
    if keys is not None and kernels.hashed_dropout:
        low, high = (np.repeat([key >> shift & 2**32 - 1 for key in keys], lengths) for shift in (0, 32))
        noise = HashNoise(tensor.part(_copy(mix32(mix32(low ^ _counting(lengths)) ^ high), device, num_rows)))
    elif keys is not None:
        noise = StreamNoise(keys, offsets, num_rows // tensor.size * tensor.rank * tensor.splits_rows)
    return Rows(
        offsets=offsets,
        positions=_copy(positions, device, num_rows),
        documents=None if documents is None else _copy(documents, device, num_rows),
        grid=_grid(lengths, num_rows, device) if kernels.fused_attention else None,
        keys=keys,
        noise=noise,
    )


def _grid(lengths: Ints, num_rows: int, device: torch.device) -> Grid:
    real = np.arange(max(1, lengths.max())) < lengths[:, None]
    source = _copy(np.where(real, real.cumsum().reshape(real.shape) - 1, 0), device)
    if real.all() and real.size == num_rows:
        return Grid(source, None, None)
    return Grid(source, _copy(np.flatnonzero(real), device, num_rows), _copy(real, device))


def _counting(lengths: Ints) -> Ints:
    """Return 0, 1, 2, ... for each sample in turn."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def _copy(values: NDArray[np.generic], device: torch.device, length: int | None = None) -> Tensor:
    """Return `values` on the device, whole numbers as int64, padded with zeros to `length`."""
    shape = (len(values) if length is None else length, *values.shape[1:])
    padded = np.zeros(shape, np.int64 if values.dtype.kind in "iu" else values.dtype)
    padded[: len(values)] = values
    return to_device(torch.from_numpy(padded), device)
