"""One description of each parameter, behind initialisation, gradient norms and checkpoints."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from raymega.parallel.mesh import Group


@dataclass(frozen=True)
class ParamSpec:
    shape: tuple[int, ...]  # of the whole tensor, without padding
    split_dim: int | None = None  # the dimension that the tensor group divides
    multiple: int = 1  # each rank's part of it is padded with zeros to a multiple of this
    mean: float = 0.0
    std: float = 0.0

    @property
    def decay(self) -> bool:
        return len(self.shape) > 1

    def local_shape(self, tensor_size: int) -> tuple[int, ...]:
        return tuple(
            -(-size // (tensor_size * self.multiple)) * self.multiple if dim == self.split_dim else size
            for dim, size in enumerate(self.shape)
        )

    def local_offset(self, tensor: Group) -> tuple[int, ...]:
        local = self.local_shape(tensor.size)
        return tuple(tensor.rank * size if dim == self.split_dim else 0 for dim, size in enumerate(local))


class Layer(nn.Module):
    """A module whose parameters are declared by their specs. They have no storage until the model is placed."""

    def __init__(self, tensor: Group) -> None:
        super().__init__()
        self.tensor = tensor
        self.specs: dict[str, ParamSpec] = {}

    def declare(self, name: str, spec: ParamSpec) -> nn.Parameter:
        self.specs[name] = spec
        return nn.Parameter(torch.empty(spec.local_shape(self.tensor.size), device="meta"))


def specs_of(model: nn.Module) -> dict[str, ParamSpec]:
    return {
        f"{path}.{name}".lstrip("."): spec
        for path, module in model.named_modules()
        if isinstance(module, Layer)
        for name, spec in module.specs.items()
    }


@dataclass(frozen=True)
class TensorSlice:
    """A live view of the box of a whole tensor that this rank holds."""

    shape: tuple[int, ...]  # of the whole tensor
    offset: tuple[int, ...]
    data: Tensor
    owned: bool  # of the ranks that hold this box, exactly one owns it

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.data.shape, strict=True))
