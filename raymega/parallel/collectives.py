"""The edges of a tensor-parallel region.

Outside a region every rank of the group holds the same rows or, under sequence parallelism, its own part of them.
Each function is collective over the group, in forward, in backward, or in both.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raymega.parallel.mesh import Group

_Move = Callable[[Tensor, Group], Tensor]


def copy_to_tp(x: Tensor, group: Group) -> Tensor:
    """Hand all rows to layers that each compute a part of the result."""
    if group.size == 1:
        return x
    return _Paired.apply(x, group, *((_gather, _scatter_sum) if group.splits_rows else (_same, _sum)))


def reduce_from_tp(x: Tensor, group: Group) -> Tensor:
    """Add up the parts."""
    if group.size == 1:
        return x
    return _Paired.apply(x, group, *((_scatter_sum, _gather) if group.splits_rows else (_sum, _same)))


def gather_from_sp(x: Tensor, group: Group) -> Tensor:
    """Return every row, for work that each rank repeats."""
    return _Paired.apply(x, group, _gather, _keep_own) if group.splits_rows else x


def scatter_to_sp(x: Tensor, group: Group) -> Tensor:
    """The inverse of `gather_from_sp`."""
    return _Paired.apply(x, group, _keep_own, _gather) if group.splits_rows else x


def _same(x: Tensor, group: Group) -> Tensor:
    return x.view_as(x)


def _sum(x: Tensor, group: Group) -> Tensor:
    return group.sum(x.clone())


def _gather(x: Tensor, group: Group) -> Tensor:
    return group.gather(x)


def _scatter_sum(x: Tensor, group: Group) -> Tensor:
    return group.scatter_sum(x)


def _keep_own(x: Tensor, group: Group) -> Tensor:
    return group.part(x).clone()


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, forward: _Move, backward: _Move) -> Tensor:
        ctx.group, ctx.move = group, backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.move(grad, ctx.group), None, None, None
