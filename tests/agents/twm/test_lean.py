"""The `lean` design: its components, its phases, and its use through the agent's interface."""

import itertools

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from agents.twm.builders import (
    advance_until,
    are_weights_equal,
    make_settings,
    resume_into,
    run_to_end,
)
from ridgeline.agents.base import Context
from ridgeline.agents.common.optimizer import orthogonalize_matrices
from ridgeline.agents.twm.agent import TWM
from ridgeline.agents.twm.lean.layers import TwoHotBins
from ridgeline.agents.twm.lean.learner import compute_q_lambda_returns
from ridgeline.agents.twm.lean.view import Preprocessor
from ridgeline.common.playback_messages import Steering
from ridgeline.errors import InputError, RidgelineError
from ridgeline.inference.evaluation import play_episodes

SHORT_RUN = {"steps": 62, "agent.prefill": 42, "agent.pretrain": 16}
ALWAYS_EGOCENTRIC = {"_MIN_ACTION_GAIN": -np.inf, "_MIN_CONCENTRATION": 0}


def make_lean_agent(changes=None, presets="twm lean tiny path", agent_class=TWM, dataset=None):
    settings = make_settings(presets, SHORT_RUN | (changes or {}))
    return agent_class(settings, Context(dataset=dataset))


@pytest.fixture
def egocentric(monkeypatch):
    """Accepts an untrained localizer, so that a short run uses the belief filter."""
    for name, value in ALWAYS_EGOCENTRIC.items():
        monkeypatch.setattr(f"ridgeline.agents.twm.lean.phases.{name}", value)


def test_two_hot_encoding_preserves_values_within_the_range():
    bins = TwoHotBins(torch.tensor([-4.0, -1.0, 0.0, 2.0]))
    encoded = bins.encode(torch.tensor([-9.0, -2.0, 0.0, 0.5, 3.0]))
    assert encoded[1].tolist() == pytest.approx([1 / 3, 2 / 3, 0, 0])
    assert bins.decode(encoded.log()).tolist() == pytest.approx([-4, -2, 0, 0.5, 2])


def test_q_lambda_returns_mix_bootstraps_and_stop_at_an_episode_boundary():
    rewards, discounts, values = torch.tensor([[1, 2, 3], [0.5, 0, 0.5], [10, 20, 30]])[..., None]
    returns = compute_q_lambda_returns(rewards, discounts, values, torch.tensor(0.75))
    assert returns.flatten().tolist() == [1 + 0.5 * (0.25 * 10 + 0.75 * 2), 2, 3 + 0.5 * 30]


def test_orthogonalization_matches_the_direct_newton_schulz_iteration():
    generator = torch.Generator().manual_seed(0)
    matrices = [torch.randn(shape, generator=generator) for shape in ((8, 30), (20, 8), (5, 5))]
    for matrix, result in zip(matrices, orthogonalize_matrices(matrices), strict=True):
        expected = matrix / matrix.norm()
        for _ in range(5):
            gram = expected @ expected.T
            expected = 3.4445 * expected + (2.0315 * gram @ gram - 4.775 * gram) @ expected
        torch.testing.assert_close(result, expected, atol=1e-3, rtol=0)


def test_an_egocentric_view_is_centered_on_the_position():
    preprocessor, stacks = Preprocessor(2), torch.zeros(2, 4, 64, 64, 3, dtype=torch.uint8)
    positions = torch.tensor([[10, 50], [40, 3]])
    stacks[[0, 1], -1, positions[:, 0], positions[:, 1]] = 255
    fixed = preprocessor.compute_views(stacks, positions)
    assert fixed[..., 0].nonzero().tolist() == [[0, 5, 25], [1, 20, 1]]
    preprocessor.is_egocentric.fill_(True)
    views = preprocessor.compute_views(stacks, positions)
    assert views[..., 0].nonzero().tolist() == [[0, 16, 16], [1, 16, 16]]


def test_a_run_retries_an_uninformative_localizer_and_stops_on_its_budget(monkeypatch):
    monkeypatch.setattr("ridgeline.agents.twm.lean.phases._MIN_ACTION_GAIN", np.inf)
    reports = run_to_end(make_lean_agent())
    phases = {name: list(group) for name, group in itertools.groupby(reports, lambda r: r.phase)}
    assert list(phases) == ["prefill", "pretraining localizer", "training"]
    assert [report.totals["egocentric"] for report in phases["pretraining localizer"]] == [0] * 3
    assert [report.step for report in phases["training"]] == [44, 48, 52, 56, 60, 62]
    assert reports[-1].totals == {"updates": 5}


