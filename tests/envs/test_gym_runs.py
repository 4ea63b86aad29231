"""Launching, training, evaluating and resuming on users' Gymnasium environments."""

import contextlib
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from envs.gym_cases import Constant, Signal
from ridgeline import api
from ridgeline.agents.base import Context
from ridgeline.agents.common.normalizer import WEIGHTS_KEY
from ridgeline.agents.factory import load_agent_weights, make_agent, save_agent
from ridgeline.common.user_code import trust_module
from ridgeline.envs.gym import GymEnvs
from ridgeline.envs.gym_check import check_env
from ridgeline.errors import InputError, RidgelineError
from ridgeline.inference.evaluation import EpisodeCollector, play_episodes
from ridgeline.inference.teachers import load_teacher_file
from ridgeline.results.labels import make_run_labels
from ridgeline.results.redaction import redact_values
from ridgeline.runs.run import list_runs, read_run
from ridgeline.scheduler.resource_estimates import estimate_working_memory_bytes
from ridgeline.scheduler.validation import validate_runs
from ridgeline.settings.environments import GymSettings
from ridgeline.settings.keys import to_flat_settings
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs, parse_overrides
from scheduler.conftest import clean_up_processes  # noqa: F401

CASES_MODULE = "envs.gym_cases"
FIRST_ENV = np.array([0])
SMALL_AGENTS = {
    "a3c": ["agent.workers=1", "agent.envs=4", "agent.lr=0.003"],
    "dqn": [
        "agent.envs=4", "agent.width=32", "agent.prefill=100", "agent.batch=64", "agent.n_step=1",
        "agent.update_every=4", "agent.target_every=10", "agent.lr=0.003", "agent.discount=0",
    ],
}  # fmt: skip


