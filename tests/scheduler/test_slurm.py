"""Runs on a real one-node Slurm cluster, whose host name differs from the login node's."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from integrity.project import SETTINGS, read_scores, write_project
from ridgeline.errors import RidgelineError
from ridgeline.runs.run import list_runs
from ridgeline.scheduler import diagnostics, queue_control, run_control
from ridgeline.scheduler.slurm import client as slurm
from scheduler.harness import (
    assert_steps_logged_once,
    get_states,
    launch_presets,
    read_worker_starts,
    reload_run,
    signal_fake_worker,
    wait_for_states,
    wait_until,
    wait_until_started,
)

pytestmark = pytest.mark.slurm

SCRIPT = Path(__file__).parents[2] / "scripts" / "one-node-slurm"
CLIENTS = ("sbatch", "squeue", "scancel", "scontrol", "sinfo")
NAMESPACES = ("--user", "--net", "--uts")
NOBODY = 65534
WHOLE_NODE = {"slurm.cpus": 4}


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The environment variables with which Slurm's clients run in the cluster as `nobody`."""
    required = (*CLIENTS, "slurmctld", "slurmd", "munged", "ip", "unshare", "nsenter", "setpriv")
    if missing := [name for name in required if not shutil.which(name)]:
        pytest.skip(f"Slurm cannot be started: {', '.join(missing)} not installed")
    if (
        os.getuid()
        or subprocess.run(["unshare", *NAMESPACES, "true"], capture_output=True).returncode
    ):
        pytest.skip("Slurm cannot be started: it needs root and namespaces")
    directory = tmp_path_factory.mktemp("slurm")
    command = [SCRIPT, "sh", "-c", 'echo $$ "$SLURM_CONF"; cat']
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as node:
        pid, config_path = node.stdout.readline().split()
        nsenter = f"nsenter {' '.join(NAMESPACES)} --target {pid}"
        for name in CLIENTS:
            client = f'{shutil.which(name)} "$@"'
            write_script(
                directory / name,
                f'[ "$(id -u)" = {NOBODY} ] && exec {client}\n'  # a job is in the cluster already
                f"exec {nsenter} --setuid {NOBODY} --setgid {NOBODY} {client}",
            )
        write_script(
            directory / "admin-scontrol", f'exec {nsenter} {shutil.which("scontrol")} "$@"'
        )
        yield {"PATH": f"{directory}:{os.environ['PATH']}", "SLURM_CONF": config_path}


@pytest.fixture(autouse=True)
def login_node(cluster, monkeypatch):
    for name, value in cluster.items():
        monkeypatch.setenv(name, value)
    yield
    slurm.run_command("scancel", "--me")
    wait_until(lambda: not slurm.run_command("squeue", "--noheader"))


def read_job_fields(run):
    output = slurm.run_command("scontrol", "show", "job", get_job_id(run))
    return dict(field.partition("=")[::2] for field in output.split())


def get_job_id(run):
    return reload_run(run).status.job_id


def skip_requeue_delay(run):
    """Wait for the run's job to be requeued, and skip Slurm's two-minute delay."""
    wait_until(lambda: slurm.read_jobs()[get_job_id(run)].state == "PENDING", slurm.read_jobs)
    assert reload_run(run).state == "queued"
    # Slurm takes a start within a second or two of the last end for part of that end.
    slurm.run_command(
        "admin-scontrol", "update", f"jobid={get_job_id(run)}", "starttime=now+3", "timelimit=10"
    )


