"""Importing a DQN Replay checkpoint and an RL Unplugged shard, against decompressing them.

The files repeat one random MsPacman episode. The larger checkpoint has the full million frames, or
7 GB uncompressed.
"""

import gzip
import io
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from numpy.lib import format as npy

from harness import BenchmarkContext
from measurements import Baseline, ResultRow, make_cost, make_scaling_rows
from terminal import RIDGELINE

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from data.source_files import make_episode_features, play_random_episodes, save_array, write_shard

EPISODE_ROWS = 400
PADDING = 3


def measure_import(context: BenchmarkContext) -> Iterator[ResultRow]:
    formats = {
        "DQN Replay": (write_checkpoint, 1_000_000),
        "RL Unplugged": (write_long_shard, 200_000),
    }
    for title, (write_file, max_rows) in formats.items():
        seconds = {}
        for rows in (
            context.scale_size(max_rows // 10, EPISODE_ROWS),
            context.scale_size(max_rows),
        ):
            (directory := context.scratch_directory / f"{title} {rows}").mkdir()
            file = write_file(directory, rows)
            seconds[rows], megabytes = run_import(file, directory / "datasets")
        yield from make_scaling_rows(f"{title}: {{}} frames", seconds)
        baseline = Baseline("Python's gzip alone", time_decompression(file))
        yield make_cost(f"{title}: the larger, against gzip", seconds[rows], "s", baseline)
        yield make_cost(f"{title}: peak memory", megabytes, "MB", maximum=1000)


def write_checkpoint(directory: Path, rows: int) -> Path:
    (episode,) = play_random_episodes(lengths=(EPISODE_ROWS - PADDING,))
    repeats = rows // EPISODE_ROWS
    columns = {
        "action": episode.actions.astype(np.int32),
        "reward": np.sign(episode.rewards),
        "terminal": (np.arange(len(episode.actions)) == len(episode.actions) - 1).astype(np.uint8),
    }
    for name, column in columns.items():
        repeated = np.tile(np.pad(column, (PADDING, 0)), repeats)
        save_array(directory / f"$store$_{name}_ckpt.49.gz", repeated)
    save_array(directory / "add_count_ckpt.49.gz", np.array(50 * rows - 1))
    header = io.BytesIO()
    npy.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": (rows, 84, 84)}
    )
    frames = np.pad(episode.frames[:-1], ((PADDING, 0), (0, 0), (0, 0)))
    # Concatenated gzip streams are valid, which avoids compressing 7 GB.
    file = directory / "$store$_observation_ckpt.49.gz"
    file.write_bytes(gzip.compress(header.getvalue()) + gzip.compress(frames.tobytes()) * repeats)
    return file


def write_long_shard(directory: Path, rows: int) -> Path:
    episodes = map(make_episode_features, play_random_episodes(lengths=(EPISODE_ROWS,)))
    file = write_shard(directory / "run_1-00049-of-00050", episodes)
    episode = file.read_bytes()
    with file.open("ab") as shard:
        for _ in range(rows // EPISODE_ROWS - 1):
            shard.write(episode)
    return file


def run_import(file: Path, data_directory: Path) -> tuple[float, float]:
    """The command's seconds and peak megabytes."""
    process = psutil.Popen(
        [RIDGELINE, "data", "import", file, "--game", "MsPacman", "--name", "late"],
        env=os.environ | {"RIDGELINE_DATA": str(data_directory)},
        stdout=subprocess.DEVNULL,
    )
    start_time, peak = time.perf_counter(), 0
    while process.poll() is None:  # sampled, because ru_maxrss includes the parent's peak
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    if process.returncode:
        sys.exit("The import failed.")
    return time.perf_counter() - start_time, peak / 1e6


def time_decompression(file: Path) -> float:
    start = time.perf_counter()
    with gzip.open(file) as stream:
        while stream.read(1 << 19):
            continue
    return time.perf_counter() - start
