"""The phases of a run: prefill, pretraining and training. Each advances until it is complete.

A phase's name is a checkpoint key and seeds its random numbers.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ridgeline.agents.base import Progress, Work
from ridgeline.agents.common.acceleration import UpdateRunner
from ridgeline.agents.common.optimizer import Losses
from ridgeline.agents.common.seeding import make_rng, seed_torch
from ridgeline.agents.twm.autoencoder import CALIBRATION_SAMPLES, CPU_CHUNK_SIZE, LatentDistribution
from ridgeline.agents.twm.dynamics import Steps
from ridgeline.agents.twm.fresh_losses import FreshLossMonitor
from ridgeline.agents.twm.imagination import Trajectories
from ridgeline.agents.twm.lean.learner import LeanLearner
from ridgeline.agents.twm.learner import Learner
from ridgeline.agents.twm.losses import ActorPretrainingBatch, DynamicsBatch
from ridgeline.agents.twm.model import BaseModel
from ridgeline.agents.twm.replay import BehaviorPolicy, Collector
from ridgeline.data.frame_storage import ArrayDict
from ridgeline.envs.base import Episode, Indices

# Bounds the latency of a pause, however many updates are due per step.
_MAX_UPDATES_PER_CALL = 2
_VALIDATION_INTERVAL = 1000


class Phase(ABC):
    name: str

    @property
    @abstractmethod
    def is_complete(self) -> bool: ...

    @abstractmethod
    def advance(self) -> Progress:
        """Do one short unit of work. The agent sets the result's `step`."""

    def save(self) -> dict[str, Any]:
        return {}

    def load(self, saved: dict[str, Any]) -> None:  # noqa: B027 - a phase may be stateless
        """Restore the state that `save` returned."""


def _run_update(
    runner: UpdateRunner,
    model: BaseModel,
    rng: np.random.Generator,
    inputs: tuple[NDArray[Any], ...],
) -> dict[str, float]:
    """Run one update, seeded by `rng`. Divergence is checked whenever its metrics are read."""
    seed_torch(rng, model.device)
    if metrics := runner(*inputs):
        model.check_finite()
    return metrics


@dataclass
class OfflineTask:
    """An update to repeat on fixed data."""

    name: str
    sample_count: int
    shuffle_rows: Callable[[np.random.Generator], Indices]
    """Returns the rows of one epoch, in order."""
    batch_size: int
    update: Callable[..., Losses]
    """Takes the result of `get_inputs`, as tensors."""
    get_inputs: Callable[[Indices, np.random.Generator], tuple[NDArray[Any], ...]] = field(
        default=lambda rows, _: (rows,)
    )
    samples_per_row: int = 1
    prepare: Callable[[], None] = field(default=lambda: None)
    """Called before the first update in each process."""


class OfflinePhase(Phase):
    """Runs a task in epochs, one update per call. An epoch's last batch may be smaller."""

    def __init__(self, task: OfflineTask, model: BaseModel, seed: int) -> None:
        self.name, self.task, self.model, self._seed = task.name, task, model, seed
        self.sample_count = self._epoch = self._cursor = 0
        self._epoch_rows: Indices | None = None
        self._runner: UpdateRunner | None = None

    @property
    def is_complete(self) -> bool:
        return self.sample_count >= self.task.sample_count

    def advance(self) -> Progress:
        task = self.task
        if self._runner is None:
            task.prepare()
            self._runner = UpdateRunner(task.update, self.model.acceleration)
        if self._epoch_rows is None:
            rng = make_rng(self._seed, f"{self.name} order", self._epoch)
            self._epoch_rows = task.shuffle_rows(rng)
        rows = self._epoch_rows[self._cursor : self._cursor + task.batch_size]
        rng = make_rng(self._seed, self.name, self.sample_count)
        metrics = _run_update(self._runner, self.model, rng, task.get_inputs(rows, rng))
        self.sample_count += len(rows) * task.samples_per_row
        self._cursor += len(rows)
        if self._cursor == len(self._epoch_rows):
            self._epoch, self._cursor, self._epoch_rows = self._epoch + 1, 0, None
        if self.is_complete:
            self._runner = None  # frees the GPU memory of its CUDA graphs
        work = Work(min(self.sample_count, task.sample_count), task.sample_count)
        return Progress(0, self.name, work, means=metrics)

    def save(self) -> dict[str, Any]:
        return {"samples": self.sample_count, "epoch": self._epoch, "cursor": self._cursor}

    def load(self, saved: dict[str, Any]) -> None:
        self.sample_count = saved["samples"]
        self._epoch, self._cursor = saved["epoch"], saved["cursor"]


