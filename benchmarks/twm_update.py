"""Seconds and peak memory of one TWM update at the published size, on all of this CPU's cores.

    python benchmarks/twm_update.py [--baseline SECONDS] [--updates N] [--precision bfloat16]

`--baseline` is the update time of github.com/jrobine/twm, timed on the same machine.
"""

import argparse
import resource
import statistics
import time
from collections.abc import Iterator

from harness import BenchmarkContext
from measurements import Baseline, MissingMeasurement, ResultRow, make_cost, print_report
from ridgeline.agents.base import Context
from ridgeline.agents.twm.agent import TWM
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs
from ridgeline.training.runtime import configure_torch_process


def measure_twm_update(context: BenchmarkContext) -> Iterator[ResultRow]:
    yield MissingMeasurement("jrobine/twm", "not on PyPI; pass its update time as --baseline")
    yield from time_updates(None, 2, "float32", ["twm", "tiny"] if context.toy else ["twm"])


def time_updates(
    baseline: float | None, updates: int, precision: str, presets: list[str]
) -> Iterator[ResultRow]:
    configure_torch_process()
    twm = {"prefill": 2000, "pretrain": 0, "updates_per_step": 1, "precision": precision}
    changes = {"steps": 100_000} | {f"agent.{key}": value for key, value in twm.items()}
    agent = TWM(expand_runs(PresetRegistry(), presets, changes)[0].settings, Context())
    # Touch every page, so that memory usage equals that of a full buffer.
    agent.training_state.learner.replay.columns["frames"].zero_()
    while not agent.advance().totals["updates"]:  # the first update selects kernels
        pass
    wall_times, cpu_times = [], []
    for _ in range(updates):
        start_wall, start_cpu = time.perf_counter(), time.process_time()
        agent.advance()
        wall_times.append(time.perf_counter() - start_wall)
        cpu_times.append(time.process_time() - start_cpu)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    reference = Baseline("jrobine/twm", baseline) if baseline else None
    yield make_cost(
        f"an update in {precision}", statistics.median(wall_times), "s", reference, min_ratio=2.5
    )
    yield make_cost("its CPU time", statistics.median(cpu_times))
    yield make_cost("peak memory, replay full", peak_gigabytes, "GB", maximum=4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=float)
    parser.add_argument("--updates", type=int, default=3)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    print_report({"twm-update": list(time_updates(**vars(parser.parse_args()), presets=["twm"]))})
