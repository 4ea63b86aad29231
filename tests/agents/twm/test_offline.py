"""Behaviour cloning and PCA noise."""

import itertools

import msgspec
import numpy as np
import pytest
import torch

from agents.twm.builders import (
    advance_until,
    are_weights_equal,
    get_weights,
    make_agent,
    make_settings,
    resume_into,
    run_to_end,
)
from ridgeline.agents.twm.cloning import CloningObjective, Demonstrations
from ridgeline.agents.twm.exploration import NOISE_TYPES, compute_pca, compute_total_variation
from ridgeline.settings.keys import flatten_settings

QUICK = {
    "agent.cloning.pretrain": 64,
    "agent.cloning.samples": 160,
    "agent.cloning.held_out_frames": 50,
    "agent.cloning.warmup": 2,
    "agent.noise.refit": 7,
    "agent.noise.hold": 3,
}
THOROUGH = {
    "agent.cloning.samples": 4800,
    "agent.cloning.patience": 20,
    "agent.lr": 0.01,
    "agent.latent.variables": 12,
}


@pytest.fixture
def make_method(dataset):
    return lambda name, changes=None: make_agent(
        QUICK | (changes or {}), f"{name} tiny path", dataset
    )


def validate_policy(agent):
    twm = agent.settings.agent
    demonstrations = Demonstrations(agent.context.dataset, twm, agent.settings.seed)
    return CloningObjective(agent.training_state.learner, demonstrations).validate()


def get_accuracy(agent):
    return validate_policy(agent)["held_out_accuracy"]


def make_noise(agent):
    learner, collector, _, _ = agent.training_state
    demonstrations = Demonstrations(agent.context.dataset, learner.settings, 0)
    return NOISE_TYPES[learner.settings.noise.along](
        learner.settings.noise, learner.networks, learner.replay, collector, demonstrations, 0
    )


def get_actions(agent):
    return agent.training_state.learner.replay.get_steps(torch.arange(61)).actions.tolist()


@pytest.mark.parametrize("size", ["", "small", "tiny"])
def test_the_four_methods_differ_only_by_their_switches(size):
    def compute_differences(name):
        actual, base = (
            flatten_settings(msgspec.to_builtins(make_settings(f"{n} {size}")))
            for n in (name, "twm")
        )
        return {key: value for key, value in actual.items() if value != base[key]}

    cloning = {"agent.cloning.enabled": True}
    if size == "small":  # a clone decides at every step, as its teacher did
        cloning["agent.hold"] = 1
    assert compute_differences("twm-bc") == cloning
    assert compute_differences("twm-bc-pca") == cloning | {"agent.noise.enabled": True}
    assert compute_differences("bc") == cloning | {"agent.cloning.only": True, "steps": 0}


def test_whole_episodes_are_held_out(dataset):
    twm = make_settings("bc tiny path", {"agent.cloning.fit_frames": 400}).agent
    demonstrations = Demonstrations(dataset, twm, seed=0)
    fit, held_out = (
        set(dataset.get_episode_indices(rows))
        for rows in (demonstrations.training_rows, demonstrations.validation_rows)
    )
    assert len(demonstrations.training_rows) == 400 and held_out and not fit & held_out


@pytest.mark.parametrize(
    "choice", [{}, {"agent.cloning.latent": "mode", "agent.cloning.reconstructed": 0.25}]
)
def test_a_clone_learns_its_teacher_and_takes_no_steps(make_method, choice):
    agent = make_method("bc", THOROUGH | choice)
    reports = run_to_end(agent)
    phases = [name for name, _ in itertools.groupby(report.phase for report in reports)]
    assert phases == ["pretraining on demonstrations", "cloning"]
    assert {report.step for report in reports} == {0}
    assert sum("held_out_accuracy" in report.means for report in reports) == 20
    assert reports[-1].totals["clone_accuracy"] == get_accuracy(agent) > 0.95


def test_an_actor_that_reads_pixels_needs_no_encoder_and_imagines_on_decoded_ones(make_method):
    changes = {"agent.actor.reads": "pixels", "agent.lr": 1e-3, "agent.cloning.samples": 1600}
    agent = make_method("twm-bc-pca", changes)
    assert "imagined_reward" in run_to_end(agent)[-1].means
    weights = agent.model.copy_weights()
    agent.load_weights(weights | {n: 0 * w for n, w in weights.items() if "encoder" in n})
    assert get_accuracy(agent) > 0.95


