"""The learning rate as a function of the step. With its settings, this is each of Megatron's and NeMo's schedules."""

import math

from raymega.config.schema import OptimConfig

# The share of the peak that is left when a share of the decay has passed.
_SHAPES = {
    "linear": lambda done: 1 - done,
    "polynomial": lambda done: 1 - done,  # raised to optim.power
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 * 0.5**done - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}


def learning_rate(optim: OptimConfig, steps_done: float, total_steps: float) -> float:
    """Return the rate of the step that follows `steps_done` others."""
    peak = optim.lr
    floor = min(optim.min_lr, optim.lr)
    warmup = optim.warmup_length(total_steps)
    end = optim.decay_steps or total_steps
    steps_done += optim.step_offset
    if warmup > 0 and steps_done <= warmup:
        return optim.warmup_init_lr + (peak - optim.warmup_init_lr) * steps_done / warmup
    if optim.schedule == "constant" or steps_done <= warmup + optim.hold_steps:
        return peak
    if steps_done > end:
        return floor
    if optim.schedule == "inverse_sqrt":
        return max(floor, peak * math.sqrt(max(warmup, 1) / max(steps_done, 1)))
    final_decay = optim.wsd_decay_length(total_steps)
    start = warmup + optim.hold_steps if final_decay is None else end - final_decay
    shape = _SHAPES[optim.wsd_style if optim.schedule == "wsd" else optim.schedule]
    return floor + (peak - floor) * shape(max(0.0, steps_done - start) / (end - start)) ** optim.power
