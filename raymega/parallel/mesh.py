"""The groups that a rank belongs to."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from raymega.config.schema import LayoutConfig
from raymega.parallel.exchange import gather_into, scatter_sum_into


@dataclass(frozen=True)
class Group:
    """Ranks that act together. A group of one communicates nothing, so callers never branch on its size."""

    rank: int = 0
    size: int = 1
    handle: dist.ProcessGroup | None = None
    splits_rows: bool = False  # sequence parallelism: between layers, each rank holds only its part of the rows

    def part(self, rows: Tensor) -> Tensor:
        """Return this rank's rows."""
        return rows.chunk(self.size)[self.rank] if self.splits_rows else rows

    def gather(self, part: Tensor) -> Tensor:
        """Collective: return all ranks' rows, in order."""
        whole = part.new_empty(self.size * len(part), *part.shape[1:])
        gather_into(whole, part.contiguous(), self.handle)
        return whole

    def scatter_sum(self, whole: Tensor) -> Tensor:
        """Collective: return this rank's rows of the sum."""
        part = whole.new_empty(len(whole) // self.size, *whole.shape[1:])
        scatter_sum_into(part, whole.contiguous(), self.handle)
        return part

    def sum(self, tensor: Tensor) -> Tensor:
        """Collective: add up `tensor`, in place if it is contiguous, and return it."""
        return self._reduce(tensor, dist.ReduceOp.SUM)

    def max(self, tensor: Tensor) -> Tensor:
        """Collective: as `sum`, for the largest value."""
        return self._reduce(tensor, dist.ReduceOp.MAX)

    def _reduce(self, tensor: Tensor, op: dist.ReduceOp.RedOpType) -> Tensor:
        if self.size > 1:
            tensor = tensor.contiguous()  # gloo reduces a strided view wrongly, and says nothing
            dist.all_reduce(tensor, op, group=self.handle)
        return tensor


@dataclass(frozen=True)
class Mesh:
    """Ranks are numbered with the tensor group innermost, so that it can stay on one node. The default is one rank."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    world: Group = field(default_factory=Group)
    tensor: Group = field(default_factory=Group)
    data: Group = field(default_factory=Group)
    pipeline: Group = field(default_factory=Group)
    stage: Group = field(default_factory=Group)  # all ranks that hold the same layers
    replicas: DeviceMesh | None = None  # the data group, as FSDP wants it
    shard_size: int = 1  # neighbouring replicas that divide one copy of the state

    @classmethod
    def build(cls, device: torch.device, layout: LayoutConfig) -> "Mesh":
        """Collective over the default process group."""
        size = dist.get_world_size() if dist.is_initialized() else 1
        if size == 1:
            return cls(device)
        num_replicas = size // layout.replica_size
        shard_size = layout.replicas_per_copy(num_replicas)
        shape = (layout.pipeline, num_replicas // shard_size, shard_size, layout.tensor)
        grid = init_device_mesh(device.type, shape, mesh_dim_names=("pipeline", "copy", "shard", "tensor"))
        tensor = Group(grid.get_local_rank("tensor"), layout.tensor, grid.get_group("tensor"))
        numbers = np.arange(size).reshape(layout.pipeline, num_replicas, layout.tensor)
        return cls(
            device,
            world=Group(dist.get_rank(), size, dist.group.WORLD),
            tensor=replace(tensor, splits_rows=layout.sequence_parallel and layout.tensor > 1),
            data=_own_group(numbers.transpose(0, 2, 1).reshape(-1, num_replicas)),
            pipeline=Group(grid.get_local_rank("pipeline"), layout.pipeline, grid.get_group("pipeline")),
            stage=_own_group(numbers.reshape(layout.pipeline, -1)),
            replicas=grid["shard"] if shard_size == num_replicas else grid["copy", "shard"],
            shard_size=shard_size,
        )

    def among(self, pipeline_ranks: tuple[int, ...]) -> Group:
        """Return this rank's counterparts at those places in the pipeline. Collective over the world."""
        return _own_group(np.arange(self.world.size).reshape(self.pipeline.size, -1)[list(pipeline_ranks)].T)


def _own_group(table: NDArray[np.integer]) -> Group:
    """Make a group of each row, and return the one that holds this rank."""
    if table.shape[1] == 1:
        return Group()
    if table.shape[1] == dist.get_world_size():
        return Group(dist.get_rank(), table.shape[1], dist.group.WORLD)
    handle, _ = dist.new_subgroups_by_enumeration(table.tolist())
    return Group(dist.get_rank(handle), table.shape[1], handle) if dist.get_rank() in table else Group()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy through pinned memory: a copy from pageable memory makes the host wait for the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
