"""The DQN agent and its loss. N environments, S stacked observations."""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from ridgeline.agents.base import Agent, Context, Decision, Progress, Snapshot
from ridgeline.agents.common.acceleration import select_acceleration
from ridgeline.agents.common.frame_stack import Senses, Sight
from ridgeline.agents.common.networks import Encoder, NatureCNN, VectorEncoder
from ridgeline.agents.common.normalizer import Normalizer
from ridgeline.agents.common.optimizer import Losses
from ridgeline.agents.dqn.learner import Learner, QBatch
from ridgeline.agents.dqn.network import QNetwork, RamEncoder
from ridgeline.agents.dqn.replay import TransitionReplay
from ridgeline.agents.dqn.settings import IMAGE_SIZE, DQNSettings
from ridgeline.data.frame_storage import ArrayDict
from ridgeline.envs.base import Envs, Episode, ImageSpace, View
from ridgeline.envs.factory import make_envs
from ridgeline.settings.schema import Settings

IMAGE_STACK_SIZE = 4
CALIBRATION_SAMPLES = 4096
_REWARD_SCALE_KEY = "reward_scale"


class DQN(Agent):
    def __init__(self, settings: Settings, context: Context) -> None:
        super().__init__(settings, context)
        assert isinstance(settings.agent, DQNSettings)
        self._dqn = settings.agent
        view = View(IMAGE_SIZE, grey=True, memory=self._dqn.observes_ram(settings.env))
        with contextlib.closing(make_envs(settings.env, 1, settings.seed, training=False)) as envs:
            self.check_action_space(envs)
            space, action_count = envs.get_observation_space(view), len(envs.action_names)
        stack_size = IMAGE_STACK_SIZE if isinstance(space, ImageSpace) else 1
        self.sight = Sight(view, stack_size, normalizer=Normalizer(settings.env))
        self.loss_weights: dict[str, float] = {}
        """Coefficients of the terms of `compute_losses`. The default is 1."""
        dtype = select_acceleration(context.device, self._dqn.precision).dtype
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            network = QNetwork(_build_encoder(space, view), self._dqn.width, action_count, dtype)
        self._average_network = network.to(context.device)
        self._evaluation_network: QNetwork | None = None
        self._trainer: _Trainer | None = None

    def compute_losses(self, batch: QBatch) -> Losses:
        """Half the squared TD error. Transitions that replay dropped count as an error of 0."""
        errors = batch.q_values.gather(1, batch.actions[:, None]).squeeze(1) - batch.targets
        return {
            "loss": errors.square().sum() / (2 * self._dqn.batch),
            "value": batch.q_values.detach().amax(dim=1).mean(),
        }

    def advance(self) -> Progress:
        self._evaluation_network = None
        return self._get_trainer().advance(self.settings.steps)

    def act(self, stacks: NDArray[Any], state: NDArray[Any] | None = None) -> Decision:
        if self._evaluation_network is None:
            self._evaluation_network = self._average_network.copy_for_inference()
        return _act_epsilon_greedy(self._evaluation_network, stacks, self._dqn.test_epsilon)

    def save(self) -> Snapshot:
        trainer, weights = self._get_trainer(), dict(self._average_network.state_dict())
        if self._dqn.rewards == "scaled":
            scale = self._average_network.reward_scale
            weights[_REWARD_SCALE_KEY] = torch.tensor(scale, dtype=torch.float64)
        return Snapshot(weights, trainer.save(), trainer.replay.get_tape())

    def load_weights(self, weights: dict[str, torch.Tensor]) -> None:
        parameters = dict(weights)
        self._average_network.reward_scale = float(parameters.pop(_REWARD_SCALE_KEY, 1.0))
        self._average_network.load_state_dict(parameters)
        self._evaluation_network = None

    def load(self, training: dict[str, Any], replay: Iterable[tuple[int, ArrayDict]]) -> None:
        self._get_trainer(training).replay.load_rows(replay)

    def close(self) -> None:
        if self._trainer:
            self._trainer.senses.envs.close()

    def _get_trainer(self, saved: dict[str, Any] | None = None) -> "_Trainer":
        """The trainer, which the first call creates from `saved`."""
        if not self._trainer:
            dqn = self._dqn
            envs = make_envs(self.settings.env, dqn.envs, self.settings.seed, training=True)
            learner = Learner(dqn, self._average_network, self.compute_losses, self.loss_weights)
            self._trainer = _Trainer(self.settings, learner, envs, self.sight, saved)
        return self._trainer


