"""The model's settings with every default filled in."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from raymega.config.decode import encode
from raymega.config.schema import Activation, Config, ModelConfig, Norm, NormPlacement, Positions
from raymega.errors import ConfigError
from raymega.integers import ceil_div, round_up

_COMMON = {
    "num_layers": 4,
    "hidden_size": 256,
    "num_heads": 4,
    "dropout": 0.1,
    "attention_dropout": 0.1,
    "norm": "layernorm",
    "norm_placement": "pre",
    "norm_eps": 1e-5,
    "qk_norm": False,
    "embedding_norm": False,
    "embedding_residual": True,
    "scale_attention": True,
    "scale_logits": False,
    "activation": "gelu_tanh",
    "positions": "learned",
    "bias": True,
    "tied_head": True,
    "init_std": 0.02,
    "scaled_init": True,
}
STYLES: dict[str, dict[str, Any]] = {
    "megatron-bert": _COMMON,
    "gpt2": _COMMON,
    "bert": _COMMON
    | {"norm_placement": "post", "norm_eps": 1e-12, "embedding_norm": True, "activation": "gelu", "scaled_init": False},
    "llama": _COMMON
    | {"norm": "rmsnorm", "activation": "swiglu", "positions": "rotary", "bias": False, "tied_head": False}
    | {"dropout": 0.0, "attention_dropout": 0.0},
}
STYLES["habana-bert"] = STYLES["bert"] | {"norm_placement": "pre", "embedding_residual": False}
STYLES["ul2"] = _COMMON | {"norm": "rmsnorm", "activation": "swiglu", "positions": "relative", "bias": False}
STYLES["t5"] = STYLES["ul2"] | {"norm_eps": 1e-6, "activation": "relu", "scale_attention": False, "scale_logits": True}
_NETWORK_STYLES = {"encoder": "bert", "decoder": "gpt2", "encoder-decoder": "t5"}
_TASK_STYLES = {"bert": "megatron-bert", "ul2": "ul2"}  # where they differ from their network's


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The settings of one model. `ModelConfig` explains each, but the task fixes `causal` and `num_token_types`."""

    num_layers: int
    num_decoder_layers: int | None
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    ffn_size: int
    vocab_size: int
    max_positions: int | None
    dropout: float
    attention_dropout: float
    norm: Norm
    norm_placement: NormPlacement
    norm_eps: float
    qk_norm: bool = False
    embedding_norm: bool
    embedding_residual: bool
    activation: Activation
    positions: Positions
    rotary_base: float | None
    relative_buckets: int | None
    relative_max_distance: int | None
    scale_attention: bool
    scale_logits: bool
    bias: bool
    tied_head: bool
    init_std: float
    scaled_init: bool
    causal: bool
    num_token_types: int

    @property
    def gated(self) -> bool:
        return self.activation.endswith("glu")

    @property
    def attention_scale(self) -> float:
        return self.head_size**-0.5 if self.scale_attention else 1.0

    @classmethod
    def of(cls, config: Config, vocab_size: int) -> "Architecture":
        values = encode(fill_model(config)) | {"vocab_size": vocab_size}
        network = config.task.network
        values |= {"causal": network == "decoder", "num_token_types": 2 if network == "encoder" else 0}
        return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls)})


def fill_model(config: Config) -> ModelConfig:
    """Return `config.model` with the style's values, and those that follow from them, in place of nulls."""
    given = {key: value for key, value in encode(config.model).items() if value is not None}
    style = given.setdefault("style", _TASK_STYLES.get(config.task.kind, _NETWORK_STYLES[config.task.network]))
    values = STYLES[style] | given
    hidden, heads = values["hidden_size"], values["num_heads"]
    if "head_size" not in values and hidden % heads:
        raise ConfigError(
            f"model.num_heads={heads} does not divide model.hidden_size={hidden}; change one, or set model.head_size"
        )
    values.setdefault("head_size", hidden // heads)
    values.setdefault("num_kv_heads", heads)
    gated_width = round_up(ceil_div(8 * hidden, 3), 64)  # about as many parameters as an ungated 4 x hidden
    values.setdefault("ffn_size", gated_width if values["activation"].endswith("glu") else 4 * hidden)
    if config.task.network == "encoder-decoder":
        values.setdefault("num_decoder_layers", values["num_layers"])
    by_positions: dict[str, dict[str, Any]] = {
        "learned": {"max_positions": config.data.seq_len},
        "rotary": {"rotary_base": 1e4},
        "relative": {"relative_buckets": 32, "relative_max_distance": 128},
    }
    return ModelConfig(**by_positions[values["positions"]] | values)
