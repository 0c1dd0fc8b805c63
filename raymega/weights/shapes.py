"""The parameters that a model has, worked out without building it, which would take torch."""

from raymega.config.architecture import Architecture
from raymega.config.schema import BertTask, CustomTask, SquadTask, TaskConfig
from raymega.weights.source import OUTPUT, POSITIONS, WORDS, Shape

Shapes = dict[str, Shape]


def body_shapes(model: Architecture) -> Shapes:
    shapes: Shapes = {WORDS: (model.vocab_size, model.hidden_size)}
    if model.positions == "learned":
        shapes[POSITIONS] = (model.max_positions or 0, model.hidden_size)
    if model.num_token_types:
        shapes["embeddings.types.weight"] = (model.num_token_types, model.hidden_size)
    if model.embedding_norm:
        shapes |= _norm("embeddings.norm", model)
    shapes |= _stack("", model.num_layers, model)
    return shapes | (_stack("decoder_", model.num_decoder_layers, model) if model.num_decoder_layers else {})


def head_shapes(task: TaskConfig, model: Architecture) -> dict[str, Shapes]:
    """Return the head in its parts, each of which a source must have whole or not at all."""
    hidden = model.hidden_size
    if isinstance(task, CustomTask):
        return {}  # only torch could tell
    if isinstance(task, SquadTask):
        return {"question-answering head": _linear("head.span", hidden, 2)}
    output: Shapes = {} if model.tied_head else {OUTPUT: (model.vocab_size, hidden)}
    if not isinstance(task, BertTask):
        return {"output matrix": output}
    output |= _linear("head.dense", hidden, hidden) | _norm("head.norm", model) | {"head.bias": (model.vocab_size,)}
    pair = {"pooler": _linear("head.pooler", hidden, hidden), "sentence head": _linear("head.sentence", hidden, 2)}
    return {"masked-token head": output} | (pair if task.sentence_task != "none" else {})


def _stack(prefix: str, num_layers: int, model: Architecture) -> Shapes:
    hidden = model.hidden_size
    block = _attention("attention", model) | _norm("attention_norm", model) | _norm("mlp_norm", model)
    if prefix:
        block |= _attention("cross_attention", model) | _norm("cross_norm", model)
    for part in ("gate", "up") if model.gated else ("up",):
        block |= _linear(f"mlp.{part}", hidden, model.ffn_size, model.bias)
    block |= _linear("mlp.down", model.ffn_size, hidden, model.bias)
    shapes = {f"{prefix}blocks.{layer}.{name}": shape for layer in range(num_layers) for name, shape in block.items()}
    if not prefix and not model.embedding_residual:
        shapes = {name: shape for name, shape in shapes.items() if not name.startswith("blocks.0.attention_norm.")}
    if model.positions == "relative":
        shapes[f"{prefix}relative_bias.weight"] = (model.relative_buckets or 0, model.num_heads)
    return shapes | (_norm(f"{prefix}norm", model) if model.norm_placement == "pre" else {})


def _attention(name: str, model: Architecture) -> Shapes:
    shapes = _linear(f"{name}.output", model.num_heads * model.head_size, model.hidden_size, model.bias)
    for part, heads in (("query", model.num_heads), ("key", model.num_kv_heads), ("value", model.num_kv_heads)):
        shapes |= _linear(f"{name}.{part}", model.hidden_size, heads * model.head_size, model.bias)
    return shapes


def _linear(name: str, in_size: int, out_size: int, bias: bool = True) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (out_size, in_size), f"{name}.bias": (out_size,)}
    return shapes if bias else {f"{name}.weight": shapes[f"{name}.weight"]}


def _norm(name: str, model: Architecture) -> Shapes:
    parts = ("weight", "bias") if model.norm == "layernorm" else ("weight",)
    return {f"{name}.{part}": (model.hidden_size,) for part in parts}
