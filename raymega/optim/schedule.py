"""The learning rate as a function of the step, with Megatron's formulas."""

import math

from raymega.config.schema import OptimConfig

# The share of the peak that is left when a share of the decay has passed.
_SHAPES = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 * 0.5**done - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}


def learning_rate(optim: OptimConfig, steps_done: float, total_steps: int) -> float:
    """Return the rate of the step that follows `steps_done` others."""
    peak, floor, warmup = optim.lr, min(optim.min_lr, optim.lr), optim.warmup_steps
    end = total_steps if optim.decay_steps is None else optim.decay_steps
    if warmup > 0 and steps_done <= warmup:
        return optim.warmup_init_lr + (peak - optim.warmup_init_lr) * steps_done / warmup
    if optim.schedule == "constant":
        return peak
    if steps_done > end:
        return floor
    if optim.schedule == "inverse_sqrt":
        return max(floor, peak * math.sqrt(max(warmup, 1) / max(steps_done, 1)))
    start, shape = warmup, _SHAPES[optim.wsd_style if optim.schedule == "wsd" else optim.schedule]
    if optim.wsd_decay_steps is not None:
        start = end - optim.wsd_decay_steps
    return floor + (peak - floor) * shape(max(0.0, steps_done - start) / (end - start))
