"""The transformer block. It varies by its settings alone and knows no model family."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from raymega.config.architecture import Architecture
from raymega.config.schema import Recompute
from raymega.model.attention import Attention, output_std
from raymega.model.dropout import dropout
from raymega.model.inputs import Rows
from raymega.model.layers import Linear, Norm
from raymega.parallel.collectives import enter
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
        x = enter(x, self.tensor)
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, model: Architecture, tensor: Group, recompute: Recompute) -> None:
        super().__init__()
        self.rate, self.pre_norm, self.recompute = model.dropout, model.norm_placement == "pre", recompute == "full"
        self.attention_norm = Norm(model, tensor)
        self.attention = Attention(model, tensor, recompute == "selective")
        self.mlp_norm = Norm(model, tensor)
        self.mlp = Mlp(model, tensor)

    def forward(self, x: Tensor, rows: Rows, wanted: Tensor | None, outputs: Rows) -> Tensor:
        """Return the `wanted` rows of the output, laid out as `outputs`; None wants them all."""
        if not (self.recompute and x.requires_grad):
            return self._compute(x, rows, wanted, outputs)
        # Only the fused kernel draws from torch's generator.
        fused = rows.grid is not None
        return checkpoint(self._compute, x, rows, wanted, outputs, use_reentrant=False, preserve_rng_state=fused)

    def _compute(self, x: Tensor, rows: Rows, wanted: Tensor | None, outputs: Rows) -> Tensor:
        attended = self.attention(self.attention_norm(x) if self.pre_norm else x, rows, wanted, outputs)
        x = dropout(attended, self.rate, outputs.noise, 0, x if wanted is None else x.index_select(0, wanted))
        if self.pre_norm:
            return dropout(self.mlp(self.mlp_norm(x)), self.rate, outputs.noise, 1, x)
        x = self.attention_norm(x)
        return self.mlp_norm(dropout(self.mlp(x), self.rate, outputs.noise, 1, x))
