"""The transformer block. It varies by its spec alone, and knows no model family."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from raymega.config.schema import Recompute
from raymega.model.attention import Attention, Context
from raymega.model.aux_losses import AuxLosses
from raymega.model.dropout import dropout
from raymega.model.kernels.choice import Kernels
from raymega.model.layers import Linear, Norm
from raymega.model.spec.blocks import BlockSpec, MlpSpec
from raymega.parallel.collectives import copy_to_tp, gather_from_sp, scatter_to_sp
from raymega.parallel.mesh import Group

# Each keys the dropout of one branch, so changing them changes every run.
_ATTENTION_SITE = 0
_MLP_SITE = 1
_CROSS_SITE = 2

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "swiglu": F.silu,
    "geglu": partial(F.gelu, approximate="tanh"),
    "reglu": F.relu,
}


class Mlp(nn.Module):
    def __init__(self, spec: MlpSpec, tp_group: Group) -> None:
        super().__init__()
        self.tp_group = tp_group
        self.activation = ACTIVATIONS[spec.activation]
        self.gate = Linear(spec.gate, tp_group) if spec.gate else None
        self.up = Linear(spec.up, tp_group)
        self.down = Linear(spec.down, tp_group)

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, AuxLosses]:
        """Return the output, and the auxiliary losses that the spec names. A dense MLP has none."""
        x = copy_to_tp(x, self.tp_group)
        if self.gate is None:
            return self.down(self.activation(self.up(x))), {}
        return self.down(self.activation(self.gate(x)) * self.up(x)), {}


class Block(nn.Module):
    def __init__(self, spec: BlockSpec, tp_group: Group, kernels: Kernels, recompute: Recompute) -> None:
        super().__init__()
        self.spec = spec
        self.tp_group = tp_group
        self.recompute = recompute == "full"
        attention = partial(Attention, tp_group=tp_group, kernels=kernels, recompute=recompute == "selective")
        self.attention_norm = Norm(spec.attention_norm, tp_group) if spec.attention_norm else None
        self.attention = attention(spec.attention)
        self.cross_norm = Norm(spec.cross_norm, tp_group) if spec.cross_norm else None
        self.cross_attention = attention(spec.cross_attention) if spec.cross_attention else None
        self.mlp_norm = Norm(spec.mlp_norm, tp_group)
        self.mlp = Mlp(spec.mlp, tp_group)

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, AuxLosses]:
        if not (self.recompute and torch.is_grad_enabled()):
            return self._compute(x, context)
        padded = context.rows.grid is not None  # only that kernel draws from torch's generator
        return checkpoint(self._compute, x, context, use_reentrant=False, preserve_rng_state=padded)

    def _compute(self, x: Tensor, context: Context) -> tuple[Tensor, AuxLosses]:
        if self.attention_norm is None:
            x = dropout(self.attention(x, context), self.spec.dropout, context.outputs.noise, _ATTENTION_SITE)
        else:
            residual = self._wanted_rows(x, context)
            y = self.attention(self._branch_input(x, self.attention_norm), context)
            x = self._add_branch(residual, y, self.attention_norm, context, _ATTENTION_SITE)

        if self.cross_attention is not None and self.cross_norm is not None:
            y = self.cross_attention(self._branch_input(x, self.cross_norm), context)
            x = self._add_branch(x, y, self.cross_norm, context, _CROSS_SITE)

        y, aux_losses = self.mlp(self._branch_input(x, self.mlp_norm), context)
        return self._add_branch(x, y, self.mlp_norm, context, _MLP_SITE), aux_losses

    def _wanted_rows(self, x: Tensor, context: Context) -> Tensor:
        if context.wanted is None:
            return x
        wanted = gather_from_sp(x, self.tp_group).index_select(0, context.wanted)
        return scatter_to_sp(wanted, self.tp_group)

    def _branch_input(self, x: Tensor, norm: Norm) -> Tensor:
        return norm(x) if self.spec.pre_norm else x

    def _add_branch(self, residual: Tensor, output: Tensor, norm: Norm, context: Context, site: int) -> Tensor:
        x = dropout(output, self.spec.dropout, context.outputs.noise, site, residual)
        return x if self.spec.pre_norm else norm(x)
