"""Trust checks on a received run, whose module creates a marker file if it is imported."""

import shutil
from pathlib import Path

import msgspec
import pytest
import safetensors.torch
import tomli_w

from docs.pages import REPOSITORY
from ridgeline import api
from ridgeline.common import user_code
from ridgeline.data.teachers import METADATA_KEY, TEACHER_FORMAT_VERSION, TeacherMetadata
from ridgeline.envs.factory import make_envs
from ridgeline.errors import InputError
from ridgeline.inference.evaluation import load_agent
from ridgeline.inference.teachers import find_teacher
from ridgeline.inference.video import render_videos
from ridgeline.runs.run import read_run
from ridgeline.scheduler.diagnostics import list_user_malmo_addresses
from ridgeline.scheduler.run_control import resume_runs
from ridgeline.scheduler.submission import preview_launch
from ridgeline.settings.environments import GymSettings
from ridgeline.settings.launch_config import LaunchConfig
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs
from ridgeline_console.tui.pages.launch import LaunchForm
from tui.conftest import open_console  # noqa: F401
from tui.screens import press_and_wait

AGENT = {"agent": {"kind": "marking:Theirs", "lr": 0.5}}
ENVIRONMENT = {"env": {"kind": "gym", "id": "marking:CartPole-v1"}}
TRUST_HINT = "ridgeline trust marking"

parametrize_tables = pytest.mark.parametrize("tables", [AGENT, ENVIRONMENT], ids=["agent", "env"])


@pytest.fixture(autouse=True)
def marker_file(tmp_path):
    marker_file = tmp_path / "imported"
    Path("marking.py").write_text(f"open({str(marker_file)!r}, 'w').close()")
    yield marker_file
    assert not marker_file.exists()


def make_received_run(root, tables):
    shutil.copytree(REPOSITORY / "tests/runs/format-1/a3c-whole", root / "sent")
    run = read_run(root / "sent")
    run.directory.settings_file.write_text(tomli_w.dumps(run.settings | tables))
    return read_run(run.directory.path)


def test_read_only_commands_do_not_import_even_a_trusted_module(root, ridgeline, open_console):  # noqa: F811
    run = make_received_run(root, AGENT | ENVIRONMENT)
    ridgeline("trust", "marking")
    assert "sent" in ridgeline("ls", "lr=0.5").stdout
    assert "marking:Theirs" in ridgeline("show", "sent").stdout
    assert "20.5" in ridgeline("compare").stdout
    ridgeline("report", "--out", "report")
    ridgeline("export", "--results", "results")
    assert api.results(api.find())[0]["score"] == 20.5
    assert api.curves(run) and api.metrics(run) and api.episodes(run, test=True)
    press_and_wait(open_console(), "\r", "gradient_no")


@parametrize_tables
def test_inference_requires_trust(root, tables):
    run = make_received_run(root, tables)
    with pytest.raises(InputError, match=TRUST_HINT):
        load_agent(run.directory)
    assert TRUST_HINT in next(render_videos([str(run.directory.path)]))["error"]
    teacher = find_teacher("sent", root)
    with pytest.raises(InputError, match=TRUST_HINT):
        teacher.make_agent(teacher.settings.env)


@pytest.mark.parametrize("command", ["eval", "watch"])
def test_trust_error_names_the_module_file_and_the_command(root, ridgeline, tmp_path, command):
    make_received_run(root, AGENT)
    stderr = ridgeline(command, "sent", status=2).stderr
    assert TRUST_HINT in stderr and str(tmp_path / "marking.py") in stderr


@parametrize_tables
def test_resume_relaunch_and_clone_require_trust(root, tables, in_process_rpc):
    run = make_received_run(root, tables)
    with pytest.raises(InputError, match=TRUST_HINT):
        resume_runs([run], {"steps": 1000})
    with pytest.raises(InputError, match=TRUST_HINT):
        api.launch(file=run.directory.settings_file, again=True)
    with pytest.raises(InputError, match=TRUST_HINT):
        LaunchForm.from_run(PresetRegistry(), run)
    assert [(item.id, item.state) for item in api.find()] == [("sent", "finished")]


@pytest.mark.parametrize("teacher", ["sent", "sent.safetensors"])
def test_untrusted_teacher_is_rejected_at_launch(root, teacher):
    teacher_metadata = TeacherMetadata(
        TEACHER_FORMAT_VERSION, make_received_run(root, AGENT).settings, "", 1, 1.0, 1
    )
    metadata = {METADATA_KEY: msgspec.json.encode(teacher_metadata).decode()}
    safetensors.torch.save_file({}, "sent.safetensors", metadata)
    with pytest.raises(InputError, match=TRUST_HINT):
        api.launch("twm-bc", changes={"env.kind": "gym", "agent.cloning.teacher": teacher})


def test_start_from_loads_weights_without_importing_the_module(root):
    run = make_received_run(root, ENVIRONMENT)
    changes = {"env.kind": "gym", "start_from": "sent", "steps": 0, "eval.episodes": 1}
    (new_run,) = api.wait(api.launch("a3c", changes=changes | {"agent.workers": 1}))
    old_weights, new_weights = (
        max(item.directory.checkpoints_directory.glob("*/weights*")) for item in (run, new_run)
    )
    assert old_weights.read_bytes() == new_weights.read_bytes()


def test_previewing_a_preset_imports_nothing():
    Path("experiments.toml").write_text(tomli_w.dumps({"theirs": AGENT}))
    assert list_user_malmo_addresses(PresetRegistry()) == []
    assert TRUST_HINT in LaunchForm(PresetRegistry()).error
    with pytest.raises(InputError, match=TRUST_HINT):
        _ = LaunchConfig(PresetRegistry(), ("theirs",)).run_specs


def test_trust_applies_to_a_module_path_and_not_its_name(
    root, marker_file, monkeypatch, in_process_rpc
):
    settings = GymSettings(id="marking:CartPole-v1")
    Path("mine").mkdir()
    Path("mine/marking.py").touch()
    with monkeypatch.context() as patch:
        patch.chdir("mine")
        user_code.trust_module("marking")
    with pytest.raises(InputError, match=TRUST_HINT):
        make_envs(settings, 1, 0, training=False)
    assert not marker_file.exists()

    preview_launch(root, expand_runs(PresetRegistry(), ["a3c"], ENVIRONMENT, trust_modules=True))
    marker_file.unlink()  # raises unless the launch imported the module


def test_env_id_cannot_make_gymnasium_import_a_second_module():
    Path("harmless.py").touch()
    user_code.trust_module("harmless")
    with pytest.raises(InputError, match="not a module's name"):
        make_envs(GymSettings(id="harmless:marking:CartPole-v1"), 1, 0, training=False)


def test_stored_sbatch_options_require_an_explicit_override(root, ridgeline, monkeypatch):
    monkeypatch.setenv("PATH", "")  # so that there is no Slurm to reach
    run = make_received_run(root, {"slurm": {"options": ["export=PYTHONPATH=runs/sent"]}})
    for command in (
        ["resume", "sent", "--set=steps=1000"],
        ["run", "--file", run.directory.settings_file],
    ):
        assert "PYTHONPATH=runs/sent" in ridgeline(*command, "--slurm", status=2).stderr
        overridden = ridgeline(*command, "--slurm", "--set=slurm.options=[]", status=2)
        assert "sbatch is not on" in overridden.stderr
