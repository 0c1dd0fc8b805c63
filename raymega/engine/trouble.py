"""Telling what an exception in a rank means."""

import re

import torch
import torch.distributed as dist

from raymega.errors import MEMORY_ADVICE, OutOfMemory, RaymegaError

# cuBLAS and NCCL allocate outside torch, and fail with errors of other types.
_NO_MEMORY = re.compile("can't allocate memory|out of memory|CUBLAS_STATUS_ALLOC_FAILED|Failed to CUDA calloc")
# NCCL's errors all have one type, and gloo's have none of their own.
_NCCL_OWN_FAULT = re.compile("ncclInvalidUsage|ncclInvalidArgument|ncclUnhandledCudaError|ncclInternalError")
_GLOO_PEER = re.compile("gloo|by peer|Connection (closed|reset|refused)|Broken pipe")


def explain(error: BaseException) -> RaymegaError | None:
    """Return the error to show the user, if trying again cannot help."""
    if isinstance(error, RaymegaError):
        return error
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)):
        return OutOfMemory(f"a worker ran out of memory. {MEMORY_ADVICE}")
    return None


def is_secondary(error: BaseException) -> bool:
    """Whether this is what a rank sees when another has gone."""
    if isinstance(error, dist.DistBackendError):
        return not _NCCL_OWN_FAULT.search(str(error))
    if isinstance(error, dist.DistError):
        return True
    return isinstance(error, RuntimeError) and _GLOO_PEER.search(str(error)) is not None
