"""Handing a call of attention to the kernel that takes it."""

import torch
from torch import Tensor

from raymega.model.kernels.blockwise import blockwise_attention
from raymega.model.kernels.choice import Kernels
from raymega.model.kernels.padded import padded_attention
from raymega.model.kernels.pattern import Pattern
from raymega.model.kernels.triton_attention import triton_attention


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, pattern: Pattern, kernels: Kernels) -> Tensor:
    """`bias` comes from `prepare_bias`."""
    if kernels.flash_attention and bias is None and not pattern.rate and not pattern.segments[1].mixed:
        from raymega.model.kernels.flash import flash_attention  # slow to import

        return flash_attention(q, k, v, bias, pattern)
    if kernels.attention == "triton":
        return triton_attention(q, k, v, bias, pattern)
    if kernels.attention == "padded":
        return padded_attention(q, k, v, bias, pattern)
    if torch.compiler.is_compiling():  # its loop depends on the samples' lengths
        return torch.compiler.disable(blockwise_attention)(q, k, v, bias, pattern)
    return blockwise_attention(q, k, v, bias, pattern)


def prepare_bias(by_distance: Tensor, kernels: Kernels) -> Tensor:
    """Put what `RelativeBias` gives into the form that the kernel takes, once for all layers."""
    if kernels.attention == "triton":
        return by_distance
    return by_distance.unfold(1, by_distance.shape[1] // 2 + 1, 1).flip(1)
