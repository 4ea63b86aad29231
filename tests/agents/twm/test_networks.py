import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from agents.twm.builders import make_networks, make_settings
from ridgeline.agents.twm.autoencoder import LatentDistribution
from ridgeline.agents.twm.dynamics import Steps
from ridgeline.agents.twm.imagination import Imagination, RolloutState, feed_step
from ridgeline.agents.twm.model import Networks
from ridgeline.agents.twm.settings import LatentSettings, TWMSettings

LENGTH = 9
CONVOLUTIONS = {
    "agent.observation.patches": [],
    "agent.observation.size": 64,
    "agent.observation.channels": [4, 4, 4, 4],
}


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def make_sequences(ends=((2,), (0, 5), ())):
    z = F.one_hot(torch.randint(4, (len(ends), LENGTH, 4)), 4).flatten(2).float()
    dones = torch.tensor([[t in row for t in range(LENGTH)] for row in ends])
    return z, Steps(torch.randint(3, dones.shape), torch.randn(dones.shape), 0.99 * ~dones, dones)


def test_the_published_size():
    with torch.device("meta"):
        nine, ten = (Networks(TWMSettings(), 1, actions) for actions in (9, 10))
    assert [count_parameters(network) for network in nine.children()] == [
        3_126_992 + 5_107_540, 10_780_162, 1_317_385, 1_313_281,
    ]  # fmt: skip
    assert (count_parameters(nine), count_parameters(ten) - count_parameters(nine)) == (
        21_645_360,
        769,
    )


def test_weight_initialization():
    networks = make_networks(CONVOLUTIONS)
    first, second = networks.dynamics.transformer.layers
    assert not torch.equal(first.query.weight, second.query.weight)
    assert networks.dynamics.discount_head[-1].bias.sigmoid().item() == pytest.approx(0.99)
    assert networks.observation.network.decoder[-1].bias.tolist() == [0.5] * 4


@pytest.mark.parametrize("tokens", ["separate", "fused"])
@pytest.mark.parametrize("memory", [16, 2])
@pytest.mark.parametrize("fused_attention", [False, True])
@torch.no_grad()
def test_cached_stepping_equals_one_masked_pass(tokens, memory, fused_attention):
    shape = {"agent.dynamics.tokens": tokens, "agent.dynamics.memory": memory}
    whole_pass = make_networks(shape).dynamics
    networks = make_networks(shape | {"agent.fused_attention": fused_attention})
    z, steps = make_sequences()
    whole = whole_pass(z, steps)
    cache, now = (
        networks.dynamics.transformer.create_cache(len(z), LENGTH),
        RolloutState.from_latent(z[:, :1]),
    )
    for t in range(LENGTH):
        at = slice(t, t + 1)
        hidden = feed_step(networks.dynamics, now._replace(z=z[:, at]), steps.actions[:, at], cache)
        stepped = networks.dynamics.predict(hidden)
        assert_close(stepped.prior.logits, whole.prior.logits[:, at])
        assert_close(stepped.rewards, whole.rewards[:, at])
        episodes = now.episode_ids + steps.dones[:, at]
        now = RolloutState(None, steps.rewards[:, at], now.episode_ids, episodes, None)


@pytest.mark.parametrize("tokens", ["separate", "fused"])
@torch.no_grad()
def test_a_step_sees_its_own_episodes_past_and_nothing_else(tokens):
    dynamics = make_networks(
        {"agent.dynamics.tokens": tokens, "agent.dynamics.memory": 16}
    ).dynamics
    z, steps = make_sequences(ends=((3,),))
    before = dynamics(z, steps).prior.logits

    def find_affected_steps(z=z, **changed):
        after = dynamics(z, steps._replace(**changed)).prior.logits
        return (after != before).any(-1)[0].nonzero().flatten().tolist()

    for t in range(LENGTH):
        here, episode_on = torch.arange(LENGTH) == t, list(range(t, 4 if t < 4 else LENGTH))
        assert find_affected_steps(z + here[:, None]) == episode_on
        assert find_affected_steps(actions=(steps.actions + here) % 3) == episode_on
        assert find_affected_steps(rewards=steps.rewards + here) == episode_on[1:] * (
            tokens == "separate"
        )


@torch.no_grad()
def test_a_layer_follows_the_formula():
    transformer = make_networks({"agent.dynamics.layers": 1}).dynamics.transformer
    layer, x = transformer.layers[0], torch.randn(6, 16)
    queries, (keys, values) = layer.query(x), layer.key_value(x).chunk(2, -1)

    def position(n):
        angles = [n / 10_000 ** (2 * k / 16) for k in range(8)]
        return layer.position(torch.tensor([f(a) for a in angles for f in (math.sin, math.cos)]))

    attended = []
    for head, u, v in zip((slice(0, 8), slice(8, 16)), transformer.u, transformer.v, strict=True):
        q = queries[5, head]
        scores = [(q + u) @ keys[j, head] + (q + v) @ position(5 - j)[head] for j in range(6)]
        attended.append((torch.stack(scores) / math.sqrt(16)).softmax(0) @ values[:, head])
    y = layer.attention_norm(x[5] + layer.output(torch.cat(attended)))
    expected = layer.feedforward_norm(y + layer.contract(F.silu(layer.expand(y))))
    assert_close(transformer(x[None], torch.ones(1, 6))[0, -1], expected)


