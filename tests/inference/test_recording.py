import json
import shlex
import shutil
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from ridgeline.common.paths import get_data_directory
from ridgeline.data.metadata import Provenance, list_dataset_names
from ridgeline.data.store import Dataset
from ridgeline.data.teachers import list_teacher_files, read_teacher_metadata
from ridgeline.data.writer import EpisodeCompressor, open_dataset_writer
from ridgeline.envs.atari import AtariEnvs
from ridgeline.envs.base import View
from ridgeline.errors import InputError
from ridgeline.inference import recording
from ridgeline.inference.recording import RecordingSpec, prepare_demonstrations, record_dataset
from ridgeline.inference.teachers import load_teacher_file
from ridgeline.runs.run import ACTIVE_STATES, read_run
from ridgeline.scheduler.validation import validate_demonstrations
from ridgeline.settings.environments import AtariSettings
from ridgeline.settings.implied_values import flatten_stored_settings
from ridgeline.settings.keys import to_nested_settings
from ridgeline.settings.validation import validate_nested_settings

VIEW = View(64, grey=True)


def make_spec(frames, **env):
    return RecordingSpec(
        load_teacher_file(list_teacher_files()["MsPacman"]), AtariSettings(**env), VIEW, frames
    )


def make_cloning_settings(env=None, observation=None, **overrides):
    agent = {"kind": "twm", "cloning": {"enabled": True, "frames": 200} | overrides}
    agent |= {"observation": observation or {}}
    return validate_nested_settings({"env": env or {"kind": "atari"}, "agent": agent}, "")


def run_to_completion(generator):
    try:
        while True:
            next(generator)
    except StopIteration as end:
        return end.value


def list_worker_processes():
    return [child for child in psutil.Process().children() if "spawn_main" in str(child.cmdline())]


@pytest.fixture
def two_processes(monkeypatch):
    monkeypatch.setattr(recording, "count_usable_cores", lambda: 2)
    monkeypatch.setattr(recording, "MIN_FRAMES_PER_PROCESS", 100)


def test_replaying_the_recorded_actions_gives_the_recorded_frames(two_processes):
    progress = list(record_dataset(make_spec(701, time_limit=120), "set"))
    dataset = Dataset("set")
    assert progress[-1] == (701, 701) and len(dataset) == 701 and not list_worker_processes()
    assert sorted(dataset.lengths) == [55, 55, 55, 56, 120, 120, 120, 120]
    assert np.array_equal(dataset.complete, dataset.lengths == 120) and dataset.metadata.score > 0
    envs, env_indices = AtariEnvs(AtariSettings(), 1, 0, training=False), np.array([0])
    for row in range(len(dataset)):
        if row in dataset.starts:
            envs.reset(env_indices)
        assert np.array_equal(
            dataset.stacks(env_indices + row, 1)[0], envs.observe(VIEW, env_indices)
        )
        assert (
            envs.step(dataset.actions[env_indices + row], env_indices).rewards
            == dataset.rewards[row]
        )


def test_closing_the_generator_leaves_no_process_and_no_draft(two_processes):
    generator = record_dataset(make_spec(100_000), "set")
    while not list_worker_processes():
        next(generator)
    generator.close()
    assert not list_worker_processes()
    assert not list(get_data_directory().glob("*/*/")) and not list_dataset_names()


def test_runs_without_cloning_get_no_dataset():
    assert run_to_completion(prepare_demonstrations(validate_nested_settings({}, ""))) is None
    assert run_to_completion(prepare_demonstrations(make_cloning_settings(enabled=False))) is None


def test_concurrent_runs_record_a_shared_dataset_once():
    recorder, waiter = (
        prepare_demonstrations(make_cloning_settings()),
        prepare_demonstrations(make_cloning_settings()),
    )
    next(recorder)
    assert next(waiter) == (0, 200)
    assert next(recorder) == next(waiter) != (0, 200)
    dataset = run_to_completion(recorder)
    assert run_to_completion(waiter).metadata == dataset.metadata and list_dataset_names() == [
        dataset.name
    ]
    provenance = dataset.metadata.provenance
    assert provenance.env["sticky"] == 0.25 and provenance.player_score > 0
    assert not list(prepare_demonstrations(make_cloning_settings()))


