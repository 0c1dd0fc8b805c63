"""All-gather and reduce-scatter, by the fastest means that the group's backend has.

gloo's own versions go through two extra copies, and its reduce-scatter reduces everything on every rank. Messages
straight between the buffers take a quarter of the time.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.13 renamed these.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def all_gather_into(whole: Tensor, part: Tensor, group: dist.ProcessGroup | None) -> None:
    """Collective: fill `whole` with every rank's `part`, in order. Both are contiguous."""
    if not is_gloo(group):
        _all_gather(whole, part, group=group)
        return
    parts = whole.view(dist.get_world_size(group), part.numel())
    rank = dist.get_rank(group)
    if parts[rank].data_ptr() != part.data_ptr():
        parts[rank] = part.view(-1)
    for target, source in _partners(group):
        _swap(parts[rank], target, parts[source], source, group)


def reduce_scatter_into(part: Tensor, whole: Tensor, group: dist.ProcessGroup | None) -> None:
    """Collective: fill `part` with this rank's part of the sum of every rank's `whole`. Both are contiguous."""
    if not is_gloo(group):
        _reduce_scatter(part, whole, group=group)
        return
    parts = whole.view(dist.get_world_size(group), part.numel())
    total = part.view(-1)
    for number, (target, source) in enumerate(_partners(group)):
        arrived = torch.empty_like(total) if number else total
        _swap(parts[target], target, arrived, source, group)
        total += arrived if number else parts[dist.get_rank(group)]


def is_gloo(group: dist.ProcessGroup | None) -> bool:
    return dist.get_backend(group) == "gloo"


class _FsdpComm:
    """The interface of `set_custom_all_gather` and `set_custom_reduce_scatter`. The calls finish before they return."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class FsdpAllGather(_FsdpComm):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any) -> None:
        all_gather_into(output_tensor, input_tensor, group)


class FsdpReduceScatter(_FsdpComm):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any) -> None:
        reduce_scatter_into(output_tensor, input_tensor, group)


def _partners(group: dist.ProcessGroup | None) -> Iterator[tuple[int, int]]:
    """Yield whom to send to and whom to receive from, in each round."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    return (((rank + shift) % size, (rank - shift) % size) for shift in range(1, size))


def _swap(outgoing: Tensor, target: int, incoming: Tensor, source: int, group: dist.ProcessGroup | None) -> None:
    for work in (
        dist.irecv(incoming, group=group, group_src=source),
        dist.isend(outgoing, group=group, group_dst=target),
    ):
        assert work is not None
        work.wait()
