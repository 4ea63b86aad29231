"""A fake NVML that reads a list of GPUs from the JSON file that FAKE_GPUS names.

Optional keys: `used`, `pids`, `lost`, `capability`, `driver_cuda` and `mig_slices` (a count).
A GPU's handle is its index, and a MIG slice's handle is its UUID.
"""

import json
import os
from pathlib import Path
from types import SimpleNamespace


class NVMLError(Exception):
    pass


def _read_gpus():
    return json.loads(Path(os.environ["FAKE_GPUS"]).read_text())


def _get_field(handle, key, default):
    return default if isinstance(handle, str) else _read_gpus()[handle].get(key, default)


def nvmlInit():
    if "FAKE_GPUS" not in os.environ:
        raise NVMLError("no driver")


def nvmlDeviceGetCount():
    return len(_read_gpus())


def nvmlDeviceGetHandleByIndex(index):
    if _read_gpus()[index].get("lost"):
        raise NVMLError("the GPU has fallen off the bus")
    return index


def nvmlSystemGetCudaDriverVersion():
    return _get_field(0, "driver_cuda", 13000)


def nvmlDeviceGetCudaComputeCapability(handle):
    if isinstance(handle, str):
        raise NVMLError("invalid argument")
    return tuple(_get_field(handle, "capability", (9, 0)))


def nvmlDeviceGetMigMode(handle):
    if not _get_field(handle, "mig_slices", 0):
        raise NVMLError("not supported")
    return [1, 1]


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(handle, index):
    if index >= _get_field(handle, "mig_slices", 0):
        raise NVMLError("not found")
    return f"MIG-{handle}-{index}"


def nvmlDeviceGetUUID(handle):
    return handle if isinstance(handle, str) else f"GPU-{handle}abc"


def nvmlDeviceGetName(handle):
    return "Fake GPU"


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(used=_get_field(handle, "used", 0), total=80 << 30)


def nvmlDeviceGetUtilizationRates(handle):
    raise NVMLError("not supported")


def nvmlDeviceGetComputeRunningProcesses(handle):
    return [SimpleNamespace(pid=pid) for pid in _get_field(handle, "pids", [])]
