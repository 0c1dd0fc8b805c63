"""Norms of local tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor


def squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Return each tensor's sum of squares, in float64, on their device."""
    if tensors[0].device.type == "cuda":
        return torch.stack(torch._foreach_norm(list(tensors))).double().square()
    # On a CPU, torch's norm adds in one running fp32 sum, which loses digits on a large tensor.
    return torch.stack([sum(torch.dot(part, part).double() for part in t.reshape(-1).split(2**20)) for t in tensors])  # type: ignore[misc]
