"""Cutting a model into pipeline stages of nearly equal cost.

A model is a list of units: the embeddings, each block (the encoder's, then the decoder's), and the head. A stage is a
run of units, and without a pipeline the one stage has them all.
"""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from raymega.config.schema import BertTask, Config
from raymega.model.spec.blocks import BlockSpec
from raymega.model.spec.layers import Spec
from raymega.model.spec.model import EmbeddingsSpec, ModelSpec, TransformerSpec

_DECODER_SHARE = 0.5  # a decoder's tokens for each of the encoder's, roughly


@dataclass(frozen=True, eq=False, kw_only=True)
class StageSpec(TransformerSpec):
    """The parts of a `ModelSpec` that one stage holds, under the same names. A part in two stages is tied."""

    units: range
    embeds: bool  # it looks tokens up; otherwise any embeddings are there for a tied head
    num_received: int  # tensors, from the stage before
    num_sent: int

    @classmethod
    def of(cls, model: ModelSpec, units: range, tied_head: bool) -> "StageSpec":
        after_encoder = 1 + len(model.blocks)
        is_last = units.stop == num_units(model)
        blocks = {layer: block for layer, block in model.blocks.items() if 1 + layer in units}
        decoder_blocks = {
            layer: block for layer, block in model.decoder_blocks.items() if after_encoder + layer in units
        }
        embeds = 0 in units or 0 in decoder_blocks
        embeddings = None
        if embeds:
            embeddings = model.embeddings
        elif is_last and tied_head:
            embeddings = EmbeddingsSpec(dropout=0.0, words=model.embeddings.words)
        return cls(
            units=units,
            embeddings=embeddings,
            relative_bias=model.relative_bias if blocks else None,
            blocks=blocks,
            norm=model.norm if after_encoder in units else None,
            decoder_relative_bias=model.decoder_relative_bias if decoder_blocks else None,
            decoder_blocks=decoder_blocks,
            decoder_norm=model.decoder_norm if is_last else None,
            head=model.head if is_last else None,
            embeds=embeds,
            num_received=_num_crossing(model, units.start),
            num_sent=_num_crossing(model, units.stop),
        )

    @property
    def outside_blocks(self) -> list[Spec]:
        children = (child for _, child in self._children())
        return [child for child in children if isinstance(child, Spec) and not isinstance(child, BlockSpec)]


def num_units(model: ModelSpec) -> int:
    return len(model.all_blocks) + 2


def _num_crossing(model: ModelSpec, unit: int) -> int:
    """Return how many tensors cross a cut before `unit`: one and, inside the decoder, the encoder's output too."""
    if unit in (0, num_units(model)):
        return 0
    return 2 if 1 + len(model.blocks) < unit < num_units(model) - 1 else 1


def unit_costs(config: Config, model: ModelSpec) -> list[float]:
    """Return each unit's forward FLOPs for one input token.

    Changing this rough rule moves the cuts, and with them the last bits of a run that is resumed.
    """
    seq_len = config.data.seq_len
    costs: list[float] = [2 * model.arch.hidden_size]
    for block in model.blocks.values():
        seen = min(seq_len / 2 if block.attention.causal else seq_len, block.attention.window or seq_len)
        costs.append(block.attention.flops(queries=1, keys=1, pairs=seen) + block.mlp.flops)
    for block in model.decoder_blocks.values():
        assert block.cross_attention is not None
        own = block.attention.flops(queries=1, keys=1, pairs=seq_len) + block.mlp.flops
        cross = block.cross_attention.flops(queries=_DECODER_SHARE, keys=1, pairs=_DECODER_SHARE * seq_len)
        costs.append(_DECODER_SHARE * own + cross)
    return [*costs, 2 * model.arch.hidden_size * _logits_per_token(config, model)]


def _logits_per_token(config: Config, model: ModelSpec) -> float:
    if isinstance(config.task, BertTask):
        return config.task.mask_prob * model.head.num_logits
    if model.decoder_blocks and config.task.kind != "custom":
        return _DECODER_SHARE * model.head.num_logits
    return model.head.num_logits


def cut_stages(config: Config, model: ModelSpec) -> list[range]:
    """Return each stage's units. Stage `s` runs on pipeline rank `s % layout.pipeline`."""
    return list(_cut(tuple(unit_costs(config, model)), config.layout.pipeline * config.layout.interleave))


class _Cut(NamedTuple):
    worst: float  # the cost of the dearest stage
    squares: float  # the sum of the stages' squared costs, which is least when they are even
    stages: tuple[range, ...]


@cache
def _cut(costs: tuple[float, ...], num_stages: int) -> tuple[range, ...]:
    """Make the dearest stage as cheap as can be, and then the rest as even."""
    total = [0.0, *accumulate(costs)]

    def extended(cut: _Cut, start: int, end: int) -> _Cut:
        cost = total[end] - total[start]
        return _Cut(max(cut.worst, cost), cut.squares + cost**2, (*cut.stages, range(start, end)))

    # For each number of leading units, the best way to cut them into the stages made so far.
    best = {end: _Cut(total[end], total[end] ** 2, (range(end),)) for end in range(1, len(total))}
    for stage in range(1, num_stages):
        previous, best = best, {}
        for end in range(stage + 1, len(total)):
            options = [extended(cut, start, end) for start, cut in previous.items() if start < end]
            best[end] = min(options, key=lambda cut: (cut.worst, cut.squares))
    return best[len(costs)].stages
