import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.distributions import Categorical
from torch.nn import functional

from ridgeline.agents.a3c.agent import A3C
from ridgeline.agents.a3c.network import Architecture, Dense, Network
from ridgeline.agents.a3c.worker import Rollout, RolloutBatch, compute_returns
from ridgeline.agents.base import Context
from ridgeline.agents.common.optimizer import SharedAdam, sum_losses
from ridgeline.envs.base import ImageSpace
from ridgeline.errors import RidgelineError
from ridgeline.settings.validation import validate_nested_settings

VECTORS, IMAGES = Box(-9, 9, (5,)), ImageSpace((84, 84, 3))


def compute_loss(outputs, actions, returns, **settings):
    """The total loss of logits and values (T, N, A + 1), and its terms."""
    agent = A3C(
        validate_nested_settings({"env": {"kind": "gym"}, "agent": settings}, ""), Context()
    )
    losses = agent.compute_losses(
        RolloutBatch(outputs[..., :-1], outputs[..., -1], actions, returns)
    )
    return sum_losses(losses, agent.loss_weights), {name: x.item() for name, x in losses.items()}


def test_returns_bootstrap_at_truncations_and_not_at_terminations():
    # Three environments: one continues, one terminates at step 1, one is truncated there.
    rewards = np.float32([[1, 1, 1], [2, 2, 2], [4, 4, 4]])
    dones = np.array([[0, 0, 0], [0, 1, 1], [0, 0, 0]], bool)
    truncation_values = np.float32([[0, 0, 0], [0, 0, 10], [0, 0, 0]])
    rollout = Rollout(None, rewards, dones, truncation_values, None, np.float32([8, 8, 8]))
    assert compute_returns(rollout, rewards, 0.5).tolist() == [[4, 2, 4.5], [6, 2, 7], [8, 8, 8]]


@pytest.mark.parametrize(("centre", "weights"), [(False, (2, -1)), (True, (1.5, -1.5))])
def test_the_loss_matches_its_formula(centre, weights):
    outputs = torch.tensor([[[0.0, math.log(3), 1.0], [0.0, 0.0, 2.0]]])  # policies 1:3 and 1:1
    actions, returns = torch.tensor([[1, 0]]), torch.tensor([[3.0, 1]])
    loss, parts = compute_loss(
        outputs.requires_grad_(), actions, returns, entropy=0.1, centre=centre
    )
    policy = -(weights[0] * math.log(0.75) + weights[1] * math.log(0.5)) / 2
    entropy = (-0.25 * math.log(0.25) - 0.75 * math.log(0.75) + math.log(2)) / 2
    assert parts == pytest.approx({"entropy": entropy, "policy_loss": policy, "value_loss": 2.5})
    assert loss.item() == pytest.approx(policy + 0.5 * 2.5 - 0.1 * entropy)


def compute_reference_outputs(w, stacks):
    """The same network in plain torch, for autograd to differentiate."""
    x = torch.from_numpy(stacks).float()
    if x.ndim == 3:
        x = functional.linear(x.flatten(1), w["input.weight"], w["input.bias"]).tanh()
        x = functional.linear(x, w["hidden.weight"], w["hidden.bias"]).tanh()
    else:
        _, stack, _, _, channels = x.shape
        x = (x.permute(0, 1, 4, 2, 3).flatten(1, 2) - 128) / 64
        first = w["conv1.weight"].view(16, 8, 2, stack, 4, channels).permute(0, 3, 5, 1, 2, 4)
        x = functional.conv2d(x, first.reshape(16, -1, 8, 8), w["conv1.bias"], 4).relu()
        x = functional.conv2d(x, w["conv2.weight"].permute(0, 3, 1, 2), w["conv2.bias"], 2).relu()
        x = x.permute(0, 2, 3, 1).flatten(1)
        x = functional.linear(x, w["hidden.weight"], w["hidden.bias"]).relu()
    return functional.linear(x, w["head.weight"], w["head.bias"])


