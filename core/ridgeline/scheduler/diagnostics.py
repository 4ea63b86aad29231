"""The checks of `ridgeline doctor`."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from humanize import naturalsize

from ridgeline.common.paths import get_cache_directory, get_data_directory
from ridgeline.common.subprocess_rpc import call_in_subprocess
from ridgeline.errors import InputError, RidgelineError
from ridgeline.scheduler.daemon import get_queue_directory
from ridgeline.scheduler.gpu_selection import describe_incompatibility
from ridgeline.scheduler.gpus import read_gpus, read_visible_gpus
from ridgeline.scheduler.queue_control import is_held, list_queue
from ridgeline.scheduler.resource_estimates import get_malmo_addresses
from ridgeline.scheduler.resources import (
    GB,
    count_usable_cores,
    get_free_disk_bytes,
    get_usable_memory,
)
from ridgeline.scheduler.slurm import client as slurm
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs

MIN_DATA_DISK_BYTES = 2 * GB
MIN_STATE_DISK_BYTES = 20 * 10**6


class Diagnostic(NamedTuple):
    subject: str
    text: str
    fix: str = ""
    """Empty if the check passed."""


def run_diagnostics(root: Path, malmo_addresses: Sequence[str] = ()) -> Iterator[Diagnostic]:
    """Check the machine. The only Minecraft servers it connects to are `malmo_addresses`."""
    memory = get_usable_memory()
    free_memory = f"{naturalsize(memory.available)} of {naturalsize(memory.total)} of memory free"
    yield Diagnostic("machine", f"{count_usable_cores()} usable cores, {free_memory}")
    yield from _check_torch_and_gpus()
    yield _check_roms()
    yield _check_disk("runs", root, "--runs or RIDGELINE_RUNS", MIN_DATA_DISK_BYTES)
    yield _check_disk("datasets", get_data_directory(), "RIDGELINE_DATA", MIN_DATA_DISK_BYTES)
    yield _check_disk("cache", get_cache_directory(), "RIDGELINE_CACHE", MIN_STATE_DISK_BYTES)
    yield _check_queue()
    yield _check_slurm()
    yield from map(_check_malmo_server, malmo_addresses)


def list_user_malmo_addresses(registry: PresetRegistry) -> list[str]:
    """The addresses of the Minecraft servers in the user's own presets."""
    addresses: list[str] = []
    for preset in registry.list_presets():
        if not preset.is_built_in:
            with contextlib.suppress(InputError):  # the preset may be valid only on top of another
                for spec in expand_runs(registry, [preset.name]):
                    addresses += get_malmo_addresses(spec.settings)
    return addresses


def _run_probe(function_name: str, **arguments: Any) -> Any:
    return call_in_subprocess(f"ridgeline.training.runtime:{function_name}", **arguments)


def _check_torch_and_gpus() -> Iterator[Diagnostic]:
    try:
        torch = _run_probe("probe_torch")
    except RidgelineError as error:
        yield Diagnostic("torch", str(error), "Reinstall it: pip install --force-reinstall torch")
        return
    target = f"CUDA {torch['cuda']}" if torch["cuda"] else "the CPU only"
    yield Diagnostic("torch", f"{torch['version']}, built for {target}")
    all_gpus, visible_gpus = read_gpus(), read_visible_gpus()
    if not all_gpus:
        fix = "Install NVIDIA's management library, which comes with nvidia-smi."
        yield Diagnostic("GPUs", "none found, so runs use the CPU", fix if torch["gpus"] else "")
    elif not visible_gpus:
        text = f"CUDA_VISIBLE_DEVICES hides all {len(all_gpus)}"
        yield Diagnostic("GPUs", text, "Unset it to use them.")
    elif fix := next(filter(None, map(describe_incompatibility, visible_gpus)), ""):
        yield Diagnostic("GPUs", "incompatible with this build of torch", fix)
    elif not torch["gpus"]:
        requirement = "that suits the driver (see nvidia-smi)" if torch["cuda"] else "for CUDA"
        fix = f"Install a build of torch {requirement}: https://pytorch.org/get-started"
        yield Diagnostic("GPUs", f"torch can use none of the {len(visible_gpus)}", fix)
    for index, gpu in enumerate(visible_gpus):
        usage = f"{naturalsize(gpu.memory_used)} of {naturalsize(gpu.memory_total)} used"
        if gpu.other_user_process_count or gpu.unknown_process_count:
            usage += "; another user may be on it"
        yield Diagnostic(f"cuda:{index}", f"GPU {gpu.index}, {gpu.name}, {usage}")


def _check_roms() -> Diagnostic:
    try:
        return Diagnostic("ROMs", f"all {_run_probe('probe_roms')} Atari games")
    except RidgelineError as error:
        return Diagnostic("ROMs", str(error), "Run: pip install --force-reinstall ale-py")


def _check_disk(subject: str, directory: Path, option: str, min_free_bytes: int) -> Diagnostic:
    """`option` names the option or environment variable that selects `directory`."""
    ancestor = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK | os.X_OK):
        return Diagnostic(subject, f"cannot write to {directory}", f"Choose another with {option}.")
    free_bytes = get_free_disk_bytes(directory)
    text = f"{naturalsize(free_bytes)} free in {directory}"
    fix = f"Free some space, as with `ridgeline prune`, or choose another disk with {option}."
    return Diagnostic(subject, text, fix if free_bytes < min_free_bytes else "")


def _check_queue() -> Diagnostic:
    disk = _check_disk("queue", get_queue_directory(), "XDG_STATE_HOME", MIN_STATE_DISK_BYTES)
    if disk.fix:
        return disk
    runs = list_queue()
    if held_runs := list(filter(is_held, runs)):
        return Diagnostic("queue", f"{len(held_runs):,} runs held", held_runs[0].message)
    running_count = sum(run.state == "running" for run in runs)
    return Diagnostic("queue", f"{running_count:,} running, {len(runs) - running_count:,} waiting")


def _check_slurm() -> Diagnostic:
    if not slurm.is_installed():
        return Diagnostic("Slurm", "not installed; only `run --slurm` needs it")
    try:
        partitions = slurm.run_command("sinfo", "--noheader", "--format=%P").split()
    except RidgelineError as error:
        fix = "Only `run --slurm` needs it. Use a login node, or check SLURM_CONF."
        return Diagnostic("Slurm", str(error), fix)
    return Diagnostic("Slurm", f"partitions {', '.join(partitions)}")


def _check_malmo_server(address: str) -> Diagnostic:
    try:
        _run_probe("probe_malmo_server", address=address)
    except RidgelineError as error:
        return Diagnostic("Minecraft", f"{address} is not ready", str(error))
    return Diagnostic("Minecraft", f"{address} responds")
