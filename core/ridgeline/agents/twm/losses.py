"""Every loss of TWM. Each batch type holds some network outputs, and computes their loss terms.

All batches pass through `TWM.compute_losses`, which a subclass can override.
"""

import math
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ridgeline.agents.common.optimizer import Losses
from ridgeline.agents.twm.autoencoder import CPU_CHUNK_SIZE, LatentDistribution
from ridgeline.agents.twm.dynamics import Prediction, Steps
from ridgeline.agents.twm.model import Model
from ridgeline.agents.twm.settings import TWMSettings


class Batch(Protocol):
    def compute_losses(self, model: Any) -> Losses:
        """`model` is the agent's, of the design that the batch belongs to."""


def get_loss_weights(settings: TWMSettings) -> dict[str, float]:
    """The coefficient of each term. The default is 1."""
    observation, dynamics = settings.observation, settings.dynamics
    return {
        "decoder_loss": observation.decoder_weight,
        "latent_entropy_loss": observation.entropy_weight,
        "consistency_loss": observation.consistency_weight,
        "latent_loss": dynamics.latent_weight,
        "reward_loss": dynamics.reward_weight,
        "discount_loss": dynamics.discount_weight,
        "entropy": -settings.actor.entropy_weight,  # it has a gradient only in pretraining
        "cloning_loss": settings.cloning.rehearsal_weight,  # the cloning phase uses 1
        "clone_kl": settings.cloning.pull_weight,
        "unexplained_return": 0.5,
        "cell_reward_loss": dynamics.reward_weight,  # this term and the next two are of `lean`
        "predicted_q_loss": settings.lean.predicted_q_weight,
        "position_loss": 0.2,
    }


def compute_normalized_entropy(log_policy: Tensor) -> Tensor:
    """The entropy of log-probabilities (..., A), divided by its maximum log A."""
    action_count = max(log_policy.shape[-1], 2)
    return -(log_policy.exp() * log_policy).sum(-1) / math.log(action_count)


class DecoderBatch(NamedTuple):
    pixels: Tensor  # (N, ...)
    z: Tensor  # (N, Z)

    def compute_losses(self, model: Model) -> Losses:
        """Half the squared reconstruction error per observation.

        It is differentiated immediately, chunk by chunk, to bound the memory for activations.
        """
        pixels, z = self
        parameters = [p for p in model.networks.observation.parameters() if p.requires_grad]
        # With the term's usual weight applied here, the backward pass rescales by exactly 1.
        weight = model.settings.observation.decoder_weight or 1.0
        chunk_size = CPU_CHUNK_SIZE if z.device.type == "cpu" else len(z)
        errors, z_gradients, totals = [], [], dict[Tensor, Tensor]()
        for z_chunk, pixel_chunk in zip(z.split(chunk_size), pixels.split(chunk_size), strict=True):
            # A view, because torch's FLOP counter does not support `autograd.grad` of a leaf input.
            z_input = z_chunk.detach().requires_grad_().view_as(z_chunk)
            error = model.compute_squared_error(z_input, pixel_chunk) / len(z)
            z_gradient, *gradients = torch.autograd.grad(
                weight * error, [z_input, *parameters], allow_unused=True
            )
            errors.append(error.detach())
            z_gradients.append(z_gradient)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                if gradient is not None:  # the encoder's parameters have none
                    total = totals.get(parameter)
                    totals[parameter] = gradient if total is None else total.add_(gradient)
        weighted_gradients = [torch.cat(z_gradients), *totals.values()]
        loss = torch.stack(errors).sum()
        attach: Any = _PrecomputedGradients.apply
        return {"decoder_loss": attach(loss, weight, weighted_gradients, z, *totals)}


class _PrecomputedGradients(torch.autograd.Function):
    """Connects `loss` to `inputs`, given the `gradients` of `weight * loss`."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, weight: float, gradients: list[Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.weight, ctx.gradients = weight, gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, scale = ctx.gradients, output_grad / ctx.weight
        del ctx.gradients  # without another reference, autograd keeps them instead of copying
        return None, None, None, *(gradient.mul_(scale) for gradient in gradients)


class EncoderBatch(NamedTuple):
    posterior: LatentDistribution
    """q(z | o), (..., Z)."""
    prior: LatentDistribution | None = None
    """The dynamics model's prediction of the same z; None while the autoencoder trains alone."""
    has_prior: Tensor | None = None
    """(...): False at the first step of an episode."""

    def compute_losses(self, model: Model) -> Losses:
        """A hinge on the mean entropy, and the consistency of the posterior with the prior."""
        entropy = self.posterior.compute_normalized_entropy().mean()
        losses = {
            "latent_entropy_loss": (model.settings.observation.entropy_threshold - entropy).relu(),
            "latent_entropy": entropy.detach(),
        }
        if self.prior is not None and self.has_prior is not None:
            cross_entropy = self.posterior.compute_cross_entropy(self.prior.detach())
            losses["consistency_loss"] = (cross_entropy * self.has_prior).mean()
        return losses


