"""The number of CPUs that a container allows."""

from __future__ import annotations

import math
from contextlib import suppress
from pathlib import Path


def get_cpu_quotas(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> list[int]:
    """Return the CPU limits of this process's control groups, version 1 or 2, rounded up."""
    groups = {Path()}
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            groups |= {group, *group.parents}
    quotas = []
    for group in groups:
        for directory, names in ((root, ["cpu.max"]), (root / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = " ".join((directory / group / name).read_text() for name in names).split()
                quotas += [math.ceil(int(quota) / int(period))] if int(quota) > 0 else []
    return quotas
