"""What the machine that we are on has."""

import os
from functools import cache
from pathlib import Path

from qcc.targets.cpu import HOST_TRIPLE
from qcc.targets.target import Caches, Target


@cache
def features() -> frozenset[str]:
    """The features that both the CPU and the operating system allow."""
    import llvmlite.binding as llvm

    try:
        return frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)
    except RuntimeError:  # LLVM cannot ask on this system
        return frozenset()


def missing(target: Target) -> list[str]:
    """What this machine lacks to run code for a CPU target."""
    if target.triple != HOST_TRIPLE:
        return [f"the {target.triple.split('-')[0]} architecture"]
    return [feature for feature in target.features if feature not in features()]


def caches(default: Caches) -> Caches:
    sizes: dict[str, int] = {}
    try:
        for entry in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
            level, kind, size = (
                (entry / name).read_text().strip() for name in ("level", "type", "size")
            )
            if kind != "Instruction" and size.endswith("K"):
                sizes[level] = int(size[:-1]) * 1024
    except (OSError, ValueError):
        return default
    return Caches(sizes.get("1") or default.l1, sizes.get("2") or default.l2)


def usable_cores() -> int:
    """The cores that this process may use: its affinity, capped by its cgroup's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, int(quota) // int(period)))
    except (OSError, ValueError):  # no cgroup, or the quota is "max"
        return cores
