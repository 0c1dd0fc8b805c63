"""Position encodings that act inside attention."""

import torch
from torch import Tensor


def rotate(x: Tensor, positions: Tensor, base: float) -> Tensor:
    """Apply rotary embeddings to [rows, heads, head_size], pairing the two halves of a head as Llama does."""
    wide, half = torch.promote_types(x.dtype, torch.float32), x.shape[-1] // 2
    frequencies = base ** (torch.arange(half, dtype=wide, device=x.device) / -half)
    angles = positions[:, None, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x[..., :half], x[..., half:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
