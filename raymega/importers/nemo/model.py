"""NeMo's architecture keys."""

import re
from typing import Any

from raymega.importers.nemo.compose import Include
from raymega.importers.sheet import Sheet, count, number, switch, whole

_ENCODER, _DECODER = "model.encoder.", "model.decoder."
_STYLES = {"gpt": "gpt2", "bert": "megatron-bert", "t5": "ul2", "ul2": "ul2"}  # NeMo's T5 is scaled like its UL2
_SIZES = {"num_layers": "num_layers", "hidden_size": "hidden_size", "num_attention_heads": "num_heads"}
_BASE: dict[str, Any] = {
    "num_layers": 12,
    "hidden_size": 768,
    "num_attention_heads": 12,
    "normalization": "layernorm",
    "position_embedding_type": "learned_absolute",
    "activation": "gelu",
    "bias": True,
}
# The published UL2 base files differ from NeMo's own in these, by their author's account.
_UL2 = {"normalization": "rmsnorm", "position_embedding_type": "relative", "activation": "swiglu", "bias": False}
_NORMS = {"layernorm": "layernorm", "layernorm1p": "layernorm", "rmsnorm": "rmsnorm"}  # alike if gains do not decay
_POSITIONS = {"learned_absolute": "learned", "rope": "rotary", "relative": "relative"}
_GATED = {f"{speed}{name}": name for speed in ("", "fast-") for name in ("swiglu", "geglu", "reglu")}
_FIXED = (
    ("arch", str, "transformer", "raymega has only the transformer"),
    ("attention_type", str, "multihead", "use num_query_groups for shared keys and values"),
    ("headscale", switch, False, "heads have no learned scale"),
    ("ffn_dropout", number, 0, "there is no dropout inside the MLP"),
    ("relative_position_bias_self_attention_only", switch, True, "cross-attention has no position bias"),
    ("do_layer_norm_weight_decay", switch, False, "norm gains are never decayed"),
    ("num_moe_experts", whole, 1, "raymega has no mixture of experts"),
    ("fp8", switch, False, "raymega has no fp8; the job runs in train.precision"),
    ("scale_positional_embedding", switch, False, "rotary frequencies are not rescaled"),
    ("seq_len_interpolation_factor", number, 1, "rotary positions are not interpolated"),
    ("rotary_interleaved", switch, False, "rotary positions pair the two halves of a head"),
    ("window_size", str, None, "attention has no sliding window"),
    ("qk_layernorm", switch, False, "queries and keys are not normalised"),
    ("mcore_customization_config.parallel_attention", switch, False, "attention and the MLP run in turn"),
    ("mcore_customization_config.new_decoder_architecture", switch, False, "attention and the MLP run in turn"),
)


def map_model(sheet: Sheet, family: str, missing: list[Include]) -> None:
    denoising = family in ("t5", "ul2")
    # Early T5 configs describe both stacks at once, directly under `model`.
    stack = _ENCODER if denoising and "model.num_layers" not in sheet else "model."
    defaults = _stand_ins(sheet, stack, missing)
    sheet.draft.assume("model.style", _STYLES[family], "the nearest to NeMo's model")
    _map_shape(sheet, stack, defaults)
    _map_block(sheet, stack, defaults)
    _map_positions(sheet, stack, defaults)
    _map_recompute(sheet, stack)
    for name, kind, supported, lacking in _FIXED:
        sheet.only(sheet.first(stack + name, f"model.{name}"), kind, supported, lacking)
    if denoising:
        _map_decoder(sheet, stack)
        _map_embeddings(sheet)
    else:
        sheet.take("model.share_embeddings_and_output_weights", "model.tied_head", switch)
    _review_missing(sheet, stack, missing)


def _stand_ins(sheet: Sheet, stack: str, missing: list[Include]) -> dict[str, Any]:
    """Return values for the keys that the file lacks. The shape has them only in place of a missing include."""
    names = [include.name for include in missing if stack.startswith(f"{include.package}.".lstrip("."))]
    if not names:
        return {key: value for key, value in _BASE.items() if key not in _SIZES}
    titles = [str(sheet.cells[key].value) for key in ("exp_manager.name", "name") if key in sheet]
    depth = re.search(r"(?<![a-z])nl(\d{1,3})(?!\d)", " ".join([*names, *titles]))  # T5's way to name a depth
    return _BASE | (_UL2 if "ul2" in names[0].lower() else {}) | ({"num_layers": int(depth[1])} if depth else {})


def _review_missing(sheet: Sheet, stack: str, missing: list[Include]) -> None:
    if not missing:
        return
    keys = _SIZES | {"ffn_hidden_size": "ffn_size", "normalization": "norm", "position_embedding_type": "positions"}
    keys |= {"activation": "activation", "bias": "bias"}
    guesses = [f"{key}={sheet.draft.values[f'model.{key}']}" for name, key in keys.items() if stack + name not in sheet]
    sheet.draft.findings.append(
        f"{', '.join(dict.fromkeys(f'{include.name}.yaml' for include in missing))} is missing, so all that it sets is "
        f"assumed, from NeMo's base config and the job's names{': ' if guesses else ''}{', '.join(guesses)}. "
        "Put it beside this file and import again, or check those values."
    )
    for name, key in _SIZES.items():
        if stack + name not in sheet:
            sheet.draft.comments[f"model.{key}"] = "assumed: the included file is missing"