@pytest.fixture(autouse=True)
def trust_cases(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    trust_module(CASES_MODULE)


def expand_settings(preset, *assignments):
    defaults = ["env.kind=gym", "env.id=Signal-v0", *SMALL_AGENTS.get(preset, [])]
    changes = parse_overrides([*defaults, *assignments])
    return [spec.settings for spec in expand_runs(PresetRegistry(), [preset], changes)]


def create_agent(preset, *assignments):
    (settings,) = expand_settings(preset, *assignments)
    return contextlib.closing(make_agent(settings, Context()))


def train_agent(agent):
    while not agent.advance().finished:
        continue


def evaluate_agent(agent, episode_count=30, max_steps=0):
    collector = EpisodeCollector()
    for step in play_episodes(agent, agent.settings, episode_count, max_steps=max_steps):
        collector.add_step(step)
    return collector


def check_instance(env):
    gymnasium.register("Instance-v0", lambda: env)
    try:
        return check_env(GymSettings(id="Instance-v0"))
    finally:
        del gymnasium.registry["Instance-v0"]


def play_episode(seed=0, **settings):
    """The outcome of the last step, with action 1 throughout."""
    with contextlib.closing(
        GymEnvs(GymSettings(**{"id": "Signal-v0"} | settings), 1, seed)
    ) as envs:
        envs.reset(FIRST_ENV)
        while not (outcome := envs.step(np.array([1]), FIRST_ENV)).ended[0]:
            continue
    return outcome


@pytest.mark.parametrize(
    ("preset", "wrappers"),
    [("a3c", "[]"), ("dqn", "[]"), ("a3c", f'["{CASES_MODULE}:AddBlankImage"]')],
)
def test_an_offset_feature_is_learned_with_statistics_that_evaluation_freezes(preset, wrappers):
    changes = ["env.kwargs.offset=5000", "env.kwargs.length=1", f"env.wrappers={wrappers}"]
    with create_agent(preset, "steps=1500", *changes) as agent:
        train_agent(agent)
        weights = save_agent(agent).weights
    with create_agent(preset, *changes) as restored:
        load_agent_weights(restored, weights)
        assert evaluate_agent(restored).compute_means()["success_rate"] > 0.85
        assert torch.equal(restored.sight.normalizer.save()[WEIGHTS_KEY], weights[WEIGHTS_KEY])


def test_weights_without_statistics_keep_raw_observations():
    with create_agent("a3c", "env.normalize=false", "steps=40") as agent:
        train_agent(agent)
        weights = save_agent(agent).weights
    with create_agent("a3c", "env.kwargs.offset=50", "steps=40") as agent:
        load_agent_weights(agent, weights)
        train_agent(agent)
        assert next(play_episodes(agent, agent.settings, 1)).senses.stacks.min() >= 50


def test_a_stored_run_keeps_its_observation_handling():
    run = read_run(Path(__file__).parents[1] / "runs" / "format-1" / "a3c-paused")
    settings = run.parse_settings()
    assert settings.env == GymSettings(time_limit=27_000, observation="legacy", normalize=False)
    assert settings.eval.max_steps == 0


def test_dqn_learns_large_rewards_and_reports_values_in_their_unit():
    scaling = 'env.wrappers=["gymnasium.wrappers:ClipReward(3000, 9000)"]'
    trust_module("gymnasium.wrappers")
    with create_agent("dqn", "steps=1200", "agent.gap=0", scaling) as agent:
        train_agent(agent)
        step = next(play_episodes(agent, agent.settings, 1))
    assert step.decision.values[0] == pytest.approx(3000, rel=0.1)


def test_dqn_estimates_memory_from_the_observation():
    runs = expand_settings("dqn", "env.id=FrozenLake8x8-v1", "steps=1000")
    validate_runs(runs)
    with contextlib.closing(make_agent(runs[0], Context())) as agent:
        train_agent(agent)
        rows = agent.save().replay.read(0, 1000)
    assert estimate_working_memory_bytes(runs[0]) == sum(array.nbytes for array in rows.values())


@pytest.mark.parametrize("preset", SMALL_AGENTS)
def test_evaluation_opens_no_more_instances_than_training(preset, monkeypatch):
    monkeypatch.setattr(Signal, "open_count", 0)
    monkeypatch.setattr(Signal, "max_open_count", 0)
    with create_agent(preset, "agent.envs=2", "steps=60") as agent:
        episodes = []
        while not (progress := agent.advance()).finished:
            episodes += progress.episodes
            if progress.step == 10:
                assert len(evaluate_agent(agent, 5).episodes) == 5
    assert (Signal.max_open_count, Signal.open_count) == (2, 0)
    assert {episode["length"] for episode in episodes} == {4}


@pytest.mark.parametrize(
    ("time_limit", "max_steps", "expected"), [(50, 120, 2), (50, 10, 1), (5, 100, 20)]
)
def test_evaluation_stops_at_its_step_limit(time_limit, max_steps, expected):
    with create_agent("a3c", "env.kwargs.length=0", f"env.time_limit={time_limit}") as agent:
        steps = list(play_episodes(agent, agent.settings, 1000, max_steps=max_steps))
    assert sum(len(step.outcome.episodes) for step in steps) == expected
    assert 0 < steps[0].work.done < steps[1].work.done <= steps[1].work.total


def test_global_generators_are_seeded_and_evaluation_restores_them():
    kwargs = {"fault": "global", "length": 3000}
    state = np.random.get_state()[1].copy()
    scores = [play_episode(seed, kwargs=kwargs).episodes[0]["score"] for seed in (0, 0, 1)]
    assert scores[0] == scores[1] != scores[2]
    assert np.array_equal(np.random.get_state()[1], state)


def test_a_reward_may_be_an_array_but_not_nan():
    episode = play_episode(kwargs={"fault": "array", "length": 50}).episodes[0]
    assert episode["score"] == play_episode(kwargs={"length": 50}).episodes[0]["score"] / 2
    with pytest.raises(RidgelineError, match="a reward of nan at step 1"):
        play_episode(kwargs={"fault": "nan"})


def test_numbers_of_the_final_info_become_columns():
    info = {"distance": 2.5, "score": 7, "outcome": True, "label": "left", "path": [1, 2]}
    episode = play_episode(kwargs={"final_info": info}).episodes[0]
    del episode["score"], episode["is_success"]
    assert episode == {"length": 4, "distance": 2.5, "info_score": 7, "info_outcome": 1}


def test_the_environments_own_time_limit_replaces_the_default(monkeypatch):
    monkeypatch.setattr("ridgeline.envs.gym.DEFAULT_TIME_LIMIT", 20)
    assert play_episode(kwargs={"length": 0}).episodes[0]["length"] == 20
    kwargs = {"length": 0, "max_episode_steps": 30}
    assert play_episode(kwargs=kwargs).episodes[0]["length"] == 30
    assert play_episode(kwargs=kwargs, time_limit=9).episodes[0]["length"] == 9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kwargs": {"fault": "reset"}}, r"reset\(\) must return \(observation, info\)"),
        ({"kwargs": {"fault": "step", "max_episode_steps": 9}}, r"step\(\) must return"),
        ({"id": "CartPole-v1", "kwargs": {"size": 3}}, "unexpected keyword argument 'size'"),
        ({"wrappers": (f"{CASES_MODULE}:AddBlankImag",)}, "Did you mean 'AddBlankImage'"),
        ({"wrappers": (f"{CASES_MODULE}:Signal",)}, "no gymnasium.Wrapper class 'Signal'"),
        ({"wrappers": (f"{CASES_MODULE}:AddBlankImage(1, 2)",)}, "TypeError.*Fix env.wrappers"),
        ({"wrappers": ("colorsys:Wrapper",)}, "ridgeline trust colorsys"),
    ],
)
def test_the_launch_check_names_the_cause(settings, message):
    with pytest.raises(InputError, match=message):
        check_env(GymSettings(**{"id": "Signal-v0"} | settings))


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Box(0, 255, (4,), np.uint8), np.zeros(4), "dtype float64.*declares uint8"),
        (spaces.Box(0, 1, (4,)), np.zeros(5, np.float32), r"shape \(5,\).*declares \(4,\)"),
        (spaces.Box(0, 1, (3, 40, 40)), np.zeros((40, 40, 3), np.float32), "has shape"),
        (spaces.Box(0, 1, (40, 40)), np.full((40, 40), 200, np.uint8), "uint8 values from 200"),
    ],
)
def test_the_launch_check_refuses_an_observation_that_would_be_misread(space, observation, message):
    with pytest.raises(InputError, match=message):
        check_instance(Constant(space, observation))


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Box(0, 1, (4,)), np.full(4, 1.5), "not within the observation space"),
        (spaces.Box(0, 255, (40, 40), np.uint8), np.eye(40, dtype=np.uint8), "no contrast"),
    ],
)
def test_the_launch_check_warns_about_wrong_bounds(space, observation, message):
    assert message in check_instance(Constant(space, observation)).warnings[0]


