"""Each loss against independently computed values."""

import copy
from math import log

import pytest
import torch
from pytest import approx
from torch.testing import assert_close

from agents.twm.builders import advance_until, make_agent, make_networks
from ridgeline.agents.common.optimizer import MixedPrecisionAdam, sum_losses
from ridgeline.agents.common.returns import compute_lambda_returns
from ridgeline.agents.twm.autoencoder import LatentDistribution
from ridgeline.agents.twm.dynamics import Prediction, Steps
from ridgeline.agents.twm.imagination import Trajectories
from ridgeline.agents.twm.losses import ActorBatch, DecoderBatch, DynamicsBatch, EncoderBatch
from ridgeline.agents.twm.settings import LatentSettings


def compute_weighted_losses(batch, changes=None):
    agent = make_agent(changes)
    return {
        name: loss.item() * agent.loss_weights.get(name, 1)
        for name, loss in agent.compute_losses(batch).items()
    }


def make_coins(*heads):
    """One sequence of latents, each two coins with this probability of heads."""
    return LatentDistribution(
        torch.tensor([[[p, 1 - p] * 2 for p in heads]]).log(), LatentSettings(2, 2)
    )


def make_steps(rewards, discounts, dones, actions=None):
    fields = (actions or [0] * len(rewards), rewards, discounts, dones)
    return Steps(*(torch.tensor([field]) for field in fields))


def cross_entropy(target, prediction):
    return -2 * (target * log(prediction) + (1 - target) * log(1 - prediction))


def set_constant_output(layer, outputs):
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor(outputs)


@pytest.mark.parametrize("standardise", [False, True])
def test_reconstruction_is_half_the_summed_squared_error(standardise):
    observation = make_networks({"agent.observation.standardise": standardise}).observation
    stacks = torch.tensor([51, 153], dtype=torch.uint8).view(2, 1, 1, 1, 1).repeat(1, 4, 32, 32, 1)
    observation.calibrate(stacks)
    last = observation.network.decoder[-2]
    set_constant_output(last, [0.0] * 256)  # it outputs black, or the mean
    error = observation.compute_squared_error(torch.zeros(2, 16), observation.preprocess(stacks))
    errors = (0.2, -0.2) if standardise else (-0.2, -0.6)
    assert error.item() == approx(
        4096 * sum(error_value**2 for error_value in errors) / 2, rel=1e-4
    )
    error.backward()
    assert last.bias.grad.sum().item() == approx(4096 * sum(errors), abs=0.01)


def test_the_entropy_hinge_acts_on_the_mean():
    entropy = cross_entropy(0.999, 0.999) / (2 * log(2))
    low, high = (
        compute_weighted_losses(EncoderBatch(make_coins(*p))) for p in ([0.999], [0.999, 0.5])
    )
    assert low["latent_entropy_loss"] == approx(5 * (0.1 - entropy), rel=1e-4)
    assert high["latent_entropy_loss"] == 0


def test_consistency_skips_an_episodes_first_step():
    batch = EncoderBatch(make_coins(0.8, 0.3), make_coins(0.6, 0.9), torch.tensor([[True, False]]))
    losses = compute_weighted_losses(batch)
    assert losses["consistency_loss"] == approx(0.01 * cross_entropy(0.6, 0.8) / 2)


def test_the_dynamics_loss():
    steps = make_steps([9.0, 1.0, 0.0], [0.99, 0.99, 0.0], [False, False, True])
    predicted = Prediction(
        make_coins(0.1, 0.8, 0.2),
        torch.tensor([[5.0, 0.5, 1.0]]),
        torch.tensor([[0.1, 0.9, 0.25]]).logit(),
    )
    agent = make_agent()
    losses = agent.compute_losses(DynamicsBatch(predicted, steps, make_coins(0.6, 0.7)))
    latent = cross_entropy(0.6, 0.8)  # step 0 is context, and nothing follows step 2
    reward = (0.5**2 / 2 + 1 / 2) / 2
    discount = (-0.99 * log(0.9) - 0.01 * log(0.1) - log(0.75)) / 2
    assert [loss.item() for loss in losses.values()] == approx([latent, reward, discount])
    total = sum_losses({name: x.requires_grad_() for name, x in losses.items()}, agent.loss_weights)
    assert total.item() == approx(latent + 10 * reward + 50 * discount)


def test_lambda_returns_stop_at_an_end():
    steps = make_steps([1.0, 2.0, 3.0, 4.0], [0.9, 0.8, 0.7, 0.5], [False, True, False, False])
    values = torch.tensor([[10.0, 20.0, 30.0, 40.0, 50.0]])
    fourth, second = 4 + 0.5 * 50 - 40, 2 - 20
    third = 3 + 0.7 * 40 - 30 + 0.95 * 0.7 * fourth
    first = 1 + 0.9 * 20 - 10 + 0.95 * 0.9 * second
    discounts = steps.discounts * ~steps.dones
    returns, advantages = compute_lambda_returns(steps.rewards, discounts, values, 0.95)
    assert advantages[0].tolist() == approx([first, second, third, fourth])
    assert returns[0, 1].item() == 2


TWO_STEPS = Trajectories(
    torch.zeros(1, 3, 16),
    make_steps([1.0, 0.0], [0.5, 0.5], [False, False], actions=[0, 1]),
    torch.tensor([[1.0, 0.5]]),
)


