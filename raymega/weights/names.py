"""Each parameter's name here and in transformers. One table serves loading and exporting."""

import re
from collections.abc import Iterable, Mapping

Names = Mapping[str, str]  # the start of our name to the start of theirs; `#` is a layer's number


def _under(ours: str, theirs: str, names: Names) -> dict[str, str]:
    return {f"{ours}.{own}": f"{theirs}.{other}" for own, other in names.items()}


def _bert(norms: Names) -> dict[str, str]:
    block = {f"attention.{part}": f"attention.self.{part}" for part in ("query", "key", "value")}
    block |= {"attention.output": "attention.output.dense", "mlp.up": "intermediate.dense", "mlp.down": "output.dense"}
    return _under("blocks.#", "bert.encoder.layer.#", {**block, **norms}) | {
        "embeddings.words": "bert.embeddings.word_embeddings",
        "embeddings.positions": "bert.embeddings.position_embeddings",
        "embeddings.types": "bert.embeddings.token_type_embeddings",
        "head.dense": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
        "head.words.weight": "cls.predictions.decoder.weight",
        "head.bias": "cls.predictions.bias",
        "head.pooler": "bert.pooler.dense",
        "head.sentence": "cls.seq_relationship",
        "head.span": "qa_outputs",
    }


def _t5_stack(prefix: str, stack: str, attentions: Mapping[str, str]) -> dict[str, str]:
    block = {}
    for number, (ours, theirs) in enumerate(attentions.items()):
        block[f"{ours.removesuffix('_attention')}_norm"] = f"layer.{number}.layer_norm"
        block |= _under(ours, f"layer.{number}.{theirs}", {part: part[0] for part in _PROJECTIONS})
    last = f"layer.{len(attentions)}"
    block["mlp_norm"] = f"{last}.layer_norm"
    block |= _under("mlp", f"{last}.DenseReluDense", {"gate": "wi_0", "up": "wi_1", "down": "wo"})
    return _under(f"{prefix}blocks.#", f"{stack}.block.#", block) | {
        f"{prefix}norm": f"{stack}.final_layer_norm",
        f"{prefix}relative_bias": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
    }


_PROJECTIONS = ("query", "key", "value", "output")
_GPT2_BLOCK = {"attention_norm": "ln_1", "attention.qkv": "attn.c_attn", "attention.output": "attn.c_proj"}
_GPT2_BLOCK |= {"mlp_norm": "ln_2", "mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"}
_LLAMA_BLOCK = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_LLAMA_BLOCK |= {f"attention.{part}": f"self_attn.{part[0]}_proj" for part in _PROJECTIONS}
_LLAMA_BLOCK |= {f"mlp.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}

_NAMES: dict[str, dict[str, str]] = {
    "bert": _bert({"attention_norm": "attention.output.LayerNorm", "mlp_norm": "output.LayerNorm"})
    | {"embeddings.norm": "bert.embeddings.LayerNorm"},
    "megatron-bert": _bert({"attention_norm": "attention.ln", "mlp_norm": "ln"}) | {"norm": "bert.encoder.ln"},
    "gpt2": _under("blocks.#", "transformer.h.#", _GPT2_BLOCK)
    | {"embeddings.words": "transformer.wte", "embeddings.positions": "transformer.wpe"}
    | {"norm": "transformer.ln_f", "head.words": "lm_head"},
    "llama": _under("blocks.#", "model.layers.#", _LLAMA_BLOCK)
    | {"embeddings.words": "model.embed_tokens", "norm": "model.norm", "head.words": "lm_head"},
    "t5": _t5_stack("", "encoder", {"attention": "SelfAttention"})
    | _t5_stack("decoder_", "decoder", {"attention": "SelfAttention", "cross_attention": "EncDecAttention"})
    | {"embeddings.words": "shared", "head.words": "lm_head"},
}
MODEL_TYPES = tuple(_NAMES)
# GPT-2's Conv1D stores these transposed.
GPT2_TRANSPOSED = {f"blocks.#.{layer}.weight" for layer in ("attention.qkv", "attention.output", "mlp.up", "mlp.down")}


def names_of(model_type: str, gated: bool = False) -> Names:
    names = _NAMES[model_type]
    return names if gated else {ours: re.sub(r"wi_1$", "wi", theirs) for ours, theirs in names.items()}


def to_theirs(name: str, names: Names) -> str | None:
    return _translate(name, names.items())


def to_ours(name: str, names: Names) -> str | None:
    return _translate(name, ((theirs, ours) for ours, theirs in names.items()))


def pattern_of(name: str) -> str:
    """Return `name` as the tables spell it, with `#` for the number of its layer."""
    return re.sub(r"\.\d+\.", ".#.", name)


def _translate(name: str, pairs: Iterable[tuple[str, str]]) -> str | None:
    for old, new in pairs:
        if match := re.fullmatch(re.escape(old).replace(r"\#", r"(?P<n>\d+)") + r"(?P<end>\.weight|\.bias|)", name):
            return new.replace("#", match.groupdict().get("n", "")) + match["end"]
    return None
