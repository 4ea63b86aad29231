"""The machine's NVIDIA GPUs and MIG slices, read through NVML."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil


@dataclass(frozen=True)
class Gpu:
    index: int
    """The index that nvidia-smi shows. A MIG slice has its parent's."""
    uuid: str
    name: str
    memory_used: int = 0
    memory_total: int = 0
    utilization_percent: int = 0
    other_user_process_count: int = 0
    unknown_process_count: int = 0
    """Processes of unknown owner. Inside a container that is all of them, ridgeline's included."""
    compute_capability: tuple[int, int] | None = None
    parent_uuid: str = ""
    """Of a MIG slice: the UUID of its GPU."""


def read_gpus() -> list[Gpu]:
    """Every GPU that responds to NVML, or its slices if MIG is on. Empty without a driver."""
    if not (nvml := _load_nvml()):
        return []
    gpu_count = _query_nvml(nvml.nvmlDeviceGetCount) or 0
    return [gpu for n in range(gpu_count) for gpu in _query_nvml(_read_slices, nvml, n) or ()]


def read_visible_gpus() -> list[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES selects, in `cuda:N` order."""
    gpus, identifiers = read_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if identifiers is None:
        return gpus
    visible = []
    for identifier in identifiers.split(","):
        if not (gpu := _find_gpu(gpus, identifier.strip())):
            break  # as in CUDA, -1 or any other invalid identifier ends the list
        visible.append(gpu)
    return visible


@functools.cache
def read_driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA version that the driver supports, as (major, minor)."""
    nvml = _load_nvml()
    version = nvml and _query_nvml(nvml.nvmlSystemGetCudaDriverVersion)
    return (version // 1000, version % 1000 // 10) if version else None


def _find_gpu(gpus: Sequence[Gpu], identifier: str) -> Gpu | None:
    """`identifier` is an index or a UUID prefix. A GPU with MIG on gives its first slice."""
    if identifier.startswith("MIG-"):
        unlisted = Gpu(-1, identifier, "MIG slice")  # as in the older form MIG-GPU-UUID/1/0
        return next((gpu for gpu in gpus if gpu.uuid.startswith(identifier)), unlisted)
    if identifier.startswith("GPU-"):
        return next((g for g in gpus if (g.parent_uuid or g.uuid).startswith(identifier)), None)
    return next((gpu for gpu in gpus if str(gpu.index) == identifier), None)


@functools.cache
def _load_nvml() -> Any:
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml
    return None


def _query_nvml(query: Callable[..., Any], *args: Any) -> Any:
    """The result of `query(*args)`, or None: not every GPU and driver supports every query."""
    with contextlib.suppress(_load_nvml().NVMLError):
        return query(*args)
    return None


def _read_slices(nvml: Any, index: int) -> list[Gpu]:
    """The MIG slices of GPU `index`, or the whole GPU if MIG is off."""
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    gpu, mig_modes = (
        _read_device(nvml, index, handle),
        _query_nvml(nvml.nvmlDeviceGetMigMode, handle),
    )
    if not (mig_modes and mig_modes[0]):  # the current mode, then the pending one
        return [gpu]
    return [
        replace(
            _read_device(nvml, index, slice_handle),
            compute_capability=gpu.compute_capability,
            parent_uuid=gpu.uuid,
        )
        for n in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle))
        if (slice_handle := _query_nvml(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, n))
    ]


def _read_device(nvml: Any, index: int, handle: Any) -> Gpu:
    memory = _query_nvml(nvml.nvmlDeviceGetMemoryInfo, handle)
    utilization = _query_nvml(nvml.nvmlDeviceGetUtilizationRates, handle)
    processes = _query_nvml(nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
    uids = [_get_process_uid(process.pid) for process in processes]
    return Gpu(
        index,
        nvml.nvmlDeviceGetUUID(handle),
        nvml.nvmlDeviceGetName(handle),
        memory.used if memory else 0,
        memory.total if memory else 0,
        utilization.gpu if utilization else 0,
        other_user_process_count=sum(uid not in (None, os.getuid()) for uid in uids),
        unknown_process_count=uids.count(None),
        compute_capability=_query_nvml(nvml.nvmlDeviceGetCudaComputeCapability, handle),
    )


def _get_process_uid(pid: int) -> int | None:
    try:
        return psutil.Process(pid).uids().real
    except psutil.Error:
        return None
