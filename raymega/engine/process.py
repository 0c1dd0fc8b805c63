"""The hardware under a rank, and the settings that are global to its process."""

import ctypes
import os
import re
import resource
import sys

import torch

from raymega.config.schema import Precision
from raymega.errors import ConfigError
from raymega.hardware import memory_per_worker
from raymega.job.devices import DEVICES
from raymega.job.footprint import Footprint
from raymega.job.job import Job
from raymega.job.memory import fit_micro_batch
from raymega.model.kernels.choice import Kernels
from raymega.parallel.mesh import Mesh

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def choose_micro_batch(job: Job, mesh: Mesh, kernels: Kernels) -> int:
    """This reads the size of the hardware, never what is free, so that a restart chooses the same."""
    if job.config.layout.micro_batch != "auto":
        return job.config.layout.micro_batch
    gpu = mesh.device.type == "cuda"
    capacity = torch.cuda.get_device_properties(mesh.device).total_memory if gpu else memory_per_worker(mesh.world.size)
    return fit_micro_batch(Footprint(job.config, job.spec, gpu, kernels), mesh.dp_group.size, capacity)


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
        use_expandable_segments()
        torch.cuda.set_device(device)
        if job.config.train.precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
            raise ConfigError(f"{torch.cuda.get_device_name(device)} has no bf16 hardware; set train.precision=fp16")
        # cuDNN's attention makes a plan for each new shape, and only GPT's samples all have one length.
        torch.backends.cuda.enable_cudnn_sdp(job.config.task.kind == "gpt")
        torch.backends.cuda.matmul.allow_tf32 = job.config.train.precision == "tf32"
    elif sys.platform == "linux":
        _tune_cpu_memory()


def _tune_cpu_memory() -> None:
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallopt"):
        return
    # By default glibc returns each large tensor to the kernel, and the next step faults it in again.
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    # oneDNN keeps a kernel for each shape. Its default of 1,024 adds hundreds of megabytes as lengths vary.
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")


def use_expandable_segments() -> None:
    """Keep shapes that change at every step from fragmenting the GPU's memory, unless the user set up the allocator."""
    if not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        # Not through the environment: torch reads that once, and may have done so already.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
