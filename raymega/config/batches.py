"""The size of each step's batch, which grows during a ramp-up."""

import math

from raymega.config.schema import TrainConfig


def batch_size(train: TrainConfig, samples: int) -> int:
    """Return the size of the step that starts after `samples`. The ramp is Megatron's: equally long stages."""
    if train.rampup is None or train.rampup[0] >= train.global_batch:
        return train.global_batch
    first, increment, length = train.rampup
    stages = math.ceil((train.global_batch - first) / increment)
    return min(train.global_batch, first + samples * stages // length * increment)


def steps_within(train: TrainConfig, samples: float) -> tuple[int, int]:
    """Return how many whole steps fit in `samples`, and the samples that they take."""
    steps = taken = 0
    while (size := batch_size(train, taken)) < train.global_batch and taken + size <= samples:
        steps, taken = steps + 1, taken + size
    rest = int((samples - taken) // size)
    return steps + rest, taken + rest * size


def samples_within(train: TrainConfig, steps: int, taken: int = 0) -> int:
    """Return the samples consumed `steps` steps after `taken` were."""
    while steps and (size := batch_size(train, taken)) < train.global_batch:
        steps, taken = steps - 1, taken + size
    return taken + steps * train.global_batch