def test_resuming_after_every_call_equals_an_uninterrupted_run(egocentric, monkeypatch):
    monkeypatch.setattr("ridgeline.agents.twm.lean.fresh_losses.FRESH_BATCH_SIZE", 8)
    changes = {"agent.pretrain": 32, "agent.prefill": 22, "steps": 50}
    uninterrupted, interrupted = make_lean_agent(changes), make_lean_agent(changes)
    reports = run_to_end(uninterrupted)
    for expected in reports:
        interrupted = resume_into(interrupted, make_lean_agent(changes))
        assert interrupted.advance() == expected
    assert sum("fresh_reward_loss" in report.means for report in reports) == 3
    assert are_weights_equal(interrupted.model.copy_weights(), uninterrupted.model.copy_weights())


def test_transitions_are_sampled_only_after_their_fresh_losses_are_measured():
    agent = advance_until(make_lean_agent({"steps": 120, "agent.updates_per_step": 0}), "training")
    replay, rng = agent.training_state.learner.replay, np.random.default_rng(0)

    def find_last_sampled_transition():
        return max(replay.sample_sequence_rows(rng)[:-1].max() for _ in range(200))

    while "fresh_reward_loss" not in (means := agent.advance().means):
        assert replay.row_count < 108
    assert find_last_sampled_transition() == 103  # the successors of 104 to 107 are still missing
    # Without an earlier measurement, the calibrated prediction is the constant.
    assert means["fresh_reward_loss"] == pytest.approx(means["constant_reward_loss"])
    run_to_end(agent)
    assert find_last_sampled_transition() == 103


def test_the_q_values_learn_which_action_is_rewarded():
    agent = make_lean_agent({"steps": 1000, "agent.lr": 0.01, "agent.replay.batch": 2})
    learner, rng = agent.training_state.learner, np.random.default_rng(0)
    views, actions = np.zeros((42, 32, 32, 8), np.int8), rng.integers(6, size=42)
    columns = {"views": views, "actions": actions, "rewards": actions == 2}
    learner.replay.append_rows(columns | {"ages": np.zeros(42), "terminated": np.ones(42)})
    for _ in range(60):
        rows, _ = learner.sample_inputs(rng)
        learner.update(torch.from_numpy(rows), torch.tensor([0.01, 0.9, 0.9]))
    assert agent.model.target.compute_probabilities(views[:1]).argmax() == 2


def test_the_update_traces_without_reading_a_tensor_back():
    learner = advance_until(make_lean_agent(), "training").training_state.learner
    inputs = map(torch.from_numpy, learner.sample_inputs(np.random.default_rng(0)))
    graph = make_fx(learner.update)(*inputs).graph  # raises if a value reaches the host
    assert not any("nonzero" in str(node.target) for node in graph.nodes)


def test_a_subclass_receives_every_loss_term():
    terms = set()

    class WithoutModelLosses(TWM):
        def compute_losses(self, batch):
            losses = super().compute_losses(batch)
            terms.update(losses)
            if "latent_loss" in losses:
                return {name: loss.detach() for name, loss in losses.items()}
            return losses

    agent = make_lean_agent({"agent.weight_decay": 0}, agent_class=WithoutModelLosses)
    before = agent.model.copy_weights()
    run_to_end(agent)
    changed = {k for k, w in agent.model.copy_weights().items() if not torch.equal(w, before[k])}
    assert terms >= {"inverse_loss", "q_loss", "predicted_q_loss", "reward_loss", "discount_loss"}
    assert "networks.q_output.weight" in changed
    assert "networks.dynamics.output.weight" not in changed


def test_start_from_inherits_the_preprocessor_and_the_policy(egocentric):
    source = make_lean_agent()
    run_to_end(source)
    weights = source.model.copy_weights()
    weights["target.q_output.bias"].view(7, -1)[2, -1] = 20  # action 1 has the highest value
    agent = make_lean_agent({"start_from": "an-earlier-run"})
    agent.load_weights(weights)
    assert {report.phase for report in run_to_end(agent)} == {"prefill", "training"}
    assert set(agent.training_state.learner.replay.get_tape().read(0, 42)["actions"]) == {1}