def test_the_launch_check_refuses_a_reset_without_a_seed():
    env = Constant(spaces.Discrete(2), 0)
    env.reset = lambda **arguments: (0, {})
    assert check_instance(env).feature_count == 2

    def reset():
        return 0, {}

    env.reset = reset
    with pytest.raises(InputError, match="must accept the arguments seed and options"):
        check_instance(env)


def test_kwargs_keep_their_case_and_read_python_literals():
    assignments = ["env.kwargs.N=(3, 4)", "env.kwargs.flag=False", "env.kwargs.kind='7'"]
    first, second = expand_settings("a3c", *assignments, "sweep.env.kwargs.map.Size=[4, 8]")
    assert first.env.kwargs == {"N": [3, 4], "flag": False, "kind": "7", "map": {"Size": 4}}
    assert to_flat_settings(second)["env.kwargs.map.Size"] == 8
    assert redact_values({"env.kwargs.api_key": "abc"})["env.kwargs.api_key"].startswith("redacted")


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["env.kwargs=4"], "is a table"),
        (["env.kwargs.a=1", "env.kwargs.a.b=2"], "is a table"),
        (["env.kwargs.a=nan"], "Use a finite number"),
        (["env.wrappers=Flatten"], "Write module:Class"),
        ([f"env.wrappers={CASES_MODULE}:AddBlankImage(open('x'))"], "Python literals"),
        (["env.wrappers=colorsys:Wrapper"], "ridgeline trust colorsys"),
    ],
)
def test_invalid_kwargs_and_wrappers_are_refused(assignments, message):
    with pytest.raises(InputError, match=message):
        expand_settings("a3c", *assignments)


def test_a_sweep_over_kwargs_from_launch_to_teacher(ridgeline, root):
    shutil.copy(Path(__file__).with_name("gym_cases.py"), "cases.py")
    Path("wrap.py").write_text("from gymnasium import Wrapper\nclass Identity(Wrapper): pass\n")
    assignments = [
        *SMALL_AGENTS["a3c"], "env.kind=gym", "env.id=cases:Signal-v0", "steps=1500",
        "env.wrappers=wrap:Identity", "env.kwargs.offset=1000.25", "eval.max_steps=100",
        "sweep.env.kwargs.length=[1, 2]",
    ]  # fmt: skip
    arguments = ["run", "a3c", *(f"--set={text}" for text in assignments)]
    reading = "float32 (1,) as 1 normalized feature"
    assert reading in ridgeline(*arguments, "--dry-run").stderr
    ridgeline(*arguments)
    runs = list_runs(root)
    assert sorted(make_run_labels(runs).values()) == ["kwargs.length=1", "kwargs.length=2"]
    run = runs[0]
    assert set(run.metadata.user_snapshot.import_roots) == {"cases.py", "wrap.py"}
    assert run.result.success_rate > 0.85 and run.result.episodes <= 100
    assert api.metrics(run)["success_rate"][-1] > 0.5
    assert "success rate" in ridgeline("compare").stdout.lower()
    shown = " ".join(ridgeline("show", run.id).stdout.split())
    assert reading in shown and "within eval.max_steps" in shown
    ridgeline("data", "teacher", run.id, "--out", "teacher.safetensors", "--episodes", 30)
    teacher = load_teacher_file(Path("teacher.safetensors"))
    assert teacher.score > 0.85 * teacher.settings.env.kwargs["length"]
