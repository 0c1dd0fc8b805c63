"""What a transformer block is made of. This is the only place that turns settings into a block's structure."""

import math
from dataclasses import dataclass
from functools import cached_property

from raymega.config.architecture import Architecture
from raymega.config.schema import Activation
from raymega.model.spec.layers import LinearSpec, NormSpec, Spec


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionSpec(Spec):
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float  # of the scores
    dropout: float
    causal: bool
    window: int | None  # a query sees only the keys that are fewer than this many places away
    cross: bool  # the keys and values come from the encoder's output
    rotary_base: float | None
    relative_bias: bool  # its stack's table is added to the scores
    # Three matrices, not one, because layer-wise optimizers take a norm of each.
    query: LinearSpec
    key: LinearSpec
    value: LinearSpec
    output: LinearSpec
    query_norm: NormSpec | None
    key_norm: NormSpec | None

    @classmethod
    def of(cls, arch: Architecture, *, causal: bool, cross: bool = False) -> "AttentionSpec":
        width = arch.num_heads * arch.head_size
        kv_width = arch.num_kv_heads * arch.head_size
        return cls(
            num_heads=arch.num_heads,
            num_kv_heads=arch.num_kv_heads,
            head_size=arch.head_size,
            scale=arch.attention_scale,
            dropout=arch.attention_dropout,
            causal=causal,
            window=None,
            cross=cross,
            rotary_base=None if cross else arch.rotary_base,
            relative_bias=arch.positions == "relative" and not cross,
            query=_first_linear(arch, width),
            key=_first_linear(arch, kv_width),
            value=_first_linear(arch, kv_width),
            output=_last_linear(arch, width),
            query_norm=_head_norm(arch, arch.num_heads) if arch.qk_norm else None,
            key_norm=_head_norm(arch, arch.num_kv_heads) if arch.qk_norm else None,
        )

    @property
    def can_skip_queries(self) -> bool:
        """Whether some queries can be computed alone, which needs that no mask or bias depends on their places."""
        return not self.causal and self.window is None and not self.relative_bias

    def flops(self, queries: float, keys: float, pairs: float) -> float:
        """Return the forward FLOPs for so many queries, keys, and pairs of them that are not masked."""
        projections = queries * (self.query.flops + self.output.flops) + keys * (self.key.flops + self.value.flops)
        return projections + pairs * 4 * self.num_heads * self.head_size


@dataclass(frozen=True, eq=False, kw_only=True)
class MlpSpec(Spec):
    activation: Activation
    gate: LinearSpec | None
    up: LinearSpec
    down: LinearSpec
    aux_losses: tuple[str, ...] = ()  # the names of those that its module returns

    @classmethod
    def of(cls, arch: Architecture) -> "MlpSpec":
        return cls(
            activation=arch.activation,
            gate=_first_linear(arch, arch.ffn_size) if arch.gated else None,
            up=_first_linear(arch, arch.ffn_size),
            down=_last_linear(arch, arch.ffn_size),
        )

    @cached_property
    def flops(self) -> int:
        """Of the forward pass, for one token."""
        return sum(linear.flops for linear in self.find(LinearSpec).values())


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockSpec(Spec):
    pre_norm: bool
    dropout: float
    attention_norm: NormSpec | None  # with none, the attention's output starts the residual stream afresh
    attention: AttentionSpec
    cross_norm: NormSpec | None
    cross_attention: AttentionSpec | None
    mlp_norm: NormSpec
    mlp: MlpSpec

    @classmethod
    def of(cls, arch: Architecture, layer: int, *, cross_attends: bool = False) -> "BlockSpec":
        """Describe block number `layer` of its stack. Only the decoder of an encoder-decoder `cross_attends`."""
        norm = NormSpec.of_residual_stream(arch)
        starts_stream = layer == 0 and not cross_attends and not arch.embedding_residual
        return cls(
            pre_norm=arch.norm_placement == "pre",
            dropout=arch.dropout,
            attention_norm=None if starts_stream else norm,
            attention=AttentionSpec.of(arch, causal=arch.causal or cross_attends),
            cross_norm=norm if cross_attends else None,
            cross_attention=AttentionSpec.of(arch, causal=False, cross=True) if cross_attends else None,
            mlp_norm=norm,
            mlp=MlpSpec.of(arch),
        )


def _head_norm(arch: Architecture, num_heads: int) -> NormSpec:
    return NormSpec.of(arch, arch.head_size, "tensor_parallel", repeats=num_heads)


def _first_linear(arch: Architecture, out_size: int) -> LinearSpec:
    """Describe a layer that reads the residual stream."""
    return LinearSpec.of(arch.hidden_size, out_size, "column", std=arch.init_std, bias=arch.bias)


def _last_linear(arch: Architecture, in_size: int) -> LinearSpec:
    """Describe a layer whose output is added to the residual stream."""
    std = arch.init_std / math.sqrt(2 * arch.num_layers) if arch.scaled_init else arch.init_std
    return LinearSpec.of(in_size, arch.hidden_size, "row", std=std, bias=arch.bias)
