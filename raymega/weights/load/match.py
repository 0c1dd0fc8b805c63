"""Holding a source against the model that a config describes."""

import re
from collections.abc import Iterator

from raymega.config.architecture import STYLES, Architecture
from raymega.config.schema import BertTask, Config, CustomTask
from raymega.errors import CheckpointError, ConfigError
from raymega.weights.shapes import body_shapes, head_shapes
from raymega.weights.source import BY_TOKEN, POSITIONS, Shape, SourceModel, some

_OTHER_HEADS = re.compile(r"(classifier|score|qa_outputs|\w+_head)\.(\w+\.)?(weight|bias)")
_LINEAGE = ("norm", "norm_placement", "positions", "embedding_norm", "embedding_residual")


def refuse_contradictions(config: Config, source: SourceModel) -> None:
    if source.family != (needed := config.task.network):
        kinds = {"encoder": "bert or squad", "decoder": "gpt", "encoder-decoder": "t5 or ul2"}[source.family]
        raise ConfigError(
            f"task.kind={config.task.kind} trains a model of the {needed} kind, and {source.location} is of the "
            f"{source.family} kind; set task.kind to {kinds}, or choose another model.init_from"
        )
    style = config.model.style
    preset = STYLES[style] if style is not None and style != source.defaults["style"] else source.fixed
    given = {key: getattr(config.model, key) for key in source.fixed}
    if wrong := [key for key, value in source.fixed.items() if given[key] not in (None, value)]:
        first, nulls = wrong[0], " ".join(f"model.{key}=null" for key in wrong)
        raise ConfigError(
            f"model.{first}={given[first]}, but {source.location} has {source.fixed[first]}; "
            f"remove model.{', model.'.join(wrong)}, or add {nulls}"
        )
    for key, value in source.fixed.items():
        if given[key] is None and key in _LINEAGE and preset[key] != value:
            raise ConfigError(f"model.style={style}, but {source.location} has {key}={value}; remove model.style")


def match_tensors(source: SourceModel, config: Config, model: Architecture) -> list[str]:
    """Refuse a source that lacks anything but a whole head, or has strays. Return what is new and what is unused."""
    weights, wanted, heads = source.weights, body_shapes(model), head_shapes(config.task, model)
    new = [part for part, shapes in heads.items() if shapes and not shapes.keys() & weights.keys()]
    wanted |= {name: shape for part, shapes in heads.items() if part not in new for name, shape in shapes.items()}
    unused = [name for name in weights if name not in wanted]
    strays = [name for name in unused if not name.startswith("head.")]
    strays += [name for name in source.unknown if not _OTHER_HEADS.fullmatch(name)]
    if (missing := wanted.keys() - weights.keys()) or strays:
        faults = [f"lacks {some(missing)}"] if missing else []
        faults += [f"has {some(strays)}, for which the model has no place"] if strays else []
        raise CheckpointError(
            f"{source.location} {', and '.join(faults)}. Only a head may be new; were its tensors renamed?"
        )
    for name, shape in wanted.items():
        check_shape(source, name, shape)
    if isinstance(config.task, BertTask) and "masked-token head" not in new:
        _check_head_function(source, model)
    if isinstance(config.task, CustomTask):
        return ["The head takes any of its tensors that are there under the same name; the others are new."]
    notes = [f"New, with random weights: the {', the '.join(new)}." if new else "No tensor is new."]
    spare = {name.removesuffix(".weight").removesuffix(".bias") or name for name in (*unused, *source.unknown)}
    return notes + ([f"Unused: {', '.join(sorted(spare - {'head'} or spare))}."] if spare else [])


def check_shape(source: SourceModel, name: str, shape: Shape) -> None:
    found = source.weights[name].shape
    rows = (source.num_rows,) if name in BY_TOKEN else found[:1] if name == POSITIONS else shape[:1]
    if found != (*rows, *shape[1:]):
        raise CheckpointError(
            f"{name} has shape {list(found)} in {source.location}, and the model needs {[*rows, *shape[1:]]}; "
            "do its weights and its config belong together?"
        )


def describe_rows(source: SourceModel, model: Architecture, learned: int) -> Iterator[str]:
    """Say how the tables of tokens and positions change in length."""
    if model.vocab_size > learned:
        yield f"The vocabulary keeps its {learned:,} learned rows and gains {model.vocab_size - learned:,} new ones."
    elif model.vocab_size < source.num_rows:
        yield f"The last {source.num_rows - model.vocab_size:,} embedding rows belong to no token and are left out."
    if (
        POSITIONS in source.weights
        and model.max_positions
        and (rows := source.weights[POSITIONS].shape[0]) != model.max_positions
    ):
        gain = f" and gains {model.max_positions - rows:,} new ones" if model.max_positions > rows else ""
        yield f"The position table keeps {min(rows, model.max_positions):,} of its {rows:,} learned rows{gain}."


def _check_head_function(source: SourceModel, model: Architecture) -> None:
    if source.head_follows_mlp and not model.activation.startswith("gelu"):
        raise CheckpointError(
            f"the masked-token head of {source.location} uses {model.activation}, and raymega's uses GELU; "
            "save the model without that head"
        )
