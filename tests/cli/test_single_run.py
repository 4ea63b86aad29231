import csv
import io
import json
import os
import subprocess
import sys

import pytest

SHORT_RUN_OPTIONS = ["--set", "steps=2003", "--set", "eval.episodes=7", "--set", "agent.workers=1"]


def test_a_run_from_launch_to_a_second_evaluation(ridgeline, root):
    (run,) = json.loads(ridgeline("run", "a3c", *SHORT_RUN_OPTIONS, "--json").stdout)
    name = run["id"]
    assert (run["state"], run["step"], run["steps"], run["seed"]) == ("finished", 2003, 2003, 0)
    assert run["settings"]["env"]["pitch"] == -45
    assert run["result"]["episodes"] == 7
    assert {"score", "progress", "goal_rate"} <= set(run["result"])
    assert json.loads(ridgeline("ls", "--json").stdout) == [run]
    assert json.loads(ridgeline("show", name[:-2], "--json").stdout) == run
    assert name in ridgeline("ls").stdout
    assert "7 episodes at step 2,003" in ridgeline("show", name).stdout
    assert "Finished" in ridgeline("logs", name, "-f").stdout

    rows = list(csv.DictReader(io.StringIO(ridgeline("metrics", name).stdout)))
    steps = [int(row["step"]) for row in rows]
    assert steps == sorted(set(steps))
    assert steps[-1] == 2003
    episodes = json.loads(ridgeline("metrics", name, "--episodes", "--format", "json").stdout)
    assert len(episodes) == int(rows[-1]["episodes"])
    assert set(episodes[0]) == {"step", "score", "length", "outcome", "progress", "x", "z"}

    evaluation = json.loads(ridgeline("eval", name, "--set", "env.pitch=0", "--json").stdout)
    assert evaluation["changes"] == {"env.pitch": 0}
    assert json.loads(ridgeline("show", name, "--json").stdout)["result"] == run["result"]
    assert "3 episodes" in ridgeline("eval", name, "--episodes", 3).stdout
    assert json.loads(ridgeline("show", name, "--json").stdout)["result"] == run["result"]
    assert len(list((root / name / "evaluations").iterdir())) == 3
    assert "cannot change" in ridgeline("eval", name, "--set", "agent.lr=1", status=2).stderr

    repeat = ridgeline("run", "--file", root / name / "settings.toml", "--dry-run", "--json")
    assert [planned["settings"] for planned in json.loads(repeat.stdout)] == [run["settings"]]

    (root / name / "metrics.jsonl").write_text('{"step":1,"=1+1":-0.5}\n')
    assert ridgeline("metrics", name).stdout == "step,'=1+1\n1,-0.5\n"

    (root / name / "log.txt").write_text("\x1b[2J[bold]plain\n")
    assert ridgeline("logs", name).stdout == "\\x1b[2J[bold]plain\n"


def test_a_new_run_starts_from_anothers_weights(ridgeline, root):
    (first,) = json.loads(ridgeline("run", "a3c", *SHORT_RUN_OPTIONS, "--json").stdout)
    overrides = ["--set", f"start_from={first['id']}", "--set", "steps=0", "--seeds", "5"]
    (second,) = json.loads(ridgeline("run", "a3c", *SHORT_RUN_OPTIONS, *overrides, "--json").stdout)
    weights = [max((root / r["id"]).glob("checkpoints/*/weights*")) for r in (first, second)]
    assert weights[0].read_bytes() == weights[1].read_bytes()
    assert f"{first['id']} at its step {first['step']}" in ridgeline("logs", second["id"]).stdout


def test_bad_input_makes_no_run(ridgeline, root):
    assert "'env.pitch'" in ridgeline("run", "a3c", "--set", "env.pich=0", status=2).stderr
    assert "'demo'" in ridgeline("run", "dmeo", status=2).stderr
    assert "no runs" in ridgeline("show", "demo", status=2).stderr
    assert not root.exists()


def test_presets_are_listed_and_resolved(ridgeline):
    assert "viewing-direction" in ridgeline("presets").stdout
    resolved = ridgeline("presets", "viewing-direction").stdout
    assert "# env.pitch: 0 | -30 | -45" in resolved
    assert "steps = 2000000" in resolved


@pytest.mark.parametrize("arguments", [["--help"], ["ls"], ["presets", "twm"]])
def test_fast_commands_import_no_slow_library(arguments):
    script = "from ridgeline_console.cli.app import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "numba", "textual", "matplotlib"}
