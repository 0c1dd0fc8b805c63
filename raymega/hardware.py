"""The cores and the memory that this process may use."""

import contextlib
import os
import resource
from pathlib import Path

# A container's quota and period, in cgroups 2 and 1.
_QUOTAS = (["/sys/fs/cgroup/cpu.max"], ["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"])
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_UNRECLAIMABLE = {"memory.max": ("anon", "shmem"), "memory.limit_in_bytes": ("total_rss", "total_shmem")}


def available_cores() -> int:
    """Count the cores that the affinity mask and the container's quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in _QUOTAS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or the quota is "max"
            quota, period = (int(word) for file in files for word in Path(file).read_text().split())
            if quota > 0:
                cores = min(cores, max(1, quota // period))
    return cores


def memory_per_worker(workers: int) -> int:
    """Return a worker's bytes of this machine's memory, if workers fill its cores before they go to another."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for file in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or the limit is "max"
            total = min(total, int(Path(file).read_text()))
    return total // min(workers, os.cpu_count() or 1)


def available_memory() -> int:
    """Return how many more bytes this process can take, within its own limits and those of a container or Slurm."""
    import psutil

    used = psutil.Process().memory_info()
    room = [psutil.virtual_memory().available]
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            room.append(limit - taken)
    for file in _memory_limit_files():
        with contextlib.suppress(OSError, ValueError):  # no such file, or the limit is "max"
            room.append(int(file.read_text()) - used.rss)
    return max(0, min(room))


def unused_memory() -> int:
    """Return how many more bytes all processes of this machine, container or Slurm job can take together."""
    import psutil

    room = [psutil.virtual_memory().available]
    for file in _memory_limit_files():
        with contextlib.suppress(OSError, ValueError):  # no such file, or the limit is "max"
            counts = dict(line.split() for line in (file.parent / "memory.stat").read_text().splitlines())
            room.append(int(file.read_text()) - sum(int(counts.get(kind, 0)) for kind in _UNRECLAIMABLE[file.name]))
    return max(0, min(room))


def _memory_limit_files() -> list[Path]:
    """Return those of this process's cgroups and of all above them."""
    files = [Path(file) for file in _MEMORY_LIMITS]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for root in map(Path, _MEMORY_LIMITS):
                files += [root.parent / folder / root.name for folder in (group, *group.parents)]
    return files