class _Trainer:
    """Alternates between environment steps and updates."""

    def __init__(
        self,
        settings: Settings,
        learner: Learner,
        envs: Envs,
        sight: Sight,
        saved: dict[str, Any] | None,
    ) -> None:
        assert isinstance(settings.agent, DQNSettings)
        self._settings, self._learner = settings.agent, learner
        self._normalizer: Normalizer | None = None
        """Replay stores raw vectors, so that samples are normalized by the current statistics."""
        if sight.normalizer and not isinstance(envs.get_observation_space(sight.view), ImageSpace):
            self._normalizer, sight = sight.normalizer, sight._replace(normalizer=None)
            self._normalizer.configure_features(envs.min_feature_stds)
        self.senses = senses = Senses(envs, sight, saved and saved["senses"])
        capacity = min(self._settings.replay, settings.steps + sight.stack * envs.count)
        self.replay = TransitionReplay(capacity, envs.count, senses.stacks[0])
        self._rng = np.random.default_rng(settings.seed)
        self._episode_starts = np.ones(senses.envs.count, np.bool_)
        """(N,): whether each environment's observation is the first of an episode."""
        if saved:
            learner.load(saved["learner"])
            self._rng.bit_generator.state = saved["rng"]
            if senses.resumed:
                self._episode_starts = saved["first"].copy()

    def advance(self, step_budget: int) -> Progress:
        episodes: list[Episode] = []
        losses: dict[str, float] = {}
        if self._is_update_due():
            losses = self._update()
        elif self.replay.row_count < step_budget:
            episodes = self._collect_steps(step_budget - self.replay.row_count)
        step = self.replay.row_count
        return Progress(
            step,
            "prefill" if step < self._settings.prefill else "training",
            episodes=episodes,
            means=losses,
            totals={"updates": self._learner.update_count, "epsilon": self._get_epsilon()},
            finished=step >= step_budget and not self._is_update_due(),
        )

    def save(self) -> dict[str, Any]:
        return {
            "senses": self.senses.save(),
            "learner": self._learner.save(),
            "rng": self._rng.bit_generator.state,
            "first": self._episode_starts.copy(),
        }

    def _collect_steps(self, max_steps: int) -> list[Episode]:
        """Step up to `max_steps` of the environments that have not stepped in this round."""
        senses = self.senses
        indices = senses.everyone[self.replay.row_count % senses.envs.count :][:max_steps]
        stacks = senses.stacks[indices]
        if self._normalizer:
            self._normalizer.update(stacks[:, -1])
        inputs = self._normalize(stacks)
        decision = _act_epsilon_greedy(self._learner.online, inputs, self._get_epsilon())
        actions = decision.distribution.sample(self._rng)
        outcome = senses.step(actions, indices)
        self.replay.append_rows(
            {
                "seen": stacks[:, -1],
                "first": self._episode_starts[indices],
                "action": actions,
                "reward": transform_rewards(outcome.rewards, self._settings.rewards),
                "terminated": outcome.terminated,
            }
        )
        self._episode_starts[indices] = outcome.ended
        senses.restart(indices[outcome.ended])
        return list(outcome.episodes.values())

    def _update(self) -> dict[str, float]:
        settings, replay, rng = self._settings, self.replay, self._rng
        if not self._learner.update_count:
            stacks = replay.sample_stacks(CALIBRATION_SAMPLES, rng)
            self._learner.calibrate_encoders(self._normalize(stacks))
            if settings.rewards == "scaled":
                self._learner.average.reward_scale = replay.compute_reward_scale()
        batch = replay.sample_transitions(settings.batch, settings.n_step, settings.discount, rng)
        batch = batch._replace(
            stacks=self._normalize(batch.stacks), next_stacks=self._normalize(batch.next_stacks)
        )
        lr = settings.lr / (1 + replay.row_count / settings.lr_halved_at)
        return self._learner.update(batch, lr)

    def _normalize(self, stacks: NDArray[Any]) -> NDArray[Any]:
        return self._normalizer.normalize(stacks) if self._normalizer else stacks

    def _is_update_due(self) -> bool:
        due_count = self._count_training_steps() // self._settings.update_every
        return self._learner.update_count < due_count

    def _get_epsilon(self) -> float:
        fraction = min(1.0, self._count_training_steps() / self._settings.explore_steps)
        return 1 - fraction * (1 - self._settings.epsilon)

    def _count_training_steps(self) -> int:
        """Steps since the prefill in complete rounds, so a pause within a round has no effect."""
        step = self.replay.row_count - self.replay.row_count % self.senses.envs.count
        return max(0, step - self._settings.prefill)


def transform_rewards(rewards: NDArray[np.float32], mode: str) -> NDArray[np.float32]:
    """Apply `agent.rewards`. Unlike clipping, `root` preserves the order of large rewards.

    `scaled` is applied to the sampled returns instead: its divisor is known only after the prefill.
    """
    if mode == "root":
        return np.asarray(rewards / np.sqrt(np.abs(rewards).clip(min=1)), np.float32)
    return rewards.clip(-1, 1) if mode == "clipped" else rewards


def _build_encoder(space: spaces.Box, view: View) -> Encoder:
    if isinstance(space, ImageSpace):
        return NatureCNN(IMAGE_STACK_SIZE * space.shape[-1])
    return RamEncoder(space.shape[0]) if view.memory else VectorEncoder(space.shape[0])


@torch.inference_mode()
def _act_epsilon_greedy(network: QNetwork, stacks: NDArray[Any], epsilon: float) -> Decision:
    q_values = network(torch.from_numpy(stacks).to(network.device)).cpu().numpy()
    probabilities = np.full(q_values.shape, epsilon / q_values.shape[1], np.float32)
    probabilities[np.arange(len(q_values)), q_values.argmax(axis=1)] += 1 - epsilon
    return Decision(probabilities, q_values.max(axis=1) * network.reward_scale)