@pytest.mark.parametrize("colours", [1, 3])
@pytest.mark.parametrize(("size", "patches"), [(32, [8, 2]), (18, [3, 2]), (64, [])])
def test_the_pixel_layout_is_invertible(colours, size, patches):
    observations = {"size": size, "patches": patches, "channels": [4] * (len(patches) or 4)}
    twm = make_settings(
        "twm tiny", {f"agent.observation.{k}": v for k, v in observations.items()}
    ).agent
    observation = Networks(twm, colours, 3).observation
    stacks = torch.randint(256, (2, 4, size, size, colours), dtype=torch.uint8)
    assert torch.equal(
        observation.network.from_layout(observation.network.to_layout(stacks)), stacks
    )
    assert observation.decode_stacks(observation.encode_stacks(stacks).mode()).shape == stacks.shape


@torch.no_grad()
def test_patch_layers_are_strided_convolutions():
    network = make_networks().observation.network
    stacks = torch.randint(256, (2, 4, 32, 32, 1), dtype=torch.uint8)
    first, second = network.encoder[1], network.encoder[4]
    image = F.conv2d(stacks[..., 0] / 255, first.weight.view(8, 4, 8, 8), first.bias, stride=8)
    kernel = second.weight.view(8, 2, 2, 8).movedim(3, 1)
    image = F.conv2d(F.silu(image), kernel, second.bias, stride=2)
    assert_close(
        network.encoder[:5](network.to_layout(stacks) / 255), image.movedim(1, 3).view(-1, 8)
    )


@torch.no_grad()
def test_the_decoders_first_product_is_its_transposed_convolution():
    network, z = make_networks(CONVOLUTIONS).observation.network, torch.randn(2, 16)
    expected = network.decoder(network.first(network.seed(z)[..., None, None]))
    assert_close(network.decode(z), expected.movedim(1, -1))


def test_standardised_pixels():
    observation = make_networks({"agent.observation.standardise": True}).observation
    stacks = torch.randint(100, 140, (200, 4, 32, 32, 1), dtype=torch.uint8)
    observation.calibrate(stacks)
    observation.calibrate(stacks // 2)  # the first measurement stands
    pixels = observation.preprocess(stacks)
    assert (pixels.mean().item(), pixels.std().item()) == pytest.approx((0, 1), abs=0.01)


@pytest.mark.parametrize(("mix", "expected"), [(0, [0.7, 0.3, 0]), (0.3, [0.59, 0.31, 0.1])])
def test_samples_follow_the_probabilities_and_pass_their_gradient(mix, expected):
    torch.manual_seed(0)
    logits = torch.tensor([0.7, 0.3, 1e-30]).log().requires_grad_()
    q = LatentDistribution(logits.expand(20_000, 3), LatentSettings(1, 3, mix))
    z = q.sample()
    assert set(z.flatten().tolist()) == {0, 1} and (z.sum(-1) == 1).all()
    assert z.mean(0).tolist() == pytest.approx(expected, abs=0.01)
    assert q.compute_log_probabilities()[0, 0].exp().tolist() == pytest.approx(expected, abs=1e-6)
    z[0, 0].backward()
    assert logits.grad.tolist() == pytest.approx([0.21 * (1 - mix), -0.21 * (1 - mix), 0], abs=1e-6)


def test_imagination_restarts_below_the_weight_threshold():
    changes = {"agent.imagination.horizon": 6, "agent.imagination.batch": 24}
    networks, twm = make_networks(changes), make_settings("twm tiny", changes).agent
    output = networks.dynamics.discount_head[-1]
    output.weight.data.zero_(), output.bias.data.zero_()  # every discount is one half
    z, real = make_sequences()
    z = z + torch.arange(27).view(3, LENGTH, 1)  # so that each can be told from the others
    restart = torch.full((1, 16), -1.0)
    imagined = Imagination(networks, twm.imagination)(z, real, restart)

    assert imagined.weights.tolist() == [[1, 0.5, 0.25, 0.125, 1, 0.5]] * 24
    assert imagined.steps.dones.nonzero()[:, 1].tolist() == [3] * 24
    assert (imagined.z[:, 4] == -1).all()
    assert sorted(imagined.z[:, 0].tolist()) == sorted(z[:, 1:].flatten(0, 1).tolist())
    # From the restart on, it is as if there had been nothing before.
    alone = networks.dynamics(imagined.z[:, 4:6], Steps(*(x[:, 4:6] for x in imagined.steps)))
    assert_close(alone.rewards, imagined.steps.rewards[:, 4:6])


def test_imagination_begins_with_one_real_step_of_history():
    networks, twm = make_networks(), make_settings("twm tiny").agent
    z, real = make_sequences(ends=((),))
    z, real = z[:, :2], Steps(*(x[:, :2] for x in real))
    imagined = Imagination(networks, twm.imagination)(z, real, z[0])
    joined = (torch.cat([a[:, :1], b[:1]], 1) for a, b in zip(real, imagined.steps, strict=True))
    whole = networks.dynamics(torch.cat([z[:, :1], imagined.z[:1, :-1]], 1), Steps(*joined))
    assert_close(whole.rewards[:, 1:], imagined.steps.rewards[:1])
