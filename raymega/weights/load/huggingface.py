"""Hugging Face folders, and NVIDIA's BERT files, whose names are nearly the same."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from raymega.config.schema import Network
from raymega.errors import CheckpointError
from raymega.storage.paths import StoragePath
from raymega.weights.load.files import read_tensors
from raymega.weights.load.hf_config import settings_of
from raymega.weights.names import GPT2_TRANSPOSED, MODEL_TYPES, Names, names_of, pattern_of, to_ours
from raymega.weights.source import (
    OUTPUT,
    WORDS,
    SourceModel,
    Weight,
    count_blocks,
    matrix_shape,
    read_json,
    split_settings,
    tokenizer_in,
    unfuse_qkv,
)

CONFIGS = ("config.json", "bert_config.json")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_FAMILIES: dict[str, Network] = {"gpt2": "decoder", "llama": "decoder", "t5": "encoder-decoder"}
_BUFFERS = re.compile(
    r".*\.(position_ids|token_type_ids|inv_freq|attn\.(masked_)?bias)"
    r"|decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"  # in old files; never read
)
_SPELLINGS = {
    r"^module\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"\.dense_act\.": ".dense.",
    r"^(en|de)coder\.embed_tokens\.": "shared.",
    r"^cls\.predictions\.decoder\.bias$": "cls.predictions.bias",
}
_BERT_HEAD_SIZE = 64


def weight_files(folder: StoragePath) -> list[StoragePath]:
    """Return the files that the folder's weights should be in, or none."""
    name = next((name for name in _WEIGHTS if (folder / name).stat()), None)
    if name is None or not name.endswith(".json"):
        return [folder / name] if name else []
    shards = read_json(folder / name).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(each, str) and "/" not in each for each in shards.values()):
        raise CheckpointError(f"{folder / name} has no weight_map of files beside it; fetch it again")
    return [folder / shard for shard in sorted(set(shards.values()))]


def open_files(location: str, folder: StoragePath, files: list[StoragePath]) -> SourceModel:
    """Open weights that a config in `folder` describes. Without one they are taken for NVIDIA's BERT."""
    tensors = {name: tensor for file in files for name, tensor in read_tensors(file).items()}
    described = next((folder / name for name in CONFIGS if (folder / name).stat()), None)
    config = read_json(described) if described else {}
    model_type = config.setdefault("model_type", "bert")
    if model_type not in MODEL_TYPES:
        raise CheckpointError(f"{location} is a {model_type} model; model.init_from reads {', '.join(MODEL_TYPES)}")
    settings = settings_of(config, described)
    weights, unknown = _rename(tensors, names_of(model_type, settings["activation"].endswith("glu")))
    if model_type == "gpt2":
        weights = _from_conv1d(weights)
    matrix_shape(weights, WORDS, location)
    if not described:
        settings |= _measure_bert(weights, location)
    settings["tied_head"] = _is_tied(weights, settings)
    if settings["tied_head"]:
        weights.pop(OUTPUT, None)
    fixed, defaults = split_settings(settings, () if described else ("num_heads", "activation", "norm_eps"))
    family = _FAMILIES.get(model_type, "encoder")
    source = SourceModel(location, family, weights, fixed, defaults, tokenizer_in(folder), unknown=unknown)
    if not described:
        del fixed["head_size"], fixed["num_kv_heads"]  # they follow from num_heads
        note = f"No {CONFIGS[1]} lies beside it, so unless model.num_heads is set, heads are {_BERT_HEAD_SIZE} wide."
        source = replace(source, notes=(note,))
    return replace(source, head_follows_mlp=True, keeps_padding=not any(".dense_act." in name for name in tensors))


def _rename(tensors: dict[str, Weight], names: Names) -> tuple[dict[str, Weight], tuple[str, ...]]:
    weights = {}
    unknown = []
    base = names["embeddings.words"].partition(".")[0]  # a model saved without a head lacks this prefix
    for stored, tensor in tensors.items():
        name = stored
        for pattern, usual in _SPELLINGS.items():
            name = re.sub(pattern, usual, name)
        if ours := to_ours(name, names) or to_ours(f"{base}.{name}", names):
            # An untied BERT has two output biases, and computes with its decoder's.
            if ours not in weights or stored == "cls.predictions.decoder.bias":
                weights[ours] = tensor
        elif not _BUFFERS.fullmatch(name):
            unknown.append(stored)
    return weights, tuple(unknown)


def _from_conv1d(weights: dict[str, Weight]) -> dict[str, Weight]:
    def third(fused: Weight, index: int) -> Weight:
        return Weight((fused.shape[0] // 3, *fused.shape[1:]), lambda: np.split(fused.read(), 3)[index])

    transposed = {name: weight.transposed() for name, weight in weights.items() if pattern_of(name) in GPT2_TRANSPOSED}
    return unfuse_qkv(weights | transposed, third)


def _measure_bert(weights: dict[str, Weight], location: str) -> dict[str, Any]:
    ffn_size, hidden = matrix_shape(weights, "blocks.0.mlp.up.weight", location)
    heads = max(1, hidden // _BERT_HEAD_SIZE)
    return {"num_layers": count_blocks(weights), "hidden_size": hidden, "ffn_size": ffn_size, "num_heads": heads}


def _is_tied(weights: dict[str, Weight], settings: dict[str, Any]) -> bool:
    """As in transformers, a stored output matrix that differs from the embeddings wins over the config."""
    if OUTPUT not in weights:
        return bool(settings["tied_head"]) or settings["style"] == "t5"
    return bool(settings["tied_head"]) and np.array_equal(weights[OUTPUT].read(), weights[WORDS].read())
