"""A run's resource request, from its settings: cores, memory, disk, GPUs and time on a CPU."""

import os
from collections.abc import Sequence

from humanize import naturaldelta
from msgspec.structs import replace

from ridgeline.scheduler.gpu_selection import select_eligible_gpus
from ridgeline.scheduler.gpus import Gpu
from ridgeline.scheduler.queue import ResourceRequest
from ridgeline.scheduler.resources import GB, count_usable_cores
from ridgeline.settings.environments import AtariSettings, PathSettings
from ridgeline.settings.schema import Settings

MAX_CORES_PER_RUN = 16
"""The most cores that a run gets automatically. More no longer speed up an update."""
PROCESS_BYTES = 600 * 10**6
"""Resident memory of a process with torch and an environment loaded."""
_CORE_FLOPS_PER_SECOND = 90e9
"""Sustained float32 throughput of one server core over a whole update."""
_LOG_BYTES_PER_STEP = 3
_ATARI_COMPRESSION_RATIO = 0.1
"""Atari frames compress to about 0.05 of their size; other observations hardly compress."""


def make_resource_request(
    settings: Settings, cores: int, usable_gpus: Sequence[Gpu]
) -> ResourceRequest:
    """`cores` is the run's share, which an agent without workers uses as its thread count."""
    gpus, queue = select_eligible_gpus(settings, usable_gpus), settings.queue
    malmo_addresses = get_malmo_addresses(settings)
    thread_count = os.environ.get("OMP_NUM_THREADS", "")
    if (worker_count := settings.agent.worker_count) is not None:
        cores = 1 if malmo_addresses else worker_count  # Malmo workers mostly block on the server
    elif gpus:
        cores = 1
    elif thread_count.isdecimal():
        cores = max(1, int(thread_count))
    return ResourceRequest(
        cores=cores,
        memory_bytes=estimate_memory_bytes(settings),
        disk_bytes=estimate_disk_bytes(settings) + int(queue.spare_disk_gb * GB),
        gpus=gpus,
        runs_per_gpu=queue.runs_per_gpu,
        share_gpu=queue.share_gpu,
        start_immediately=queue.at_once,
        malmo_addresses=malmo_addresses,
    )


def get_malmo_addresses(settings: Settings) -> tuple[str, ...]:
    return settings.env.malmo_addresses if isinstance(settings.env, PathSettings) else ()


def compute_cores_per_run(run_count: int) -> int:
    return max(1, min(count_usable_cores() // max(1, run_count), MAX_CORES_PER_RUN))


def resolve_worker_count(settings: Settings, local_cores: int, on_slurm: bool) -> Settings:
    """Replace `agent.workers = 0` with one worker per Minecraft server, or else per core."""
    if settings.agent.worker_count != 0:
        return settings
    cores = settings.slurm.cpus if on_slurm else local_cores
    worker_count = len(get_malmo_addresses(settings)) or cores
    return replace(settings, agent=settings.agent.with_worker_count(worker_count))


def estimate_memory_bytes(settings: Settings) -> int:
    if settings.queue.memory_gb:
        return int(settings.queue.memory_gb * GB)
    if (worker_count := settings.agent.worker_count) is not None:
        return PROCESS_BYTES * worker_count
    return 2 * PROCESS_BYTES + estimate_working_memory_bytes(settings)


def estimate_working_memory_bytes(settings: Settings) -> int:
    """Peak memory of a run on the CPU, above that of an idle process."""
    estimate = settings.agent.estimate_resources(settings.steps, settings.env)
    return estimate.replay_bytes + estimate.model_bytes


def estimate_disk_bytes(settings: Settings) -> int:
    """The size of the checkpoints, the replay buffer and the metric logs."""
    estimate = settings.agent.estimate_resources(settings.steps, settings.env)
    ratio = _ATARI_COMPRESSION_RATIO if isinstance(settings.env, AtariSettings) else 1
    log_bytes = _LOG_BYTES_PER_STEP * settings.steps
    return estimate.checkpoint_bytes + int(ratio * estimate.replay_bytes) + log_bytes


def get_slow_cpu_warning(settings: Settings) -> str | None:
    """A warning with the run time on this CPU, if an update takes one core over a second."""
    estimate = settings.agent.estimate_resources(settings.steps, settings.env)
    if estimate.update_flops < _CORE_FLOPS_PER_SECOND:
        return None
    cores, preset = count_usable_cores(), estimate.cpu_preset
    seconds = estimate.total_flops / (_CORE_FLOPS_PER_SECOND * min(cores, MAX_CORES_PER_RUN))
    alternative = f", or add the preset `{preset}`, which suits a CPU" if preset else ""
    return (
        f"On this CPU ({cores} core{'s' * (cores > 1)}), a model of this size will take about "
        f"{naturaldelta(seconds, months=False)} a run. Use a GPU{alternative}."
    )
