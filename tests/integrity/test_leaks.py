"""No shared output has a credential, a user's name from a path, or the user's source."""

import shutil
from pathlib import Path

import pytest

from integrity.project import SETTINGS, launch_run, write_project
from ridgeline import api
from ridgeline.results.redaction import redact_values
from ridgeline.settings.keys import to_flat_settings
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs

AGENT_SOURCE = """
import numpy as np
import torch
from ridgeline.extending import Agent, Decision, Progress, Sight, Snapshot, Table, View

class Options(Table, frozen=True):
    wandb_api_key: str = ""
    log_directory: str = ""

class Constant(Agent):  # private-comment
    options: Options
    sight = Sight(View())
    load = load_weights = lambda *arguments: None

    def advance(self):
        return Progress(self.settings.steps, finished=True, episodes=[{"score": 1, "length": 1}])

    def act(self, stacks):
        return Decision(np.full((len(stacks), 2), 0.5, "f"), np.zeros(len(stacks), "f"))

    def save(self):
        return Snapshot({"weight": torch.zeros(1)}, {})
"""


def test_shared_outputs_are_redacted(ridgeline, forks, monkeypatch, tmp_path):
    monkeypatch.setattr("ridgeline.common.subprocess_rpc.call_in_subprocess", forks.call_function)
    write_project(".", 1)
    Path("constant.py").write_text(AGENT_SOURCE)
    source = forks.execute_worker(launch_run(runs="sources").directory.path)
    start_from = shutil.copytree(source.directory.path, tmp_path / "home" / "alice")
    shared = {key: value for key, value in SETTINGS.items() if not key.startswith("agent.")}
    shared["agent.kind"] = "constant:Constant"
    private = {
        "start_from": str(start_from),
        "agent.wandb_api_key": "hunter2",
        "agent.log_directory": "/srv/people/alice",
    }
    runs = [
        forks.execute_worker(run.directory.path)
        for changes in (shared, shared | private, shared | private | {"agent.wandb_api_key": "x1"})
        for run in api.launch("a3c", changes=changes)
    ]
    assert [run.state for run in runs] == ["finished"] * 3

    outputs = {"api": repr([api.results(runs), list(api.curves(runs))])}
    for option in ("md", "latex", "csv", "json"):
        outputs[option] = ridgeline("compare", "--format", option).stdout
    outputs["diff"] = ridgeline("compare", "--diff", "--format", "json").stdout
    ridgeline("export", "--results", "shared/results", "--tensorboard", "shared/events")
    ridgeline("report", "--out", "shared/report", "--no-play")
    arguments = {
        "path": str(runs[1].directory.path),
        "output_path": "shared/teacher",
        "episodes": 1,
    }
    forks.call_function("ridgeline.inference.teachers:export_teacher", **arguments)
    for path in Path("shared").rglob("*"):
        content = path.read_text(encoding="latin-1") if path.is_file() else ""
        outputs[str(path)] = f"{path} {content}"

    secrets = ("hunter2", "alice", str(tmp_path), "private-comment", ".zip")
    assert [(name, s) for name, text in outputs.items() for s in secrets if s in text] == []
    assert [row["n"] for row in api.results(api.find(runs="shared/results"))] == [1, 1, 1]


@pytest.mark.parametrize("presets", ["a3c", "dqn atari", "twm-bc-pca", "a3c malmo"])
def test_built_in_settings_are_not_redacted(presets):
    values = to_flat_settings(expand_runs(PresetRegistry(), presets.split())[0].settings)
    assert redact_values(values) == values
