"""Placing a model on its device, with the state sharded over the data group by FSDP2."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raymega.parallel.mesh import Mesh
from raymega.parallel.spec import ParamSpec, Piece, specs_of


@dataclass(frozen=True)
class Shard:
    """The part of one parameter that this rank updates."""

    name: str
    spec: ParamSpec
    param: nn.Parameter
    weight: Tensor
    offset: tuple[int, ...]
    owned: bool

    @property
    def grad(self) -> Tensor:
        assert self.param.grad is not None, f"{self.name} got no gradient; every parameter must be used in every step"
        return _local(self.param.grad)

    def piece(self, local: Tensor) -> Piece:
        """Return `local`, which is laid out like this shard, without its padding."""
        real = tuple(slice(max(0, size - start)) for size, start in zip(self.spec.shape, self.offset, strict=True))
        return Piece(self.spec.shape, self.offset, local[real], self.owned)


class Sharded:
    """A model given storage, one shard at a time: no rank allocates more than its share."""

    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module], mesh: Mesh, master: torch.dtype, compute: torch.dtype
    ) -> None:
        model.to(master)
        self._root = _wrap(model, blocks, mesh, master, compute) if mesh.data.size > 1 else None
        model.to_empty(device=mesh.device)
        specs = specs_of(model)
        self.shards = [_shard(name, specs[name], param, mesh) for name, param in model.named_parameters()]
        for shard in self.shards:
            shard.weight.zero_()

    def before_micro_batch(self, last: bool) -> None:
        """Gather weights once and reduce gradients once in a step, during the last backward."""
        if self._root is not None:
            self._root.set_requires_gradient_sync(last)
            self._root.set_reshard_after_backward(last)
            self._root.set_is_last_backward(last)

    def release(self) -> None:
        """Drop the gathered weights that a forward with no backward leaves behind."""
        for module in self._root.modules() if self._root is not None else ():
            if hasattr(module, "reshard"):
                module.reshard()

    def drop_gradients(self) -> None:
        for shard in self.shards:
            shard.param.grad = None


def _wrap(model: nn.Module, blocks: Sequence[nn.Module], mesh: Mesh, master: torch.dtype, compute: torch.dtype) -> Any:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import, and one replica needs none

    # The embedding and the head add into their gradients in place, so the root gathers at full precision.
    for module, dtype in [*((block, compute) for block in blocks), (model, master)]:
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=master, cast_forward_inputs=False)
        wrapped = fully_shard(module, mesh=mesh.replicas, reshard_after_forward=False, mp_policy=policy)
        # Each loss is already divided by its global count, so gradients add. gloo needs both calls.
        wrapped.set_gradient_divide_factor(1.0)
        wrapped.set_force_sum_reduction_for_comms(True)
    return model


def _shard(name: str, spec: ParamSpec, param: nn.Parameter, mesh: Mesh) -> Shard:
    first, *rest = spec.local_offset(mesh.tensor)
    rows = -(-param.shape[0] // mesh.data.size)  # FSDP cuts dimension 0 as torch.chunk does
    owned = spec.split_dim is not None or mesh.tensor.rank == 0
    return Shard(name, spec, param, _local(param), (first + mesh.data.rank * rows, *rest), owned)


def _local(tensor: Tensor) -> Tensor:
    # Not `to_local`: that is an autograd function, and this runs for every parameter in every step.
    return getattr(tensor, "_local_tensor", tensor).detach()
