"""The transformer block. It varies by its settings alone and knows no model family."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from raymega.config.architecture import Architecture
from raymega.config.schema import Recompute
from raymega.model.attention import Attention, Context, output_std
from raymega.model.dropout import Noise, dropout
from raymega.model.kernels.choice import Kernels
from raymega.model.layers import Linear, Norm
from raymega.parallel.collectives import copy_to_tp, gather_from_sp, scatter_to_sp
from raymega.parallel.mesh import Group

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "swiglu": F.silu,
    "geglu": partial(F.gelu, approximate="tanh"),
    "reglu": F.relu,
}


class Mlp(nn.Module):
    def __init__(self, model: Architecture, tensor: Group) -> None:
        super().__init__()
        self.tensor, self.activation = tensor, ACTIVATIONS[model.activation]
        hidden, width = model.hidden_size, model.ffn_size
        widen = partial(Linear, hidden, width, tensor, std=model.init_std, bias=model.bias, split="out")
        self.gate = widen() if model.gated else None
        self.up = widen()
        self.down = Linear(width, hidden, tensor, std=output_std(model), bias=model.bias, split="in")

    def forward(self, x: Tensor) -> Tensor:
        x = copy_to_tp(x, self.tensor)
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """A `decoder` block also attends to the encoder's output. An `opening` one starts the residual stream afresh."""

    def __init__(
        self,
        model: Architecture,
        tensor: Group,
        kernels: Kernels,
        recompute: Recompute,
        decoder: bool = False,
        opening: bool = False,
    ) -> None:
        super().__init__()
        self.rate, self.pre_norm, self.recompute = model.dropout, model.norm_placement == "pre", recompute == "full"
        attention = partial(Attention, model, tensor, kernels, recompute == "selective")
        self.attention_norm = None if opening else Norm(model, tensor)
        self.attention = attention(causal=model.causal or decoder)
        self.cross_norm = Norm(model, tensor) if decoder else None
        self.cross_attention = attention(causal=False, cross=True) if decoder else None
        self.mlp_norm = Norm(model, tensor)
        self.mlp = Mlp(model, tensor)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if not (self.recompute and x.requires_grad):
            return self._compute(x, context)
        padded = context.rows.grid is not None  # only that kernel draws from torch's generator
        return checkpoint(self._compute, x, context, use_reentrant=False, preserve_rng_state=padded)

    def _compute(self, x: Tensor, context: Context) -> Tensor:
        noise, tensor = context.outputs.noise, self.mlp.tensor
        if self.attention_norm is None:
            x = dropout(self.attention(x, context), self.rate, noise, 0)
        else:
            kept = (
                x
                if context.wanted is None
                else scatter_to_sp(gather_from_sp(x, tensor).index_select(0, context.wanted), tensor)
            )
            x = self._branch(lambda y: self.attention(y, context), self.attention_norm, x, kept, noise, 0)
        if (cross := self.cross_attention) is not None and self.cross_norm is not None:
            x = self._branch(lambda y: cross(y, context), self.cross_norm, x, x, noise, 2)
        return self._branch(self.mlp, self.mlp_norm, x, x, noise, 1)

    def _branch(
        self, layer: Callable[[Tensor], Tensor], norm: Norm, x: Tensor, residual: Tensor, noise: Noise | None, site: int
    ) -> Tensor:
        if self.pre_norm:
            return dropout(layer(norm(x)), self.rate, noise, site, residual)
        return norm(dropout(layer(x), self.rate, noise, site, residual))
