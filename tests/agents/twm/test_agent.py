import itertools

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
from ridgeline.agents.twm.agent import RandomBaseline
from ridgeline.envs.factory import make_envs
from ridgeline.errors import InputError, RidgelineError
from ridgeline.inference.evaluation import play_episodes


def test_a_run_goes_through_its_phases_and_stops_on_budget():
    agent = make_agent({"agent.updates_per_step": 2.5, "steps": 46})
    reports = run_to_end(agent)
    phases = {name: list(group) for name, group in itertools.groupby(reports, lambda r: r.phase)}
    assert {name: group[-1].work for name, group in phases.items()} == {
        "prefill": None,
        "pretraining observations": (96, 96),
        "pretraining dynamics": (48, 48),
        "pretraining behaviour": (16, 16),
        "training": None,
    }
    assert [r.work.done for r in phases["pretraining observations"]][:4] == [16, 32, 40, 56]
    assert (reports[-1].step, reports[-1].totals) == (46, {"updates": 15})
    losses = {"decoder", "consistency", "latent", "reward", "discount", "critic", "actor"}
    assert reports[-1].means.keys() >= {f"{x}_loss" for x in losses} | {"entropy", "latent_entropy"}
    weights, after = agent.model.copy_weights(), agent.advance()
    assert (
        after.finished
        and after.step == 46
        and are_weights_equal(weights, agent.model.copy_weights())
    )


@pytest.mark.parametrize(("start_from", "kept"), [("", False), ("an-earlier-run", True)])
def test_a_policy_that_a_run_starts_from_plays_the_prefill_and_outlasts_pretraining(
    start_from, kept
):
    agent = make_agent({"start_from": start_from, "steps": 40})
    weights = agent.model.copy_weights()
    weights["actor.rest.0.bias"][1] = 6  # it nearly always waits
    agent.load_weights(weights)
    before = get_weights(agent, "actor")
    assert run_to_end(agent)[-1].phase == "pretraining behaviour"
    waits = agent.training_state.learner.replay.get_tape().read(1, 41)["actions"] == 1
    assert (waits.mean() > 0.8) == kept
    assert are_weights_equal(before, get_weights(agent, "actor")) == kept


def test_an_update_moves_every_weight():
    agent = advance_until(make_agent({"agent.pretrain": 0, "agent.weight_decay": 0}), "training")
    before = agent.model.copy_weights()
    assert agent.advance().totals == {"updates": 1}
    unchanged = {
        name for name, w in agent.model.copy_weights().items() if torch.equal(w, before[name])
    }
    assert unchanged == {"observation.mean", "observation.deviation"}


@pytest.mark.parametrize(
    "changes",
    [
        {"agent.updates_per_step": 3, "steps": 43},
        {"agent.precision": "bfloat16", "agent.observation.standardise": True, "agent.norm": True},
        {"agent.replay.capacity": 40},
        {"agent.hold": 3},
    ],
)
def test_resuming_after_every_call_equals_an_uninterrupted_run(changes):
    uninterrupted, interrupted = make_agent(changes), make_agent(changes)
    for expected in run_to_end(uninterrupted):
        interrupted = resume_into(interrupted, make_agent(changes))
        assert interrupted.advance() == expected
    assert are_weights_equal(interrupted.model.copy_weights(), uninterrupted.model.copy_weights())


def test_a_repeated_action_is_one_row_of_replay_and_every_step_counts():
    changes = {"agent.hold": 4, "steps": 402, "agent.prefill": 402}
    agent = make_agent(changes, "twm tiny")
    assert [agent.advance().step for _ in range(402)] == list(range(1, 403))
    replay = agent.training_state.learner.replay
    rows = replay.get_tape().read(1, 51)  # before the first life is lost

    envs, only = make_envs(agent.settings.env, 1, 0, training=True), np.arange(1)
    envs.reset(only)
    for frame, action, reward in zip(rows["frames"], rows["actions"], rows["rewards"], strict=True):
        assert np.array_equal(envs.observe(agent.sight.view, only)[0], frame)
        points = sum(envs.step(np.array([action]), only).rewards[0] for _ in range(4))
        assert reward == pytest.approx(np.tanh(points))
    assert rows["rewards"].any()


