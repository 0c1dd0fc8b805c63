"""Attention by torch's `scaled_dot_product_attention`, on a padded copy with a dense mask.

It takes every pattern on every device. Its dropout comes from torch's generator, and so depends on the layout.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from raymega.model.inputs import Grid
from raymega.model.kernels.pattern import Pattern


def padded_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, pattern: Pattern) -> Tensor:
    """`bias` is [heads, queries, keys], the same for every sample."""
    queries, keys = pattern.queries.grid, pattern.keys.grid
    assert queries is not None and keys is not None
    repeats = q.shape[1] // k.shape[1]
    if repeats > 1:
        k = k.repeat_interleave(repeats, 1)
        v = v.repeat_interleave(repeats, 1)
    mask = _mask(pattern, keys, explicit=bias is not None)
    if bias is not None:
        mask = bias.to(q.dtype) if mask is None else torch.where(mask, bias.to(q.dtype), -torch.inf)
    out = F.scaled_dot_product_attention(
        _spread(q, queries).transpose(1, 2),
        _spread(k, keys).transpose(1, 2),
        _spread(v, keys).transpose(1, 2),
        attn_mask=mask,
        dropout_p=pattern.rate,
        is_causal=pattern.causal and mask is None,
        scale=pattern.scale,
    )
    out = out.transpose(1, 2).flatten(0, 1)
    return out if queries.cell is None else out.index_select(0, queries.cell)


def _spread(x: Tensor, grid: Grid) -> Tensor:
    """[rows, ...] to [samples, longest, ...]."""
    return (x if grid.cell is None else x.index_select(0, grid.source.flatten())).unflatten(0, grid.source.shape)


def _mask(pattern: Pattern, grid: Grid, explicit: bool) -> Tensor | None:
    """Return which keys each query may see. A plain causal mask is left to the kernel, unless `explicit`."""
    # Padding follows the real tokens, so a causal query never sees it.
    mask = None if pattern.causal or grid.real is None else grid.real[:, None, None, :]
    if pattern.documents is not None:
        documents = _spread(pattern.documents, grid)
        same = documents[:, None, :, None] == documents[:, None, None, :]
        mask = same if mask is None else same & mask
    if pattern.window is not None or (pattern.causal and (explicit or mask is not None)):
        places = torch.arange(grid.source.shape[1], device=grid.source.device)
        near = pattern.sees(places, places)
        mask = near if mask is None else mask & near
    return mask
