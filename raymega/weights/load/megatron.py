"""Megatron-LM's legacy checkpoints of BERT and GPT: one pickle for each tensor rank."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from raymega.errors import CheckpointError
from raymega.storage.paths import StoragePath
from raymega.storage.text import decode_text
from raymega.weights.load.files import Inert, flatten, read_pickle
from raymega.weights.names import pattern_of, to_ours
from raymega.weights.source import (
    WORDS,
    Array,
    SourceModel,
    Weight,
    count_blocks,
    matrix_shape,
    split_settings,
    tokenizer_in,
    unfuse_qkv,
)

TRACKER = "latest_checkpointed_iteration.txt"
FILE = "model_optim_rng.pt"
_NAMES = {
    "embeddings.words": "embedding.word_embeddings",
    "embeddings.positions": "embedding.position_embeddings",
    "embeddings.types": "embedding.tokentype_embeddings",
    "blocks.#.attention_norm": "encoder.layers.#.input_norm",
    "blocks.#.attention.qkv": "encoder.layers.#.self_attention.query_key_value",
    "blocks.#.attention.output": "encoder.layers.#.self_attention.dense",
    "blocks.#.mlp_norm": "encoder.layers.#.post_attention_norm",
    "blocks.#.mlp.up": "encoder.layers.#.mlp.dense_h_to_4h",
    "blocks.#.mlp.down": "encoder.layers.#.mlp.dense_4h_to_h",
    "norm": "encoder.final_norm",
    "head.words": "output_layer",
    "head.pooler": "pooler.dense",
    "head.dense": "lm_head.dense",
    "head.norm": "lm_head.norm",
    "head.bias": "lm_head.bias",
    "head.sentence": "binary_head",
}
_SPELLINGS = {
    r"^language_model\.": "",
    r"^transformer\.": "encoder.",
    r"\.attention\.": ".self_attention.",
    "layernorm": "norm",
}
# The dimension along which Megatron's tensor ranks divide each tensor. They repeat the others.
_SPLIT_DIMS = {
    "embeddings.words.weight": 0,
    "blocks.#.attention.qkv.weight": 0,
    "blocks.#.attention.qkv.bias": 0,
    "blocks.#.attention.output.weight": 1,
    "blocks.#.mlp.up.weight": 0,
    "blocks.#.mlp.up.bias": 0,
    "blocks.#.mlp.down.weight": 1,
    "head.words.weight": 0,
    "head.bias": 0,
}
# Arguments that change the arithmetic, and the only value of each that is read.
_REQUIRED = {
    "apply_residual_connection_post_layernorm": False,
    "apply_layernorm_1p": False,
    "group_query_attention": False,
    "normalization": "LayerNorm",
    "position_embedding_type": "learned_absolute",
    "use_rotary_position_embeddings": False,
    "squared_relu": False,
    "swiglu": False,
}
_SETTINGS = {
    "num_attention_heads": "num_heads",
    "layernorm_epsilon": "norm_eps",
    "norm_epsilon": "norm_eps",
    "hidden_dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "init_method_std": "init_std",
}
_OTHER_ARGS = (
    "openai_gelu",
    "bias_gelu_fusion",
    "tensor_model_parallel_size",
    "model_parallel_size",
    "make_vocab_size_divisible_by",
    "vocab_extra_ids",
)
_HEAD_SIZE = 64
_GELU_NOTE = "Megatron's masked-token head uses the exact GELU; here it uses the tanh form, as the blocks do."


def find_iteration(start: StoragePath) -> StoragePath | None:
    """Return the folder of `mp_rank_*` folders that `start` is, points to or lies in."""
    if (start / TRACKER).stat():
        text = decode_text((start / TRACKER).read(), str(start / TRACKER)).strip()
        if text != "release" and not text.isdecimal():
            raise CheckpointError(f"{start / TRACKER} must hold an iteration or `release`; or name an iter_* folder")
        return start / (text if text == "release" else f"iter_{int(text):07d}")
    folder = start.parent if start.name == FILE else start
    if folder.name.startswith("mp_rank_"):
        return folder.parent
    return start if any(entry.name.startswith("mp_rank_") for entry in start.entries()) else None


def open_megatron(folder: StoragePath) -> SourceModel:
    ranks = [read_pickle(file) for file in _rank_files(folder)]
    args = _read_args(ranks[0].get("args"), len(ranks), folder)
    parts = [_rename(rank, folder) for rank in ranks]
    if any(_shapes(part) != _shapes(parts[0]) for part in parts):
        raise CheckpointError(f"the mp_rank_* folders in {folder} hold different tensors; are they from one run?")
    unknown = tuple(name[1:] for name in parts[0] if name.startswith("?"))
    weights = {name: _join(name, [part[name] for part in parts]) for name in parts[0] if not name.startswith("?")}
    settings = _settings(weights, args, folder)
    version = ranks[0].get("checkpoint_version", 0)
    if version not in (0, 1, 2, 3) or (version >= 2 and "num_attention_heads" not in args):
        raise CheckpointError(f"{folder} has checkpoint_version {version}; raymega reads 0, 1, and with args, 2 and 3")
    outer = {0: len(ranks), 1: -1}.get(version, settings["num_heads"])
    weights = unfuse_qkv(weights, lambda fused, index: _unfuse(fused, outer, index))
    fixed, defaults = split_settings(settings, () if args else ("num_heads", "activation", "norm_eps"))
    # The tokenizer adds [BOS] and [EOS] before the vocabulary is rounded up.
    padding = args.get("make_vocab_size_divisible_by", 128) * len(ranks) + args.get("vocab_extra_ids", 0) + 2
    source = SourceModel(str(folder), "decoder", weights, fixed, defaults, tokenizer_in(folder.parent))
    notes = () if args else (f"It stores no args, so unless model.num_heads is set, heads are {_HEAD_SIZE} wide.",)
    source = replace(source, padding=padding, keeps_padding=False, unknown=unknown, notes=notes)
    return _as_bert(source) if settings["style"] == "megatron-bert" else source


def _rank_files(folder: StoragePath) -> list[StoragePath]:
    names = [entry.name for entry in folder.entries() if entry.name.startswith("mp_rank_")]
    if any(re.fullmatch(r"mp_rank_\d+_\d+", name) for name in names):
        raise CheckpointError(f"{folder} is split into pipeline stages; merge them with Megatron's converter first")
    files = [folder / f"mp_rank_{rank:02d}" / FILE for rank in range(max(1, len(names)))]
    if missing := [file for file in files if not file.stat()]:
        raise CheckpointError(f"{missing[0]} is missing; copy the whole checkpoint")
    return files


def _read_args(namespace: Any, num_ranks: int, folder: StoragePath) -> dict[str, Any]:
    stored = namespace.state if isinstance(namespace, Inert) and isinstance(namespace.state, dict) else {}
    allowed = (*_REQUIRED, *_SETTINGS, *_OTHER_ARGS)
    args = {key: stored[key] for key in allowed if isinstance(stored.get(key), bool | int | float | str)}
    for key, value in _REQUIRED.items():
        if args.get(key, value) != value:
            raise CheckpointError(f"{folder} was trained with {key}={args[key]}; convert it to Hugging Face's format")
    size = args.get("tensor_model_parallel_size", args.get("model_parallel_size", num_ranks))
    if size != num_ranks:
        raise CheckpointError(f"{folder} has {num_ranks} of its {size} mp_rank_* folders; copy the whole checkpoint")
    return args


def _rename(rank: dict[Any, Any], folder: StoragePath) -> dict[str, Weight]:
    """A tensor with no name here keeps its own, after a question mark."""
    if not isinstance(rank.get("model"), dict):
        raise CheckpointError(f"a {FILE} in {folder} has no `model`; it is not a legacy Megatron checkpoint")
    weights = {}
    for stored, tensor in flatten(rank["model"]).items():
        name = stored
        for pattern, usual in _SPELLINGS.items():
            name = re.sub(pattern, usual, name)
        if not name.endswith("_extra_state"):
            weights[to_ours(name, _NAMES) or f"?{stored}"] = tensor
    return weights


def _shapes(weights: dict[str, Weight]) -> dict[str, tuple[int, ...]]:
    return {name: weight.shape for name, weight in weights.items()}


def _join(name: str, parts: list[Weight]) -> Weight:
    axis = _SPLIT_DIMS.get(pattern_of(name))
    if axis is None:
        return parts[0]
    shape = tuple(size * len(parts) if dim == axis else size for dim, size in enumerate(parts[0].shape))
    return Weight(shape, lambda: np.concatenate([part.read() for part in parts], axis))


def _unfuse(fused: Weight, outer: int, index: int) -> Weight:
    """Query, key and value take turns within each rank (version 0), each channel (1; `outer` is -1) or each head."""
    shape = (fused.shape[0] // 3, *fused.shape[1:])

    def read() -> Array:
        return fused.read().reshape(shape[0] if outer < 0 else outer, 3, -1)[:, index].reshape(shape)

    return Weight(shape, read)


def _settings(weights: dict[str, Weight], args: dict[str, Any], folder: StoragePath) -> dict[str, Any]:
    matrix_shape(weights, WORDS, folder)
    ffn_size, hidden = matrix_shape(weights, "blocks.0.mlp.up.weight", folder)
    is_bert = any(name in weights for name in ("head.bias", "head.pooler.weight", "embeddings.types.weight"))
    settings: dict[str, Any] = {
        "style": "megatron-bert" if is_bert else "gpt2",
        "num_layers": count_blocks(weights),
        "hidden_size": hidden,
        "num_heads": max(1, hidden // _HEAD_SIZE),
        "ffn_size": ffn_size,
        "activation": "gelu_tanh" if args.get("openai_gelu") or args.get("bias_gelu_fusion") else "gelu",
        "bias": "blocks.0.mlp.up.bias" in weights,
        "tied_head": "head.words.weight" not in weights,
    } | {ours: args[theirs] for theirs, ours in _SETTINGS.items() if theirs in args}
    width = matrix_shape(weights, "blocks.0.attention.output.weight", folder)[1]
    return settings | ({"head_size": width // settings["num_heads"]} if args else {})


def _as_bert(source: SourceModel) -> SourceModel:
    # Without the sentence task Megatron has no type embeddings, which is the same as adding zeros.
    shape = (2, source.fixed["hidden_size"])
    weights = {"embeddings.types.weight": Weight(shape, lambda: np.zeros(shape, np.float32))} | source.weights
    notes = (_GELU_NOTE,) if source.fixed.get("activation") == "gelu_tanh" else ()
    return replace(source, family="encoder", weights=weights, notes=source.notes + notes)
