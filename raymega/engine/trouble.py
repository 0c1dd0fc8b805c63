"""Telling what an exception in a rank means."""

import re

import torch
import torch.distributed as dist

from raymega.errors import MEMORY_ADVICE, OutOfMemory, RaymegaError

# cuBLAS and NCCL allocate outside torch, and fail with errors of other types.
_NO_MEMORY = re.compile("can't allocate memory|out of memory|CUBLAS_STATUS_ALLOC_FAILED|Failed to CUDA calloc")


def explain(error: BaseException) -> RaymegaError | None:
    """Return the error to show the user, if trying again cannot help."""
    if isinstance(error, RaymegaError):
        return error
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)):
        return OutOfMemory(f"a worker ran out of memory. {MEMORY_ADVICE}")
    return None


def is_secondary(error: BaseException) -> bool:
    """Whether this is what a rank sees when another has gone."""
    peer = re.search(r"gloo|NCCL|by peer|Connection (closed|reset|refused)|Broken pipe", str(error))
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and peer is not None)
