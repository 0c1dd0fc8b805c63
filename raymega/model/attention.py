"""Multi-head attention, with the heads divided over the tensor group."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raymega.config.architecture import Architecture
from raymega.keys import fold
from raymega.model.inputs import Grid, Rows
from raymega.model.keyed_attention import Pattern, keyed_attention
from raymega.model.layers import Linear
from raymega.model.positions import rotate
from raymega.parallel.collectives import enter
from raymega.parallel.mesh import Group


@dataclass(frozen=True)
class Context:
    """What a block needs besides its input."""

    rows: Rows  # the layout of the input
    wanted: Tensor | None  # the rows to compute; None for all
    outputs: Rows  # the layout of those
    bias: Tensor | None = None  # [heads, queries, keys], added to self-attention's scores
    memory: Tensor | None = None  # the encoder's output, which has already entered the tensor group
    memory_rows: Rows | None = None


def output_std(model: Architecture) -> float:
    """The initial deviation of the last matrix of a residual branch."""
    return model.init_std / math.sqrt(2 * model.num_layers) if model.scaled_init else model.init_std


class Attention(nn.Module):
    def __init__(self, model: Architecture, tensor: Group, recompute: bool, causal: bool, cross: bool = False) -> None:
        super().__init__()
        self.model, self.tensor, self.recompute, self.causal, self.cross = model, tensor, recompute, causal, cross
        self.scale = model.head_size**-0.5 if model.scale_attention else 1.0
        hidden, width = model.hidden_size, model.num_heads * model.head_size
        kv_width = model.num_kv_heads * model.head_size
        # Three matrices, not one: layer-wise optimizers take a norm of each.
        self.query = Linear(hidden, width, tensor, std=model.init_std, bias=model.bias, split="out")
        self.key = Linear(hidden, kv_width, tensor, std=model.init_std, bias=model.bias, split="out")
        self.value = Linear(hidden, kv_width, tensor, std=model.init_std, bias=model.bias, split="out")
        self.output = Linear(width, hidden, tensor, std=output_std(model), bias=model.bias, split="in")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Attend from the wanted rows of `x` to all of it, or to all of the memory."""
        model, x = self.model, enter(x, self.tensor)
        source, keys = (context.memory, context.memory_rows) if self.cross else (x, context.rows)
        assert source is not None and keys is not None
        q = self.query(x if context.wanted is None else x.index_select(0, context.wanted))
        q, k, v = (part.unflatten(1, (-1, model.head_size)) for part in (q, self.key(source), self.value(source)))
        if model.rotary_base is not None and not self.cross:
            q, k = rotate(q, context.outputs.positions, model.rotary_base), rotate(k, keys.positions, model.rotary_base)
        if (group := model.num_heads // model.num_kv_heads) > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        attend = self._keyed if keys.grid is None else self._fused
        return self.output(attend(q, k, v, context.outputs, keys, None if self.cross else context.bias).flatten(1))

    def _keyed(self, q: Tensor, k: Tensor, v: Tensor, queries: Rows, keys: Rows, bias: Tensor | None) -> Tensor:
        attend = torch.compiler.disable(self._attend) if torch.compiler.is_compiling() else self._attend
        return attend(q, k, v, queries, keys, bias)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, queries: Rows, keys: Rows, bias: Tensor | None) -> Tensor:
        rate, dropout_keys = self.model.attention_dropout, queries.keys
        if dropout_keys and self.cross:
            dropout_keys = tuple(fold(key, -1) for key in dropout_keys)
        pattern = Pattern(
            query_offsets=queries.offsets,
            key_offsets=keys.offsets,
            causal=self.causal,
            documents=keys.documents,
            dropout_keys=dropout_keys if rate else None,
            rate=rate,
            first_head=self.tensor.rank * q.shape[1],
            recompute=self.recompute,
        )
        return keyed_attention(q, k, v, self.scale, pattern, bias)

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, queries: Rows, keys: Rows, bias: Tensor | None) -> Tensor:
        assert queries.grid is not None and keys.grid is not None
        mask = _mask(keys, self.causal, explicit=bias is not None)
        if bias is not None:
            mask = bias.to(q.dtype) if mask is None else torch.where(mask, bias.to(q.dtype), -torch.inf)
        out = F.scaled_dot_product_attention(
            _spread(q, queries.grid).transpose(1, 2),
            _spread(k, keys.grid).transpose(1, 2),
            _spread(v, keys.grid).transpose(1, 2),
            attn_mask=mask,
            dropout_p=self.model.attention_dropout if queries.noise is not None else 0.0,
            is_causal=self.causal and mask is None,
            scale=self.scale,
        )
        out = out.transpose(1, 2).flatten(0, 1)
        return out if queries.grid.cell is None else out.index_select(0, queries.grid.cell)


def _spread(x: Tensor, grid: Grid) -> Tensor:
    """[rows, ...] to [samples, longest, ...]."""
    return (x if grid.cell is None else x.index_select(0, grid.source.flatten())).unflatten(0, grid.source.shape)


def _mask(keys: Rows, causal: bool, explicit: bool) -> Tensor | None:
    """Return which keys each query may see. A plain causal mask is left to the kernel, unless `explicit`."""
    grid = keys.grid
    assert grid is not None
    # Padding follows the real tokens, so a causal query never sees it.
    mask = None if causal or grid.real is None else grid.real[:, None, None, :]
    if keys.documents is not None:
        documents = _spread(keys.documents, grid)
        same = documents[:, None, :, None] == documents[:, None, None, :]
        mask = same if mask is None else same & mask
    if causal and (explicit or mask is not None):
        order = torch.arange(grid.source.shape[1], device=grid.source.device)
        mask = order[:, None] >= order if mask is None else mask & (order[:, None] >= order)
    return mask
