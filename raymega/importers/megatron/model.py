"""The network's flags that depend on each other."""

import re

from raymega.importers.megatron.arguments import Flags
from raymega.importers.megatron.flags import left_open
from raymega.importers.sheet import count, number

_POSITIONS = {"learned_absolute": "learned", "absolute": "learned", "rope": "rotary", "rotary": "rotary"}
_POSITIONS["relative"] = "relative"
_USUAL_VOCABULARY = {"bert": 30_522, "t5": 30_622, "gpt": 50_257}


def map_model(sheet: Flags, task: str) -> None:
    if task == "t5":
        sheet.draft.assume("model.style", "gpt2", "Megatron builds T5 from the blocks of its GPT")
        sheet.draft.comments["model.style"] = "Megatron builds T5 from the blocks of its GPT"
    sheet.need(sheet.first("--num-layers", "--encoder-num-layers"), "model.num_layers", count)
    if "--normalization" in sheet:
        sheet.choose("--normalization", "model.norm", {"layernorm": "layernorm", "rmsnorm": "rmsnorm"}, "layernorm")
    _map_heads(sheet)
    _map_mlp(sheet)
    _map_positions(sheet)
    _map_stages(sheet)
    _review_name(sheet, task)


def _map_heads(sheet: Flags) -> None:
    sheet.take("--num-key-value-heads", "model.num_kv_heads", count)
    if "--group-query-attention" in sheet:
        groups = sheet.take("--num-query-groups", "model.num_kv_heads", count, 1)
        sheet.give("--group-query-attention", {"model.num_kv_heads": groups})
    elif "--num-query-groups" in sheet:
        sheet.draft.findings.append("--num-query-groups does nothing without --group-query-attention.")
    if "--add-qkv-bias" in sheet and "--disable-bias-linear" in sheet:
        sheet.note("unsupported", "--add-qkv-bias", "raymega has biases in all of a block's layers, or in none")


def _map_mlp(sheet: Flags) -> None:
    draft, hidden = sheet.draft, sheet.draft.values["model.hidden_size"]
    if "--glu-activation" in sheet:
        sheet.choose("--glu-activation", "model.activation", {n: n for n in ("swiglu", "geglu", "reglu")}, "swiglu")
    if "--disable-bias-linear" in sheet and "model.activation" not in draft.values:
        draft.assume("model.activation", "gelu", "without biases Megatron takes the exact GELU, not its fused kernel")
    if "model.ffn_size" not in draft.values and draft.values.get("model.activation", "").endswith("glu"):
        size = max(64, hidden // 24 * 64) if "--swiglu" in sheet else 4 * hidden
        draft.assume("model.ffn_size", size, "--ffn-hidden-size is not set")


def _map_positions(sheet: Flags) -> None:
    if "--position-embedding-type" in sheet and "--use-rotary-position-embeddings" not in sheet:
        sheet.choose("--position-embedding-type", "model.positions", _POSITIONS, "learned_absolute")
    positions = sheet.draft.values.get("model.positions", "learned")
    if positions == "learned":
        sheet.take("--max-position-embeddings", "model.max_positions", count)
        if "--no-position-embedding" in sheet:
            sheet.note("unsupported", "--no-position-embedding", "raymega lacks a model with no positions")
    elif positions == "rotary":
        sheet.take("--rotary-base", "model.rotary_base", number)
    else:
        sheet.take("--relative-attention-num-buckets", "model.relative_buckets", count)
        sheet.take("--relative-attention-max-distance", "model.relative_max_distance", count)
    sheet.skip("--max-position-embeddings", f"{positions} positions have no table")


def _map_stages(sheet: Flags) -> None:
    name, values = "--num-layers-per-virtual-pipeline-stage", sheet.draft.values
    layers, stages = values["model.num_layers"], values.get("layout.pipeline", 1)
    if name in sheet and stages > 1 and not left_open(sheet, name, "layout.interleave"):
        sheet.give(name, {"layout.interleave": max(1, layers // stages // sheet.get(name, count))})
    if layers % stages and values["task.kind"] != "t5":
        sheet.draft.findings.append(f"Megatron cannot divide {layers} layers evenly between {stages} pipeline stages.")


def _review_name(sheet: Flags, task: str) -> None:
    """Scripts are copied and edited, and the sizes in their paths stay behind."""
    values = sheet.draft.values
    paths = " ".join(str(sheet.cells[name].value) for name in ("--save", "--vocab-file") if name in sheet)
    named = re.search(r"(?:bert|gpt|llama)\d?[-_](\d{1,4}(?:\.\d+)?)([MB])(?![a-z])", paths, re.IGNORECASE)
    if not named or task == "t5":
        return
    hidden, heads = values["model.hidden_size"], values["model.num_heads"]
    mlp = values.get("model.ffn_size", 4 * hidden) * (3 if values.get("model.activation", "").endswith("glu") else 2)
    block = hidden * (2 * hidden * (1 + values.get("model.num_kv_heads", heads) / heads) + mlp)
    rows = values.get("model.vocab_size", _USUAL_VOCABULARY[task]) * (1 if values.get("model.tied_head", True) else 2)
    rows += values.get("model.max_positions", 0) + 2 * hidden * (task == "bert")
    millions = (block * values["model.num_layers"] + rows * hidden) / 1e6
    if not 0.7 < float(named[1]) * (1000 if named[2] in "Bb" else 1) / millions < 1.4:
        sheet.draft.findings.append(
            f"A path says {named[1]}{named[2]}, but this shape has about {millions:,.0f}M parameters."
        )
