"""Allocation of cores, memory and GPUs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ridgeline.errors import InputError
from ridgeline.runs.run import list_runs
from ridgeline.scheduler import (
    allocation,
    enqueue,
    gpu_selection,
    resource_estimates,
    resources,
    run_control,
)
from ridgeline.scheduler.allocation import Allocation, ResourcePool
from ridgeline.scheduler.gpus import _load_nvml, read_driver_cuda_version, read_gpus
from ridgeline.scheduler.queue import LaunchContext, QueueEntry, ResourceRequest
from ridgeline.scheduler.resources import GB, MemoryInfo, read_resource_usage
from ridgeline.scheduler.submission import create_runs, preview_launch
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs
from scheduler.harness import (
    FAKES_DIRECTORY,
    find_dispatchers,
    get_states,
    kill_processes,
    launch_presets,
    read_worker_starts,
    reload_run,
    signal_fake_worker,
    wait_for_states,
    wait_until,
    wait_until_started,
)

FOREIGN_PID = 2**22 + 1
"""Above any real pid: NVML reports such processes from inside other containers."""
START_IMMEDIATELY = {"queue.at_once": True}


@pytest.fixture
def set_gpus(monkeypatch, tmp_path, fake_workers):
    """A function that sets the GPUs that the fake NVML reports."""
    monkeypatch.syspath_prepend(FAKES_DIRECTORY)
    monkeypatch.delitem(sys.modules, "pynvml", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("FAKE_GPUS", str(tmp_path / "gpus.json"))
    monkeypatch.setattr(gpu_selection, "read_torch_cuda_version", lambda: (13, 0))
    _load_nvml.cache_clear()

    def write_gpus(*gpus):
        Path("next.json").write_text(json.dumps(gpus))
        Path("next.json").rename(tmp_path / "gpus.json")

    yield write_gpus
    _load_nvml.cache_clear()
    read_driver_cuda_version.cache_clear()
    sys.modules.pop("pynvml", None)


def get_gpu_uuid(run):
    """The UUID of the only GPU that the run's worker can see."""
    wait_until_started(run)
    start = read_worker_starts(run)[-1]
    (uuid,) = start["variables"]["CUDA_VISIBLE_DEVICES"].split(",")
    assert start["device"] == "cuda:0"
    return uuid


def get_gpu_index(run):
    return int(get_gpu_uuid(run)[4])


def install_fake_cuda_torch(monkeypatch, cuda_version, architectures, is_available):
    """Replace torch in subprocesses."""
    Path("libraries/torch").mkdir(parents=True)
    Path("libraries/torch/version.py").write_text(f"cuda = {cuda_version!r}")
    Path("libraries/torch/__init__.py").write_text(
        "from unittest.mock import Mock\nfrom . import version\n"
        "__version__, ones, cuda = '2.13.0', Mock(), Mock(device_count=lambda: 1)\n"
        f"cuda.is_available = lambda: {is_available}\n"
        f"cuda.get_arch_list = lambda: {architectures if is_available else []}"
    )
    monkeypatch.setenv("PYTHONPATH", f"{Path('libraries').absolute()}:{FAKES_DIRECTORY}")


@pytest.mark.parametrize(
    ("gpu", "cuda_version", "cause", "fix"),
    [
        ({"capability": [7, 0]}, "13.0", "compute capability 7.0", "Run: pip .*/cu126"),
        ({"driver_cuda": 12040}, "13.0", "only CUDA 12.4", "Run: pip .*/cu126"),
        ({"capability": [12, 0]}, "12.6", "compute capability 12.0", "Run: pip .*/cu130"),
        ({"driver_cuda": 11080}, "12.6", "only CUDA 11.8", "Upgrade the NVIDIA driver"),
    ],
)
def test_an_incompatible_torch_is_rejected_once_with_its_fix(
    root, ridgeline, set_gpus, monkeypatch, gpu, cuda_version, cause, fix
):
    set_gpus(gpu)
    install_fake_cuda_torch(monkeypatch, cuda_version, ["sm_75", "sm_90"], "driver_cuda" not in gpu)
    stderr = " ".join(ridgeline("run", "dqn", "--seeds", "0-2", status=2).stderr.split())
    assert stderr.count(cause) == 1
    assert re.search(fix, stderr)
    assert not root.exists()


