"""Tracing the steps of `run.profile`, and saying where their time went."""

import gzip
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from raymega.engine.stopwatch import Stopwatch
from raymega.job.messages import Event, File, Link
from raymega.parallel.mesh import Mesh

_PHASES = ("data", "forward", "backward", "totals", "optimizer", "evaluation", "saving")


class Profiler:
    """Under Nsight the window gets NVTX ranges and no trace: a GPU serves one profiler at a time."""

    def __init__(
        self, window: tuple[int, int] | None, nsight: bool, mesh: Mesh, stopwatch: Stopwatch, link: Link
    ) -> None:
        self.window = window
        self.nsight = nsight
        self.mesh = mesh
        self.stopwatch = stopwatch
        self.link = link
        self._trace: Any = None
        self._first: int | None = None  # the step at which tracing began, while it lasts
        self._began = 0.0
        self._seconds: Counter[str] = Counter()  # by phase

    def before(self, step: int) -> None:
        if self.window is None or self._first is not None or not self.window[0] <= step <= self.window[1]:
            return
        self.stopwatch.take()  # what the step before left
        if not self.nsight:
            activities = [ProfilerActivity.CPU]
            if self.mesh.device.type == "cuda":
                activities.append(ProfilerActivity.CUDA)
            self._trace = profile(activities=activities)
            self._trace.start()
        self._first = step
        self._began = time.perf_counter()
        self._seconds.clear()
        self.stopwatch.labelled = True

    def after(self, step: int, seconds: Mapping[str, float], ending: bool) -> None:
        """Take the step's phases. `ending` says that no step follows."""
        if self.window is None or self._first is None:
            return
        self._seconds.update(seconds)
        if step < self.window[1] and not ending:
            return
        if self.mesh.device.type == "cuda":
            torch.cuda.synchronize()
        self._seconds.update(self.stopwatch.take())
        self._report(self._first, step, time.perf_counter() - self._began)
        self._first = None
        self.stopwatch.labelled = False

    def _report(self, first: int, last: int, total: float) -> None:
        seconds: dict[str, float] = {phase: self._seconds[phase] for phase in _PHASES}
        seconds["backward"] = self._seconds["passes"] - seconds["forward"]  # in a pipeline, with the idle time
        seconds["other"] = max(0.0, total - sum(seconds.values()))
        if self._trace is not None:
            self._trace.stop()
            seconds["communication (within those)"] = self._communication_seconds()
            with tempfile.TemporaryDirectory(prefix="raymega-") as scratch:
                file = Path(scratch, "trace.json")
                self._trace.export_chrome_trace(str(file))
                name = f"trace-step-{first:06d}-rank-{self.mesh.world.rank:05d}.json.gz"
                self.link.send(File(f"profile/{name}", gzip.compress(file.read_bytes(), 1), attach=True))
            self._trace = None
        if self.mesh.world.rank == 0:
            each = {phase: value / (last - first + 1) for phase, value in seconds.items()}
            rows = [f"  {phase:30}{each[phase]:9.4f} s {value / total:5.0%}" for phase, value in seconds.items()]
            message = "\n".join([f"Where a step went on rank 0, over steps {first} to {last}:", *rows])
            self.link.send(Event("profile", message, {"step": last, "seconds": each}))

    def _communication_seconds(self) -> float:
        events = self._trace.key_averages()
        if self.mesh.device.type == "cuda":
            return sum(event.device_time_total for event in events if event.key.startswith("nccl:")) / 1e6
        # A send lasts as long as the receive that goes with it.
        calls = [event for event in events if event.key.startswith("gloo:") and event.key != "gloo:send"]
        return sum(event.cpu_time_total for event in calls) / 1e6
