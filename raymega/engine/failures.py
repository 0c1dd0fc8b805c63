"""Telling what an exception in a rank means. Where torch gives only text, this is the one place that reads it."""

import re
from typing import Literal

import torch
import torch.distributed as dist

from raymega.errors import MEMORY_ADVICE, DataUnreachable, OutOfMemory, RaymegaError

Cause = Literal[
    "final",  # trying again cannot help
    "hardware",  # the rank's GPU failed
    "unreachable",  # the rank's node cannot get at a file
    "builder",  # the process that builds its batches died
    "error",  # anything else of the rank's own
    "setup",  # the process groups could not be formed
    "peer",  # a collective broke, so the cause is probably elsewhere
]

# cuBLAS and NCCL allocate outside torch, and fail with errors of other types.
_NO_MEMORY = re.compile("can't allocate memory|out of memory|CUBLAS_STATUS_ALLOC_FAILED|Failed to CUDA calloc")
# CUDA's words, which also reach us inside the errors of NCCL and Triton. An illegal address or a failed assertion is
# a bug in a kernel, and would follow the run to any other GPU.
_HARDWARE = re.compile(
    "uncorrectable (ECC|NVLink) error|unspecified launch failure|launch timed out|busy or unavailable"
    "|no CUDA-capable device|No CUDA GPUs are available|CUDA( error:)? unknown error|system not yet initialized"
)
# NCCL's errors all have one type, and gloo's have none of their own.
_NCCL_OWN_FAULT = re.compile("ncclInvalidUsage|ncclInvalidArgument|ncclUnhandledCudaError|ncclInternalError")
_GLOO_PEER = re.compile("gloo|by peer|Connection (closed|reset|refused)|Broken pipe")


def cause_of(error: BaseException) -> Cause:
    if isinstance(error, DataUnreachable):
        return "unreachable"
    if explain(error) is not None:
        return "final"
    if is_hardware(error):
        return "hardware"
    if is_secondary(error):
        return "peer"
    if isinstance(error, ChildProcessError):
        return "builder"
    # The system's errors have an errno. pyarrow's are plain OSErrors with none.
    if isinstance(error, OSError) and (error.errno is not None or type(error) is OSError):
        return "unreachable"
    return "error"


def explain(error: BaseException) -> RaymegaError | None:
    """Return the error to show the user, if it needs no traceback."""
    if isinstance(error, RaymegaError):
        return error
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _says(error, _NO_MEMORY):
        return OutOfMemory(f"a worker ran out of memory. {MEMORY_ADVICE}")
    return None


def is_hardware(error: BaseException) -> bool:
    return _says(error, _HARDWARE)


def is_secondary(error: BaseException) -> bool:
    """Whether this is what a rank sees when another has gone."""
    if isinstance(error, dist.DistBackendError):
        return not _says(error, _NCCL_OWN_FAULT)
    return isinstance(error, dist.DistError) or _says(error, _GLOO_PEER)


def _says(error: BaseException, words: re.Pattern[str]) -> bool:
    return isinstance(error, RuntimeError) and words.search(str(error)) is not None
