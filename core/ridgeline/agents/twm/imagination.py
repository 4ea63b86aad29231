"""Rollouts in the world model: for training the actor and critic, and for playback."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from ridgeline.agents.twm.autoencoder import sample_categorical
from ridgeline.agents.twm.dynamics import DynamicsModel, KVCache, Steps
from ridgeline.agents.twm.model import Networks
from ridgeline.agents.twm.settings import ImaginationSettings


class Trajectories(NamedTuple):
    z: Tensor
    """(B, T + 1, Z). The last only bootstraps."""
    steps: Steps
    weights: Tensor
    """(B, T): cumulative discounts."""


class RolloutState(NamedTuple):
    """The state of B trajectories before an action. `z` is (B, 1, Z), and the rest (B, 1)."""

    z: Tensor
    previous_rewards: Tensor
    previous_episode_ids: Tensor
    episode_ids: Tensor
    weights: Tensor

    @staticmethod
    def from_latent(z: Tensor) -> "RolloutState":
        """A state without history."""
        zeros = z.new_zeros(z.shape[:2], dtype=torch.float32)
        return RolloutState(z, zeros, zeros.long(), zeros.long() + 1, zeros + 1)


def feed_step(
    dynamics: DynamicsModel, state: RolloutState, actions: Tensor, cache: KVCache
) -> Tensor:
    """Add one step to `cache`, and return its hidden state."""
    history = (state.previous_rewards, state.previous_episode_ids, state.episode_ids)
    return dynamics.compute_hidden(state.z, actions, *history, cache)


class Imagination:
    def __init__(self, networks: Networks, settings: ImaginationSettings) -> None:
        self._networks, self._settings = networks, settings
        self.step: Callable[..., tuple[RolloutState, Steps]] = self._step
        """An attribute, so that it can be replaced by its compiled form."""

    @torch.no_grad()
    def __call__(self, z: Tensor, real_steps: Steps, restarts: Tensor) -> Trajectories:
        """Roll out from random steps of real sequences `z` (B, T + 1, Z), with one step of history.

        A trajectory that ends continues from one of `restarts` (N, Z).
        """
        state, cache = self._sample_start_states(z, real_steps)
        states, steps = [state], []
        for _ in range(self._settings.horizon):
            state, step = self.step(state, cache, restarts)
            states.append(state)
            steps.append(step)
        return Trajectories(
            torch.cat([state.z for state in states], dim=1),
            Steps(*(torch.cat(field, dim=1) for field in zip(*steps, strict=True))),
            torch.cat([state.weights for state in states[:-1]], dim=1),
        )

    def _sample_start_states(self, z: Tensor, real: Steps) -> tuple[RolloutState, KVCache]:
        dynamics, batch_size, length = self._networks.dynamics, self._settings.batch, z.shape[1] - 1
        candidate_count = len(z) * length
        # Without replacement, unless the batch exceeds the candidates.
        order = torch.rand(max(candidate_count, batch_size), device=z.device).argsort()
        indices = order[:batch_size, None] % candidate_count
        row, t = indices // length, indices % length
        cache = dynamics.transformer.create_cache(batch_size, self._settings.horizon + 1)
        context = RolloutState.from_latent(z[row, t])
        feed_step(dynamics, context, real.actions[row, t], cache)
        state = RolloutState(
            z=z[row, t + 1],
            previous_rewards=real.rewards[row, t],
            previous_episode_ids=context.episode_ids,
            episode_ids=context.episode_ids + real.dones[row, t],
            weights=context.weights,
        )
        return state, cache

    def _step(
        self, state: RolloutState, cache: KVCache, restarts: Tensor
    ) -> tuple[RolloutState, Steps]:
        dynamics = self._networks.dynamics
        actions = sample_categorical(self._networks.compute_logits(state.z).softmax(-1))
        prediction = dynamics.predict(feed_step(dynamics, state, actions, cache))
        discounts = prediction.discount_logits.sigmoid()
        weights = state.weights * discounts
        dones = weights < self._settings.restart_below
        restart_z = restarts[torch.randint_like(actions, len(restarts))]
        next_state = RolloutState(
            z=torch.where(dones[..., None], restart_z, prediction.prior.sample()),
            previous_rewards=prediction.rewards,
            previous_episode_ids=state.episode_ids,
            episode_ids=state.episode_ids + dones,
            weights=weights.masked_fill(dones, 1.0),
        )
        return next_state, Steps(actions, prediction.rewards, discounts, dones)


class OpenLoopPredictor:
    """Predicts an episode from one real observation. It follows the mode of z, without an RNG."""

    @torch.no_grad()
    def __init__(self, networks: Networks, stack: NDArray[Any]) -> None:
        self._networks = networks
        z, _ = networks.encode_mode(stack[None])
        self._state = RolloutState.from_latent(z[None])
        self._cache = networks.dynamics.transformer.create_cache(1, sys.maxsize)

    @torch.no_grad()
    def predict_frame(self, action: int) -> NDArray[Any]:
        """Advance by `action`, and return the predicted uint8 frame (H, W, C)."""
        state, dynamics = self._state, self._networks.dynamics
        actions = torch.full_like(state.episode_ids, action)
        prediction = dynamics.predict(feed_step(dynamics, state, actions, self._cache))
        self._state = state._replace(
            z=prediction.prior.mode(),
            previous_rewards=prediction.rewards,
            previous_episode_ids=state.episode_ids,
        )
        return self._networks.observation.decode_stacks(self._state.z[0])[0, -1].cpu().numpy()
