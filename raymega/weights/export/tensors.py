"""A checkpoint's weights, changed into those with which a transformers class computes the same."""

import numpy as np

from raymega.errors import CheckpointError
from raymega.model.spec.blocks import AttentionSpec
from raymega.model.spec.layers import LinearSpec
from raymega.model.spec.model import ModelSpec
from raymega.weights.export.target import Target
from raymega.weights.names import GPT2_TRANSPOSED, names_of, pattern_of, to_theirs
from raymega.weights.source import QKV, Array, SourceModel, some

Arrays = dict[str, Array]


def tensors_of(source: SourceModel, model: ModelSpec, target: Target) -> Arrays:
    arrays = {name: weight.read() for name, weight in source.weights.items()}
    if arrays.keys() != model.parameters.keys():
        odd = some(arrays.keys() ^ model.parameters.keys())
        raise CheckpointError(f"the run's head differs from its task's in {odd}; only built-in heads are exported")
    _fold_attention_scale(arrays, model, target)
    _fold_output_scale(arrays, model, target)
    if target.model_type != "llama":
        _repeat_shared_heads(arrays, model)
    if target.model_type not in ("llama", "t5"):
        _add_zero_biases(arrays, model)
    if target.model_type == "gpt2":
        arrays = _to_conv1d(arrays, model)
    names = names_of(target.model_type, model.arch.gated)
    if strays := [name for name in arrays if to_theirs(name, names) is None]:
        raise CheckpointError(
            f"transformers has no exact equivalent of this model: {target.class_name} has no place for {some(strays)}"
        )
    theirs = {str(to_theirs(name, names)): np.ascontiguousarray(array) for name, array in arrays.items()}
    if "cls.predictions.decoder.weight" in theirs:  # untying the matrix unties its bias too
        theirs["cls.predictions.decoder.bias"] = theirs["cls.predictions.bias"]
    return theirs


def _fold_attention_scale(arrays: Arrays, model: ModelSpec, target: Target) -> None:
    """T5 alone leaves attention scores unscaled."""
    for path, attention in model.find(AttentionSpec).items():
        their_scale = 1.0 if target.model_type == "t5" else attention.head_size**-0.5
        for name in attention.query.parameters:
            arrays[f"{path}.query.{name}"] *= attention.scale / their_scale


def _fold_output_scale(arrays: Arrays, model: ModelSpec, target: Target) -> None:
    """T5 alone scales its output, exactly when its head is tied. Any difference goes into the last norm."""
    arch = model.arch
    our_scale = arch.hidden_size**-0.5 if arch.scale_logits else 1.0
    their_scale = arch.hidden_size**-0.5 if target.model_type == "t5" and arch.tied_head else 1.0
    last_layer = len(model.blocks) - 1
    if model.decoder_norm is not None:
        path, last_norm = "decoder_norm", model.decoder_norm
    elif model.norm is not None:
        path, last_norm = "norm", model.norm
    else:
        path, last_norm = f"blocks.{last_layer}.mlp_norm", model.blocks[last_layer].mlp_norm
    for name in last_norm.parameters:
        arrays[f"{path}.{name}"] *= our_scale / their_scale


def _repeat_shared_heads(arrays: Arrays, model: ModelSpec) -> None:
    for path, attention in model.find(AttentionSpec).items():
        names = [f"{path}.{projection}.{name}" for projection in ("key", "value") for name in attention.key.parameters]
        for name in names:
            by_head = arrays[name].reshape(attention.num_kv_heads, -1)
            repeated = by_head.repeat(attention.num_heads // attention.num_kv_heads, 0)
            arrays[name] = repeated.reshape(-1, *arrays[name].shape[1:])


def _add_zero_biases(arrays: Arrays, model: ModelSpec) -> None:
    for path, linear in model.find(LinearSpec).items():
        if linear.bias is None:
            weight = arrays[f"{path}.weight"]
            arrays[f"{path}.bias"] = np.zeros(len(weight), weight.dtype)


def _to_conv1d(arrays: Arrays, model: ModelSpec) -> Arrays:
    for path in model.find(AttentionSpec):
        for suffix in ("weight", "bias"):
            parts = [arrays.pop(f"{path}.{projection}.{suffix}") for projection in QKV]
            arrays[f"{path}.qkv.{suffix}"] = np.concatenate(parts)
    return {name: array.T if pattern_of(name) in GPT2_TRANSPOSED else array for name, array in arrays.items()}