def test_the_temperature_divides_the_clones_logits(make_method, dataset):
    def log_odds(temperature):
        agent = make_method("bc", {"agent.cloning.temperature": temperature})
        run_to_end(agent)
        probabilities = agent.act(dataset.stacks(np.arange(9), 4)).probabilities
        return np.log(probabilities / probabilities[:, :1])

    assert log_odds(0.5) == pytest.approx(2 * log_odds(1), abs=1e-4)


@pytest.mark.parametrize("pull", ["forward", "reverse"])
def test_the_kl_regularizer_has_the_configured_direction(make_method, dataset, pull):
    agent = advance_until(make_method("twm-bc", {"agent.cloning.pull": pull}), "prefill")
    stacks = dataset.stacks(np.arange(9), 4)
    clone, weights = agent.act(stacks).probabilities, agent.model.copy_weights()
    weights["actor.rest.0.bias"][0] += 3
    agent.load_weights(weights)
    actor, (z, pixels) = agent.act(stacks).probabilities, agent.model.networks.encode_mode(stacks)
    report = agent.training_state.learner.auxiliary.compute_losses(pixels, z)
    p, q = (clone, actor) if pull == "forward" else (actor, clone)
    assert report["clone_kl"].item() == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=1e-3)


def test_offline_rl_prefers_rewarded_actions(make_method, dataset):
    dataset.actions = np.random.default_rng(1).integers(2, size=len(dataset))
    dataset.rewards = 9 * dataset.actions.astype(np.float32)

    def get_rewarded_probability(objective):
        changes = {"agent.cloning.objective": objective, "agent.discount": 0.1}
        agent = make_method("bc", THOROUGH | changes | {"agent.cloning.samples": 2400})
        run_to_end(agent)
        return agent.act(dataset.stacks(np.arange(200), 4)).probabilities[:, 1].mean()

    assert get_rewarded_probability("imitation") == pytest.approx(0.5, abs=0.1)
    assert get_rewarded_probability("advantage") == pytest.approx(
        np.e / (np.e + 1 / np.e), abs=0.08
    )


def test_returns_stop_at_an_episodes_end(dataset):
    twm = make_settings("bc tiny path", {"agent.discount": 0.5}).agent
    dataset.rewards = np.zeros(len(dataset), np.float32)
    dataset.rewards[[59, 60]] = 100  # the end of one episode, and the start of the next
    assert Demonstrations(dataset, twm, seed=0).returns[57:62].tolist() == [0.25, 0.5, 1, 1, 0]


def test_cloning_stops_early_and_keeps_its_best(make_method, dataset):
    dataset.actions = np.random.default_rng(1).integers(6, size=len(dataset))  # nothing to learn
    agent = make_method("bc", THOROUGH | {"agent.cloning.patience": 2})
    reports = run_to_end(agent)
    losses = [r.means["held_out_loss"] for r in reports if "held_out_loss" in r.means]
    assert len(losses) < 20 and np.argmin(losses) == len(losses) - 3
    assert validate_policy(agent)["held_out_loss"] == min(losses)


def test_the_clone_plays_the_prefill_and_the_regularizer_preserves_it(make_method):
    rough = THOROUGH | {"steps": 100, "agent.updates_per_step": 1}
    no_regularizer = {"agent.cloning.rehearsal_weight": 0, "agent.cloning.pull_weight": 0}
    regularized = advance_until(make_method("twm-bc", rough), "prefill")
    unregularized = resume_into(regularized, make_method("twm-bc", rough | no_regularizer))
    regularized = resume_into(unregularized, make_method("twm-bc", rough))
    run_to_end(regularized), run_to_end(unregularized)
    assert np.isin(get_actions(regularized)[:41], (0, 1, 2)).mean() > 0.8  # at random it is 0.5
    assert get_accuracy(regularized) > 0.9
    assert (
        validate_policy(unregularized)["held_out_loss"]
        > 2 * validate_policy(regularized)["held_out_loss"]
    )


