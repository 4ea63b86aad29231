import gzip
import json
import os
import pickle
import sys
from pathlib import Path

import ale_py
import gymnasium
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from data.source_files import (
    make_episode_features,
    play_random_episodes,
    save_array,
    write_dqn_replay,
    write_shard,
)
from ridgeline.common import atari_roms
from ridgeline.common.images import preprocess_image
from ridgeline.common.paths import get_data_directory
from ridgeline.data.importers.conversion import import_dataset
from ridgeline.data.metadata import list_dataset_names
from ridgeline.data.mismatches import JPEG_FRAMES, UNPOOLED_FRAMES
from ridgeline.data.store import Dataset
from ridgeline.errors import InputError

SHARD = Path("shards/run_1-00049-of-00050")


def import_and_open(path, game="MsPacman", frames=700_000):
    list(import_dataset(Path(path), game, "new", frames))
    return Dataset("new")


def assert_import_fails(path, message, game="MsPacman"):
    with pytest.raises(InputError, match=message):
        import_and_open(path, game)
    assert not list_dataset_names() and not list(get_data_directory().glob(".drafts/*/"))


def assert_matches_episodes(dataset, episodes, rewards=np.asarray):
    """Assert that the rows of `dataset` equal the last steps of `episodes`."""
    last = slice(-len(dataset), None)
    frames = np.concatenate([game.frames[:-1] for game in episodes])[last]
    assert np.array_equal(dataset.stacks(np.arange(len(dataset)), 1)[:, 0, ..., 0], frames)
    assert np.array_equal(dataset.actions, np.concatenate([g.actions for g in episodes])[last])
    assert np.array_equal(
        dataset.rewards, rewards(np.concatenate([g.rewards for g in episodes])[last])
    )
    assert dataset.rewards.any() and dataset.terminated.all()


def truncate_file(path):
    os.truncate(path, path.stat().st_size - 6)


@pytest.fixture
def replay():
    """One checkpoint, written before the ring buffer was full."""
    return write_dqn_replay(Path("copy/replay_logs"), play_random_episodes(), 400)


@pytest.fixture
def shard():
    return write_shard(SHARD, map(make_episode_features, play_random_episodes()))


def test_dqn_replay_import_removes_padding_and_aligns_rows(replay):
    dataset = import_and_open("copy")
    assert dataset.lengths.tolist() == [30, 90, 41, 100]
    assert_matches_episodes(dataset, play_random_episodes(), np.sign)
    assert dataset.metadata.provenance.rewards_clipped


def test_dqn_replay_import_drops_partial_episodes_and_the_final_checkpoint():
    # Rows: 33, 126, 170, 273 | 306, 399, 443, 546 | 579, 672, 716, 819.
    directory = write_dqn_replay(Path("run"), play_random_episodes() * 3, 350)
    assert import_and_open(directory).lengths.tolist() == [30, 90, 41, 100, 30, 41, 100, 30, 90]


def test_file_path_imports_only_its_checkpoint():
    directory = write_dqn_replay(Path("run"), play_random_episodes() * 3, 350)
    dataset = import_and_open(directory / "$store$_action_ckpt.1.gz")
    assert dataset.lengths.tolist() == [41, 100, 30, 90]
    assert_matches_episodes(
        dataset, play_random_episodes()[2:] + play_random_episodes()[:2], np.sign
    )


@pytest.mark.parametrize(("frames", "lengths"), [(141, [41, 100]), (150, [9, 41, 100]), (40, [40])])
@pytest.mark.parametrize("source", ["replay", "shard"])
def test_frame_limit_keeps_the_last_frames(request, source, frames, lengths):
    dataset = import_and_open(request.getfixturevalue(source), frames=frames)
    assert dataset.lengths.tolist() == lengths
    assert dataset.complete.tolist() == [length in (41, 100) for length in lengths]
    assert_matches_episodes(
        dataset, play_random_episodes(), np.sign if source == "replay" else np.asarray
    )


def test_batched_png_decoding_preserves_frame_order(shard, monkeypatch):
    monkeypatch.setattr("ridgeline.data.importers.rl_unplugged._DECODE_BATCH_SIZE", 15)
    dataset = import_and_open(shard)
    assert dataset.lengths.tolist() == [30, 90, 41, 100]
    assert_matches_episodes(dataset, play_random_episodes())


