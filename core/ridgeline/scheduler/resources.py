"""The machine's usable cores, memory and disk, and its current utilization.

A container or a Slurm job may limit them.
"""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from ridgeline.scheduler.gpus import Gpu, read_visible_gpus

GB = 10**9
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


class MemoryInfo(NamedTuple):
    """In bytes."""

    total: int
    available: int


def get_usable_cpus() -> frozenset[int]:
    if psutil.LINUX:
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def count_usable_cores() -> int:
    limits = [len(get_usable_cpus())]
    for cgroup in _list_cgroups("cpu"):
        match _read_limits(cgroup, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(round(quota / period))
    return max(1, min(limits))


def get_usable_memory() -> MemoryInfo:
    memory = psutil.virtual_memory()
    limits = [memory.total]
    for cgroup in _list_cgroups("memory"):
        limits += _read_limits(cgroup, "memory.max", "memory.limit_in_bytes")
    return MemoryInfo(min(limits), min(*limits, memory.available))


def get_free_disk_bytes(path: Path) -> int:
    """Free space on the file system of `path`, which need not exist yet."""
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def _list_cgroups(controller: str) -> Iterator[Path]:
    """The directories of this process's cgroup (v1 or v2) and of its ancestors."""
    if not CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            leaf = Path(name.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / cgroup for cgroup in (leaf, *leaf.parents))


def _read_limits(cgroup: Path, *file_names: str) -> list[int]:
    """The integers in the readable files. `max` and -1, which mean no limit, are skipped."""
    files = [cgroup / name for name in file_names if os.access(cgroup / name, os.R_OK)]
    return [int(token) for file in files for token in file.read_text().split() if token.isdigit()]


@dataclass(frozen=True)
class ResourceUsage:
    cpu_percent: float
    """Mean over the usable CPUs, since this thread's previous call of `read_resource_usage`."""
    memory_used: int
    memory_total: int
    gpus: list[Gpu]


def read_resource_usage() -> ResourceUsage:
    cpus, memory = get_usable_cpus(), psutil.virtual_memory()
    loads = [load for cpu, load in enumerate(psutil.cpu_percent(percpu=True)) if cpu in cpus]
    mean_load, memory_used = sum(loads) / max(1, len(loads)), memory.total - memory.available
    return ResourceUsage(mean_load, memory_used, memory.total, read_visible_gpus())
