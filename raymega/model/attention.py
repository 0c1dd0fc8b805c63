"""Multi-head attention, with the heads divided over the tensor group."""

import math
from dataclasses import dataclass

from torch import Tensor, nn

from raymega.config.architecture import Architecture
from raymega.model.inputs import Rows
from raymega.model.kernels.attend import attend
from raymega.model.kernels.choice import Kernels
from raymega.model.kernels.pattern import Pattern
from raymega.model.layers import Linear, project
from raymega.model.positions import rotate
from raymega.parallel.collectives import copy_to_tp
from raymega.parallel.mesh import Group


@dataclass(frozen=True)
class Context:
    """What a block needs besides its input."""

    rows: Rows  # the layout of the input
    wanted: Tensor | None  # the rows to compute; None for all
    outputs: Rows  # the layout of those
    bias: Tensor | None = None  # added to self-attention's scores, in the form that the kernel takes
    memory: Tensor | None = None  # the encoder's output, which has already entered the tensor group
    memory_rows: Rows | None = None


def output_std(model: Architecture) -> float:
    """The initial deviation of the last matrix of a residual branch."""
    return model.init_std / math.sqrt(2 * model.num_layers) if model.scaled_init else model.init_std


class Attention(nn.Module):
    def __init__(
        self, model: Architecture, tensor: Group, kernels: Kernels, recompute: bool, causal: bool, cross: bool = False
    ) -> None:
        super().__init__()
        self.kernels = kernels
        self.model, self.tensor, self.recompute, self.causal, self.cross = model, tensor, recompute, causal, cross
        self.scale = model.attention_scale
        hidden, width = model.hidden_size, model.num_heads * model.head_size
        kv_width = model.num_kv_heads * model.head_size
        # Three matrices, not one: layer-wise optimizers take a norm of each.
        self.query = Linear(hidden, width, tensor, std=model.init_std, bias=model.bias, split="out")
        self.key = Linear(hidden, kv_width, tensor, std=model.init_std, bias=model.bias, split="out")
        self.value = Linear(hidden, kv_width, tensor, std=model.init_std, bias=model.bias, split="out")
        self.output = Linear(width, hidden, tensor, std=output_std(model), bias=model.bias, split="in")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Attend from the wanted rows of `x` to all of it, or to all of the memory."""
        model, x = self.model, copy_to_tp(x, self.tensor)
        source, keys = (context.memory, context.memory_rows) if self.cross else (x, context.rows)
        assert source is not None and keys is not None
        joined = not self.cross and context.wanted is None
        if joined:
            q, k, v = project(x, [self.query, self.key, self.value], model.head_size)
        else:
            wanted = x if context.wanted is None else x.index_select(0, context.wanted)
            (q,) = project(wanted, [self.query], model.head_size)
            k, v = project(source, [self.key, self.value], model.head_size)
        if model.rotary_base is not None and not self.cross:
            q, k = rotate(q, context.outputs.positions, model.rotary_base), rotate(k, keys.positions, model.rotary_base)
        pattern = Pattern(
            queries=context.outputs,
            keys=keys,
            scale=self.scale,
            causal=self.causal,
            cross=self.cross,
            joined=joined,
            rate=0.0 if context.outputs.noise is None else model.attention_dropout,
            first_head=self.tensor.rank * q.shape[1],
            recompute=self.recompute,
        )
        return self.output(attend(q, k, v, None if self.cross else context.bias, pattern, self.kernels).flatten(1))
