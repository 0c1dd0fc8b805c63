"""A job's model, cut into stages that have no storage yet."""

import math
from collections.abc import Sequence

from raymega.job.job import Job
from raymega.model.kernels.choice import Kernels
from raymega.model.stages import cut_stages
from raymega.model.transformer import Transformer
from raymega.parallel.mesh import Group
from raymega.parallel.spec import specs_of


def build_stages(job: Job, tensor: Group, kernels: Kernels) -> list[Transformer]:
    head, recompute = job.task.head(job.arch, tensor, kernels), job.config.layout.recompute
    return [
        Transformer(job.arch, head, tensor, kernels, recompute, units) for units in cut_stages(job.config, job.arch)
    ]


def count_parameters(stages: Sequence[Transformer]) -> int:
    """Tied parameters count once, and vocabulary padding not at all."""
    specs = {name: spec for stage in stages for name, spec in specs_of(stage).items()}
    return sum(math.prod(spec.shape) for spec in specs.values())