def _map_shape(sheet: Sheet, stack: str, defaults: dict[str, Any]) -> None:
    for name, key in _SIZES.items():
        if name in defaults:
            sheet.take(stack + name, f"model.{key}", count, defaults[name])
        else:
            sheet.need(stack + name, f"model.{key}", count)
    sheet.take(f"{stack}ffn_hidden_size", "model.ffn_size", count, 4 * sheet.draft.values["model.hidden_size"])
    sheet.take(f"{stack}kv_channels", "model.head_size", count)
    sheet.take(f"{stack}num_query_groups", "model.num_kv_heads", count)


def _map_block(sheet: Sheet, stack: str, defaults: dict[str, Any]) -> None:
    sheet.choose(f"{stack}normalization", "model.norm", _NORMS, defaults["normalization"])
    placements = {"pre_ln": "pre", "post_ln": "post"}
    sheet.choose(f"{stack}transformer_block_type", "model.norm_placement", placements, "pre_ln")
    # The fused kernel computes the tanh form of GELU.
    tanh = sheet.get(f"{stack}bias_activation_fusion", switch, True) or sheet.get(f"{stack}openai_gelu", switch, False)
    activations = {"gelu": "gelu_tanh" if tanh else "gelu", "relu": "relu"} | _GATED
    sheet.choose(f"{stack}activation", "model.activation", activations, defaults["activation"])
    bias = sheet.take(f"{stack}bias", "model.bias", switch, defaults["bias"])
    if sheet.get(f"{stack}qkv_bias", switch, False) and not bias:
        sheet.note("unsupported", f"{stack}qkv_bias", "model.bias covers all of a block's matrices, or none")
    sheet.take(f"{stack}layernorm_epsilon", "model.norm_eps", number, 1e-5)
    sheet.take(f"{stack}hidden_dropout", "model.dropout", number, 0.1)
    sheet.take(f"{stack}attention_dropout", "model.attention_dropout", number, 0.1)
    sheet.take(f"{stack}init_method_std", "model.init_std", number, 0.02)
    sheet.take(f"{stack}use_scaled_init_method", "model.scaled_init", switch)
    sheet.take(f"{stack}normalize_attention_scores", "model.scale_attention", switch, True)


def _map_positions(sheet: Sheet, stack: str, defaults: dict[str, Any]) -> None:
    sheet.choose(f"{stack}position_embedding_type", "model.positions", _POSITIONS, defaults["position_embedding_type"])
    positions = sheet.draft.values["model.positions"]
    if positions == "learned":
        sheet.take("model.max_position_embeddings", "model.max_positions", count)
    elif positions == "rotary":
        sheet.take(f"{stack}rotary_base", "model.rotary_base", number)
        sheet.only(f"{stack}rotary_percentage", number, 1, "rotary positions cover the whole head")
    else:
        sheet.take(f"{stack}relative_attention_num_buckets", "model.relative_buckets", count, 32)
        sheet.take(f"{stack}relative_attention_max_distance", "model.relative_max_distance", count, 128)
        if sheet.get(f"{stack}apply_query_key_layer_scaling", switch, True):
            sheet.draft.findings.append(
                "With apply_query_key_layer_scaling, which is on by default, NeMo multiplies the relative position "
                "bias by each layer's number as a side effect. Here every layer sees the same bias."
            )


def _map_recompute(sheet: Sheet, stack: str) -> None:
    name = f"{stack}activations_checkpoint_"
    method = sheet.get(f"{name}method", str)
    granularity = sheet.get(f"{name}granularity", str, "full" if method else None)
    if granularity == "full" and method == "block" and sheet.get(f"{name}num_layers", whole) == 0:
        sheet.give(f"{name}num_layers", {"layout.recompute": "none"})
    elif granularity in ("full", "selective"):
        sheet.give(sheet.first(f"{name}granularity", f"{name}method"), {"layout.recompute": granularity})


def _map_decoder(sheet: Sheet, stack: str) -> None:
    """The decoder has its own depth, and shares the encoder's other settings."""
    sheet.take(f"{_DECODER}num_layers", "model.num_decoder_layers", count)
    for name in sheet.pending(_DECODER):
        twin = stack + name.removeprefix(_DECODER)
        if twin in sheet.cells and sheet.cells[twin].value == sheet.cells[name].value:
            sheet.skip(name, "it equals the encoder's, which serves both")
        elif name in sheet and not re.search(r"activations_checkpoint|fusion|persist|onnx|perceiver", name):
            sheet.note("unsupported", name, "the decoder takes the encoder's value; only its depth may differ")


def _map_embeddings(sheet: Sheet) -> None:
    values = sheet.draft.values
    sheet.take("model.share_decoder_tokens_head_embeddings", "model.tied_head", switch, True)
    sheet.only("model.share_token_embeddings", switch, True, "the encoder and the decoder share one embedding")
    sheet.only("model.embedding_dropout", number, values["model.dropout"], "embeddings take model.dropout")
    sheet.only("model.embedding_init_method_std", number, values["model.init_std"], "embeddings take model.init_std")
    if sheet.get("model.tokens_head_bias", switch, True):
        sheet.note("unsupported", "model.tokens_head_bias", "the output layer has no bias")
    sheet.skip("model.tokens_head_bias", "the output layer has no bias")