def test_a_study_is_submitted_as_an_array_and_controlled_like_a_local_one(
    root, ridgeline, fake_workers
):
    ridgeline("run", "a3c", "--seeds", "0-2", "--slurm", "--detach", "--set", "slurm.minutes=7")
    first, second, third = runs = list_runs(root)
    array = get_job_id(first).removesuffix("_0")
    assert [get_job_id(run) for run in runs] == [f"{array}_{index}" for index in range(3)]
    assert slurm.run_command("squeue", "-h", "-j", f"{array}_0", "-o", "%l %C").split() == [
        "7:00",
        "4",
    ]
    wait_until_started(first)
    wait_until(lambda: "Waiting in Slurm" in reload_run(second).message)

    queue_control.hold_runs([reload_run(second)])
    assert slurm.read_jobs()[get_job_id(second)].reason == "JobHeldUser"
    assert queue_control.is_held(reload_run(second))
    ridgeline("stop", third.id)
    wait_until(
        lambda: get_job_id(third) not in slurm.run_command("squeue", "--array", "--format=%i")
    )
    ridgeline("pause", first.id)
    assert get_states(runs) == ["paused", "queued", "stopped"]

    Path("finish").touch()
    queue_control.release_runs()
    ridgeline("resume", first.id)
    ridgeline("resume", third.id, "--local")
    ridgeline("wait")
    assert get_states(runs) == ["finished"] * 3
    assert [len(read_worker_starts(run)) for run in runs] == [2, 1, 1]
    assert get_job_id(first) not in ("", f"{array}_0")
    assert not get_job_id(third)
    assert not [path for run in runs for path in run.directory.path.rglob("*.pkl")]


def test_rejected_and_cancelled_jobs_show_slurms_reason(root, ridgeline, fake_workers):
    process = ridgeline("run", "a3c", "--slurm", "--set", "slurm.partition=nowhere", status=1)
    assert "invalid partition specified: nowhere" in process.stdout
    (no_gpu,) = launch_presets(root, "dqn", {"device": "cuda"}, slurm=True)
    assert no_gpu.state == "failed"
    assert "node configuration is not available" in no_gpu.message

    running, waiting = runs = launch_presets(
        root, "dqn", WHOLE_NODE, count=2, again=True, slurm=True
    )
    assert wait_until_started(running).status.device == "cpu"  # the default partition has no GPU
    slurm.cancel_jobs([get_job_id(waiting), get_job_id(running)])
    assert all("CANCELLED" in run.message for run in wait_for_states(runs, "stopped"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], {"TresPerNode": "gres:gpu:1"}),
        (["mem-per-cpu=100M"], {"MinMemoryCPU": "100M", "MinMemoryNode": None}),
        (["mem-per-gpu=1G"], {"MemPerTres": "gres:gpu:1024"}),
        (["gpus=2"], {"TresPerJob": "gres:gpu:2", "TresPerNode": None}),
        (["gpus-per-node=a100:2"], {"TresPerNode": "gres:gpu:a100:2"}),
        (["gpus-per-task=2"], {"TresPerTask": "gres:gpu:2", "TresPerNode": None}),
        (["gres=gpu:2"], {"TresPerNode": "gres:gpu:2"}),
        (["cpus-per-gpu=2"], {"CpusPerTres": "gres:gpu:2"}),
        (["--cpus-per-task=2", "no-requeue"], {"CPUs/Task": "2", "Requeue": "0"}),
    ],
)
def test_user_options_replace_the_conflicting_defaults(root, options, expected):
    changes = {"slurm.partition": "gpu", "slurm.options": options}
    (run,) = launch_presets(root, "dqn", changes, slurm=True)
    assert run.state == "queued", run.message
    fields = {k: v.replace("gres/", "gres:") for k, v in read_job_fields(run).items()}
    assert {name: fields.get(name) for name in expected} == expected


def test_sbatch_variables_apply_only_where_no_setting_gives_a_value(root, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "gpu")
    monkeypatch.setenv("SBATCH_ACCOUNT", "inherited")
    (run,) = launch_presets(root, "dqn", {"slurm.account": "chosen"}, slurm=True)
    fields = read_job_fields(run)
    assert (fields["Partition"], fields["Account"]) == ("gpu", "chosen")
    assert "gpu" in fields["TresPerNode"]


