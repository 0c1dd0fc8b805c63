"""Cutting a model into pipeline stages of nearly equal cost.

The model is a list of units: the embeddings, each block (the encoder's, then the decoder's), and the head.
"""

from functools import cache
from itertools import accumulate

from raymega.config.architecture import Architecture
from raymega.config.schema import BertTask, Config, CustomTask, SquadTask

_DECODER_SHARE = 0.5  # a decoder's tokens for each of the encoder's, roughly


def num_units(model: Architecture) -> int:
    return model.num_layers + (model.num_decoder_layers or 0) + 2


def unit_costs(config: Config, model: Architecture) -> list[float]:
    """Return each unit's multiplications for one input token."""
    hidden, width, task = model.hidden_size, model.num_heads * model.head_size, config.task
    keys = 2 * hidden * model.num_kv_heads * model.head_size
    attention = 2 * hidden * width + 2 * width * config.data.seq_len / (2 if model.causal else 1)
    block = keys + attention + (3 if model.gated else 2) * hidden * model.ffn_size
    scored = task.mask_prob if isinstance(task, BertTask) else _DECODER_SHARE if model.num_decoder_layers else 1
    head = hidden * (2 if isinstance(task, SquadTask | CustomTask) else scored * model.vocab_size)
    decoder_block = keys + _DECODER_SHARE * (block + attention)
    return [hidden, *[block] * model.num_layers, *[decoder_block] * (model.num_decoder_layers or 0), head]


def cut_stages(config: Config, model: Architecture) -> list[range]:
    """Return each stage's units. Stage `s` runs on pipeline rank `s % layout.pipeline`."""
    return list(_cut(tuple(unit_costs(config, model)), config.layout.pipeline * config.layout.interleave))


@cache
def _cut(costs: tuple[float, ...], num_stages: int) -> tuple[range, ...]:
    """Make the dearest stage as cheap as can be, and then the rest as even."""
    total = [0.0, *accumulate(costs)]
    best = {end: (total[end], total[end] ** 2, (range(end),)) for end in range(1, len(total))}
    for stage in range(1, num_stages):
        best = {
            end: min(  # type: ignore[misc]
                (
                    (max(worst, cost := total[end] - total[start]), squares + cost**2, (*stages, range(start, end)))
                    for start, (worst, squares, stages) in best.items()
                    if start < end
                ),
                key=lambda option: option[:2],
            )
            for end in range(stage + 1, len(total))
        }
    return best[len(costs)][2]
