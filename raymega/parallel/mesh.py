"""The groups that a rank belongs to."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


@dataclass(frozen=True)
class Group:
    """Ranks that act together. A group of one communicates nothing, so callers never branch on its size."""

    rank: int = 0
    size: int = 1
    handle: dist.ProcessGroup | None = None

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
    replicas: DeviceMesh | None = None  # the data group, as FSDP wants it

    @classmethod
    def build(cls, device: torch.device, tensor_size: int) -> "Mesh":
        """Collective over the default process group."""
        size = dist.get_world_size() if dist.is_initialized() else 1
        if size == 1:
            return cls(device)
        grid = init_device_mesh(device.type, (size // tensor_size, tensor_size), mesh_dim_names=("data", "tensor"))

        def group(name: str) -> Group:
            return Group(grid.get_local_rank(name), grid[name].size(), grid.get_group(name))

        return cls(device, Group(dist.get_rank(), size, dist.group.WORLD), group("tensor"), group("data"), grid["data"])


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy through pinned memory: a copy from pageable memory makes the host wait for the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
