"""Querying and controlling jobs through Slurm's command-line clients."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ridgeline.errors import RidgelineError

COMMAND_TIMEOUT_SECONDS = 30
_FILTER_VARIABLE_PREFIXES = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")
"""These variables act as options: SQUEUE_PARTITION, for one, hides the other partitions' jobs."""


class JobStatus(NamedTuple):
    state: str
    reason: str


class _PendingJob(NamedTuple):
    job_id: str
    partition: str
    priority: int
    nice: int


def is_installed() -> bool:
    return shutil.which("sbatch") is not None


def get_jobs_directory(root: Path) -> Path:
    """The directory for submitit's scripts, logs and pickles, which is outside every run."""
    return root / ".slurm"


def run_command(*arguments: str) -> str:
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith(_FILTER_VARIABLE_PREFIXES)
    }
    try:
        process = subprocess.run(
            arguments,
            capture_output=True,
            text=True,
            env=environment,
            timeout=COMMAND_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RidgelineError(f"Cannot reach Slurm: {error}. See `ridgeline doctor`.") from None
    if process.returncode:
        raise RidgelineError("Slurm reports: " + process.stderr.strip().rpartition("\n")[2])
    return process.stdout


@functools.cache
def has_gpus(partition: str) -> bool:
    """Whether `partition` has GPUs. It may be a comma-separated list, or empty for the default."""
    for line in run_command("sinfo", "--all", "--noheader", "--format=%P|%G").splitlines():
        name, _, gres = line.partition("|")  # the default partition's name ends in *
        is_selected = name.rstrip("*") in partition.split(",") if partition else name.endswith("*")
        if is_selected and includes_gpu(gres):
            return True
    return False


def includes_gpu(gres: str) -> bool:
    """Whether a list of generic resources, such as `scratch:10,gpu:a100:2`, has a GPU."""
    return bool(re.search(r"(^|,)(gres[:/])?gpu\b", gres))


def read_jobs() -> dict[str, JobStatus]:
    """This user's jobs by id. Slurm purges a job some minutes after it ends.

    Many clusters keep no accounting, so this uses squeue where submitit would use sacct.
    """
    output = run_command(
        "squeue", "--me", "--all", "--array", "--states=all", "--noheader", "--format=%i|%T|%r"
    )
    rows = (line.split("|", 2) for line in output.splitlines())
    return {row[0]: JobStatus(*row[1:]) for row in rows if len(row) == 3}


def control_jobs(subcommand: str, job_ids: Collection[str]) -> None:
    if job_ids:
        run_command("scontrol", subcommand, "--", ",".join(job_ids))


def prioritize_jobs(job_ids: Collection[str], other_job_ids: Collection[str]) -> bool:
    """Order the pending `job_ids` before `other_job_ids` in each partition; False if that fails.

    By default an ordinary user may not run `scontrol top` or raise a priority, but may set a
    nice value. Each job that is ahead gets the smallest one that puts it behind.
    """
    for nice, group in _plan_nice_values(job_ids, other_job_ids).items():
        run_command("scontrol", "update", f"jobid={','.join(group)}", f"nice={nice}")
    return not _plan_nice_values(job_ids, other_job_ids)


def _plan_nice_values(
    job_ids: Collection[str], other_job_ids: Collection[str]
) -> dict[int, list[str]]:
    output = run_command(
        "squeue",
        "--me",
        "--all",
        "--array",
        "--states=pending",
        "--noheader",
        "--format=%i %P %Q %y",
    )
    rows = map(str.split, output.splitlines())
    jobs = [_PendingJob(row[0], row[1], int(row[2]), int(row[3])) for row in rows if len(row) == 4]
    lowest_priorities: dict[str, int] = {}
    for job in sorted(jobs, key=lambda job: job.priority):
        if job.job_id in job_ids and job.priority:  # a held job has priority 0
            lowest_priorities.setdefault(job.partition, job.priority)
    job_ids_by_nice: dict[int, list[str]] = {}
    for job in jobs:
        if job.job_id in other_job_ids and job.partition in lowest_priorities:
            lead = job.priority - lowest_priorities[job.partition]
            if lead >= 0:
                job_ids_by_nice.setdefault(max(0, job.nice + lead + 1), []).append(job.job_id)
    return job_ids_by_nice


def cancel_jobs(job_ids: Collection[str]) -> None:
    if job_ids:
        run_command("scancel", "--quiet", "--me", "--", *job_ids)
