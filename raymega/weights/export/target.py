"""Choosing the transformers class that computes exactly what a model does, and writing its config."""

from dataclasses import dataclass
from typing import Any

from raymega.config.architecture import Architecture
from raymega.config.schema import BertTask, TaskConfig
from raymega.errors import CheckpointError

_PLAIN = ("gelu", "gelu_tanh", "relu")
_GATED = ("swiglu", "geglu", "reglu")
_FUNCTIONS = {"gelu": "gelu", "gelu_tanh": "gelu_new", "relu": "relu"}
_FUNCTIONS |= {"swiglu": "silu", "geglu": "gelu_new", "reglu": "relu"}
_CLASSES = {"bert": "Bert", "megatron-bert": "MegatronBert"}
_CLASSES |= {"gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM", "t5": "T5ForConditionalGeneration"}

_PRE = {"norm_placement": ("pre",), "embedding_norm": (False,), "embedding_residual": (True,)}
_CLASSIC = _PRE | {"norm": ("layernorm",), "positions": ("learned",), "activation": _PLAIN}
# What each model type has no setting for, and what no change of weights can make up for.
_NEEDS: dict[str, dict[str, tuple[Any, ...]]] = {
    "bert": {**_CLASSIC, "norm_placement": ("post",), "embedding_norm": (True,)},
    "megatron-bert": {**_CLASSIC},
    "gpt2": {**_CLASSIC},
    "llama": {**_PRE, "norm": ("rmsnorm",), "positions": ("rotary",), "activation": _GATED},
    "t5": {**_PRE, "norm": ("rmsnorm",), "positions": ("relative",), "bias": (False,)},
}
_CANDIDATES = {"gpt": ("gpt2", "llama"), "bert": ("bert", "megatron-bert"), "squad": ("bert", "megatron-bert")}


@dataclass(frozen=True)
class Target:
    model_type: str
    class_name: str

    @property
    def is_bert(self) -> bool:
        return self.model_type.endswith("bert")


def choose_target(task: TaskConfig, model: Architecture) -> Target:
    if task.kind == "custom":
        raise CheckpointError("transformers has no class for a head of your own; use raymega.toolkit.read_weights")
    reasons = []
    for model_type in _CANDIDATES.get(task.kind, ("t5",)):
        target = Target(model_type, _CLASSES[model_type] + _head_suffix(task))
        if not (obstacles := _obstacles(model_type, task, model)):
            return target
        reasons.append(f"{target.class_name} cannot express {', '.join(obstacles)}")
    raise CheckpointError(f"transformers has no exact equivalent of this model: {'; '.join(reasons)}")


def _head_suffix(task: TaskConfig) -> str:
    if isinstance(task, BertTask):
        return "ForMaskedLM" if task.sentence_task == "none" else "ForPreTraining"
    return "ForQuestionAnswering" if task.kind == "squad" else ""


def _obstacles(model_type: str, task: TaskConfig, model: Architecture) -> list[str]:
    keys = [key for key, values in _NEEDS[model_type].items() if getattr(model, key) not in values]
    found = [f"model.{key}={str(getattr(model, key)).lower()}" for key in keys]
    if isinstance(task, BertTask) and model.activation == "relu":
        found.append("model.activation=relu beside the GELU of the masked-token head")
    if model_type not in ("llama", "t5") and model.num_heads * model.head_size != model.hidden_size:
        found.append("heads whose widths do not add up to model.hidden_size")
    if model_type == "llama" and model.hidden_size % model.num_heads:
        found.append("a model.num_heads that does not divide model.hidden_size")
    return found


def config_of(target: Target, model: Architecture, seq_len: int) -> dict[str, Any]:
    """Return config.json, but for the ids of special tokens. transformers 4 and 5 read it alike."""
    common = {"architectures": [target.class_name], "model_type": target.model_type}
    common_shape = {"vocab_size": model.vocab_size, "tie_word_embeddings": model.tied_head}
    writer = {"gpt2": _gpt2, "llama": _llama, "t5": _t5}.get(target.model_type, _bert)
    return {**common, **common_shape, **writer(model, model.max_positions or seq_len)}


def _usual(model: Architecture, positions: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.num_heads,
        "intermediate_size": model.ffn_size,
        "hidden_act": _FUNCTIONS[model.activation],
        "max_position_embeddings": positions,
        "initializer_range": model.init_std,
    }


def _bert(model: Architecture, positions: int) -> dict[str, Any]:
    return _usual(model, positions) | {
        "type_vocab_size": model.num_token_types,
        "layer_norm_eps": model.norm_eps,
        "hidden_dropout_prob": model.dropout,
        "attention_probs_dropout_prob": model.attention_dropout,
    }


def _llama(model: Architecture, positions: int) -> dict[str, Any]:
    return _usual(model, positions) | {
        "num_key_value_heads": model.num_kv_heads,
        "head_dim": model.head_size,
        "rms_norm_eps": model.norm_eps,
        "rope_theta": model.rotary_base,
        "attention_bias": model.bias,
        "mlp_bias": model.bias,
        "attention_dropout": model.attention_dropout,
    }


def _gpt2(model: Architecture, positions: int) -> dict[str, Any]:
    return {
        "n_layer": model.num_layers,
        "n_embd": model.hidden_size,
        "n_head": model.num_heads,
        "n_inner": model.ffn_size,
        "n_positions": positions,
        "activation_function": _FUNCTIONS[model.activation],
        "layer_norm_epsilon": model.norm_eps,
        "embd_pdrop": model.dropout,
        "resid_pdrop": model.dropout,
        "attn_pdrop": model.attention_dropout,
        "initializer_range": model.init_std,
    }


def _t5(model: Architecture, positions: int) -> dict[str, Any]:
    function = "gelu" if model.activation == "geglu" else _FUNCTIONS[model.activation]  # gated-gelu is the tanh form
    return {
        "is_encoder_decoder": True,
        "num_layers": model.num_layers,
        "num_decoder_layers": model.num_decoder_layers,
        "d_model": model.hidden_size,
        "num_heads": model.num_heads,
        "d_kv": model.head_size,
        "d_ff": model.ffn_size,
        "feed_forward_proj": "gated-" * model.gated + function,
        "layer_norm_epsilon": model.norm_eps,
        "relative_attention_num_buckets": model.relative_buckets,
        "relative_attention_max_distance": model.relative_max_distance,
        "dropout_rate": model.dropout,
    }