def test_inherited_variables_neither_change_nor_hide_a_job(root, fake_workers, monkeypatch):
    variables = {
        "SBATCH_TIMELIMIT": "1", "SBATCH_EXPORT": "NONE", "SQUEUE_PARTITION": "urgent",
        "SCANCEL_PARTITION": "urgent", "SLURM_MEM_PER_CPU": "1000", "SLURM_GPUS": "2",
        "SLURM_ARRAY_JOB_ID": "999", "SLURM_ARRAY_TASK_ID": "0",
    }  # fmt: skip
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (run,) = launch_presets(root, "a3c", {"slurm.options": ["mem-per-cpu=500M"]}, slurm=True)
    wait_until_started(run)
    assert read_job_fields(run)["TimeLimit"] == "04:00:00"
    assert slurm.read_jobs()[get_job_id(run)].state == "RUNNING"
    assert variables.items() <= os.environ.items()
    slurm.cancel_jobs([get_job_id(run)])
    assert "CANCELLED" in wait_for_states([run], "stopped")[0].message


def test_an_ordinary_user_can_move_a_run_to_the_front(root, fake_workers):
    first, second, third = launch_presets(root, "a3c", WHOLE_NODE, count=3, slurm=True)
    (last,) = launch_presets(root, "a3c", WHOLE_NODE, again=True, slurm=True)
    wait_until_started(first)
    with pytest.raises(RidgelineError, match="permission denied"):
        slurm.run_command("scontrol", "top", get_job_id(last))
    for run in (last, third):
        assert not queue_control.move_to_front([reload_run(run)]).notes
    priorities = [int(read_job_fields(run)["Priority"]) for run in (third, last, second)]
    assert priorities[0] > priorities[1] >= priorities[2]
    signal_fake_worker(first, "finish")
    wait_until_started(third)
    assert get_states([second, last]) == ["queued", "queued"]


def test_a_preempted_job_is_requeued_even_with_preempt_mode_cancel(root, fake_workers):
    (run,) = launch_presets(root, "a3c", WHOLE_NODE | {"slurm.partition": "scavenge"}, slurm=True)
    wait_until_started(run)
    slurm.run_command("sbatch", "--partition=urgent", "--cpus-per-task=4", "--wrap=true")
    skip_requeue_delay(run)
    signal_fake_worker(run, "finish")
    assert len(read_worker_starts(*wait_for_states([run], "finished"))) == 2


def test_a_run_requeues_at_the_time_limit(root, fake_workers):
    (run,) = launch_presets(root, "a3c", {"slurm.minutes": 2}, slurm=True)
    wait_until_started(run)
    slurm.run_command("scontrol", "update", f"jobid={get_job_id(run)}", "timelimit=1")
    skip_requeue_delay(run)
    assert "Interrupted by Slurm" in run.directory.log_file.read_text()
    signal_fake_worker(run, "finish")
    assert len(read_worker_starts(*wait_for_states([run], "finished"))) == 2


def test_training_resumes_from_its_checkpoint_after_preemption(root):
    changes = {"env.kind": "gym", "agent.workers": 2, "steps": 10**9}
    (run,) = launch_presets(root, "a3c", changes, slurm=True)
    wait_until(lambda: wait_until_started(run).step)
    slurm.run_command("sbatch", "--partition=urgent", "--cpus-per-task=4", "--wrap=true")
    skip_requeue_delay(run)
    interrupted = reload_run(run).step
    wait_until(lambda: reload_run(run).step > interrupted)
    run_control.pause_runs([reload_run(run)])
    assert_steps_logged_once(*wait_for_states([run], "paused"))
    assert [attempt.step for attempt in run.directory.read_attempts()] == [0, interrupted]


def test_a_job_executes_the_code_of_its_launch(root):
    write_project(".", 1)
    (run,) = launch_presets(root, "a3c", SETTINGS, slurm=True)
    write_project(".", 100)
    wait_until(lambda: reload_run(run).state not in ("queued", "running"))
    assert (reload_run(run).result.score, read_scores(run)) == (1, [1])


def test_the_doctor_lists_the_partitions():
    assert "main*" in diagnostics._check_slurm().text
