"""Placing a rank's stages on its device, with their state sharded over the data group by FSDP2."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raymega.parallel.casting import HalfCopies
from raymega.parallel.exchange import FsdpGather, FsdpScatterSum, is_gloo
from raymega.parallel.mesh import Group, Mesh
from raymega.parallel.spec import ParamSpec, TensorSlice, specs_of


@dataclass(frozen=True)
class ParamShard:
    """The part of one parameter that this rank updates."""

    name: str
    spec: ParamSpec
    param: nn.Parameter
    weight: Tensor
    offset: tuple[int, ...]
    owned: bool  # of the ranks of this stage that hold this part, exactly one owns it
    original: bool = True  # false in all but the first of the pipeline ranks that hold a copy

    @property
    def grad(self) -> Tensor:
        assert self.param.grad is not None, f"{self.name} got no gradient; every parameter must be used in every step"
        return _local(self.param.grad)

    def piece(self, local: Tensor) -> TensorSlice:
        """Return `local`, which is laid out like this shard, without its padding."""
        real = tuple(slice(max(0, size - start)) for size, start in zip(self.spec.shape, self.offset, strict=True))
        return TensorSlice(self.spec.shape, self.offset, local[real], self.owned and self.original)


class ShardedModel:
    """This rank's stages, given storage one shard at a time: no rank allocates more than its share.

    `stages` is all of the model's, without storage. A name in several of them is one tied parameter. `blocks` gives,
    for each stage of this rank, the modules that are gathered and reduced one by one. With `keep_casts`, their
    weights are cast to the activations' type once a step, as FSDP does for several replicas, and not at each use.
    """

    def __init__(
        self,
        stages: Sequence[nn.Module],
        blocks: Mapping[int, Sequence[nn.Module]],
        mesh: Mesh,
        dtypes: tuple[torch.dtype, torch.dtype],
        zero: int,
        keep_casts: bool = False,
    ) -> None:
        self.mesh, self.zero = mesh, zero
        holders: dict[str, set[int]] = defaultdict(set)
        for index, stage in enumerate(stages):
            for name in specs_of(stage):
                holders[name].add(index % mesh.pp_group.size)
        self._roots: dict[int, Any] = {}
        self._twins: list[tuple[ParamShard, ParamShard]] = []  # where two stages of this rank hold a parameter
        shards: dict[str, ParamShard] = {}
        for index, own_blocks in blocks.items():
            stage = stages[index].to(dtypes[0])
            if mesh.dp_group.size > 1:
                self._roots[index] = _wrap(stage, own_blocks, mesh, dtypes, zero)
            specs = specs_of(stage.to_empty(device=mesh.device))
            for name, param in stage.named_parameters():
                shard = _shard(name, specs[name], param, mesh, mesh.pp_group.rank == min(holders[name]))
                shard.weight.zero_()
                if shards.setdefault(name, shard) is not shard:
                    self._twins.append((shards[name], shard))
        self.shards = list(shards.values())
        copied = keep_casts and not self._roots and dtypes[0] != dtypes[1]
        self._copies = HalfCopies([block for own in blocks.values() for block in own] if copied else [], dtypes[1])
        # Every rank takes part in making every group, in the same order.
        groups = {ranks: mesh.among(ranks) for ranks in sorted({tuple(sorted(each)) for each in holders.values()})}
        self._ties: list[tuple[ParamShard, Group]] = [
            (shards[name], groups[tuple(sorted(ranks))]) for name, ranks in holders.items() if name in shards
        ]

    def prepare(self) -> None:
        """Make ready for a step or an evaluation."""
        for shard in self.shards:
            shard.param.grad = None
        for shard, twin in self._twins:
            twin.param.grad = None
            twin.weight.copy_(shard.weight)
        self._copies.refresh()

    def before_backward(self, stage: int, last: bool) -> None:
        """Up to ZeRO-1, weights are gathered and gradients reduced once in a step, during the last backward."""
        if (root := self._roots.get(stage)) is not None:
            root.set_requires_gradient_sync(last or self.zero >= 2)
            root.set_requires_all_reduce(last)
            root.set_reshard_after_backward(last or self.zero == 3)
            root.set_is_last_backward(last)

    def complete_gradients(self) -> None:
        """Add up what each rank has only a part of. Collective over the tensor and pipeline groups."""
        for shard, twin in self._twins:
            shard.grad.add_(twin.grad)
        if self.mesh.tp_group.splits_rows:
            # Each rank saw only its own rows. The head sees all of them.
            partial = [s.grad for s in self.shards if s.spec.split_dim is None and not s.name.startswith("head.")]
            if partial := [grad for grad in partial if grad.numel()]:
                total = self.mesh.tp_group.sum(torch.cat([grad.flatten() for grad in partial]))
                for grad, part in zip(partial, total.split([grad.numel() for grad in partial]), strict=True):
                    grad.copy_(part.view(grad.shape))
        for shard, group in self._ties:
            if group.size > 1 and shard.weight.numel():
                shard.grad.copy_(group.sum(shard.grad))

    def release(self) -> None:
        """Drop the gathered weights that a forward with no backward leaves behind."""
        for module in (module for root in self._roots.values() for module in root.modules()):
            if hasattr(module, "reshard"):
                module.reshard()


def _wrap(
    stage: nn.Module, blocks: Sequence[nn.Module], mesh: Mesh, dtypes: tuple[torch.dtype, torch.dtype], zero: int
) -> Any:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import, and one replica needs none

    master, compute = dtypes
    # The embedding and the head add into their gradients in place, so the root gathers at full precision.
    for module, dtype in [*((block, compute) for block in blocks), (stage, master)]:
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=master, cast_forward_inputs=False)
        reshard = zero == 3 and module is not stage
        wrapped: Any = fully_shard(module, mesh=mesh.replicas, reshard_after_forward=reshard, mp_policy=policy)
        # Each loss is already divided by its global count, so gradients add. gloo needs both calls.
        wrapped.set_gradient_divide_factor(1.0)
        wrapped.set_force_sum_reduction_for_comms(True)
        if mesh.shard_size > 1 and is_gloo(mesh.dp_group.handle):
            wrapped.set_custom_all_gather(FsdpGather())
            wrapped.set_custom_reduce_scatter(FsdpScatterSum())
    return stage


def _shard(name: str, spec: ParamSpec, param: nn.Parameter, mesh: Mesh, original: bool) -> ParamShard:
    first, *rest = spec.local_offset(mesh.tp_group)
    copy, part = divmod(mesh.dp_group.rank, mesh.shard_size)
    rows = -(-param.shape[0] // mesh.shard_size)  # FSDP cuts dimension 0 as torch.chunk does
    owned = copy == 0 and (spec.split_dim is not None or mesh.tp_group.rank == 0)
    return ParamShard(name, spec, param, _local(param), (first + part * rows, *rest), owned, original)


def _local(tensor: Tensor) -> Tensor:
    # Not `to_local`: that is an autograd function, and this runs for every parameter in every step.
    return getattr(tensor, "_local_tensor", tensor).detach()