def test_evaluations_repeat_actions_too_and_stack_frames_as_far_apart():
    agent = make_agent({"agent.hold": 3}, "twm tiny")
    moments = itertools.islice(play_episodes(agent, agent.settings, 1), 120)
    actions, stacks = zip(
        *((m.actions[0], m.senses.stacks[0].copy()) for m in moments), strict=True
    )
    assert actions[0::3] == actions[1::3] == actions[2::3] and len(set(actions)) > 3
    assert np.array_equal(stacks[-1], [stack[-1] for stack in stacks[-10::3]])
    assert make_settings("twm-bc tiny", {"agent.hold": 3}).agent.hold == 1


def test_resuming_in_the_middle_of_an_atari_game():
    changes = {"steps": 170, "agent.prefill": 130}
    uninterrupted, interrupted = (
        make_agent(changes, "twm tiny"),
        advance_until(make_agent(changes, "twm tiny"), "training"),
    )
    expected = run_to_end(uninterrupted)
    for _ in range(7):
        interrupted.advance()
    interrupted = resume_into(interrupted, make_agent(changes, "twm tiny"))
    assert run_to_end(interrupted) == expected[-32:]
    assert are_weights_equal(interrupted.model.copy_weights(), uninterrupted.model.copy_weights())


@pytest.mark.parametrize("first", [0, 25, 40, 50])
def test_extending_a_run_equals_a_longer_one(first):
    short, long = make_agent({"steps": first}), make_agent()
    assert run_to_end(short)[-1].step == first
    extended = resume_into(short, make_agent())
    run_to_end(extended), run_to_end(long)
    assert are_weights_equal(extended.model.copy_weights(), long.model.copy_weights())


def test_an_environment_that_cannot_be_saved_begins_a_new_episode():
    gym = {"env.kind": "gym", "env.id": "ALE/Pong-v5"}
    agent = resume_into(advance_until(make_agent(gym), "training"), make_agent(gym))
    run_to_end(agent)
    dones = agent.training_state.learner.replay.get_steps(torch.arange(61)).dones
    assert dones.nonzero().flatten().tolist() == [41]


def test_acting_and_open_loop_prediction_do_not_affect_training():
    watched, alone = make_agent(), make_agent()
    stacks = np.random.default_rng(0).integers(256, size=(2, 4, 32, 32, 3), dtype=np.uint8)
    while not watched.advance().finished:
        probabilities, values = watched.act(stacks)
        predictor = watched.create_frame_predictor(stacks[0])
        frames = [predictor.predict_frame(1)]
    frames += [predictor.predict_frame(t % 6) for t in range(12)]  # well past its memory
    run_to_end(alone)
    assert are_weights_equal(watched.model.copy_weights(), alone.model.copy_weights())
    assert probabilities.sum(1) == pytest.approx([1, 1]) and values.shape == (2,)
    assert {(frame.shape, frame.dtype.name) for frame in frames} == {((32, 32, 3), "uint8")}
    assert len({frame.tobytes() for frame in frames}) > 1


def test_seeds_differ():
    assert not are_weights_equal(
        make_agent().model.copy_weights(), make_agent({"seed": 1}).model.copy_weights()
    )


def test_a_checkpoint_opens_in_another_precision():
    half = advance_until(make_agent({"agent.precision": "bfloat16"}), "training")
    weights = half.model.copy_weights()
    assert {weight.dtype for weight in weights.values()} == {torch.float32}
    full = resume_into(half, make_agent())
    assert are_weights_equal(full.model.copy_weights(), weights) and run_to_end(full)[-1].step == 60


