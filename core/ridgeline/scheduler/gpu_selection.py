"""Which GPUs a run may use, given its settings and the installed build of torch."""

import functools
import importlib.util
import re
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ridgeline.common.subprocess_rpc import call_in_subprocess
from ridgeline.errors import InputError
from ridgeline.scheduler.gpus import Gpu, read_driver_cuda_version, read_visible_gpus
from ridgeline.settings.schema import Settings

# The compute capabilities in torch's official builds: Maxwell to Hopper up to CUDA 12.6, and
# Turing or newer from CUDA 12.8.
_MAXWELL, _TURING, _BLACKWELL = (5, 0), (7, 5), (10, 0)
_INSTALL_COMMAND = (
    "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/"
)


def can_use_gpu(settings: Settings) -> bool:
    return settings.device != "cpu" and settings.agent.supports_gpu


def find_usable_gpus(settings_list: Sequence[Settings]) -> list[Gpu]:
    """The visible GPUs, if torch has CUDA. NVML is queried only if a run can use a GPU."""
    gpus = read_visible_gpus() if any(map(can_use_gpu, settings_list)) else []
    return gpus if gpus and read_torch_cuda_version() else []


def select_eligible_gpus(settings: Settings, usable_gpus: Sequence[Gpu]) -> tuple[str, ...]:
    """The UUIDs of the GPUs that `device` and `queue.gpus` allow; empty for a run on the CPU."""
    if not can_use_gpu(settings):
        return ()
    index, allowed = settings.device.partition(":")[2], settings.queue.gpus
    candidates = usable_gpus[int(index) : int(index) + 1] if index else usable_gpus
    candidates = [gpu for gpu in candidates if not allowed or gpu.index in allowed]
    eligible = tuple(gpu.uuid for gpu in candidates if not describe_incompatibility(gpu))
    if candidates and not eligible:
        raise InputError(describe_incompatibility(candidates[0]))
    if eligible or (settings.device == "auto" and not allowed):
        return eligible
    restriction = f" with queue.gpus = {list(allowed)}" if allowed else ""
    available = ", ".join(f"cuda:{n} (GPU {gpu.index})" for n, gpu in enumerate(usable_gpus))
    raise InputError(
        f"device = {settings.device!r}{restriction} matches no GPU here: torch can use "
        f"{available or 'no GPU'}. Pass --set device=cpu, or run `ridgeline doctor`."
    )


def describe_incompatibility(gpu: Gpu) -> str:
    """Why the installed torch cannot use `gpu`, and the fix; empty if no cause is known."""
    capability, torch_cuda = gpu.compute_capability, read_torch_cuda_version()
    if not (capability and torch_cuda and (driver_cuda := read_driver_cuda_version())):
        return ""
    is_driver_too_old = driver_cuda[0] < torch_cuda[0]  # minor versions are compatible
    has_kernels = (
        capability >= _TURING if torch_cuda >= (12, 8) else _MAXWELL <= capability < _BLACKWELL
    )
    if has_kernels and not is_driver_too_old:
        return ""
    # Importing torch takes seconds, so it only confirms: a custom build may have other kernels,
    # and NVIDIA's forward compatibility package supports an older driver.
    torch = _probe_torch()
    if is_driver_too_old and not torch["gpus"]:
        cause = "the driver supports only CUDA {}.{}".format(*driver_cuda)
    elif torch["gpus"] and not any(
        _can_execute(name, capability) for name in torch["architectures"]
    ):
        cause = "it has no kernels for compute capability {}.{}".format(*capability)
    else:
        return ""
    return (
        f"torch {torch['version']}, built for CUDA {torch['cuda']}, cannot use GPU {gpu.index} "
        f"({gpu.name}): {cause}. {_suggest_fix(capability, driver_cuda[0])}"
    )


@functools.cache
def read_torch_cuda_version() -> tuple[int, ...] | None:
    """The (major, minor) CUDA version that torch was built for, read without importing torch."""
    torch = importlib.util.find_spec("torch")
    if not (torch and torch.origin):
        return None
    version = runpy.run_path(str(Path(torch.origin).with_name("version.py")))["cuda"]
    return tuple(map(int, version.split(".")[:2])) if version else None


@functools.cache
def _probe_torch() -> Any:
    return call_in_subprocess("ridgeline.training.runtime:probe_torch")


def _can_execute(architecture: str, capability: tuple[int, int]) -> bool:
    """Machine code (`sm_86`) runs on later minor versions, PTX (`compute_86`) on all later GPUs."""
    target = divmod(int(re.sub(r"\D", "", architecture)), 10)
    return target <= capability and (
        architecture.startswith("compute") or target[0] == capability[0]
    )


def _suggest_fix(capability: tuple[int, int], driver_cuda_major: int) -> str:
    if capability < _MAXWELL:
        return "No build of torch supports it: pass --set device=cpu."
    if capability < _BLACKWELL and driver_cuda_major >= 12:
        return f"Run: {_INSTALL_COMMAND}cu126"
    if capability >= _BLACKWELL and driver_cuda_major >= 13:
        return f"Run: {_INSTALL_COMMAND}cu130"
    build = "cu130" if capability >= _TURING else "cu126"
    return f"Upgrade the NVIDIA driver to 580, then run: {_INSTALL_COMMAND}{build}"