def test_waiting_run_records_identical_data_after_the_recorder_stops():
    original = run_to_completion(prepare_demonstrations(make_cloning_settings()))
    shutil.rmtree(original.path)
    recorder, waiter = (
        prepare_demonstrations(make_cloning_settings()),
        prepare_demonstrations(make_cloning_settings()),
    )
    next(recorder)
    next(waiter)
    recorder.close()
    assert run_to_completion(waiter).hash == original.hash


def test_resumed_run_finds_its_dataset_by_hash_without_the_teacher():
    shutil.copy(list_teacher_files()["MsPacman"], "mine.safetensors")
    settings = make_cloning_settings(
        teacher="mine.safetensors",
        observation={"size": 32, "grey": False, "patches": [4], "channels": [8]},
    )
    dataset = run_to_completion(prepare_demonstrations(settings))
    assert dataset.metadata.shape == (32, 32, 3)
    Path("mine.safetensors").unlink()
    assert (
        run_to_completion(prepare_demonstrations(settings, dataset_hash=dataset.hash)).name
        == dataset.name
    )
    with pytest.raises(InputError, match="missing, corrupt or not a teacher"):
        run_to_completion(prepare_demonstrations(settings))


@pytest.mark.parametrize(
    "validate",
    [validate_demonstrations, lambda settings: run_to_completion(prepare_demonstrations(settings))],
)
def test_incompatible_demonstrations_are_rejected(validate):
    list(record_dataset(make_spec(20), "set"))
    for settings, message in [
        (
            make_cloning_settings({"kind": "atari", "game": "Alien"}, dataset="set"),
            "of MsPacman.* plays Alien",
        ),
        (make_cloning_settings(dataset="set", observation={"grey": False}), "is grey"),
        (make_cloning_settings(dataset="sett"), "Did you mean 'set'"),
        (
            make_cloning_settings({"kind": "atari", "game": "Pong"}),
            "`ridgeline data record Pong` trains one",
        ),
        (
            make_cloning_settings({"kind": "path", "gaze": True}),
            r"env\.gaze = false, and this run has true",
        ),
        (
            make_cloning_settings({"kind": "path", "pitch": 0}),
            r"env\.pitch = -45, and this run has 0",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            validate(settings)


def write_revision_0_dataset(source, game="MsPacman"):
    """Two episodes with rewards 1, 2, 3 and 4, 5, and metadata as release 0.2 imported it."""
    with open_dataset_writer("old") as writer:
        for rewards in ([1, 2, 3], [4, 5]):
            compressor = EpisodeCompressor()
            for reward in rewards:
                compressor.add_step(np.zeros((84, 84, 1), np.uint8), 0, reward)
            writer.add_episodes([compressor.finish_episode(terminated=True)])
        writer.commit(Provenance(source, "files", {"kind": "atari", "game": game}, ("NOOP",), ""))
    stored_hash, path = Dataset("old").hash, Dataset("old").path / "dataset.json"
    metadata = json.loads(path.read_text())
    del metadata["revision"], metadata["provenance"]["mismatches"]
    path.write_text(json.dumps(metadata))
    return stored_hash


def test_early_rewards_are_corrected_except_for_runs_that_trained_on_them():
    stored_hash = write_revision_0_dataset("rl-unplugged")
    settings = make_cloning_settings(dataset="old")
    corrected = run_to_completion(prepare_demonstrations(settings))
    assert corrected.rewards.tolist() == [0, 1, 5, 0, 9] and corrected.hash != stored_hash
    for dataset_hash, rewards in (stored_hash, [1, 2, 3, 4, 5]), (corrected.hash, [0, 1, 5, 0, 9]):
        resumed = run_to_completion(prepare_demonstrations(settings, dataset_hash=dataset_hash))
        assert (resumed.hash, resumed.rewards.tolist()) == (dataset_hash, rewards)


@pytest.mark.parametrize(
    ("source", "game", "cause"),
    [("minari", "Alien", "not max-pooled"), ("dqn-replay", "Amidar", "ROM of Amidar")],
)
def test_cloning_a_mismatched_dataset_requires_the_setting(source, game, cause):
    stored_hash, env = write_revision_0_dataset(source, game), {"kind": "atari", "game": game}
    settings = make_cloning_settings(env, dataset="old")
    with pytest.raises(InputError, match=f"{cause}.*agent.cloning.allow_mismatch=true"):
        validate_demonstrations(settings)
    stored = to_nested_settings(settings)
    del stored["agent"]["cloning"]["allow_mismatch"]
    for allowed in (
        make_cloning_settings(env, dataset="old", allow_mismatch=True),
        validate_nested_settings(flatten_stored_settings(stored), "a run of release 0.2"),
    ):
        dataset = run_to_completion(prepare_demonstrations(allowed))
        assert (dataset.hash, dataset.rewards.tolist()) == (stored_hash, [1, 2, 3, 4, 5])


def test_bundled_teachers_are_small_and_earn_reward():
    assert list(list_teacher_files()) == ["Alien", "DemonAttack", "MsPacman", "path-novice", "path"]
    for task, file in list_teacher_files().items():
        assert file.stat().st_size < 2_000_000 and read_teacher_metadata(file).episodes >= 100
        env = {"kind": "path"} if "path" in task else {"kind": "atari", "game": task}
        settings = make_cloning_settings(env, frames=400, teacher=task)
        assert run_to_completion(prepare_demonstrations(settings)).rewards.max() > 0


def test_run_is_recorded_and_exported_with_a_command_that_reproduces_its_settings(ridgeline):
    changes = ["env.kind=gym", "steps=200", "agent.envs=4", "agent.prefill=100", "eval.episodes=2"]
    (run,) = json.loads(ridgeline("run", "dqn", "--json", *(f"--set={c}" for c in changes)).stdout)
    recorded = ridgeline("data", "record", run["id"], "--frames", 300, "--json")
    info = json.loads(recorded.stdout)
    assert (info["frames"], info["game"], info["shape"]) == (300, "CartPole-v1", [4])
    assert info["player_score"] == run["result"]["score"]
    ridgeline("data", "teacher", run["id"], "--out", "pole.safetensors", "--episodes", 3)
    ridgeline("data", "teacher", run["id"], "--out", "pole.safetensors", status=2)
    metadata = read_teacher_metadata(Path("pole.safetensors"))
    assert (metadata.step, metadata.episodes) == (200, 3) and metadata.score > 5
    (repeated_run,) = json.loads(
        ridgeline(*shlex.split(metadata.command)[1:], "--dry-run", "--json").stdout
    )
    assert repeated_run["settings"] == run["settings"]


def test_data_record_trains_a_missing_teacher(ridgeline):
    Path("experiments.toml").write_text(
        """[teacher]
        extends = ["dqn"]
        agent = { envs = 4, prefill = 100, width = 16 }
        env.time_limit = 20
        eval.episodes = 2
        """
    )
    command = ("data", "record", "pong", "--frames", 100, "--json")
    assert json.loads(ridgeline(*command, "--steps", 200).stdout)["game"] == "Pong"
    assert read_teacher_metadata(list_teacher_files()["Pong"]).step == 200
    settings = make_cloning_settings({"kind": "atari", "game": "Pong"})
    assert len(run_to_completion(prepare_demonstrations(settings))) == 200
    assert "Leave it out" in ridgeline(*command, "--steps", 200, status=2).stderr


def test_pausing_during_recording_deletes_the_draft(ridgeline):
    launch = ("run", "bc", "tiny", "--set", "agent.cloning.frames=10_000_000", "--detach", "--json")
    (run,) = json.loads(ridgeline(*launch).stdout)
    try:
        while read_run(Path(run["path"])).status.phase != "recording":
            assert read_run(Path(run["path"])).state in ACTIVE_STATES
            time.sleep(0.1)
    finally:
        ridgeline("pause", run["id"])
    while (state := read_run(Path(run["path"])).state) in ACTIVE_STATES:
        time.sleep(0.1)
    assert state == "paused"
    assert not list(get_data_directory().glob("*/*/")) and not list_dataset_names()


def test_a_run_refuses_to_resume_on_different_data(ridgeline):
    list(record_dataset(make_spec(100), "set"))
    launch = ("run", "twm-bc", "tiny", "--set", "agent.cloning.dataset=set", "--json")
    (run,) = json.loads(ridgeline(*launch, "--set", "env.time_limit=20").stdout)
    assert (
        read_run(Path(run["path"])).directory.read_attempts()[0].dataset_hash == Dataset("set").hash
    )
    shutil.rmtree(Dataset("set").path)
    list(record_dataset(make_spec(101), "set"))
    ridgeline("resume", run["id"], "--set", "steps=300")
    ridgeline("wait", run["id"], status=1)
    assert "Restore the original" in read_run(Path(run["path"])).message