def test_a_loss_that_is_not_finite_reaches_neither_weights_nor_checkpoint():
    agent = advance_until(
        make_agent({"agent.updates_per_step": 1, "agent.replay.batch": 64}), "training"
    )
    before = agent.save()
    learner = agent.training_state.learner
    learner.replay.complete_row(0, float("nan"), False)
    with pytest.raises(RidgelineError, match=r"not finite.*lower agent\.lr"):
        agent.advance()
    # A GPU reads the flag only now and then, so updates go on: they must change nothing either.
    learner.update(torch.tensor([1, 2]), torch.tensor([1]))
    assert are_weights_equal(agent.model.copy_weights(), before.weights)
    for name, state in agent.model.save_optimizers().items():
        assert are_weights_equal(state, before.training["optimisers"][name])
    with pytest.raises(RidgelineError, match="not finite"):
        agent.save()


def test_the_world_model_and_the_actor_learn():
    """In a world of one state, where action 2 alone is rewarded."""
    agent = make_agent({"agent.lr": 0.01, "agent.imagination.batch": 32, "steps": 100})
    learner, rng = agent.training_state.learner, np.random.default_rng(0)
    frame = np.full((32, 32, 3), 200, np.uint8)
    for age, action in enumerate(rng.integers(6, size=100)):
        learner.replay.set_current_frame(frame, age)
        learner.replay.complete_row(int(action), float(action == 2), False)
    learner.replay.set_current_frame(frame, 100)
    for _ in range(150):
        learner.update(*map(torch.from_numpy, learner.sample_inputs(rng)))
    stack = np.stack([frame] * 4)
    assert agent.act(stack[None]).probabilities[0, 2] > 0.8
    assert np.abs(agent.create_frame_predictor(stack).predict_frame(2) - 200.0).mean() < 15


def test_vectors_are_refused():
    with pytest.raises(InputError, match="TWM needs image observations"):
        make_agent({"env.kind": "gym", "env.id": "CartPole-v1"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent.prefill": 3}, "Set agent.prefill to 16 or more"),
        ({"agent.replay.capacity": 100}, "must hold the prefill"),
        ({"agent.observation.size": 48}, "frames of 64 pixels"),
        ({"agent.observation.patches": [8]}, "one number for each layer"),
        ({"agent.observation.patches": [3, 2, 2, 2]}, "do not divide"),
        ({"agent.dynamics.heads": 7}, "multiple of agent.dynamics.heads"),
        ({"agent.noise.enabled": True}, "needs demonstrations"),
        ({"agent.cloning.only": True}, "needs a clone"),
    ],
)
def test_settings_that_cannot_work_are_explained(changes, message):
    with pytest.raises(InputError, match=message):
        make_settings("twm", changes)


@pytest.mark.parametrize(
    ("presets", "prefill", "step", "later", "notice"),
    [
        ("twm path", [1, 3] * 5, 50_000, [1, 2] * 5, "1.5 over the last 10 episodes, against 2."),
        ("twm path", [1, 3] * 5, 50_000, [4, 5] * 5, ""),
        ("twm path", [1, 3] * 5, 6_000, [1, 2] * 5, ""),  # too early to say
        ("twm path", [1, 3] * 5, 50_000, [1, 2], ""),  # too few episodes
        ("twm path", [1, 3] * 5, 50_000, [0] * 30 + [5] * 30, ""),  # it has since improved
        ("twm", [900], 50_000, [250] * 10, "250 over the last 10 episodes, against 307.3."),
        ("twm-bc", [2000] * 10, 50_000, [1000] * 10, ""),  # that prefill was not random
    ],
)
def test_it_says_when_it_is_not_beating_random_play(presets, prefill, step, later, notice):
    settings = make_settings(presets)
    baseline = RandomBaseline(settings, settings.agent)
    baseline.add_episodes(100, [{"score": score} for score in prefill])
    baseline.add_episodes(step, [{"score": score} for score in later])
    assert baseline.notice == (notice and f"Not beating random play: {notice}")


def test_the_notice_reaches_the_reports():
    """An actor that only ever walks off the lane's edge does worse than random play."""
    agent = make_agent(
        {"steps": 1200, "agent.prefill": 800, "agent.pretrain": 0, "agent.updates_per_step": 0}
    )
    weights = agent.model.copy_weights()
    weights["actor.rest.0.bias"][-1] = 100  # forward and right
    agent.load_weights(weights)
    reports = run_to_end(agent)
    assert not reports[800].notice and reports[-1].notice.startswith("Not beating random play")