def test_steering_carries_the_belief_and_changes_the_policy(egocentric):
    agent = make_lean_agent()
    run_to_end(agent)
    steered = agent.create_steered_policy()
    steps = itertools.islice(play_episodes(agent, agent.settings, 4), 10)
    stack_batches = [step.senses.stacks.copy() for step in steps]
    steered.fit_components(lambda: None, stack_batches)
    stacks, distances = stack_batches[-1][:1], []
    state = agent.act(stacks, agent.initial_state[None]).state
    for strength in (-1000, 1000):
        steered.set_steering(Steering(0, strength))
        assert np.array_equal(steered.act(stacks, state).state, agent.act(stacks, state).state)
        clean, shifted, _ = steered.compare_policies()
        assert clean == pytest.approx(agent.act(stacks, state).probabilities[0])
        distances.append(np.abs(clean - shifted).sum())
    assert state.sum() == pytest.approx(1) and max(distances) > 1


def test_bc_evaluates_a_clone_of_the_teacher(dataset):
    changes = {"agent.lr": 0.05, "agent.cloning.samples": 320, "agent.cloning.batch": 8}
    changes |= {"agent.cloning.held_out_frames": 30}
    agent = make_lean_agent(changes, "bc lean tiny path", dataset=dataset)
    last = run_to_end(agent)[-1]
    assert (last.phase, last.step, last.totals) == ("cloning", 42, {"clone_accuracy": 1})
    rows = np.arange(20)
    actions = agent.act(dataset.stacks(rows, 4, 64)).probabilities.argmax(1)
    assert np.array_equal(actions, dataset.actions[rows])


def test_cloning_with_pca_noise_resumes_exactly_in_every_phase(dataset, egocentric):
    changes = {"agent.cloning.samples": 64, "agent.cloning.held_out_frames": 10}
    changes |= {"agent.cloning.warmup": 2, "agent.noise.frames": 20, "agent.noise.refit": 12}

    def create_agent():
        return make_lean_agent(changes, "twm-bc-pca lean tiny path", dataset=dataset)

    uninterrupted = create_agent()
    reports = run_to_end(uninterrupted)
    interrupted = resume_into(advance_until(create_agent(), "cloning"), create_agent())
    interrupted = resume_into(advance_until(interrupted, "training"), create_agent())
    assert run_to_end(interrupted) == reports[-5:]
    weights = uninterrupted.model.copy_weights()
    assert are_weights_equal(interrupted.model.copy_weights(), weights)
    assert reports[-1].means.keys() >= {"cloning_loss", "q_loss", "noise_changed"}
    assert reports[-1].means["noise_scale"] > 0
    assert weights["target.score_weights"].tolist() == pytest.approx([1, 0.1])


def test_a_loss_that_is_not_finite_fails_the_run_before_a_checkpoint():
    agent = advance_until(make_lean_agent(), "training")
    agent.training_state.learner.replay.columns["rewards"].fill_(torch.nan)
    for action in (agent.advance, agent.save):
        with pytest.raises(RidgelineError, match="not finite"):
            action()


def test_the_resource_estimate_matches_the_update():
    agent = advance_until(make_lean_agent({"agent.prefill": 44}, "twm lean path"), "training")
    learner, settings = agent.training_state.learner, agent.settings
    with FlopCounterMode(display=False) as counter:
        learner.update(*map(torch.from_numpy, learner.sample_inputs(np.random.default_rng(0))))
    estimate = settings.agent.estimate_resources(settings.steps, settings.env)
    assert estimate.update_flops == pytest.approx(counter.get_total_flops(), rel=0.2)
    assert estimate.replay_bytes == learner.replay.columns["views"].numel()


@pytest.mark.parametrize(
    ("presets", "changes", "message"),
    [
        ("twm small lean", {}, r"does not support agent.hold = 4\. Set it to 1"),
        ("twm-bc lean offline-rl", {}, "does not support agent.cloning.objective = advantage"),
        ("twm-bc-pca lean", {"agent.noise.prefill": True}, "agent.noise.prefill = true"),
        ("twm lean", {"agent.precision": "bfloat16"}, "computes in float32"),
        ("twm lean", {"agent.prefill": 20}, "Set agent.prefill to 36 or more"),
    ],
)
def test_unsupported_settings_are_rejected_at_launch(presets, changes, message):
    with pytest.raises(InputError, match=message):
        make_settings(presets, changes)