@pytest.mark.parametrize(
    ("gpus", "architectures", "expected_index"),
    [
        ([{"capability": [7, 0]}, {}], ["sm_90"], 1),
        ([{"capability": [7, 0]}], ["compute_60"], 0),  # a custom build
        ([{"driver_cuda": 12040}], ["sm_90a"], 0),  # forward compatibility
    ],
)
def test_a_run_gets_a_gpu_that_torch_can_use(
    root, ridgeline, set_gpus, monkeypatch, gpus, architectures, expected_index
):
    set_gpus(*gpus)
    install_fake_cuda_torch(monkeypatch, "13.0", architectures, is_available=True)
    ridgeline("run", "dqn", "--detach")
    assert get_gpu_index(*list_runs(root)) == expected_index


def test_a_slurm_job_checks_its_own_gpu_before_it_starts_a_worker(root, set_gpus, monkeypatch):
    set_gpus({"capability": [7, 0]})
    install_fake_cuda_torch(monkeypatch, "13.0", ["sm_90"], is_available=True)
    (directory,) = create_runs(root, expand_runs(PresetRegistry(), ["dqn"], {"seeds": [0]}))
    arguments = (str(directory.path), directory.read_status().lease_token, 1, "cuda:0")
    script = f"from ridgeline.scheduler.slurm.jobs import run_job; run_job{arguments}"
    job_variables = {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "1"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | job_variables, check=True)
    (run,) = list_runs(root)
    assert (run.state, run.message.rpartition("/")[2]) == ("failed", "cu126")
    assert not read_worker_starts(run)


def test_each_mig_slice_is_allocated_as_a_gpu_across_dispatcher_restarts(root, set_gpus):
    set_gpus({"mig_slices": 2}, {})
    runs = launch_presets(root, "dqn", START_IMMEDIATELY, count=4)
    assert [get_gpu_uuid(run) for run in runs[:3]] == ["MIG-0-0", "MIG-0-1", "GPU-1abc"]
    assert [reload_run(run).status.device for run in runs[:3]] == ["cuda:0", "cuda:1", "cuda:2"]
    kill_processes(find_dispatchers())
    signal_fake_worker(runs[0], "finish")
    assert get_gpu_uuid(runs[3]) == "MIG-0-0"


def test_least_loaded_gpu_is_allocated_first_up_to_runs_per_gpu(root, set_gpus):
    set_gpus({"used": 9 << 30, "pids": [os.getpid()]}, {})
    runs = launch_presets(root, "dqn", START_IMMEDIATELY | {"queue.runs_per_gpu": 2}, count=5)
    assert [get_gpu_index(run) for run in runs[:4]] == [1, 0, 1, 0]
    wait_until(lambda: reload_run(runs[4]).message == "Waiting for a free GPU.")
    signal_fake_worker(runs[1], "finish")
    assert get_gpu_index(runs[4]) == 0


def test_run_waits_for_another_users_gpu_instead_of_using_the_cpu(root, set_gpus):
    set_gpus({"pids": [FOREIGN_PID]})
    (waiting,) = launch_presets(root, "dqn", START_IMMEDIATELY)
    wait_until(lambda: "other users" in reload_run(waiting).message)
    (on_cpu,) = launch_presets(root, "a3c")
    assert wait_until_started(on_cpu).status.device == "cpu"
    (sharing,) = launch_presets(
        root, "dqn", START_IMMEDIATELY | {"queue.share_gpu": True}, again=True
    )
    assert get_gpu_index(sharing) == 0
    signal_fake_worker(sharing, "finish")
    wait_for_states([sharing], "finished")
    assert get_states([waiting]) == ["queued"]
    set_gpus({})
    assert get_gpu_index(waiting) == 0


def test_own_worker_in_a_container_is_not_counted_as_another_user(root, set_gpus):
    set_gpus({})
    sharing = START_IMMEDIATELY | {"queue.runs_per_gpu": 3}
    wait_until_started(*launch_presets(root, "dqn", sharing))
    set_gpus({"pids": [FOREIGN_PID]})
    assert get_gpu_index(*launch_presets(root, "dqn", sharing, again=True)) == 0


def test_gpu_processes_are_counted_by_owner(set_gpus, monkeypatch):
    set_gpus({"pids": [os.getpid()]})
    assert read_gpus()[0].other_user_process_count == 0
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    assert read_gpus()[0].other_user_process_count == 1


