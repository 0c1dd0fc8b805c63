"""Attention as it is defined, a sample at a time, to check the other kernels against."""

from itertools import pairwise

import torch
from torch import Tensor

from raymega.model.dropout import gain_of, hashed_keep
from raymega.model.kernels.pattern import Pattern


def reference_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, pattern: Pattern) -> Tensor:
    """`bias` is by distance, as `RelativeBias` gives it. Dropout is the hashed kind. Rows of no sample are zero."""
    num_heads = q.shape[1]
    out = torch.zeros_like(q)
    k, v = (part.repeat_interleave(num_heads // k.shape[1], 1) for part in (k, v))
    for query_span, key_span in zip(pairwise(pattern.queries.offsets), pairwise(pattern.keys.offsets), strict=True):
        queries, keys = (torch.arange(*span, device=q.device) for span in (query_span, key_span))
        query_places, key_places = queries - query_span[0], keys - key_span[0]
        scores = torch.einsum("qhd,khd->hqk", q[queries], k[keys]) * pattern.scale
        if bias is not None:
            scores = scores + bias[:, key_places - query_places[:, None] + bias.shape[1] // 2]
        visible = pattern.sees(query_places, key_places)
        if pattern.documents is not None:
            visible &= pattern.documents[queries, None] == pattern.documents[keys]
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        if pattern.rate:
            rows, columns = pattern.dropout_keys(num_heads)
            offsets = pattern.segments[1].offsets.long()
            in_segment = keys - offsets[torch.searchsorted(offsets, keys, right=True) - 1]
            weights = weights * hashed_keep(rows[:, queries], columns[in_segment], pattern.rate) * gain_of(pattern.rate)
        out[queries] = torch.einsum("hqk,khd->qhd", weights, v[keys])
    return out