class DynamicsBatch(NamedTuple):
    """Step 0 of each sequence is context, and has no loss."""

    prediction: Prediction  # (B, T + 1, ...)
    steps: Steps  # (B, T + 1)
    next_posterior: LatentDistribution
    """(B, T, Z): the targets of the predictions after steps 1 to T."""

    def compute_losses(self, model: Model) -> Losses:
        prediction, steps, next_posterior = self
        continues = ~steps.dones[:, 1:]
        cross_entropy = prediction.prior[:, 1:].compute_cross_entropy(next_posterior.detach())
        return {
            "latent_loss": (cross_entropy * continues).sum() / continues.sum().clamp(min=1),
            "reward_loss": F.mse_loss(prediction.rewards[:, 1:], steps.rewards[:, 1:]) / 2,
            "discount_loss": F.binary_cross_entropy_with_logits(
                prediction.discount_logits[:, 1:], steps.discounts[:, 1:]
            ),
        }


class CriticBatch(NamedTuple):
    values: Tensor
    """(B, T + 1). The last only bootstraps."""
    returns: Tensor
    """(B, T): lambda-returns, without a gradient."""
    weights: Tensor
    """(B, T): cumulative discounts."""

    def compute_losses(self, model: Model) -> Losses:
        loss = (self.weights * (self.values[:, :-1] - self.returns).square()).mean() / 2
        return {"critic_loss": loss, "value": self.values.detach().mean()}


class ActorBatch(NamedTuple):
    logits: Tensor  # (B, T, A)
    actions: Tensor  # (B, T)
    advantages: Tensor  # (B, T)
    weights: Tensor
    """(B, T): cumulative discounts."""

    def compute_losses(self, model: Model) -> Losses:
        """REINFORCE, plus a hinge on the mean entropy."""
        logits, actions, advantages, weights = self
        actor, cloning = model.settings.actor, model.settings.cloning
        if actor.scale_advantages:
            deviation = advantages.std(correction=0).clamp(min=actor.least_deviation)
            advantages = (advantages - advantages.mean()) / deviation
        log_policy = logits.log_softmax(-1)
        log_probabilities = log_policy.gather(-1, actions[..., None]).squeeze(-1)
        entropy = compute_normalized_entropy(log_policy)
        hinge = (actor.entropy_threshold - (weights * entropy).mean()).relu()
        reinforce = -(weights * advantages * log_probabilities).mean()
        entropy_scale = cloning.later_entropy_scale if cloning.trains_actor else 1
        loss = reinforce + entropy_scale * actor.entropy_weight * hinge
        return {"actor_loss": loss, "entropy": entropy.detach().mean()}


class ActorPretrainingBatch(NamedTuple):
    logits: Tensor  # (B, T + 1, A)

    def compute_losses(self, model: Model) -> Losses:
        """The entropy, which is maximized so that the actor matches the random prefill."""
        return {"entropy": compute_normalized_entropy(self.logits.log_softmax(-1)).mean()}


class CloningBatch(NamedTuple):
    logits: Tensor  # (N, A)
    actions: Tensor
    """(N,): the teacher's."""
    weights: Tensor | None
    """(N,): each example's weight in advantage-weighted cloning."""

    def compute_losses(self, model: object) -> Losses:
        logits, actions, weights = self
        errors = F.cross_entropy(logits, actions, reduction="none")
        loss = errors.mean() if weights is None else (weights * errors).sum() / weights.sum()
        return {"cloning_loss": loss, "accuracy": (logits.argmax(-1) == actions).float().mean()}


class OfflineCriticBatch(NamedTuple):
    values: Tensor  # (N,)
    returns: Tensor
    """(N,): the demonstrations' discounted returns."""

    def compute_losses(self, model: Model) -> Losses:
        """The mean squared error over the returns' variance, which is free of the reward scale."""
        variance = self.returns.var(correction=0).clamp(min=1e-4)
        return {"unexplained_return": F.mse_loss(self.values, self.returns) / variance}


class CloneDivergenceBatch(NamedTuple):
    log_policy: Tensor  # (N, A)
    clone_log_policy: Tensor  # (N, A)

    def compute_losses(self, model: Model) -> Losses:
        """KL(clone || actor), or KL(actor || clone) if `agent.cloning.pull` is `reverse`."""
        actor, clone = self
        p, q = (clone, actor) if model.settings.cloning.pull == "forward" else (actor, clone)
        return {"clone_kl": (p.exp() * (p - q)).sum(-1).mean()}
