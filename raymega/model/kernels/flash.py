"""Attention by torch's flash and cuDNN kernels, on packed rows. They take half precision, and no dropout or bias."""

import inspect

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from raymega.model.kernels.pattern import Pattern

# torch 2.11 takes grouped queries without being told, and has no such argument.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def flash_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, pattern: Pattern) -> Tensor:
    assert bias is None and not pattern.rate
    queries, keys = pattern.segments
    if queries.uniform and keys.uniform and pattern.window is None:
        # The rows already form a batch, for which torch can also choose cuDNN.
        q, k, v = (part.unflatten(0, (len(keys.offsets) - 2, -1)).transpose(1, 2) for part in (q, k, v))
        out = F.scaled_dot_product_attention(
            q, k, v, is_causal=pattern.causal, scale=pattern.scale, enable_gqa=q.shape[1] != k.shape[1]
        )
        return out.transpose(1, 2).flatten(0, 1)
    packed = varlen_attn(
        q,
        k,
        v,
        queries.offsets,
        keys.offsets,
        queries.bound,
        keys.bound,
        scale=pattern.scale,
        window_size=pattern.reach,
        **_GROUPED,  # type: ignore[arg-type]
    )
    assert isinstance(packed, Tensor)
    return packed
