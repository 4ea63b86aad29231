import json
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ridgeline.common.paths import get_data_directory
from ridgeline.data import store
from ridgeline.data.metadata import Provenance, get_dataset_path, list_dataset_names
from ridgeline.data.store import Dataset
from ridgeline.data.writer import (
    DatasetExistsError,
    DatasetLockedError,
    EpisodeCompressor,
    open_dataset_writer,
)
from ridgeline.errors import InputError

PROVENANCE = Provenance("run", "a test", {"kind": "path"}, ("a", "b"), "none")


def write_dataset(name, lengths, reward=1.0):
    """Every pixel of frame t is t."""
    row = 0
    with open_dataset_writer(name) as writer:
        for length in lengths:
            compressor = EpisodeCompressor()
            for _ in range(length):
                compressor.add_step(np.full((8, 8, 3), row % 256, np.uint8), row % 2, reward)
                row += 1
            writer.add_episodes([compressor.finish_episode(terminated=True)])
        writer.commit(PROVENANCE)
    return Dataset(name)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.integers(1, 40), min_size=2, max_size=6), st.integers(1, 20), st.integers(1, 250)
)
def test_stacks_and_splits_respect_episode_boundaries(lengths, stack, frames):
    shutil.rmtree(get_data_directory(), ignore_errors=True)
    dataset = write_dataset("set", lengths)
    first_rows = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)
    rows = np.random.default_rng(0).permutation(sum(lengths))
    expected = [[max(row - lag, first_rows[row]) for lag in reversed(range(stack))] for row in rows]
    assert dataset.stacks(rows, stack)[:, :, 0, 0, 0].tolist() == expected
    assert dataset.scores.tolist() == lengths

    training_rows, held_out_rows = dataset.split(frames, seed=stack)
    assert 0 < len(training_rows) <= frames and len(held_out_rows) > 0
    assert not set(first_rows[training_rows]) & set(first_rows[held_out_rows])
    assert (
        sorted(held_out_rows)
        == np.flatnonzero(np.isin(first_rows, first_rows[held_out_rows])).tolist()
    )


def test_shuffled_epoch_has_few_cache_misses(monkeypatch):
    lengths = [200] * 100
    frame_bytes = write_dataset("set", lengths).stacks(np.array([0]), 1).nbytes
    monkeypatch.setattr(store, "_CACHE_BYTES", 4000 * frame_bytes)
    dataset, rows = Dataset("set"), np.arange(sum(lengths))
    order = dataset.shuffled(rows, np.random.default_rng(0))
    assert sorted(order) == rows.tolist()
    assert len(set(dataset.get_episode_indices(order[:50]))) > 10
    dataset.stacks(order, 4)
    assert dataset._get_block.cache_info().misses < 1.5 * len(rows) / dataset.metadata.block_size


def test_stacks_resize_convert_to_greyscale_and_check_bounds():
    dataset = write_dataset("set", [5])
    assert np.array_equal(dataset.stacks(np.array([3]), 1, 4, True), np.full((1, 1, 4, 4, 1), 3))
    with pytest.raises(IndexError):
        dataset.stacks(np.array([5]), 1)


def test_hash_depends_on_content_and_not_on_name():
    assert write_dataset("a", [3, 4]).hash == write_dataset("b", [3, 4]).hash
    assert (
        len(
            {Dataset("a").hash, write_dataset("c", [4, 3]).hash, write_dataset("d", [3, 4], 2).hash}
        )
        == 3
    )


@pytest.mark.parametrize("file", ["frames.bin", "steps.zst", "dataset.json"])
def test_corruption_is_detected_on_opening(file):
    path = write_dataset("set", [30]).path / file
    data = bytearray(path.read_bytes())
    data[0] ^= 1
    path.write_bytes(data)
    with pytest.raises(InputError, match=f"{file} is missing or corrupt"):
        Dataset("set")


def test_newer_format_version_is_rejected():
    (write_dataset("set", [3]).path / "dataset.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="Upgrade ridgeline"):
        Dataset("set")


def test_existing_or_locked_name_is_rejected():
    before = write_dataset("set", [3]).hash
    with pytest.raises(DatasetExistsError):
        write_dataset("set", [4])
    assert Dataset("set").hash == before
    with open_dataset_writer("other"), pytest.raises(DatasetLockedError):
        write_dataset("other", [4])
    assert list_dataset_names() == ["set"]


def test_abandoned_drafts_are_removed_and_locked_drafts_are_kept():
    with open_dataset_writer("live"):
        (get_data_directory() / ".drafts/killed.part").mkdir()
        write_dataset("set", [3])
        assert [path.name for path in get_data_directory().glob(".drafts/*.part")] == ["live.part"]


@pytest.mark.parametrize("name", ["", "../up", "a/b", ".drafts", "x" * 101, "new\nline"])
def test_invalid_dataset_names_are_rejected(name):
    with pytest.raises(InputError, match="not a valid dataset name"):
        get_dataset_path(name)


def test_missing_dataset_error_suggests_the_closest_name():
    write_dataset("pacman", [3])
    with pytest.raises(InputError, match="Did you mean 'pacman'"):
        Dataset("pacmam")
