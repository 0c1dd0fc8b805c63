"""The two edges of a tensor-parallel region. Each is the other's backward."""

from typing import Any

import torch
from torch import Tensor

from raymega.parallel.mesh import Group


def enter(x: Tensor, group: Group) -> Tensor:
    """Hand a replicated tensor to layers that each compute a part. Collective over `group` in backward."""
    return x if group.size == 1 else _Enter.apply(x, group)


def leave(x: Tensor, group: Group) -> Tensor:
    """Add up the parts. Collective over `group`."""
    return x if group.size == 1 else _Leave.apply(x, group)


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.sum(grad.clone()), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        return group.sum(x.clone())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
