"""Behaviour cloning and the exploration noise's PCA, at the `small` size."""

from collections.abc import Iterator

import numpy as np

from emulator import collect_random_frames
from harness import GAME, BenchmarkContext, keep_running, measure_phase_rate, time_call
from measurements import MIN_SCALING_EFFICIENCY, Baseline, ResultRow, make_rate, make_scaling_rows
from recording import time_recording
from ridgeline.agents.base import Context
from ridgeline.agents.factory import make_agent
from ridgeline.agents.twm.exploration import compute_pca
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs
from ridgeline.training.runtime import configure_torch_process

CLONING_SECONDS = 4


def measure_cloning(context: BenchmarkContext) -> Iterator[ResultRow]:
    """The cost per sample should not depend on the dataset size."""
    baseline = None
    for frames in (
        context.scale_size(10_000, minimum=1500),
        context.scale_size(100_000, minimum=3000),
    ):
        time_recording("path", frames, "--size", 48, "--colour")
        changes = {"dataset": f"path-{frames}", "pretrain": 256, "samples": 10**8}
        with keep_running("bc small path", {"agent": {"cloning": changes}}) as run:
            rate = measure_phase_rate(context, run, "cloning", CLONING_SECONDS)
        yield make_rate(
            f"from {frames:,} frames", rate, "samples/s", baseline, min_ratio=MIN_SCALING_EFFICIENCY
        )
        baseline = Baseline(f"from {frames:,}", rate)


def measure_pca(context: BenchmarkContext) -> Iterator[ResultRow]:
    configure_torch_process()
    (spec,) = expand_runs(PresetRegistry(), ["twm", "small"], {"env.game": GAME})
    agent = make_agent(spec.settings, Context())
    frames = collect_random_frames(GAME, agent.sight.view, context.scale_size(2000))

    def fit_components(stacks: np.ndarray) -> None:
        features = agent.model.networks.compute_actor_features(stacks)
        compute_pca(features, spec.settings.agent.noise.components)

    def time_fit(count: int) -> float:
        rows = np.arange(count)[:, None] + np.arange(agent.sight.stack)
        return time_call(fit_components, frames[rows % len(frames)])

    time_fit(100)  # warm-up: the first call selects kernels
    sizes = context.scale_sizes(10_000, 100_000)
    yield from make_scaling_rows(
        "encoding {} frames, and their PCA", {n: time_fit(n) for n in sizes}
    )
