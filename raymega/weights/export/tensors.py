"""A checkpoint's weights, changed into those with which a transformers class computes the same."""

import re

import numpy as np

from raymega.config.architecture import Architecture
from raymega.errors import CheckpointError
from raymega.weights.export.target import Target
from raymega.weights.names import is_conv1d, names_of, to_theirs
from raymega.weights.source import Array, SourceModel, some

Arrays = dict[str, Array]


def tensors_of(source: SourceModel, model: Architecture, target: Target) -> Arrays:
    arrays = {name: weight.read() for name, weight in source.weights.items()}
    _fold_scalings(arrays, model, target)
    if target.model_type != "llama":
        _repeat_shared_heads(arrays, model)
    if not model.bias and target.model_type not in ("llama", "t5"):
        _add_zero_biases(arrays)
    if target.model_type == "gpt2":
        arrays = _to_conv1d(arrays)
    names = names_of(target.model_type, model.gated)
    if strays := [name for name in arrays if to_theirs(name, names) is None]:
        raise CheckpointError(f"{target.class_name} has no place for {some(strays)}; only built-in tasks are exported")
    theirs = {str(to_theirs(name, names)): np.ascontiguousarray(array) for name, array in arrays.items()}
    if "cls.predictions.decoder.weight" in theirs:  # untying the matrix unties its bias too
        theirs["cls.predictions.decoder.bias"] = theirs["cls.predictions.bias"]
    return theirs


def _fold_scalings(arrays: Arrays, model: Architecture, target: Target) -> None:
    """T5 alone leaves attention scores unscaled, and it scales its output exactly when its head is tied."""
    is_t5 = target.model_type == "t5"
    queries = model.head_size ** (((not is_t5) - model.scale_attention) / 2)
    output = model.hidden_size ** (((is_t5 and model.tied_head) - model.scale_logits) / 2)
    last_norm = f"blocks.{model.num_layers - 1}.mlp_norm." if model.norm_placement == "post" else "norm."
    for name, array in arrays.items():
        if ".query." in name:
            array *= queries
        elif name.startswith("decoder_norm." if is_t5 else last_norm):
            array *= output


def _repeat_shared_heads(arrays: Arrays, model: Architecture) -> None:
    for name in [name for name in arrays if re.search(r"\.(key|value)\.", name)]:
        by_head = arrays[name].reshape(model.num_kv_heads, -1)
        arrays[name] = by_head.repeat(model.num_heads // model.num_kv_heads, 0).reshape(-1, *arrays[name].shape[1:])


def _add_zero_biases(arrays: Arrays) -> None:
    for name in [name for name, array in arrays.items() if name.startswith("blocks.") and array.ndim == 2]:
        arrays[name.removesuffix("weight") + "bias"] = np.zeros(len(arrays[name]), arrays[name].dtype)


def _to_conv1d(arrays: Arrays) -> Arrays:
    for name in [name for name in arrays if ".query." in name]:
        parts = [arrays.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        arrays[name.replace("query", "qkv")] = np.concatenate(parts)
    return {name: array.T if is_conv1d(name) else array for name, array in arrays.items()}