@pytest.mark.parametrize(
    ("file", "corrupt_file", "message"),
    [
        ("$store$_observation", truncate_file, r"observation_ckpt\.0\.gz is truncated"),
        ("$store$_reward", truncate_file, r"reward_ckpt\.0\.gz is truncated"),
        ("$store$_reward", Path.unlink, r"reward_ckpt\.0\.gz is missing"),
        (
            "$store$_action",
            lambda f: f.write_text("<html></html>"),
            r"action_ckpt\.0\.gz .* not gzip",
        ),
        ("$store$_action", lambda f: save_array(f, np.zeros(399, int)), "399 actions, 400 rew"),
        ("$store$_action", lambda f: save_array(f, np.full(400, 17)), "action 17"),
        ("$store$_action", lambda f: save_array(f, np.full(400, -1)), "negative or non-integer"),
        ("$store$_reward", lambda f: save_array(f, np.full(400, np.nan)), "non-finite reward"),
        ("$store$_terminal", lambda f: save_array(f, np.arange(400) % 50 == 49), "do not match"),
        ("$store$_terminal", lambda f: save_array(f, np.zeros(400)), "no complete episode"),
        ("$store$_observation", lambda f: save_array(f, np.zeros((400, 4))), r"\(400, 4\)"),
    ],
)
def test_corrupt_checkpoint_error_names_file_and_cause(replay, file, corrupt_file, message):
    corrupt_file(replay / f"{file}_ckpt.0.gz")
    assert_import_fails(replay, message)


class DirectoryCreatingPickle:
    def __reduce__(self):
        return os.mkdir, ("marker",)


def test_nothing_is_unpickled(replay):
    save_array(replay / "$store$_action_ckpt.0.gz", np.array([DirectoryCreatingPickle()] * 400))
    assert_import_fails(replay, "not a numeric C-order array")
    (replay / "add_count_ckpt.0.gz").write_bytes(
        gzip.compress(pickle.dumps(DirectoryCreatingPickle()))
    )
    save_array(replay / "$store$_action_ckpt.0.gz", np.zeros(400, int))
    assert_import_fails(replay, "does not hold a NumPy array")
    assert not Path("marker").exists()


def test_wrong_game_is_detected_from_frames(replay):
    assert_import_fails(replay, "is not Alien: its frames show MsPacman", game="Alien")


@pytest.mark.parametrize("packed", [True, False])
def test_rl_unplugged_import_aligns_rewards_and_spans_shards(packed):
    write_shard(
        SHARD.with_name("run_1-00048-of-00050"),
        map(make_episode_features, play_random_episodes()[:2]),
        packed,
    )
    write_shard(SHARD, map(make_episode_features, play_random_episodes()[2:]), packed)
    dataset = import_and_open("shards")
    assert dataset.lengths.tolist() == [30, 90, 41, 100]
    assert_matches_episodes(dataset, play_random_episodes())
    assert not dataset.metadata.provenance.rewards_clipped


def test_rl_unplugged_rewards_match_the_emulator_on_a_published_episode():
    """The actions and rewards open the Asterix episode in TensorFlow Datasets' test data."""
    actions, record_rewards = [2, 7, 7, 7, 7, 7, 6, 6, 5, 6, 6], [0, 0, 0, 0, 1, 0, 1, 0, 1, 0, 1]
    features = make_episode_features(play_random_episodes("Asterix", (11,))[0])
    features |= {"actions": actions, "unclipped_rewards": list(map(float, record_rewards))}
    dataset = import_and_open(write_shard(SHARD, [features]), "Asterix")
    emulator = atari_roms.create_emulator("Asterix")
    emulator.reset_game()
    codes = emulator.getMinimalActionSet()
    rewards = [sum(emulator.act(codes[action]) for _ in range(4)) for action in actions]
    assert np.flatnonzero(dataset.rewards).tolist() == np.flatnonzero(rewards).tolist() == [5, 7, 9]
    assert not dataset.metadata.provenance.mismatches


def test_game_with_another_rom_is_recorded_as_a_mismatch(ridgeline):
    directory = write_dqn_replay(Path("run"), play_random_episodes("Krull", (5,)), 20)
    (mismatch,) = import_and_open(directory, "Krull").metadata.provenance.mismatches
    assert "ROM of Krull" in mismatch and "ROM of Krull" in ridgeline("data", "info", "new").stdout


def test_corrupt_shard_error_names_file_and_cause(shard):
    decompressed = bytearray(gzip.decompress(shard.read_bytes()))
    truncate_file(shard)
    assert_import_fails(shard, "00050 is truncated")
    decompressed[5000] ^= 1
    shard.write_bytes(gzip.compress(decompressed))
    assert_import_fails(shard, "00050 is corrupt: a record fails its checksum")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"o_t": [b""]}, "single transitions out of order"),
        ({"actions": [0]}, "30 frames, 1 actions"),
        ({"observations": [b"text"] * 30}, "not an 84x84 PNG"),
    ],
)
def test_shard_with_invalid_features_is_rejected(changes, message):
    assert_import_fails(
        write_shard(SHARD, [make_episode_features(play_random_episodes()[0]) | changes]), message
    )


def test_directory_must_contain_exactly_one_run(shard):
    write_shard(SHARD.with_name("run_2-00049-of-00050"), [])
    assert_import_fails("shards", "holds 2 runs. Name one of them, such as shards/run_2-00049")
    Path("empty").mkdir()
    assert_import_fails("empty", "holds no DQN Replay checkpoint")
    assert_import_fails("nowhere", "does not exist")