class PrefillPhase(Phase):
    name = "prefill"

    def __init__(
        self, learner: Learner, collector: Collector, policy: BehaviorPolicy, steps: int
    ) -> None:
        self._learner, self._collector, self._policy = learner, collector, policy
        self._last_step = min(steps, learner.settings.prefill)

    @property
    def is_complete(self) -> bool:
        return self._collector.step >= self._last_step

    def advance(self) -> Progress:
        episodes, replay = self._collector.collect_step(self._policy), self._learner.replay
        if self._collector.step == self._learner.settings.prefill:
            stride = replay.row_count // CALIBRATION_SAMPLES + 1
            rows = torch.arange(1, replay.row_count, stride, device=replay.device)
            self._learner.networks.observation.calibrate(replay.get_stacks(rows))
        return Progress(0, self.name, episodes=episodes, totals={"updates": 0})


class Pretraining:
    """Trains the networks on the prefill, one after another."""

    def __init__(self, learner: Learner, has_pretrained_actor: bool) -> None:
        self._learner, self._has_pretrained_actor = learner, has_pretrained_actor
        self._replay, self._networks = learner.replay, learner.networks
        self._settings = learner.settings
        self._posterior_logits: Tensor | None = None

    def create_tasks(self) -> list[OfflineTask]:
        settings, shares = self._settings, self._settings.shares
        replay, imagination = settings.replay, settings.imagination
        observation_share = 0 if settings.cloning.freezes_autoencoder else shares.observation
        return [
            OfflineTask(
                "pretraining observations",
                round(settings.pretrain * observation_share),
                functools.partial(self._shuffle_start_rows, 1),
                replay.batch * replay.length,
                self._update_autoencoder,
                get_inputs=lambda rows, rng: (rows, *self._learner.sample_auxiliary_inputs(rng)),
            ),
            OfflineTask(
                "pretraining dynamics",
                round(settings.pretrain * shares.dynamics),
                functools.partial(self._shuffle_start_rows, replay.length),
                replay.batch,
                self._update_dynamics,
                samples_per_row=replay.length,
                prepare=self._encode_replay,
            ),
            OfflineTask(
                "pretraining behaviour",
                round(settings.pretrain * shares.behaviour),
                functools.partial(self._shuffle_start_rows, imagination.horizon),
                imagination.batch,
                self._update_actor_critic,
                samples_per_row=imagination.horizon,
                prepare=self._encode_replay,
            ),
        ]

    def _update_autoencoder(self, rows: Tensor, *auxiliary_inputs: Tensor) -> Losses:
        learner, auxiliary = self._learner, self._learner.auxiliary
        pixels, posterior, z = learner.encode(self._replay.get_stacks(rows))
        losses = auxiliary.compute_losses(pixels, z, *auxiliary_inputs) if auxiliary else {}
        losses = learner.compute_autoencoder_losses(pixels, posterior, z) | losses
        return learner.minimize(losses, "observation", "actor")

    def _update_dynamics(self, starts: Tensor) -> Losses:
        dynamics = self._networks.dynamics
        posterior, steps = self._get_sequences(starts, self._settings.replay.length)
        prediction = dynamics.train()(posterior[:, :-1].sample(), steps)
        dynamics.eval()
        losses = self._learner.compute_losses(DynamicsBatch(prediction, steps, posterior[:, 2:]))
        return self._learner.minimize(losses, "dynamics")

    def _update_actor_critic(self, starts: Tensor) -> Losses:
        """Fit the critic to real returns, and maximize the actor's entropy."""
        learner = self._learner
        posterior, with_context = self._get_sequences(starts, self._settings.imagination.horizon)
        steps = Steps(*(values[:, 1:] for values in with_context))
        real = Trajectories(posterior[:, 1:].sample(), steps, torch.ones_like(steps.rewards))
        losses, _ = learner.compute_critic_losses(real)
        if self._has_pretrained_actor:  # maximizing its entropy would erase its policy
            return learner.minimize(losses, "critic")
        actor_batch = ActorPretrainingBatch(self._networks.compute_logits(real.z))
        return learner.minimize(losses | learner.compute_losses(actor_batch), "critic", "actor")

    def _shuffle_start_rows(self, length: int, rng: np.random.Generator) -> Indices:
        """The start rows of adjacent sequences, from a random offset and in a random order."""
        starts = self._replay.get_start_rows(length)
        return rng.permutation(starts[rng.integers(min(length, len(starts))) :: length])

    def _get_sequences(self, starts: Tensor, length: int) -> tuple[LatentDistribution, Steps]:
        assert self._posterior_logits is not None
        rows = self._replay.get_sequence_rows(starts, length)
        posterior = LatentDistribution(self._posterior_logits[rows], self._settings.latent)
        return posterior, self._replay.get_steps(rows[:, :-1])

    @torch.no_grad()
    def _encode_replay(self) -> None:
        """The encoder is constant in these tasks, so each observation is encoded once."""
        if self._posterior_logits is None:
            rows = torch.arange(self._replay.row_count + 1, device=self._replay.device)
            chunks = map(self._replay.get_stacks, rows.split(CPU_CHUNK_SIZE))
            encode = self._networks.observation.encode_stacks
            self._posterior_logits = torch.cat([encode(stacks).logits for stacks in chunks])


