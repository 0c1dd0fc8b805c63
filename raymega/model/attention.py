"""Multi-head attention, with the heads divided over the tensor group."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raymega.config.architecture import Architecture
from raymega.model.inputs import Grid, Rows
from raymega.model.keyed_attention import Pattern, keyed_attention
from raymega.model.layers import Linear
from raymega.model.positions import rotate
from raymega.parallel.collectives import enter
from raymega.parallel.mesh import Group


def output_std(model: Architecture) -> float:
    """The initial deviation of the last matrix of a residual branch."""
    return model.init_std / math.sqrt(2 * model.num_layers) if model.scaled_init else model.init_std


class Attention(nn.Module):
    def __init__(self, model: Architecture, tensor: Group, recompute: bool) -> None:
        super().__init__()
        self.model, self.tensor, self.recompute = model, tensor, recompute
        hidden, width = model.hidden_size, model.num_heads * model.head_size
        kv_width = model.num_kv_heads * model.head_size
        # Three matrices, not one: layer-wise optimizers take a norm of each.
        self.query = Linear(hidden, width, tensor, std=model.init_std, bias=model.bias, split="out")
        self.key = Linear(hidden, kv_width, tensor, std=model.init_std, bias=model.bias, split="out")
        self.value = Linear(hidden, kv_width, tensor, std=model.init_std, bias=model.bias, split="out")
        self.output = Linear(width, hidden, tensor, std=output_std(model), bias=model.bias, split="in")

    def forward(self, x: Tensor, rows: Rows, wanted: Tensor | None, outputs: Rows) -> Tensor:
        """Attend from the `wanted` rows of `x`, laid out as `outputs`, to all of it."""
        model, x = self.model, enter(x, self.tensor)
        q = self.query(x if wanted is None else x.index_select(0, wanted)).unflatten(1, (-1, model.head_size))
        k, v = (layer(x).unflatten(1, (-1, model.head_size)) for layer in (self.key, self.value))
        if model.rotary_base is not None:
            q, k = rotate(q, outputs.positions, model.rotary_base), rotate(k, rows.positions, model.rotary_base)
        if (group := model.num_heads // model.num_kv_heads) > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        attend = self._keyed if rows.grid is None else self._fused
        return self.output(attend(q, k, v, outputs, rows).flatten(1))

    def _keyed(self, q: Tensor, k: Tensor, v: Tensor, queries: Rows, keys: Rows) -> Tensor:
        rate = self.model.attention_dropout
        pattern = Pattern(
            query_offsets=queries.offsets,
            key_offsets=keys.offsets,
            causal=self.model.causal,
            documents=keys.documents,
            dropout_keys=queries.keys if rate else None,
            rate=rate,
            first_head=self.tensor.rank * q.shape[1],
            recompute=self.recompute,
        )
        attend = torch.compiler.disable(keyed_attention) if torch.compiler.is_compiling() else keyed_attention
        return attend(q, k, v, self.model.head_size**-0.5, pattern)

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, queries: Rows, keys: Rows) -> Tensor:
        assert queries.grid is not None and keys.grid is not None
        mask = _mask(keys, self.model.causal)
        out = F.scaled_dot_product_attention(
            _spread(q, queries.grid).transpose(1, 2),
            _spread(k, keys.grid).transpose(1, 2),
            _spread(v, keys.grid).transpose(1, 2),
            attn_mask=mask,
            dropout_p=self.model.attention_dropout if queries.noise is not None else 0.0,
            is_causal=self.model.causal and mask is None,
        )
        out = out.transpose(1, 2).flatten(0, 1)
        return out if queries.grid.cell is None else out.index_select(0, queries.grid.cell)


def _spread(x: Tensor, grid: Grid) -> Tensor:
    """[rows, ...] to [samples, longest, ...]."""
    return (x if grid.cell is None else x.index_select(0, grid.source.flatten())).unflatten(0, grid.source.shape)


def _mask(keys: Rows, causal: bool) -> Tensor | None:
    assert keys.grid is not None
    if keys.documents is not None:
        documents = _spread(keys.documents, keys.grid)
        same = documents[:, None, :, None] == documents[:, None, None, :]
        return same.tril() if causal else same & _real_keys(keys.grid, same)
    # Padding follows the real tokens, so a causal query never sees it.
    return None if causal or keys.grid.real is None else keys.grid.real[:, None, None, :]


def _real_keys(grid: Grid, like: Tensor) -> Tensor:
    return torch.ones_like(like) if grid.real is None else grid.real[:, None, None, :]
