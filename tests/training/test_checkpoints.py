"""Validation when checkpoints are written and read."""

import errno
from pathlib import Path

import pytest
import torch

from ridgeline.agents.base import Snapshot
from ridgeline.errors import RidgelineError
from ridgeline.runs.checkpoints import TRAINING_STATE_FILE, list_checkpoint_paths
from ridgeline.runs.lease import Lease, LeaseLostError
from ridgeline.scheduler.submission import create_runs
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs
from ridgeline.training.checkpoints import CheckpointManager, read_training_state
from ridgeline.training.runtime import describe_error

VALID_SNAPSHOT = Snapshot({"weight": torch.ones(3)}, {})


@pytest.fixture
def run_directory(root):
    return create_runs(root, expand_runs(PresetRegistry(), ["a3c"]))[0]


@pytest.fixture
def manager(run_directory):
    manager = CheckpointManager(Lease(run_directory, run_directory.read_status().lease_token))
    manager.truncate_logs()
    manager.write_checkpoint(1, VALID_SNAPSHOT, {}, "")
    return manager


def test_a_pickled_object_is_not_loaded(manager):
    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (Path("touched"),)

    torch.save({"agent": TouchOnUnpickle()}, manager.latest.path / TRAINING_STATE_FILE)
    with pytest.raises(RidgelineError, match="more than tensors"):
        read_training_state(manager.latest)
    assert not Path("touched").exists()


def test_nan_weights_do_not_replace_valid_checkpoint(run_directory, manager):
    with pytest.raises(RidgelineError, match="NaN"):
        manager.write_checkpoint(2, Snapshot({"weight": torch.tensor([1, torch.nan])}, {}), {}, "")
    assert list_checkpoint_paths(run_directory) == [manager.latest.path]


def test_a_replaced_worker_cannot_checkpoint(run_directory, manager):
    run_directory.write_status(run_directory.read_status(), lease_token="another")
    with pytest.raises(LeaseLostError):
        manager.write_checkpoint(2, VALID_SNAPSHOT, {}, "")
    assert list(run_directory.checkpoints_directory.iterdir()) == [manager.latest.path]


def test_describe_error_recognizes_torch_memory_and_disk_errors():
    with pytest.raises(RuntimeError) as allocation_error:
        torch.empty(2**60, dtype=torch.uint8)
    assert describe_error(allocation_error.value).startswith("Out of memory.")
    cuda_error = torch.OutOfMemoryError("CUDA out of memory.")
    assert describe_error(cuda_error).startswith("Out of memory.")
    with (
        pytest.raises((RuntimeError, OSError)) as write_error,
        Path("/dev/full").open("wb") as file,
    ):
        torch.save(torch.ones(10**6), file)
    assert describe_error(write_error.value) == describe_error(OSError(errno.ENOSPC, ""))
