"""Allocating cores, memory and GPUs to queued runs."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from humanize import naturalsize

from ridgeline.scheduler.gpus import Gpu, read_gpus
from ridgeline.scheduler.queue import LaunchContext, QueueEntry, ResourceRequest, WaitReason
from ridgeline.scheduler.resources import MemoryInfo, get_free_disk_bytes, get_usable_memory


class Allocation(NamedTuple):
    """The resources that a running run occupies."""

    context: LaunchContext
    resources: ResourceRequest
    gpu_uuid: str = ""

    @classmethod
    def from_device(
        cls, context: LaunchContext, resources: ResourceRequest, device: str
    ) -> "Allocation":
        index = device.partition(":")[2]
        return cls(context, resources, context.gpus[int(index)] if index and resources.gpus else "")

    @property
    def device(self) -> str:
        return f"cuda:{self.context.gpus.index(self.gpu_uuid)}" if self.gpu_uuid else "cpu"


class ResourcePool:
    """The machine's resources in one scheduling pass. Call `allocate` in queue order."""

    def __init__(self, allocations: Iterable[Allocation]) -> None:
        self._allocations = list(allocations)
        self._get_free_disk_bytes = functools.cache(get_free_disk_bytes)
        self._reserved_cpus: set[int] = set()
        """CPUs that an earlier run waits for, so that small runs cannot starve a large one."""

    def allocate(self, context: LaunchContext, entry: QueueEntry) -> Allocation | WaitReason:
        """Reserve the resources of `entry`, or return why it must wait."""
        request, root = entry.resources, entry.path.rpartition("/")[0]
        if self._get_free_disk_bytes(Path(root)) < request.disk_bytes:
            return WaitReason(
                f"Held until {naturalsize(request.disk_bytes)} of disk is free in {root}. "
                "Free some space, as with `ridgeline prune`.",
                hold="disk",
            )
        addresses = set(request.malmo_addresses)
        if any(addresses & set(other.resources.malmo_addresses) for other in self._allocations):
            return WaitReason("Waiting for Minecraft, which another run is using.")
        gpu_uuid = self._select_gpu(request)
        if request.gpus and not gpu_uuid:
            if all(self._is_blocked_by_other_users(uuid, request) for uuid in request.gpus):
                return WaitReason(
                    "Waiting for a GPU: other users are on them (see queue.share_gpu)."
                )
            return WaitReason("Waiting for a free GPU.")
        if not request.start_immediately and (reason := self._find_shortage(context, request)):
            self._reserved_cpus |= context.cpus
            return reason
        self._allocations.append(allocation := Allocation(context, request, gpu_uuid))
        return allocation

    def _find_shortage(self, context: LaunchContext, request: ResourceRequest) -> WaitReason | None:
        """Check cores and memory. A request that exceeds the machine is granted when it is idle."""
        used_cores = sum(
            other.resources.cores
            for other in self._allocations
            if other.context.cpus & context.cpus
        )
        if self._reserved_cpus & context.cpus or (
            used_cores and used_cores + request.cores > context.cores
        ):
            return WaitReason()
        allocated_bytes = sum(other.resources.memory_bytes for other in self._allocations)
        if allocated_bytes and request.memory_bytes > min(
            self._memory.available, self._memory.total - allocated_bytes
        ):
            return WaitReason(f"Waiting for {naturalsize(request.memory_bytes)} of memory.")
        return None

    def _select_gpu(self, request: ResourceRequest) -> str:
        """The UUID of the available GPU with the fewest runs, then the most free memory, or ""."""
        candidates = []
        for uuid in request.gpus:
            running = [other.resources for other in self._allocations if other.gpu_uuid == uuid]
            run_limit = min(other.runs_per_gpu for other in (request, *running))
            if len(running) < run_limit and not self._is_blocked_by_other_users(uuid, request):
                gpu = self._get_gpu(uuid)
                free_bytes = gpu.memory_total - gpu.memory_used
                candidates.append((len(running), -free_bytes, gpu.index, uuid))
        return min(candidates)[-1] if candidates else ""

    def _is_blocked_by_other_users(self, uuid: str, request: ResourceRequest) -> bool:
        gpu = self._get_gpu(uuid)
        own_run_count = sum(other.gpu_uuid == uuid for other in self._allocations)
        return not request.share_gpu and (
            gpu.other_user_process_count > 0 or gpu.unknown_process_count > own_run_count
        )

    def _get_gpu(self, uuid: str) -> Gpu:
        return self._gpus_by_uuid.get(uuid) or Gpu(-1, uuid, "unlisted")

    @functools.cached_property
    def _gpus_by_uuid(self) -> dict[str, Gpu]:
        return {gpu.uuid: gpu for gpu in read_gpus()}

    @functools.cached_property
    def _memory(self) -> MemoryInfo:
        return get_usable_memory()
