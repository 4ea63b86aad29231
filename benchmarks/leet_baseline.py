"""Runs for LEET, the terminal viewer of Weights & Biases, written offline by its own library."""

import json
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

import baselines
from harness import BenchmarkContext
from measurements import MissingMeasurement
from terminal import Terminal

LEET_MISSING = MissingMeasurement("Weights & Biases' LEET", "pip could not install it")

_WRITER_SCRIPT = """
import json, sys, wandb
with wandb.init(name=sys.argv[1]) as run:
    print("ready", flush=True)
    for line in sys.stdin:
        row = json.loads(line)
        del row["time"]
        run.log(row, step=row.pop("step"), commit=True)
"""


def find_wandb(context: BenchmarkContext) -> Path | None:
    return (
        context.baselines_directory / "bin" / "wandb"
        if baselines.get_installed_version(context.baselines_directory, baselines.WANDB)
        else None
    )


def open_leet(wandb: Path, directory: Path, size: tuple[int, int]) -> Terminal:
    return Terminal([wandb, "leet", directory / "wandb"], size, make_environment(directory))


def make_environment(directory: Path) -> dict[str, str]:
    """Variables that keep wandb offline, with all of its files in `directory`."""
    directories = {
        f"WANDB_{name}": str(directory) for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR")
    }
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    return directories | offline | {"WANDB_CONSOLE": "off"}


class WandbWriter:
    """A live wandb run in a subprocess."""

    def __init__(self, wandb: Path, directory: Path, name: str) -> None:
        directory.mkdir(exist_ok=True)
        self._process = subprocess.Popen(
            [wandb.with_name("python"), "-c", _WRITER_SCRIPT, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | make_environment(directory),
            cwd=directory,
            text=True,
        )
        self._process.stdout.readline()

    def log(self, rows: Iterable[dict[str, float]]) -> None:
        self._process.stdin.writelines(json.dumps(row) + "\n" for row in rows)
        self._process.stdin.flush()

    def finish(self) -> None:
        self._process.communicate()
