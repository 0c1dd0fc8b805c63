"""A trainer's side of taking turns: it stands still between them, and times its own. `trainers.py` gives the turns."""

import json
import os
import socket
import time
from dataclasses import dataclass, field

import torch
from torch.profiler import ProfilerActivity, profile
from workloads import workload

from raymega.engine.process import peak_memory_bytes

_TOP_KERNELS = 30


@dataclass(frozen=True)
class Spec:
    """What one trainer runs. It reaches the trainer's processes as JSON."""

    kind: str  # raymega, or one of the peers
    workload: str
    overrides: dict = field(default_factory=dict)
    warm_up_steps: int = 2
    address: str | None = None  # the socket that gives turns; with none, the trainer ends once it is warm

    @property
    def is_raymega(self):
        return self.kind.startswith("raymega")

    def load(self):
        """Return the config and the task."""
        return workload(self.workload, self.overrides)


class Gate:
    """Called once in every step, always at the same point of it, so that a turn is a whole number of steps."""

    def __init__(self, spec, device):
        self.address, self.device = spec.address, device
        self.steps_left = spec.warm_up_steps
        self.channel = self.profile = None
        self.began = time.perf_counter()

    def __call__(self):
        if self.steps_left == 0:
            self._end_turn()
            self._await_turn()
        self.steps_left -= 1

    def _end_turn(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        report = {"seconds": time.perf_counter() - self.began, "peak_memory_bytes": peak_memory_bytes(self.device)}
        if self.profile is not None:
            self.profile.stop()
            report["kernels"] = _top_kernels(self.profile.key_averages(), self.device)
            self.profile = None
        if self.address is None:
            os._exit(0)
        if self.channel is None:
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(self.address)
            self.channel = connection.makefile("rw")
        print(json.dumps(report), file=self.channel, flush=True)

    def _await_turn(self):
        line = self.channel.readline()
        if not line:
            os._exit(0)  # the benchmark is gone, and a loop that ran on to its end would write a checkpoint
        turn = json.loads(line)
        if turn["profile"]:
            activity = ProfilerActivity.CUDA if self.device.type == "cuda" else ProfilerActivity.CPU
            self.profile = profile(activities=[activity])
            self.profile.start()
        self.steps_left, self.began = turn["steps"], time.perf_counter()


def _top_kernels(events, device):
    """Return the seconds, calls and share of the kernels that took longest; on a CPU, of the operators."""
    if device.type == "cuda":
        kernels = [event for event in events if event.device_type.name == "CUDA" and not event.is_user_annotation]
        times = [(event.self_device_time_total, event.count, event.key) for event in kernels]
    else:
        times = [(event.self_cpu_time_total, event.count, event.key) for event in events]
    total = sum(microseconds for microseconds, _, _ in times) or 1
    return [
        {"name": name, "calls": calls, "seconds": microseconds / 1e6, "share": microseconds / total}
        for microseconds, calls, name in sorted(times, reverse=True)[:_TOP_KERNELS]
    ]
