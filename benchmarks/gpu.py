"""TWM on a GPU: check its results against the CPU's, time each variant, and project a full run.

    python benchmarks/gpu.py              the published size on cuda:0, in under 8 minutes
    python benchmarks/gpu.py --toy        the `tiny` size on the CPU, as a smoke test

A projection extrapolates each phase's steady-state rate on MsPacman, without evaluation and
checkpoints. `--baseline SECONDS` is the update time of github.com/jrobine/twm on the same GPU.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from harness import BenchmarkContext
from measurements import Baseline, MissingMeasurement, ResultRow, make_cost, print_report
from ridgeline.agents.base import Context
from ridgeline.agents.common.optimizer import sum_losses
from ridgeline.agents.twm.agent import TWM
from ridgeline.agents.twm.autoencoder import LatentDistribution
from ridgeline.agents.twm.imagination import RolloutState, Trajectories, feed_step
from ridgeline.agents.twm.losses import DynamicsBatch, EncoderBatch
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.schema import Settings
from ridgeline.settings.sweeps import expand_runs

_FUSED = {"agent.precision": "bfloat16", "agent.fused_attention": True}
_GRAPH = _FUSED | {"agent.cuda_graph": True}
# Settings and a timeout in seconds. Each runs in a subprocess, so a failure loses one variant.
VARIANTS = {
    "float32": ({}, 55),
    "bfloat16": ({"agent.precision": "bfloat16"}, 55),
    "+ fused attention": (_FUSED, 55),
    "+ CUDA graph": (_GRAPH, 55),
    "+ compiled": (_GRAPH | {"agent.compile": True}, 200),
}
CHECK_TIMEOUT_SECONDS = 50
TRAINING_SECONDS = 15
# Long enough for each phase to pass its warm-up and graph capture.
SHORT_PRETRAINING = {
    "agent.pretrain": 1_000_000,
    "agent.shares.observation": 0.1,
    "agent.shares.dynamics": 0.2,
    "agent.shares.behaviour": 0.3,
}
# Maximum relative errors. A GPU's float32 convolutions use TF32, with a 10-bit mantissa.
TOLERANCES = {"float32": 0.01, "bfloat16": 0.1, "graph": 0.1, "checkpoint": 0.01}


class GpuBenchmark:
    def __init__(self, toy: bool) -> None:
        self.presets = ["twm", "tiny"] if toy else ["twm"]
        self.device = torch.device("cpu" if toy else "cuda:0")
        self.pretraining_changes = {} if toy else SHORT_PRETRAINING

    def make_settings(self, changes: dict[str, Any]) -> Settings:
        return expand_runs(PresetRegistry(), self.presets, changes)[0].settings

    def train_agent(self, changes: dict[str, Any], device: torch.device, updates: int) -> TWM:
        """An agent with a small batch, after a short prefill and `updates` updates."""
        short = {"agent.prefill": 100, "agent.pretrain": 0, "agent.updates_per_step": 1}
        small = {"agent.replay.batch": 4, "agent.imagination.batch": 16, "steps": 100 + updates}
        agent = TWM(self.make_settings(changes | short | small), Context(device))
        while not agent.advance().finished:
            pass
        return agent

    def compute_errors(self) -> dict[str, float]:
        """Errors relative to the CPU's float32, and of a captured graph relative to eager mode."""
        cpu, errors = self.train_agent({}, torch.device("cpu"), 0), {}
        expected = compute_deterministic_outputs(cpu)
        for name, changes in (("float32", {}), ("bfloat16", _FUSED)):
            actual = compute_deterministic_outputs(self.train_agent(changes, self.device, 0))
            errors[name] = max(map(compute_relative_error, actual, expected))

        initial_weights = _flatten_weights(cpu.model.copy_weights())
        updates = []
        for cuda_graph in (False, True):
            agent = self.train_agent({"agent.cuda_graph": cuda_graph}, self.device, 6)
            updates.append(_flatten_weights(agent.model.copy_weights()) - initial_weights)
        errors["graph"] = compute_relative_error(updates[1], expected=updates[0])

        cpu.load_weights(agent.save().weights)
        actual, expected = compute_deterministic_outputs(agent), compute_deterministic_outputs(cpu)
        errors["checkpoint"] = max(map(compute_relative_error, actual, expected))
        return errors

    def time_variant(self, variant: str) -> dict[str, float]:
        changes, _ = VARIANTS[variant]
        agent = TWM(self.make_settings(changes | self.pretraining_changes), Context(self.device))
        samples, deadline = defaultdict(list), math.inf
        while time.perf_counter() < deadline and not (progress := agent.advance()).finished:
            if self.device.type == "cuda" and progress.work:  # in training, acting synchronizes
                torch.cuda.synchronize()
            done = progress.work.done if progress.work else progress.step
            samples[progress.phase].append((time.perf_counter(), done))
            if progress.totals.get("updates", 0) > 5:  # by now it is compiled and captured
                deadline = min(deadline, time.perf_counter() + TRAINING_SECONDS)
        seconds_per_unit = {
            phase: compute_seconds_per_unit(pairs) for phase, pairs in samples.items()
        }

        full = self.make_settings(changes)
        twm, shares = full.agent, full.agent.shares
        amounts = {
            "prefill": twm.prefill,
            "pretraining observations": twm.pretrain * shares.observation,
            "pretraining dynamics": twm.pretrain * shares.dynamics,
            "pretraining behaviour": twm.pretrain * shares.behaviour,
            "training": full.steps - twm.prefill,
        }
        return {
            "update": seconds_per_unit["training"] / twm.updates_per_step,
            "run": sum(amount * seconds_per_unit[phase] for phase, amount in amounts.items()),
        }


