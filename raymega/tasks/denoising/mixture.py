"""The denoisers that a task's keys describe, and the rules among those keys."""

import math
from dataclasses import dataclass, fields

from raymega.config.schema import DenoisingTask
from raymega.errors import ConfigError
from raymega.tasks.denoising.spans import Corruption

R, S, X = range(3)
_LEAST_DENSE_SPAN = 2


@dataclass(frozen=True)
class Denoiser:
    family: int  # R, S or X
    share: float
    corruption: Corruption | None  # None for S, which continues a prefix


def mixture(task: DenoisingTask) -> tuple[Denoiser, ...]:
    """Return the denoisers that are in use. Their shares add up to 1."""
    _check(task)
    regular = Corruption(task.mask_prob, task.span_lengths, 1, task.mean_span, task.max_span, task.whole_word)
    if task.kind == "t5":
        return (Denoiser(R, 1.0, regular),)
    shape = task.extreme_span_lengths
    mean = task.extreme_mean_span
    most = task.extreme_max_span
    extremes = (
        Corruption(task.mask_prob, shape, task.extreme_min_span, mean, most),
        Corruption(task.extreme_mask_prob, shape, min(_LEAST_DENSE_SPAN, task.max_span), task.mean_span, task.max_span),
        Corruption(task.extreme_mask_prob, shape, mean, mean, most),
    )
    r, s, x = (share / sum(task.mix) for share in task.mix)
    every = [Denoiser(R, r, regular), Denoiser(S, s, None)]
    every += [Denoiser(X, x / len(extremes), corruption) for corruption in extremes]
    return tuple(denoiser for denoiser in every if denoiser.share)


def check_sentinels(denoisers: tuple[Denoiser, ...], longest: int, num_sentinels: int) -> None:
    """A sample stops at the last sentinel. That may be rare, but as a rule it would lower the rate unnoticed."""
    corruptions = [denoiser.corruption for denoiser in denoisers if denoiser.corruption]
    mean_num_spans = [corruption.budget(longest, longest) / corruption.mean_length for corruption in corruptions]
    needed = math.ceil(max(mean_num_spans, default=0))
    if needed > num_sentinels:
        raise ConfigError(
            f"a full sample has about {needed} spans, and there are {num_sentinels} sentinels; "
            f"set task.num_sentinels={math.ceil(1.25 * needed)}, or lower data.seq_len"
        )


def _check(task: DenoisingTask) -> None:
    if task.kind == "t5":
        for key in fields(task):
            only_ul2 = key.name.startswith(("extreme_", "prefix_", "mix"))
            if only_ul2 and getattr(task, key.name) != key.default:
                raise ConfigError(f"task.{key.name} has no effect on T5; remove it, or set task.kind=ul2")
    if not any(task.mix):
        raise ConfigError("task.mix is all zeros; give the shares of R, S and X, such as [1, 1, 1]")
    for low, high in (
        ("mean_span", "max_span"),
        ("extreme_min_span", "extreme_mean_span"),
        ("extreme_mean_span", "extreme_max_span"),
    ):
        if getattr(task, low) > getattr(task, high):
            raise ConfigError(
                f"task.{low}={getattr(task, low)} is above task.{high}={getattr(task, high)}; lower it, or raise that"
            )