def test_the_critics_loss_holds_its_targets_constant():
    learner = make_agent().training_state.learner
    critic = learner.networks.critic
    set_constant_output(critic.layers[-1], [4.0])
    losses, advantages = learner.compute_critic_losses(TWO_STEPS)
    loss = losses["critic_loss"]
    first, second = -1 + 0.95 * 0.5 * -2, -2
    assert advantages[0].tolist() == approx([first, second])
    assert loss.item() == approx((first**2 / 2 + 0.5 * second**2 / 2) / 2)
    loss.backward()
    assert critic.layers[-1].bias.grad.item() == approx(-(first + 0.5 * second) / 2)


@pytest.mark.parametrize(("scaled", "first", "second"), [(False, 3, -1), (True, 1, -1)])
def test_the_actors_loss(scaled, first, second):
    logits = torch.tensor([0.99, 0.01]).log().expand(1, 2, 2)
    advantages = torch.tensor([[3.0, -1.0]])
    batch = ActorBatch(logits, TWO_STEPS.steps.actions, advantages, TWO_STEPS.weights)
    losses = compute_weighted_losses(batch, {"agent.actor.scale_advantages": scaled})
    fraction = cross_entropy(0.99, 0.99) / (2 * log(2))
    reinforce = -(first * log(0.99) + 0.5 * second * log(0.01)) / 2
    assert losses["actor_loss"] == approx(reinforce + 0.01 * (0.1 - 0.75 * fraction), abs=1e-6)
    assert losses["entropy"] == approx(-0.01 * fraction, rel=1e-5)


@pytest.mark.parametrize(("weight", "factor"), [(3, 3), (3, 0.5), (0, 1)])
def test_chunked_reconstruction_has_the_unchunked_gradient(weight, factor):
    agent = make_agent({"agent.observation.decoder_weight": weight})
    learner = advance_until(agent, "pretraining observations").training_state.learner
    observation = learner.networks.observation
    whole = copy.deepcopy(observation)
    pixels = observation.preprocess(learner.replay.get_stacks(torch.arange(600) % 40))
    z = whole.network.encode(pixels)
    expected = (whole.network.decode(z) - pixels).square().sum() / 2 / 600
    (factor * expected).backward()
    batch = DecoderBatch(pixels, observation.encode(pixels).logits)
    loss = learner.compute_losses(batch)["decoder_loss"]
    (factor * loss).backward()
    assert_close(loss, expected)
    for actual, reference in zip(observation.parameters(), whole.parameters(), strict=True):
        assert_close(actual.grad, reference.grad, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("feedback", [0, 0.5])
def test_each_world_loss_trains_its_own_network(feedback):
    agent = advance_until(
        make_agent({"agent.observation.feedback": feedback}), "pretraining observations"
    )
    learner = agent.training_state.learner
    rows, stacks = (
        learner.replay.get_sequence_rows(torch.tensor([3, 9]), 4),
        learner.replay.get_stacks,
    )
    ends = learner.networks.observation.encode_stacks(stacks(rows[:, [0, -1]])).detach()
    _, q, z = learner.encode(stacks(rows[:, 1:-1]))
    _, losses = learner.compute_sequence_losses(ends, q, z, learner.replay.get_steps(rows[:, :-1]))
    dynamics = losses["latent_loss"] + losses["reward_loss"] + losses["discount_loss"]

    def find_trained_weights(loss):
        names, weights = zip(*learner.networks.named_parameters(), strict=True)
        gradients = torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)
        found = zip(names, gradients, strict=True)
        return {n for n, gradient in found if gradient is not None and gradient.any()}

    everything = {name for name, _ in learner.networks.named_parameters()}
    encoder = {name for name in everything if ".encoder." in name}
    own = {name for name in everything if name.startswith("dynamics.")}
    assert find_trained_weights(dynamics) == (own | encoder if feedback else own)
    assert find_trained_weights(losses["consistency_loss"]) == encoder


def test_the_optimizer_is_adam_with_clipping_and_coupled_decay():
    actual = make_networks().actor
    reference = copy.deepcopy(actual)
    optimizer = MixedPrecisionAdam(actual, torch.float32, 0.005, 1.0, 1e-5, 0.1, torch.zeros(()))
    adam = torch.optim.Adam(reference.parameters(), 0.005, eps=1e-5, weight_decay=0.1)
    for size in (100, 0.001, 10):
        z = torch.randn(5, 16)
        for actor in (actual, reference):
            (size * actor(z).square().mean()).backward()
        optimizer.apply_gradients(torch.zeros(()))
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        adam.step(), adam.zero_grad()
    assert_close(actual.state_dict(), reference.state_dict())


def test_steps_too_small_for_bfloat16_add_up():
    layer = torch.nn.LayerNorm(1)
    optimizer = MixedPrecisionAdam(layer, torch.bfloat16, 1e-4, 1, 1e-5, 1e-6, torch.zeros(()))
    for _ in range(100):
        layer.weight.sum().backward()
        optimizer.apply_gradients(torch.zeros(()))
    assert layer.weight.dtype == torch.bfloat16 and layer.weight.item() == approx(0.99, abs=0.002)
