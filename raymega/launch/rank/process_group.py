"""Forming a rank's process groups, under Ray or torchrun."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from raymega.errors import TrainingError

_ADVICE = (
    "Check that the nodes can reach each other on the interface that NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME names, "
    "that each rank has a GPU of its own, and that /dev/shm has room; with NCCL_DEBUG=INFO, NCCL says more"
)


class SetupError(TrainingError):
    """The process groups could not be formed. Unless a peer died meanwhile, the machines are set up wrongly."""


def init_process_group(device: torch.device, timeout: timedelta, **rendezvous: Any) -> None:
    """Given its device, NCCL makes each communicator along with its group, and not in the middle of the first step."""
    if device.type == "cuda":
        dist.init_process_group("nccl", timeout=timeout, device_id=device, **rendezvous)
    else:
        dist.init_process_group("gloo", timeout=timeout, **rendezvous)


@contextlib.contextmanager
def setting_up() -> Iterator[None]:
    """Raise `SetupError` for a failure in the block. Its type alone is the same as that of a peer's later death."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise SetupError(f"the ranks could not connect: {str(error).strip()}\n{_ADVICE}") from error
