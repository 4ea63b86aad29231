"""The Minecraft backend against the tests' fake server, in real time.

`python benchmarks/malmo.py RUN_DIRECTORY` evaluates that run's agent against it.
"""

import contextlib
import functools
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from harness import BenchmarkContext
from measurements import ResultRow, make_rate, print_report
from ridgeline.envs.base import View
from ridgeline.envs.factory import make_path_envs
from ridgeline.runs.directory import RunDirectory
from ridgeline.settings.environments import PathSettings

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from envs.path.fake_malmo_server import FakeMalmoServer
from envs.path.scripted_policy import FIRST_ENV, LEFT, take_action

MIN_STEPS_PER_SECOND = 9.5
STEP_COUNT = 50
EPISODE_COUNT = 20


def measure_malmo(context: BenchmarkContext) -> Iterator[ResultRow]:
    for server_count, frame_rate in ((1, 60), (1, 20), (4, 60)):
        with ThreadPoolExecutor(server_count) as pool:
            measure_rate = functools.partial(_measure_step_rate, context.scale_size(STEP_COUNT))
            slowest = min(pool.map(measure_rate, [frame_rate] * server_count))
        name = f"{server_count} in parallel, {frame_rate} frames/s, within an episode"
        yield make_rate(name, slowest, "steps/s per server", minimum=MIN_STEPS_PER_SECOND)


def _measure_step_rate(steps: int, frame_rate: int) -> float:
    with FakeMalmoServer(frames_per_second=frame_rate) as server:
        settings = PathSettings(backend="malmo", addresses=(server.address,))
        with contextlib.closing(make_path_envs(settings, 1, seed=0)) as envs:
            envs.reset(FIRST_ENV)
            start_time = time.perf_counter()
            for _ in range(steps):
                assert not take_action(envs, LEFT).ended[0]
                envs.observe(View(), FIRST_ENV)
            return steps / (time.perf_counter() - start_time)


def _evaluate_run(run: Path) -> Iterator[ResultRow]:
    from ridgeline.inference.evaluation import load_agent, play_episodes
    from ridgeline.training.runtime import configure_torch_process

    configure_torch_process()
    settings, agent, _ = load_agent(RunDirectory(run))
    with FakeMalmoServer() as server:
        env = replace(settings.env, backend="malmo", addresses=(server.address,))
        start_time = time.perf_counter()
        evaluation_steps = play_episodes(agent, replace(settings, env=env), EPISODE_COUNT)
        episodes = [
            episode for step in evaluation_steps for episode in step.outcome.episodes.values()
        ]
        seconds = time.perf_counter() - start_time
    goal_rate = fmean(episode["outcome"] == "goal" for episode in episodes)
    yield make_rate(
        f"{run.name}: goal rate in {EPISODE_COUNT} episodes", 100 * goal_rate, "%", minimum=80
    )
    steps = sum(episode["length"] for episode in episodes)
    yield make_rate("including inference and mission starts", steps / seconds, "steps/s")


if __name__ == "__main__":
    print_report({"minecraft": list(_evaluate_run(Path(sys.argv[1])))})
