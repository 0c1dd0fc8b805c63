"""The legal layouts of a job on a number of devices, ranked."""

import math
from collections.abc import Iterator
from itertools import product

from raymega.config.schema import LayoutConfig, Recompute
from raymega.integers import divisors
from raymega.job.devices import Device
from raymega.job.job import Job
from raymega.planner.cost import Cost, cost_of


def rank_layouts(job: Job, workers: int, device: Device, step_flops: float) -> list[Cost]:
    """Return the best way to run each division into tensor and pipeline groups: those that fit, fastest first."""
    costs = []
    for tensor, pipeline in _divisions(job, workers, device):
        layouts = _variants(job, workers, tensor, pipeline)
        costs.append(min((cost_of(job, layout, workers, device, step_flops) for layout in layouts), key=_merit))
    return sorted(costs, key=_merit)


def _merit(cost: Cost) -> tuple[bool, float]:
    return not cost.fits, cost.seconds if cost.fits else cost.memory.total


def _divisions(job: Job, workers: int, device: Device) -> Iterator[tuple[int, int]]:
    """A tensor group must share a node."""
    for tensor in divisors(math.gcd(job.arch.num_kv_heads, job.arch.ffn_size, workers)):
        if tensor <= device.per_node:
            yield from ((tensor, size) for size in divisors(workers // tensor) if size <= len(job.spec.all_blocks))


def _variants(job: Job, workers: int, tensor: int, pipeline: int) -> Iterator[LayoutConfig]:
    """The plainest come first, and so win a tie."""
    interleaves = (1, 2) if 1 < pipeline <= len(job.spec.all_blocks) // 2 else (1,)
    zeros = (1, 2, 3) if workers > tensor * pipeline else (1,)
    recomputes: tuple[Recompute, ...] = ("none", "selective", "full")
    for interleave, zero, recompute in product(interleaves, zeros, recomputes):
        yield LayoutConfig(
            tensor=tensor,
            pipeline=pipeline,
            interleave=interleave,
            sequence_parallel=tensor > 1,
            zero=zero,
            recompute=recompute,
        )