def compute_deterministic_outputs(agent: TWM) -> list[torch.Tensor]:
    """Every network's outputs and gradient on the prefill, without sampling."""
    learner = agent.training_state.learner
    networks, replay, device = learner.networks, learner.replay, agent.context.device
    rows = replay.get_sequence_rows(
        torch.tensor([1, 40, 80], device=device), agent.settings.agent.replay.length
    )
    steps = replay.get_steps(rows[:, :-1])
    pixels = networks.observation.preprocess(replay.get_stacks(rows))
    q = networks.observation.encode(pixels)
    q = LatentDistribution(q.logits.unflatten(0, rows.shape), q.settings)
    # Fixed logits, because rounding could change the mode of the encoder's.
    logits = torch.randn(q.logits.shape, generator=torch.Generator().manual_seed(0))
    z = LatentDistribution(logits.to(device), q.settings).mode().to(pixels.dtype)

    predicted = networks.dynamics(z[:, :-1], steps)
    real = Trajectories(z, steps, torch.ones_like(steps.rewards))
    encoder_losses = agent.compute_losses(EncoderBatch(q[:, 1:], predicted.prior, ~steps.dones))
    dynamics_losses = agent.compute_losses(DynamicsBatch(predicted, steps, q[:, 2:]))
    actor_critic_losses = learner.compute_actor_critic_losses(real, is_warmup=False)
    losses = [
        networks.observation.compute_squared_error(z.flatten(0, 1), pixels),
        agent.loss_weights["consistency_loss"] * encoder_losses["consistency_loss"],
        sum_losses(dynamics_losses, agent.loss_weights),
        actor_critic_losses["critic_loss"],
        actor_critic_losses["actor_loss"],
    ]
    gradients = torch.autograd.grad(sum(losses), list(networks.parameters()))
    by_network = defaultdict(list)
    for (name, _), gradient in zip(networks.named_parameters(), gradients, strict=True):
        by_network[name.partition(".")[0]].append(gradient.flatten())
    with torch.no_grad():
        cache = networks.dynamics.transformer.create_cache(len(z), 2)
        hidden = feed_step(
            networks.dynamics, RolloutState.from_latent(z[:, :1]), steps.actions[:, :1], cache
        )
    results = [q.logits, predicted.prior.logits, hidden, *losses]
    return [x.detach().float().cpu() for x in (*results, *map(torch.cat, by_network.values()))]


def compute_relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).nan_to_num(math.inf).item()


def compute_seconds_per_unit(samples: list[tuple[float, int]]) -> float:
    """Seconds per unit of work, over the second half of (time, work done) pairs."""
    (start_time, first), (end_time, last) = samples[len(samples) // 2 - 1], samples[-1]
    return (end_time - start_time) / max(last - first, 1)


def _flatten_weights(weights: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([weight.flatten() for weight in weights.values()])


def run_in_subprocess(job: str, timeout: int, toy: bool) -> dict[str, float]:
    """The measurements of `job`. All are infinite if it fails."""
    print(f"{job}...", file=sys.stderr)
    command = [sys.executable, __file__, "--job", job, *["--toy"] * toy]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, timeout=timeout, check=True)
    except subprocess.SubprocessError as error:
        print(error, file=sys.stderr)
        return defaultdict(lambda: math.inf)
    return json.loads(done.stdout)


def measure_if_available(context: BenchmarkContext) -> Iterator[ResultRow]:
    if torch.cuda.is_available():
        yield from measure_variants(context.toy, baseline=None)
    else:
        yield MissingMeasurement("TWM on a GPU", "CUDA is unavailable")


def measure_variants(toy: bool, baseline: float | None) -> Iterator[ResultRow]:
    errors = run_in_subprocess("check", CHECK_TIMEOUT_SECONDS, toy)
    for name, tolerance in TOLERANCES.items():
        yield make_cost(f"error: {name}", errors[name], "", maximum=tolerance)
    names = ["+ compiled"] if toy else list(VARIANTS)  # it enables every optimization
    timings = {name: run_in_subprocess(name, VARIANTS[name][1], toy) for name in names}
    fastest = min(timings, key=lambda name: timings[name]["run"])
    for name, timing in timings.items():
        is_fastest = name == fastest
        update, minutes = timing["update"] * 1000, timing["run"] / 60
        reference = Baseline("jrobine/twm", baseline * 1000) if baseline else None
        yield make_cost(
            f"{name}: update, including acting", update, "ms", reference, min_ratio=10 * is_fastest
        )
        target = 45 if is_fastest or math.isinf(minutes) else None
        yield make_cost(f"{name}: a run, projected", minutes, "min", maximum=target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--baseline", type=float)
    parser.add_argument(
        "--job", choices=["check", *VARIANTS], help="run only this job, and print JSON"
    )
    arguments = parser.parse_args()
    if not arguments.toy and not torch.cuda.is_available():
        parser.error("CUDA is unavailable. Pass --toy for a smoke test on the CPU.")
    if not arguments.job:
        print_report({"twm-gpu": list(measure_variants(arguments.toy, arguments.baseline))})
    benchmark = GpuBenchmark(arguments.toy)
    if arguments.toy and arguments.job != "check":
        torch.compiler.set_stance(force_backend="aot_eager")  # trace, but generate no code
    job = arguments.job
    print(json.dumps(benchmark.compute_errors() if job == "check" else benchmark.time_variant(job)))


if __name__ == "__main__":
    main()