@pytest.fixture
def minari_dataset(monkeypatch, tmp_path):
    """A dataset from Minari's own writer, and the frames and actions that went into it."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    gymnasium.register_envs(ale_py)
    env = gymnasium.make("ALE/MsPacman-v5", repeat_action_probability=0.0, max_episode_steps=80)
    buffers, frames, actions = [], [], []
    for seed in (0, 1):
        first, _ = env.reset(seed=seed)
        episode_actions = np.random.default_rng(seed).integers(9, size=80)
        observations, rewards, terminations, truncations, _ = map(
            list, zip(*map(env.step, episode_actions), strict=True)
        )
        buffers.append(
            EpisodeBuffer(
                observations=[first, *observations],
                actions=list(episode_actions),
                rewards=rewards,
                terminations=terminations,
                truncations=truncations,
            )
        )
        frames += [first, *observations[:-1]]
        actions += episode_actions.tolist()
    with pytest.warns(UserWarning):  # about the author and description that it lacks
        minari.create_dataset_from_buffers("atari/random-v0", buffers, env)
    return tmp_path / "minari/atari/random-v0", frames, actions


def test_minari_import_converts_to_greyscale_and_resizes(minari_dataset):
    directory, frames, actions = minari_dataset
    assert_import_fails(directory, "is not Alien: it was played on ALE/MsPacman-v5", game="Alien")
    dataset = import_and_open(directory)
    assert dataset.lengths.tolist() == [80, 80] and dataset.actions.tolist() == actions
    expected = np.array([preprocess_image(frame, 64, grey=True) for frame in frames])
    error = np.abs(dataset.stacks(np.arange(160), 1)[:, 0].astype(int) - expected)
    assert error.mean() < 1.5 and error.max() < 20  # Minari stores JPEG
    assert dataset.metadata.provenance.env == {"kind": "atari", "game": "MsPacman", "sticky": 0.0}
    assert dataset.metadata.provenance.mismatches == (JPEG_FRAMES, UNPOOLED_FRAMES)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pooled_lossless_minari_dataset_has_no_mismatch(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("MsPacmanNoFrameskip-v4"))
    frames = [env.reset(seed=0)[0], env.step(1)[0]]
    buffer = EpisodeBuffer(
        observations=frames, actions=[1], rewards=[0.0], terminations=[False], truncations=[True]
    )
    minari.create_dataset_from_buffers("pooled-v0", [buffer], env, jpeg_encoding=False)
    dataset = import_and_open(tmp_path / "minari/pooled-v0")
    assert np.array_equal(dataset.stacks(np.array([0]), 1)[0, 0, ..., 0], frames[0])
    assert dataset.metadata.provenance.mismatches == ()


def test_unreadable_minari_dataset_error_names_the_cause(minari_dataset, monkeypatch):
    data = minari_dataset[0] / "data"
    os.truncate(data / "main_data.hdf5", 50_000)
    assert_import_fails(data, "not a valid Minari dataset: .*truncated")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "minari", None)
        assert_import_fails(data, r"pip install .minari")
    # Unguarded, Minari would import and call the entry point to infer the missing space.
    metadata = json.loads((data / "metadata.json").read_text())
    spec = json.loads(metadata["env_spec"]) | {
        "entry_point": "os:mkdir",
        "kwargs": {"path": "marker"},
    }
    del metadata["action_space"]
    (data / "metadata.json").write_text(json.dumps(metadata | {"env_spec": json.dumps(spec)}))
    assert_import_fails(data, "action_space")
    assert not Path("marker").exists()


def test_data_import_ls_and_info_commands(ridgeline, replay):
    assert (
        "Did you mean 'Alien'"
        in ridgeline("data", "import", replay, "--game", "alein", "--name", "x", status=2).stderr
    )
    command = ("data", "import", replay, "--game", "ms_pacman", "--name", "late")
    assert "UPLEFT" in ridgeline(*command).stdout
    assert "overwritten" in ridgeline(*command, status=2).stderr
    info = json.loads(ridgeline("data", "info", "late", "--json").stdout)
    assert (info["game"], info["frames"], info["episodes"]) == ("MsPacman", 261, 4)
    actions = np.concatenate([game.actions for game in play_random_episodes()])
    assert list(info["actions"].values()) == np.bincount(actions).tolist()
    assert info["scores"]["max"] == max(
        np.sign(game.rewards).sum() for game in play_random_episodes()
    )
    (get_data_directory() / "broken").mkdir()
    (get_data_directory() / "broken/dataset.json").write_text("{")
    listing = ridgeline("data", "ls").stdout
    assert "261" in listing and "broken/dataset.json is missing or corrupt" in listing
