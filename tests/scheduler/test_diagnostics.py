import json
from pathlib import Path

import pytest

from envs.path.fake_malmo_server import FakeMalmoServer
from scheduler.harness import FAKES_DIRECTORY


@pytest.fixture(autouse=True)
def bin_directory(monkeypatch, tmp_path):
    """The only directory on PATH, so that the host's Slurm is never queried."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return tmp_path / "bin"


def install_fake_torch(monkeypatch, source):
    Path("libraries/torch").mkdir(parents=True)
    Path("libraries/torch/__init__.py").write_text(source)
    Path("libraries/torch/version.py").write_text("cuda = None")
    monkeypatch.setenv("PYTHONPATH", f"{Path('libraries').absolute()}:{FAKES_DIRECTORY}")


def run_doctor(ridgeline, *arguments):
    return json.loads(ridgeline("doctor", "--json", *arguments).stdout)


def test_healthy_machine_is_reported_without_connecting_to_minecraft(ridgeline, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(FAKES_DIRECTORY))
    report = ridgeline("doctor").stdout
    subjects = {line.split()[1] for line in report.splitlines() if not line.startswith(" ")}
    assert {"torch", "GPUs", "ROMs", "runs", "terminal", "Slurm"} <= subjects
    assert "all 26 Atari games" in report
    assert "Minecraft" not in subjects


def test_each_failed_check_has_a_fix(ridgeline, monkeypatch, bin_directory):
    install_fake_torch(monkeypatch, "raise ImportError('libtorch.so is missing')")
    for name in ("sbatch", "sinfo"):
        (bin_directory / name).write_text(
            "#!/bin/sh\necho 'Unable to contact controller' >&2; exit 1\n"
        )
        (bin_directory / name).chmod(0o755)
    Path("a-file").touch()
    with FakeMalmoServer() as up, FakeMalmoServer() as down:
        down.stop()
        addresses = json.dumps([up.address, down.address])
        Path("experiments.toml").write_text(
            f'[mine]\nextends = ["a3c", "malmo"]\nenv.addresses = {addresses}'
        )
        diagnostics = run_doctor(ridgeline, "--runs", "a-file/runs")
    failures = {row["subject"]: row for row in diagnostics if row["fix"]}
    assert "libtorch.so is missing" in failures["torch"]["text"]
    assert "--runs" in failures["runs"]["fix"]
    assert "Unable to contact" in failures["Slurm"]["text"]
    assert [row["ok"] for row in diagnostics if row["subject"] == "Minecraft"] == [True, False]


def test_cpu_build_of_torch_is_reported_beside_visible_gpus(ridgeline, monkeypatch):
    install_fake_torch(
        monkeypatch,
        "from unittest.mock import Mock\n"
        "__version__, ones, version = '2.13.0+cpu', Mock(), Mock(cuda=None)\n"
        "cuda = Mock(is_available=lambda: False, get_arch_list=list)",
    )
    Path("gpus.json").write_text('[{}, {"pids": [4194305]}]')
    monkeypatch.setenv("FAKE_GPUS", "gpus.json")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    diagnostics = {row["subject"]: row for row in run_doctor(ridgeline)}
    assert "build of torch for CUDA" in diagnostics["GPUs"]["fix"]
    assert ["another user" in diagnostics[f"cuda:{n}"]["text"] for n in (0, 1)] == [False, True]
