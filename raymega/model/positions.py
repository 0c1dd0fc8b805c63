"""Position encodings that act inside attention."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from raymega.model.spec.model import RelativeBiasSpec
from raymega.parallel.mesh import Group, to_device
from raymega.parallel.parameters import ParamModule


def rotate(x: Tensor, positions: Tensor, base: float) -> Tensor:
    """Apply rotary embeddings to [rows, heads, head_size], pairing the two halves of a head as Llama does."""
    wide = torch.promote_types(x.dtype, torch.float32)
    half = x.shape[-1] // 2
    frequencies = base ** (torch.arange(half, dtype=wide, device=x.device) / -half)
    angles = positions[:, None, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x[..., :half], x[..., half:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def relative_buckets(distances: Tensor, num_buckets: int, max_distance: int, causal: bool) -> Tensor:
    """T5's bucket for each key position minus query position: exact when near, logarithmic when far."""
    per_side = num_buckets if causal else num_buckets // 2
    exact = per_side // 2
    size = (-distances).clamp(min=0) if causal else distances.abs()
    # In fp32, as in T5's own code: a distance on the border of two buckets must round as it did there.
    far = (size.clamp(min=1).float() / exact).log() / math.log(max_distance / exact) * (per_side - exact)
    bucket = torch.where(size < exact, size, (exact + far.long()).clamp(max=per_side - 1))
    return bucket if causal else torch.where(distances > 0, bucket + per_side, bucket)


class RelativeBias(ParamModule):
    """One table for a whole stack, with its heads divided over the tensor-parallel group."""

    def __init__(self, spec: RelativeBiasSpec, tp_group: Group) -> None:
        super().__init__(tp_group)
        self.spec = spec
        self.weight = self.declare("weight", spec.weight)

    def forward(self, length: int) -> Tensor:
        """Return [heads, 2 x length - 1]: the bias for each key's place minus the query's, with zero in the middle."""
        spec = self.spec
        buckets = relative_buckets(
            torch.arange(1 - length, length), spec.weight.shape[0], spec.max_distance, spec.causal
        )
        return F.embedding(to_device(buckets, self.weight.device), self.weight).t().contiguous()
