"""Choosing the network interface for gloo and NCCL."""

import contextlib
import os
from pathlib import Path

import psutil

_NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"


def use_interface_of(address: str) -> None:
    """Have both backends use the interface with this address, unless the user has chosen one."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if not _set_in_nccl_conf(_NCCL_INTERFACE):
                os.environ.setdefault(_NCCL_INTERFACE, f"={name}")  # without "=", eth1 would also match eth10


def _set_in_nccl_conf(variable: str) -> bool:
    """Whether one of NCCL's own files sets the variable. The environment would override it."""
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            if any(line.startswith(f"{variable}=") for line in Path(path).read_text(errors="replace").splitlines()):
                return True
    return False