def test_each_launch_keeps_its_own_visible_gpus_and_allow_list(root, set_gpus, monkeypatch):
    set_gpus({}, {"lost": True}, {}, {}, {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-2a")
    assert (
        get_gpu_index(*launch_presets(root, "dqn", START_IMMEDIATELY | {"device": "cuda:1"})) == 2
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2,3")
    allowed = launch_presets(
        root, "dqn", START_IMMEDIATELY | {"queue.gpus": [2, 3, 4]}, count=2, again=True
    )
    assert get_gpu_index(allowed[0]) == 3
    wait_until(lambda: reload_run(allowed[1]).message == "Waiting for a free GPU.")
    assert [gpu.index for gpu in read_resource_usage().gpus] == [0, 2, 3]


@pytest.mark.parametrize(
    ("visible", "changes"),
    [
        ("", {"device": "cuda"}),
        ("-1,0", {"device": "cuda"}),
        ("1", {"device": "cuda:1"}),
        ("0", {"queue.gpus": [1]}),
    ],
)
def test_request_for_an_unavailable_gpu_creates_no_run(
    root, set_gpus, monkeypatch, visible, changes
):
    set_gpus({}, {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(InputError, match="matches no GPU"):
        launch_presets(root, "dqn", changes)
    assert not root.exists()


def test_auto_selects_the_cpu_when_torch_has_no_cuda(root, set_gpus, monkeypatch):
    set_gpus({})
    monkeypatch.setattr(gpu_selection, "read_torch_cuda_version", lambda: None)
    assert wait_until_started(*launch_presets(root, "dqn")).status.device == "cpu"


@pytest.mark.parametrize(
    ("cores", "run_count", "expected"), [(2, 3, 1), (8, 3, 2), (64, 2, 16), (6, 1, 6)]
)
def test_the_runs_of_a_launch_split_the_cores(root, monkeypatch, cores, run_count, expected):
    monkeypatch.setattr(resource_estimates, "count_usable_cores", lambda: cores)
    decisions = preview_launch(
        root, expand_runs(PresetRegistry(), ["a3c"], {"seeds": list(range(run_count))})
    ).decisions
    assert [decision.spec.settings.agent.workers for decision in decisions] == [
        expected
    ] * run_count


def test_a_resumed_run_keeps_its_thread_count(root, fake_workers, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for module in (resource_estimates, enqueue):
        monkeypatch.setattr(module, "count_usable_cores", lambda: 8)
    run, _ = runs = launch_presets(root, "dqn", {"device": "cpu"}, count=2)
    wait_until_started(run)
    run_control.pause_runs([reload_run(run) for run in runs])
    run_control.resume_runs([reload_run(run)])
    wait_until(lambda: len(read_worker_starts(run)) == 2)
    assert [start["variables"]["OMP_NUM_THREADS"] for start in read_worker_starts(run)] == [
        "4",
        "4",
    ]


def test_minecraft_gets_a_worker_for_each_address(root):
    addresses = {"env.addresses": [f"127.0.0.1:{port}" for port in (9001, 9002, 9003)]}
    (decision,) = preview_launch(
        root, expand_runs(PresetRegistry(), ["a3c", "malmo"], addresses)
    ).decisions
    assert decision.spec.settings.agent.workers == 3


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "300000 100000", "job/step/cpu.max": "max 100000",
                          "job/memory.max": "1000000", "job/step/memory.max": "max"}),
        ("2:memory:/job\n1:cpu,cpuacct:/job", {"cpu,cpuacct/job/cpu.cfs_quota_us": "300000",
                                               "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
                                               "cpu,cpuacct/cpu.cfs_quota_us": "-1",
                                               "cpu,cpuacct/cpu.cfs_period_us": "100000",
                                               "memory/job/memory.limit_in_bytes": "1000000"}),
    ],
)  # fmt: skip
def test_cgroups_limit_cores_and_memory(monkeypatch, tmp_path, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(resources, "get_usable_cpus", lambda: frozenset(range(64)))
    assert (resources.count_usable_cores(), resources.get_usable_memory().total) == (3, 1_000_000)


def try_allocate(pool, cpus=range(4), **request):
    context = LaunchContext("python", b"/", {}, 0, frozenset(cpus), len(cpus))
    return isinstance(
        pool.allocate(context, QueueEntry("/run", "token", ResourceRequest(**request))),
        Allocation,
    )


def test_small_runs_do_not_starve_a_large_run_on_the_same_cores():
    pool = ResourcePool([])
    assert [try_allocate(pool, cores=cores) for cores in (2, 3, 1)] == [True, False, False]
    assert try_allocate(pool, cpus=range(4, 8), cores=4)


def test_allocated_memory_counts_as_used(monkeypatch):
    monkeypatch.setattr(allocation, "get_usable_memory", lambda: MemoryInfo(10 * GB, 10 * GB))
    pool = ResourcePool([])
    assert [try_allocate(pool, memory_bytes=4 * GB) for _ in range(3)] == [True, True, False]


def test_a_minecraft_server_serves_one_run_at_a_time():
    pool = ResourcePool([])
    address_lists = [("a:1", "a:2"), ("a:2",), ("a:3",)]
    assert [try_allocate(pool, malmo_addresses=addresses) for addresses in address_lists] == [
        True,
        False,
        True,
    ]