def test_the_actor_is_constant_until_the_critic_has_warmed_up(make_method):
    no_regularizer = {"agent.cloning.rehearsal_weight": 0, "agent.cloning.pull_weight": 0}
    agent = advance_until(
        make_method("twm-bc", no_regularizer | {"agent.cloning.warmup": 4}), "prefill"
    )
    clone, critic = get_weights(agent, "actor"), get_weights(agent, "critic")
    while agent.advance().totals.get("updates") != 4:
        pass
    assert are_weights_equal(get_weights(agent, "actor"), clone)
    assert not are_weights_equal(get_weights(agent, "critic"), critic)
    run_to_end(agent)
    assert not are_weights_equal(get_weights(agent, "actor"), clone)


def test_without_pretraining_no_demonstration_is_reconstructed(make_method):
    agent = make_method("bc", {"agent.cloning.pretrain": 0, "agent.weight_decay": 0})
    decoder = get_weights(agent, "observation.network.decoder")
    run_to_end(agent)
    assert are_weights_equal(get_weights(agent, "observation.network.decoder"), decoder)


def test_the_baseline_can_pretrain_on_the_demonstrations_without_cloning(make_method):
    phases = {
        report.phase for report in run_to_end(make_method("twm-bc", {"agent.cloning.samples": 0}))
    }
    assert {"pretraining on demonstrations", "training"} <= phases and "cloning" not in phases


def test_replay_can_begin_with_demonstrations(make_method, dataset):
    dataset.rewards = np.ones(len(dataset), np.float32)
    agent = make_method("twm-bc", {"agent.cloning.replayed": 130})
    assert run_to_end(agent)[-1].step == 60
    replay, rows = agent.training_state.learner.replay, torch.arange(130)
    steps, newest_frames = replay.get_steps(rows), replay.get_stacks(rows)[:, -1]
    assert replay.row_count == 191 and replay.first_training_row == 1
    assert torch.equal(newest_frames[:, 0, 0].argmax(-1), steps.actions)
    assert steps.rewards.tolist() == pytest.approx([np.tanh(1)] * 130)
    assert rows[steps.discounts == 0].tolist() == [59, 119]
    assert rows[steps.dones].tolist() == [59, 119, 129]


def test_a_frozen_autoencoder_stays_the_clones(make_method):
    agent = advance_until(make_method("twm-bc", {"agent.cloning.freeze": True}), "prefill")
    observation, actor = get_weights(agent, "observation"), get_weights(agent, "actor")
    run_to_end(agent)
    assert are_weights_equal(get_weights(agent, "observation"), observation)
    assert not are_weights_equal(get_weights(agent, "actor"), actor)


@pytest.mark.parametrize(
    "choices",
    [
        {},
        {
            "agent.cloning": {"freeze": True, "replayed": 70, "objective": "advantage"},
            "agent.noise": {"prefill": True, "along": "random"},
        },
    ],
)
def test_resuming_after_every_call_equals_an_uninterrupted_run(make_method, choices):
    choices = flatten_settings(choices)
    uninterrupted, interrupted = (
        make_method("twm-bc-pca", choices),
        make_method("twm-bc-pca", choices),
    )
    for expected in run_to_end(uninterrupted):
        interrupted = resume_into(interrupted, make_method("twm-bc-pca", choices))
        assert interrupted.advance() == expected
    assert are_weights_equal(interrupted.model.copy_weights(), uninterrupted.model.copy_weights())


def test_the_components_are_those_of_an_svd():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 12)) @ rng.normal(size=(12, 12)) + 7
    _, values, vectors = np.linalg.svd(features - features.mean(0), full_matrices=False)
    expected = (values[:, None] * vectors)[:5] / np.sqrt(299)
    axes, explained = compute_pca(torch.tensor(features), 5)
    signs = np.sign((axes.numpy() * expected).sum(1, keepdims=True))
    assert axes.numpy() * signs == pytest.approx(expected, abs=1e-5)
    assert explained == pytest.approx((values[:5] ** 2).sum() / (values**2).sum())


