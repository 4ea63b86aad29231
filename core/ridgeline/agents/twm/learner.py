"""The updates. Each takes tensors of static shapes and never synchronizes, as CUDA graphs need."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ridgeline.agents.common.networks import scale_gradient
from ridgeline.agents.common.optimizer import Losses, sum_losses
from ridgeline.agents.common.returns import compute_lambda_returns
from ridgeline.agents.twm.autoencoder import LatentDistribution
from ridgeline.agents.twm.dynamics import Steps
from ridgeline.agents.twm.imagination import Imagination, Trajectories
from ridgeline.agents.twm.losses import (
    ActorBatch,
    Batch,
    CriticBatch,
    DecoderBatch,
    DynamicsBatch,
    EncoderBatch,
)
from ridgeline.agents.twm.model import Model
from ridgeline.agents.twm.replay import SequenceReplay


class AuxiliaryLoss(Protocol):
    """Additional losses on the encoder and the actor, whenever the encoder trains on replay."""

    def sample_inputs(self, rng: np.random.Generator) -> tuple[NDArray[Any], ...]:
        """Its own data for one update, always of the same shapes."""

    def compute_losses(self, pixels: Tensor, z: Tensor, *inputs: Tensor) -> Losses:
        """Its terms, from the replay batch's `pixels` and `z` (N, Z), and its own `inputs`."""

    def validate(self) -> dict[str, float]:
        """Metrics that are too expensive to compute at every update."""