@pytest.mark.parametrize(
    ("space", "stack", "dtype", "tolerance"),
    [
        (IMAGES, 1, torch.float32, 1e-4),
        (ImageSpace((84, 84, 1)), 4, torch.float32, 1e-4),
        (IMAGES, 2, torch.float32, 1e-4),
        (IMAGES, 1, torch.bfloat16, 0.15),
        (VECTORS, 2, torch.float32, 1e-4),
    ],
)
def test_the_explicit_backward_pass_equals_autograd(space, stack, dtype, tolerance):
    rng, architecture = np.random.default_rng(0), Architecture(space, stack, 6)
    torch.manual_seed(0)
    weights = architecture.create_weights(0) + 0.01 * torch.randn(architecture.parameter_count)
    size = (3, 4, stack, *space.shape)
    stacks = rng.integers(0, 256, size, np.uint8)
    stacks = stacks if space is not VECTORS else rng.normal(size=size).astype(np.float32)
    output_grad = torch.randn(3, 4, 7)

    network = Network(architecture, dtype, step_count=3, env_count=4)
    network.copy_weights(weights)
    outputs = torch.cat([network.forward(stacks[t], t) for t in range(3)])
    network.forward(stacks[0, :2])  # a bootstrap pass must not overwrite the stored activations
    actual = architecture.split_by_name(network.backward(output_grad))

    expected = compute_reference_outputs(
        architecture.split_by_name(weights.requires_grad_()), stacks.reshape(12, *size[2:])
    )
    expected.backward(output_grad.flatten(0, 1))
    assert (outputs - expected).norm() < tolerance * expected.norm()
    for name, gradient in architecture.split_by_name(weights.grad).items():
        assert (actual[name] - gradient).norm() < tolerance * gradient.norm(), name


def test_a_large_dense_layer_equals_autograd():
    """Large products use oneDNN, unlike the small ones above."""
    torch.manual_seed(0)
    inputs, weight, bias = (
        torch.randn(shape, requires_grad=True) for shape in ((32, 9, 288), (256, 2592), 256)
    )
    layer, output_grad = Dense("hidden", (9, 288), 256), torch.randn(32, 256)
    expected = functional.linear(inputs.flatten(1), weight, bias)
    with torch.no_grad():
        actual = (
            layer.forward(inputs, weight, bias),
            *layer.backward(inputs, weight, output_grad, True),
        )
    gradients = torch.autograd.grad(expected, (inputs, weight, bias), output_grad)
    torch.testing.assert_close(actual, (expected, *gradients), atol=1e-3, rtol=1e-4)


def test_two_heads_learn_as_two_independent_softmaxes_do():
    torch.manual_seed(0)
    architecture = Architecture(VECTORS, 1, 3, 6)
    weights = 0.1 * torch.randn(architecture.parameter_count)
    stacks, returns = torch.randn(8, 1, 5).numpy(), torch.randn(8)
    looks, walks = torch.randint(3, (8,)), torch.randint(6, (8,))

    network = Network(architecture, torch.float32, step_count=1, env_count=8)
    network.copy_weights(weights)
    outputs = network.forward(stacks, 0)[None].requires_grad_()
    loss, _ = compute_loss(
        outputs, (6 * looks + walks)[None], returns[None], centre=False, entropy=0.3
    )
    actual = network.backward(*torch.autograd.grad(loss, outputs))

    heads = compute_reference_outputs(architecture.split_by_name(weights.requires_grad_()), stacks)
    look, walk, values = (
        Categorical(logits=heads[:, :3]),
        Categorical(logits=heads[:, 3:9]),
        heads[:, 9],
    )
    policy = -(look.log_prob(looks) + walk.log_prob(walks)) * (returns - values.detach())
    expected = policy + 0.5 * (returns - values) ** 2 - 0.3 * (look.entropy() + walk.entropy())
    expected.mean().backward()
    torch.testing.assert_close(loss, expected.mean())
    torch.testing.assert_close(actual, weights.grad)


def test_the_network_has_the_papers_size():
    assert Architecture(IMAGES, 1, 6).parameter_count == 3088 + 8224 + 663_808 + 257 * 7


def test_shared_steps_equal_adam_on_the_clipped_gradient():
    torch.manual_seed(0)
    shared, reference = SharedAdam(torch.ones(50), 0.5, 2), torch.ones(50, requires_grad=True)
    optimizer = torch.optim.Adam([reference], lr=0.1, eps=1e-5)
    for update in range(6):
        gradient = torch.randn(50) * 10.0 ** (update - 3)
        reference.grad = gradient.clone()
        torch.nn.utils.clip_grad_norm_([reference], 0.5)
        optimizer.step()
        shared.apply_gradient(gradient, update % 2, lr=0.1)
    torch.testing.assert_close(shared.flat_weights, reference.detach())


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_gradient_changes_nothing(bad):
    shared = SharedAdam(torch.ones(3), 0.5, 1)
    with pytest.raises(RidgelineError, match="not finite"):
        shared.apply_gradient(torch.tensor([1.0, bad, 1.0]), 0, lr=0.1)
    assert shared.flat_weights.tolist() == [1, 1, 1]
    assert not shared.save()["moments"].any()
