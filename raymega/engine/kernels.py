"""Choosing kernels for a device."""

import torch

from raymega.engine.job import Job
from raymega.model.inputs import Kernels

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp64": torch.float64}


def choose_kernels(job: Job, device: torch.device) -> Kernels:
    config, gpu = job.config, device.type == "cuda"
    dtype = DTYPES.get(config.train.precision, torch.float32)
    fast = gpu and dtype != torch.float64
    return Kernels(
        device=device,
        dtype=dtype,
        fused_attention=fast if config.model.attention_kernel == "auto" else config.model.attention_kernel == "fused",
        hashed_dropout=gpu,
        compiled=fast if config.layout.compile == "auto" else config.layout.compile,
        row_multiple=64 if gpu else 16,
    )