class ExplorationPolicy(Protocol):
    """A policy that replaces the actor during collection only."""

    def __call__(self, stacks: NDArray[Any], /) -> NDArray[Any]:
        """Action probabilities (N, A)."""

    def get_metrics(self) -> dict[str, float]:
        """Metrics of the latest call."""

    def save(self) -> dict[str, Any]: ...

    def load(self, saved: dict[str, Any]) -> None: ...


class StepCollector(Protocol):
    """The collector of either design."""

    step: int

    def collect_step(self, policy: BehaviorPolicy) -> list[Episode]: ...

    def get_noise_index(self, duration: int) -> int: ...

    def save(self) -> dict[str, Any] | None: ...

    def load(
        self, saved: dict[str, Any] | None, blocks: Iterable[tuple[int, ArrayDict]]
    ) -> None: ...


class TrainingPhase(Phase):
    """One environment step, then the updates that are due."""

    name = "training"

    def __init__(
        self,
        learner: Learner | LeanLearner,
        collector: StepCollector,
        exploration: ExplorationPolicy | None,
        monitor: FreshLossMonitor,
        steps: int,
        seed: int,
    ) -> None:
        self._learner, self._collector, self._exploration = learner, collector, exploration
        self._monitor, self._last_step, self._seed = monitor, steps, seed
        self._policy: BehaviorPolicy = exploration or learner.networks.compute_probabilities
        self._runner: UpdateRunner | None = None
        cloning = learner.settings.cloning
        self._warmup_updates = cloning.warmup if cloning.trains_actor else 0
        self._update_count = 0

    @property
    def is_complete(self) -> bool:
        return self._collector.step >= self._last_step and not self._count_due_updates()

    def advance(self) -> Progress:
        progress = Progress(0, self.name)
        metrics: dict[str, float] = {}
        if not self._count_due_updates():
            progress.episodes = self._collector.collect_step(self._policy)
            metrics |= self._exploration.get_metrics() if self._exploration else {}
            metrics |= self._monitor.record_losses(self._collector.step)
        for _ in range(min(self._count_due_updates(), _MAX_UPDATES_PER_CALL)):
            metrics |= self._update()
        progress.means, progress.totals = metrics, {"updates": self._update_count}
        progress.notice = self._monitor.notice
        return progress

    def save(self) -> dict[str, Any]:
        exploration = self._exploration.save() if self._exploration else None
        return {
            "updates": self._update_count,
            "explorer": exploration,
            "monitor": self._monitor.save(),
        }

    def load(self, saved: dict[str, Any]) -> None:
        self._update_count = saved["updates"]
        if self._exploration and saved["explorer"]:
            self._exploration.load(saved["explorer"])
        if "monitor" in saved:  # absent before release 0.3
            self._monitor.load(saved["monitor"])

    def _count_due_updates(self) -> int:
        total = self._learner.settings.count_updates(self._collector.step)
        return max(total - self._update_count, 0)

    def _update(self) -> dict[str, float]:
        learner, index = self._learner, self._update_count
        metrics = {}
        if learner.auxiliary and index % _VALIDATION_INTERVAL == 0:
            metrics = learner.auxiliary.validate()
        if self._runner is None or index == self._warmup_updates:
            update = functools.partial(learner.update, is_warmup=index < self._warmup_updates)
            self._runner = UpdateRunner(update, learner.model.acceleration)
        self._update_count += 1
        rng = make_rng(self._seed, self.name, index)
        return metrics | _run_update(self._runner, learner.model, rng, learner.sample_inputs(rng))
