"""Common accelerators, by their makers' nominal figures. None of these was measured."""

import difflib
import re
from dataclasses import dataclass

from raymega.config.schema import Precision
from raymega.errors import UserError
from raymega.hardware import memory_per_worker

CPU = "cpu"
_MOST_DEVICES = 2**20


@dataclass(frozen=True)
class Device:
    name: str
    memory_gib: float  # what CUDA offers, which is less than the name says
    half: float  # dense TFLOP/s
    tf32: float
    fp32: float
    fp64: float
    link: float  # GB/s that one device sends within its node
    network: float  # and between nodes, in a typical cloud
    per_node: int = 8
    bf16: bool = True

    @property
    def gpu(self) -> bool:
        return self.name != CPU

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30)

    def flops(self, precision: Precision) -> float:
        return 1e12 * {"tf32": self.tf32, "fp32": self.fp32, "fp64": self.fp64}.get(precision, self.half)


DEVICES = (
    Device("T4", 14.6, 65, 8.1, 8.1, 0.25, 8, 1.5, per_node=4, bf16=False),
    Device("V100-16GB", 15.7, 125, 15.7, 15.7, 7.8, 150, 3, bf16=False),
    Device("V100-32GB", 31.7, 125, 15.7, 15.7, 7.8, 150, 6, bf16=False),
    Device("L4", 22, 121, 60, 30, 0.5, 16, 1.5),
    Device("A10G", 22, 70, 35, 31, 0.5, 16, 1.5),
    Device("RTX4090", 23.5, 165, 83, 83, 1.3, 16, 1.5),
    Device("L40S", 44.4, 362, 183, 92, 1.4, 16, 6),
    Device("A100-40GB", 39.4, 312, 156, 19.5, 19.5, 300, 6),
    Device("A100-80GB", 79.1, 312, 156, 19.5, 19.5, 300, 25),
    Device("H100-80GB", 79.1, 989, 494, 67, 67, 450, 50),
    Device("H200", 139.7, 989, 494, 67, 67, 450, 50),
    Device("B200", 178, 2250, 1100, 75, 37, 900, 50),
)


def this_cpu(workers: int) -> Device:
    """A worker's share of this machine's memory, with round figures for one core and for gloo."""
    return Device(CPU, memory_per_worker(workers) / 2**30, 0.1, 0.1, 0.1, 0.05, 1, 1, per_node=workers)


def parse_devices(text: str) -> tuple[int, Device]:
    """Read `32xA100-80GB`. The count may be left out, and so may the memory of a device that comes in one size."""
    match = re.fullmatch(r"(?:(\d{1,9})\s*[x*]\s*)?(.*)", text.strip(), re.IGNORECASE | re.DOTALL)
    assert match is not None
    count = int(match[1] or 1)
    name = match[2].upper()
    if not 1 <= count <= _MOST_DEVICES:
        raise UserError(f"--devices {text} must count from 1 to {_MOST_DEVICES:,} devices, as in 32xA100-80GB")
    if name == CPU.upper():
        return count, this_cpu(count)
    found = [device for device in DEVICES if name in (device.name, device.name.partition("-")[0])]
    if len(found) == 1:
        return count, found[0]
    names = [device.name for device in DEVICES]
    close = [device.name for device in found] or difflib.get_close_matches(name, names, 1, 0.4)
    hint = f"did you mean {' or '.join(f'{count}x{each}' for each in close)}? " if close else ""
    raise UserError(f"--devices {text} names no single known device; {hint}The devices are {', '.join(names)} and cpu")
