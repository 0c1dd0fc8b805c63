"""Telling what an exception in a rank means."""

import re

import torch
import torch.distributed as dist

from raymega.errors import MEMORY_ADVICE, OutOfMemory, RaymegaError


def explain(error: BaseException) -> RaymegaError | None:
    """Return the error to show the user, if trying again cannot help."""
    if isinstance(error, RaymegaError):
        return error
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return OutOfMemory(f"a worker ran out of memory. {MEMORY_ADVICE}")
    return None


def is_secondary(error: BaseException) -> bool:
    """Whether this is what a rank sees when another has gone."""
    peer = re.search(r"gloo|NCCL|by peer|Connection (closed|reset|refused)|Broken pipe", str(error))
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and peer is not None)