class Learner:
    def __init__(
        self,
        model: Model,
        replay: SequenceReplay,
        compute_losses: Callable[[Batch], Losses],
        loss_weights: dict[str, float],
    ) -> None:
        self.model, self.networks, self.settings = model, model.networks, model.settings
        self.replay, self.compute_losses, self._loss_weights = replay, compute_losses, loss_weights
        self.auxiliary: AuxiliaryLoss | None = None
        compile_function = model.acceleration.compile_function
        self.imagination = Imagination(self.networks, self.settings.imagination)
        self.imagination.step = compile_function(self.imagination.step)
        self.encode = compile_function(self._encode)
        self._compute_sequence_losses = compile_function(self.compute_sequence_losses)
        self._compute_actor_critic_losses = compile_function(self.compute_actor_critic_losses)

    def sample_inputs(self, rng: np.random.Generator) -> tuple[NDArray[Any], ...]:
        """The arguments of `update`, sampled on the host."""
        replay, restart_count = self.replay, self.settings.imagination.restarts
        starts = replay.sample_start_rows(rng)
        restarts = rng.integers(replay.first_training_row, replay.row_count, restart_count)
        return starts, restarts, *self.sample_auxiliary_inputs(rng)

    def sample_auxiliary_inputs(self, rng: np.random.Generator) -> tuple[NDArray[Any], ...]:
        return self.auxiliary.sample_inputs(rng) if self.auxiliary else ()

    def update(
        self, starts: Tensor, restarts: Tensor, *auxiliary_inputs: Tensor, is_warmup: bool = False
    ) -> Losses:
        """Update the world model, imagine trajectories, and update the critic and the actor.

        During the critic's warm-up, the actor does not learn from imagination.
        """
        autoencoder, replay = self.networks.observation, self.replay
        rows = replay.get_sequence_rows(starts, self.settings.replay.length)
        steps = replay.get_steps(rows[:, :-1])
        with torch.no_grad():
            ends = autoencoder.encode_stacks(replay.get_stacks(rows[:, :: rows.shape[1] - 1]))
        pixels, posterior, z = self.encode(replay.get_stacks(rows[:, 1:-1]))
        losses: Losses = {}
        if not self.settings.cloning.freezes_autoencoder:
            losses |= self.compute_losses(DecoderBatch(pixels, z))
        if self.auxiliary:
            losses |= self.auxiliary.compute_losses(pixels, z, *auxiliary_inputs)
        self.networks.dynamics.train()
        sequences, sequence_losses = self._compute_sequence_losses(ends, posterior, z, steps)
        self.networks.dynamics.eval()
        # The auxiliary losses' gradient for the actor accumulates until the actor's step.
        metrics = self.minimize(losses | sequence_losses, "observation", "dynamics")

        with torch.no_grad():
            restart_z = autoencoder.encode_stacks(replay.get_stacks(restarts)).sample()
        imagined = self.imagination(sequences, steps, restart_z)
        losses = self._compute_actor_critic_losses(imagined, is_warmup)
        return metrics | self.minimize(losses, "critic", "actor")

    def update_autoencoder(self, stacks: Tensor) -> Losses:
        """Update the autoencoder without the dynamics model."""
        return self.minimize(self.compute_autoencoder_losses(*self.encode(stacks)), "observation")

    def minimize(
        self, losses: Losses, *network_names: str, weights: Mapping[str, float] | None = None
    ) -> Losses:
        """Backpropagate `losses`, step the named networks, and return the detached terms.

        `weights` override the agent's loss weights.
        """
        total = sum_losses(losses, {**self._loss_weights, **(weights or {})})
        total.backward()
        for name in network_names:
            self.model.optimizers[name].apply_gradients(total.detach())
        return {name: loss.detach() for name, loss in losses.items()}

    def compute_autoencoder_losses(
        self, pixels: Tensor, posterior: LatentDistribution, z: Tensor
    ) -> Losses:
        decoder_losses = self.compute_losses(DecoderBatch(pixels, z))
        return decoder_losses | self.compute_losses(EncoderBatch(posterior))

    def compute_sequence_losses(
        self, ends: LatentDistribution, posterior: LatentDistribution, z: Tensor, steps: Steps
    ) -> tuple[Tensor, Losses]:
        """The latent sequences (B, T + 1, Z), and the dynamics model's and the encoder's losses.

        `ends` is the posterior of each sequence's first and last observation. `posterior` and `z`
        are of the T observations between them.
        """
        latent, shape = self.settings.latent, (len(steps.actions), -1)
        ends = LatentDistribution(ends.logits.unflatten(0, shape), latent)
        posterior = LatentDistribution(posterior.logits.unflatten(0, shape), latent)
        inputs = scale_gradient(z.unflatten(0, shape), self.settings.observation.feedback)
        sequences = torch.cat([ends[:, :1].sample(), inputs], dim=1)
        next_logits = torch.cat([posterior.logits[:, 1:], ends.logits[:, 1:]], dim=1)
        prediction = self.networks.dynamics.forward(sequences, steps)
        dynamics_batch = DynamicsBatch(prediction, steps, LatentDistribution(next_logits, latent))
        losses = self.compute_losses(dynamics_batch)
        encoder_batch = EncoderBatch(posterior, prediction.prior[:, :-1], ~steps.dones[:, :-1])
        return sequences.detach(), losses | self.compute_losses(encoder_batch)

    def compute_critic_losses(self, trajectories: Trajectories) -> tuple[Losses, Tensor]:
        """The critic's losses, and the advantages (B, T) of the lambda-returns."""
        z, steps, weights = trajectories
        values = self.networks.critic(z)  # one pass gives both the targets and the predictions
        discounts = steps.discounts * ~steps.dones
        returns, advantages = compute_lambda_returns(
            steps.rewards, discounts, values.detach(), self.settings.critic.trace
        )
        return self.compute_losses(CriticBatch(values, returns, weights)), advantages

    def compute_actor_critic_losses(self, imagined: Trajectories, is_warmup: bool) -> Losses:
        critic_losses, advantages = self.compute_critic_losses(imagined)
        logits = self.networks.compute_logits(imagined.z[:, :-1])
        batch = ActorBatch(logits, imagined.steps.actions, advantages, imagined.weights)
        actor_losses = self.compute_losses(batch)
        if is_warmup:
            actor_losses = {name: loss.detach() for name, loss in actor_losses.items()}
        return critic_losses | actor_losses | {"imagined_reward": imagined.steps.rewards.mean()}

    def _encode(self, stacks: Tensor) -> tuple[Tensor, LatentDistribution, Tensor]:
        """The pixels of `stacks`, their posterior q(z | o), and a sample of z."""
        pixels = self.networks.observation.preprocess(stacks)
        posterior = self.networks.observation.encode(pixels)
        return pixels, posterior, posterior.sample()
