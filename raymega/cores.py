"""How many cores this process may use."""

import contextlib
import os
from pathlib import Path

# A container's quota and period, in cgroups 2 and 1.
_QUOTAS = (["/sys/fs/cgroup/cpu.max"], ["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"])


def available_cores() -> int:
    """Count them under the affinity mask and the container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in _QUOTAS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or the quota is "max"
            quota, period = (int(word) for file in files for word in Path(file).read_text().split())
            cores = min(cores, max(1, quota // period)) if quota > 0 else cores
    return cores
