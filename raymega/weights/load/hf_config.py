"""A Hugging Face config.json as `model` keys. The fallbacks are transformers' own defaults."""

from collections.abc import Callable, Mapping
from typing import Any

from raymega.errors import CheckpointError

Settings = dict[str, Any]

_PLAIN = {"gelu": "gelu", "gelu_python": "gelu", "relu": "relu"}
_PLAIN |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
_GATED = {"silu": "swiglu", "swish": "swiglu", "relu": "reglu", "gelu_new": "geglu", "gelu_pytorch_tanh": "geglu"}
# The only value of each that raymega computes.
_REQUIRED = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "scale_attn_by_inverse_layer_idx": False,
    "layer_norm_large_model": False,
    "quantization_config": None,
    "rope_type": "default",
    "partial_rotary_factor": 1,
}


def settings_of(config: Mapping[str, Any], origin: object) -> Settings:
    """Return the keys in which the model differs from its style, and that style."""
    given = {key: value for key, value in config.items() if value is not None}
    try:
        rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
        given |= {"rope_type": rope.get("type", "default")} | rope
        for key, value in _REQUIRED.items():
            if given.get(key, value) != value:
                raise ValueError(f"{key}={given[key]}")
        settings = _READERS[given["model_type"]](given)
        settings.setdefault("head_size", settings["hidden_size"] // settings["num_heads"])
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise CheckpointError(f"{origin} describes a model that raymega cannot compute exactly: {error}") from None
    return {"num_kv_heads": settings["num_heads"], "tied_head": given.get("tie_word_embeddings", True)} | settings


def _activation(name: str, known: Mapping[str, str]) -> str:
    if name not in known:
        raise ValueError(f"its activation is {name}")
    return known[name]


def _bert(config: Settings) -> Settings:
    large = config["model_type"] == "megatron-bert"
    return {
        "style": config["model_type"],
        "num_layers": config.get("num_hidden_layers", 24 if large else 12),
        "hidden_size": config.get("hidden_size", 1024 if large else 768),
        "num_heads": config.get("num_attention_heads", 16 if large else 12),
        "ffn_size": config.get("intermediate_size", 4096 if large else 3072),
        "norm_eps": config.get("layer_norm_eps", 1e-12),
        "activation": _activation(config.get("hidden_act", "gelu"), _PLAIN),
        "dropout": config.get("hidden_dropout_prob", 0.1),
        "attention_dropout": config.get("attention_probs_dropout_prob", 0.1),
        "init_std": config.get("initializer_range", 0.02),
    }


def _gpt2(config: Settings) -> Settings:
    return {
        "style": "gpt2",
        "num_layers": config.get("n_layer", 12),
        "hidden_size": config.get("n_embd", 768),
        "num_heads": config.get("n_head", 12),
        "ffn_size": config.get("n_inner", 4 * config.get("n_embd", 768)),
        "norm_eps": config.get("layer_norm_epsilon", 1e-5),
        "activation": _activation(config.get("activation_function", "gelu_new"), _PLAIN),
        "scale_attention": config.get("scale_attn_weights", True),
        "dropout": config.get("resid_pdrop", 0.1),
        "attention_dropout": config.get("attn_pdrop", 0.1),
    }


def _llama(config: Settings) -> Settings:
    hidden = config.get("hidden_size", 4096)
    heads = config.get("num_attention_heads", 32)
    if config.get("attention_bias", False) != config.get("mlp_bias", False):
        raise ValueError("attention_bias and mlp_bias differ")
    return {
        "style": "llama",
        "num_layers": config.get("num_hidden_layers", 32),
        "hidden_size": hidden,
        "num_heads": heads,
        "num_kv_heads": config.get("num_key_value_heads", heads),
        "head_size": config.get("head_dim", hidden // heads),
        "ffn_size": config.get("intermediate_size", 11008),
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "activation": _activation(config.get("hidden_act", "silu"), _GATED),
        "rotary_base": config.get("rope_theta", 1e4),
        "bias": config.get("mlp_bias", False),
        "tied_head": config.get("tie_word_embeddings", False),
        "attention_dropout": config.get("attention_dropout", 0.0),
    }


def _t5(config: Settings) -> Settings:
    projection = config.get("feed_forward_proj", "relu")
    function = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    gated = config.get("is_gated_act", projection.startswith("gated-"))
    return {
        "style": "t5",
        "num_layers": config.get("num_layers", 6),
        "num_decoder_layers": config.get("num_decoder_layers", config.get("num_layers", 6)),
        "hidden_size": config.get("d_model", 512),
        "num_heads": config.get("num_heads", 8),
        "head_size": config.get("d_kv", 64),
        "ffn_size": config.get("d_ff", 2048),
        "norm_eps": config.get("layer_norm_epsilon", 1e-6),
        "activation": _activation(config.get("dense_act_fn", function), _GATED if gated else _PLAIN),
        "relative_buckets": config.get("relative_attention_num_buckets", 32),
        "relative_max_distance": config.get("relative_attention_max_distance", 128),
        "scale_logits": config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True)),
        "dropout": config.get("dropout_rate", 0.1),
        "attention_dropout": config.get("dropout_rate", 0.1),
    }


_READERS: dict[str, Callable[[Settings], Settings]] = {
    "bert": _bert,
    "megatron-bert": _bert,
    "gpt2": _gpt2,
    "llama": _llama,
    "t5": _t5,
}
