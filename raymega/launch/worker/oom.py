"""Asking the kernel whether it has just killed a process for memory. The SIGKILL itself does not say."""

import contextlib
import math
import time
from pathlib import Path

_RECENT_SECONDS = 5.0


class OomMonitor:
    """Call `poll` about once a second, so that an old kill of some other process is not taken for a new one."""

    def __init__(self) -> None:
        self._count = count_oom_kills()
        self._rose_at = -math.inf

    def poll(self) -> None:
        count = count_oom_kills()
        if count > self._count:
            self._rose_at = time.monotonic()
        self._count = count

    def just_killed(self) -> bool:
        self.poll()
        return time.monotonic() - self._rose_at < _RECENT_SECONDS


def count_oom_kills(root: Path = Path("/")) -> int:
    """Count the kills in this process's cgroup, or else on the whole machine. Zero where neither can be read."""
    for file in (*_cgroup_counters(root), root / "proc/vmstat"):
        for line in _lines(file):
            name, _, value = line.partition(" ")
            if name == "oom_kill":
                return int(value)
    return 0


def _cgroup_counters(root: Path) -> list[Path]:
    files = []
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.events"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.oom_control"
        else:
            continue
        files += [mount / group.lstrip("/") / name, mount / name]  # a container may see its own group as the top
    return files


def _lines(file: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return file.read_text().splitlines()
    return []
