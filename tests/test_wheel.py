import importlib.metadata
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from ridgeline.common.paths import get_bundled_path

REPOSITORY = Path(__file__).parents[1]


def test_bundled_files_are_found_in_a_checkout():
    assert get_bundled_path("experiments.toml").samefile(REPOSITORY / "experiments.toml")


def test_the_demo_runs_from_a_wheel(tmp_path):
    (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    script = (
        "from ridgeline.common.paths import get_bundled_path;"
        "from ridgeline_console.cli.app import main;"
        f"assert get_bundled_path('assets/scores').is_relative_to({str(site)!r});"
        "assert get_bundled_path('assets/scores').is_dir(); main()"
    )
    overrides = ["--set=steps=320", "--set=eval.episodes=2", "--set=env.pitch=-30"]
    output = subprocess.check_output(
        [sys.executable, "-c", script, "run", "demo", *overrides, "--json"],
        env=os.environ | {"PYTHONPATH": str(site)},
    )
    assert [run["state"] for run in json.loads(output)] == ["finished"]


def test_version_option_prints_the_installed_version(ridgeline):
    assert ridgeline("--version").stdout == f"ridgeline {importlib.metadata.version('ridgeline')}\n"
