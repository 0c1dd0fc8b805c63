"""What a rank will hold, and the largest micro-batch worth holding."""

from raymega.engine.job import Job
from raymega.parallel.mesh import Mesh

_CPU_TOKENS, _GPU_TOKENS = 2048, 16384


def choose_micro_batch(job: Job, mesh: Mesh) -> int:
    layout = job.config.layout
    if layout.micro_batch != "auto":
        return layout.micro_batch
    return max(1, (_GPU_TOKENS if mesh.device.type == "cuda" else _CPU_TOKENS) // job.config.data.seq_len)
