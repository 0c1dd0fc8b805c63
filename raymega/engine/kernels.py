"""Choosing kernels and process-wide settings for a device."""

import ctypes
import os
import re
import resource
import sys

import torch

from raymega.config.schema import Precision
from raymega.engine.devices import DEVICES
from raymega.engine.job import Job
from raymega.model.inputs import Kernels

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp64": torch.float64}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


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


def peak_memory_bytes(device: torch.device) -> int:
    """The most that this process has held: tensors on a GPU, resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_tflops(device: torch.device, precision: Precision) -> float | None:
    """Return the maker's figure for a GPU that is in the table."""
    if device.type != "cuda":
        return None
    words = re.split(r"[ -]", torch.cuda.get_device_name(device).upper().replace("RTX ", "RTX"))
    return next((known.flops(precision) / 1e12 for known in DEVICES if known.name.partition("-")[0] in words), None)


def tune_process(job: Job, device: torch.device) -> None:
    """Set what is global to a process that does nothing but train."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.matmul.allow_tf32 = job.config.train.precision == "tf32"
    elif sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # By default glibc returns each large tensor to the kernel, and the next step faults it in again.
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # oneDNN keeps a kernel for each shape. Its default of 1,024 adds hundreds of megabytes as lengths vary.
        for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
            os.environ.setdefault(name, "128")