def test_total_variation_distance():
    clean, noisy = torch.tensor([[[0.7, 0.2, 0.1]], [[0.4, 0.3, 0.3]]])
    assert compute_total_variation(clean, noisy) == pytest.approx(0.3)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_zero_noise_equals_no_noise(make_method, precision):
    def train_variant(name, changes):
        agent = make_method(
            name,
            changes
            | {"agent.precision": precision, "agent.cloning.shaping": 1000, "agent.lr": 0.01},
        )
        run_to_end(agent)
        return get_actions(agent), agent.model.copy_weights()

    actions, weights = train_variant("twm-bc", {})
    for zero in ("agent.noise.scale", "agent.noise.change"):
        zero_noise_actions, zero_noise_weights = train_variant("twm-bc-pca", {zero: 0})
        assert zero_noise_actions == actions and are_weights_equal(zero_noise_weights, weights)
    assert train_variant("twm-bc-pca", {"agent.noise.change": 0.5})[0] != actions


def test_neither_evaluation_nor_imagination_see_the_noise(make_method, dataset):
    noisy = advance_until(make_method("twm-bc-pca", {"agent.noise.change": 0.5}), "training")
    assert noisy.advance().means["noise_changed"] > 0
    plain, stacks = resume_into(noisy, make_method("twm-bc")), dataset.stacks(np.arange(9), 4)
    assert np.array_equal(noisy.act(stacks).probabilities, plain.act(stacks).probabilities)
    for agent in (noisy, plain):
        torch.manual_seed(0)
        agent.training_state.learner.update(torch.tensor([1, 30]), torch.tensor([5]))
    assert are_weights_equal(noisy.model.copy_weights(), plain.model.copy_weights())


@pytest.mark.parametrize(("along", "where"), [("principal", "after"), ("random", "before")])
def test_noise_is_held_in_one_direction_and_changes_the_configured_fraction(
    make_method, along, where
):
    changes = {
        "steps": 900,
        "agent.prefill": 300,
        "agent.noise.refit": 1000,
        "agent.noise.change": 0.1,
    }
    changes |= {"agent.noise.along": along, "agent.noise.where": where, "agent.noise.first": 3}
    agent = advance_until(make_method("twm-bc-pca", changes), "pretraining observations")
    noise, collector, offsets, changed = make_noise(agent), agent.training_state.collector, [], []
    for _ in range(600):
        collector.collect_step(noise)
        offsets.append((collector.episode_step, noise.sample_offsets(1, noise.make_step_rng())))
        changed.append(noise.get_metrics()["noise_changed"])
    assert np.mean(changed) == pytest.approx(0.1, abs=0.03)
    assert any(age == 0 for age, _ in offsets)
    for (_, earlier), (age, offset) in itertools.pairwise(offsets):
        assert torch.equal(offset, earlier) == bool(age % 3)
        cosines = torch.cosine_similarity(offset, noise.components.axes, eps=1e-20).abs()
        assert (cosines[2:].max() > 0.999) == (along == "principal")


def test_epsilon_greedy_mixes_in_uniform_actions_from_the_first_step_if_asked(make_method, dataset):
    changes = THOROUGH | {"agent.noise.along": "epsilon", "agent.noise.prefill": True}
    agent = make_method("twm-bc-pca", changes)
    while "clone_accuracy" not in agent.advance().totals:
        pass
    noise, stacks = make_noise(agent), dataset.stacks(np.arange(50), 4)
    clean, noisy = agent.act(stacks).probabilities, noise(stacks)
    assert noisy == pytest.approx((1 - noise.scale) * clean + noise.scale / 6, abs=1e-5)
    assert noise.get_metrics()["noise_changed"] == pytest.approx(0.2, abs=0.05)
    plain = advance_until(
        make_method("twm-bc-pca", changes | {"agent.noise.prefill": False}), "training"
    )
    assert get_actions(advance_until(agent, "training"))[:40] != get_actions(plain)[:40]


def test_the_components_are_fitted_again(make_method):
    reports = [
        r
        for r in run_to_end(make_method("twm-bc-pca", THOROUGH | {"agent.noise.components": 1}))
        if r.phase == "training"
    ]
    runs = itertools.groupby(report.means["explained_variance"] for report in reports)
    assert [len(list(run)) for _, run in runs] == [7, 7, 6]
