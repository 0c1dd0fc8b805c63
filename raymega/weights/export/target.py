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


def choose_target(task: TaskConfig, arch: Architecture) -> Target:
    if task.kind == "custom":
        raise CheckpointError("transformers has no class for a head of your own; use raymega.toolkit.read_weights")
    reasons = []
    for model_type in _CANDIDATES.get(task.kind, ("t5",)):
        target = Target(model_type, _CLASSES[model_type] + _head_suffix(task))
        obstacles = _obstacles(model_type, task, arch)
        if not obstacles:
            return target
        reasons.append(f"{target.class_name} cannot express {', '.join(obstacles)}")
    raise CheckpointError(f"transformers has no exact equivalent of this model: {'; '.join(reasons)}")


def _head_suffix(task: TaskConfig) -> str:
    if isinstance(task, BertTask):
        return "ForMaskedLM" if task.sentence_task == "none" else "ForPreTraining"
    return "ForQuestionAnswering" if task.kind == "squad" else ""


def _obstacles(model_type: str, task: TaskConfig, arch: Architecture) -> list[str]:
    keys = [key for key, values in _NEEDS[model_type].items() if getattr(arch, key) not in values]
    found = [f"model.{key}={str(getattr(arch, key)).lower()}" for key in keys]
    if isinstance(task, BertTask) and arch.activation == "relu":
        found.append("model.activation=relu beside the GELU of the masked-token head")
    if model_type not in ("llama", "t5") and arch.num_heads * arch.head_size != arch.hidden_size:
        found.append("heads whose widths do not add up to model.hidden_size")
    if model_type == "llama" and arch.hidden_size % arch.num_heads:
        found.append("a model.num_heads that does not divide model.hidden_size")
    return found


def config_of(target: Target, arch: Architecture, seq_len: int) -> dict[str, Any]:
    """Return config.json, but for the ids of special tokens. transformers 4 and 5 read it alike."""
    common = {"architectures": [target.class_name], "model_type": target.model_type}
    common_shape = {"vocab_size": arch.vocab_size, "tie_word_embeddings": arch.tied_head}
    writer = {"gpt2": _gpt2, "llama": _llama, "t5": _t5}.get(target.model_type, _bert)
    return {**common, **common_shape, **writer(arch, arch.max_positions or seq_len)}


def _usual(arch: Architecture, positions: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": arch.num_layers,
        "hidden_size": arch.hidden_size,
        "num_attention_heads": arch.num_heads,
        "intermediate_size": arch.ffn_size,
        "hidden_act": _FUNCTIONS[arch.activation],
        "max_position_embeddings": positions,
        "initializer_range": arch.init_std,
    }


def _bert(arch: Architecture, positions: int) -> dict[str, Any]:
    return _usual(arch, positions) | {
        "type_vocab_size": arch.num_token_types,
        "layer_norm_eps": arch.norm_eps,
        "hidden_dropout_prob": arch.dropout,
        "attention_probs_dropout_prob": arch.attention_dropout,
    }


def _llama(arch: Architecture, positions: int) -> dict[str, Any]:
    return _usual(arch, positions) | {
        "num_key_value_heads": arch.num_kv_heads,
        "head_dim": arch.head_size,
        "rms_norm_eps": arch.norm_eps,
        "rope_theta": arch.rotary_base,
        "attention_bias": arch.bias,
        "mlp_bias": arch.bias,
        "attention_dropout": arch.attention_dropout,
    }


def _gpt2(arch: Architecture, positions: int) -> dict[str, Any]:
    return {
        "n_layer": arch.num_layers,
        "n_embd": arch.hidden_size,
        "n_head": arch.num_heads,
        "n_inner": arch.ffn_size,
        "n_positions": positions,
        "activation_function": _FUNCTIONS[arch.activation],
        "layer_norm_epsilon": arch.norm_eps,
        "embd_pdrop": arch.dropout,
        "resid_pdrop": arch.dropout,
        "attn_pdrop": arch.attention_dropout,
        "initializer_range": arch.init_std,
    }


def _t5(arch: Architecture, positions: int) -> dict[str, Any]:
    function = "gelu" if arch.activation == "geglu" else _FUNCTIONS[arch.activation]  # gated-gelu is the tanh form
    return {
        "is_encoder_decoder": True,
        "num_layers": arch.num_layers,
        "num_decoder_layers": arch.num_decoder_layers,
        "d_model": arch.hidden_size,
        "num_heads": arch.num_heads,
        "d_kv": arch.head_size,
        "d_ff": arch.ffn_size,
        "feed_forward_proj": f"gated-{function}" if arch.gated else function,
        "layer_norm_epsilon": arch.norm_eps,
        "relative_attention_num_buckets": arch.relative_buckets,
        "relative_attention_max_distance": arch.relative_max_distance,
        "dropout_rate": arch.dropout,
    }
