"""Settings declared by a user's agent, which launches treat like built-in settings."""

from pathlib import Path

import pytest

from ridgeline.agents.base import Context
from ridgeline.agents.factory import make_agent
from ridgeline.errors import InputError
from ridgeline.runs.run import read_run
from ridgeline.scheduler.submission import create_runs, preview_launch
from ridgeline.settings.keys import to_nested_settings
from ridgeline.settings.launch_config import LaunchConfig
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs, parse_overrides

pytestmark = pytest.mark.usefixtures("in_process_rpc")

MODULE = """
from __future__ import annotations
from typing import Annotated, Literal
from ridgeline.extending import Agent, Meta, Table

class Net(Table, frozen=True):
    sizes: list[Annotated[int, Meta(ge=1)]] = []
    depth: int = 2

class Options(Table, frozen=True):
    lr: Annotated[float, Meta(gt=0, le=1, description="The rate.")] = 1
    optimiser: Literal["Adam", "SGD"] = "Adam"
    stack: Annotated[int, Meta(extra={"atari": 4})] = 1
    net: Net = Net(depth=3)
    EXTRA

    def __post_init__(self):
        if self.stack > self.net.depth + 5:
            raise ValueError("Lower agent.stack.")

class Mine(Agent):
    options: Options
    advance = act = save = load = load_weights = print

class Half(Agent):
    advance = save = load = load_weights = print
"""


def expand_user_runs(*overrides, presets=("a3c",), extra="", module=MODULE):
    Path("lab").mkdir(exist_ok=True)
    Path("lab/agents.py").write_text(module.replace("EXTRA", extra))
    changes = parse_overrides(["agent.kind=lab.agents:Mine", *overrides])
    return expand_runs(PresetRegistry(), presets, changes, trust_modules=True)


def test_values_are_coerced_stored_with_defaults_and_passed_to_the_agent(root):
    (spec,) = expand_user_runs("agent.optimiser=sgd", "agent.net.sizes=8", presets=("a3c", "atari"))
    run = read_run(create_runs(root, [spec])[0].path)
    assert run.settings["agent"] == {
        "kind": "lab.agents:Mine", "lr": 1.0, "optimiser": "SGD", "stack": 4,
        "net": {"sizes": [8], "depth": 3},
    }  # fmt: skip
    options = make_agent(run.parse_settings(), Context()).options
    assert (type(options).__name__, options.net.sizes, options.stack) == ("Options", [8], 4)


def test_user_settings_can_be_swept_and_match_existing_runs(root):
    first, second = expand_user_runs("sweep.agent.lr=[0.1, 0.2]")
    assert [to_nested_settings(spec.settings)["agent"]["lr"] for spec in (first, second)] == [
        0.1,
        0.2,
    ]
    create_runs(root, [second])
    assert [decision.action for decision in preview_launch(root, [first, second]).decisions] == [
        "start",
        "continue",
    ]


def test_user_agent_can_be_swept_against_a_built_in_agent():
    runs = expand_user_runs('sweep.agent.kind=["dqn", "lab.agents:Mine"]', "agent.lr=0.5")
    agents = [to_nested_settings(spec.settings)["agent"] for spec in runs]
    assert [(a["kind"], a["lr"]) for a in agents] == [("dqn", 0.5), ("lab.agents:Mine", 0.5)]


def test_launch_form_fields_have_help_and_choices():
    expand_user_runs()
    fields = LaunchConfig(PresetRegistry(), ("a3c",), {"agent.kind": "lab.agents:Mine"}).fields
    assert fields["agent.lr"].help == "The rate."
    assert fields["agent.optimiser"].choices == ("Adam", "SGD")
    assert "lab.agents:Mine" in fields["agent.kind"].choices


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("agent.optimizer=SGD", "--set: lab.agents:Mine has no setting .* 'agent.optimiser'"),
        ("agent.entropy=0", "has no setting 'agent.entropy'"),
        ("agent.lr=2", "agent.lr cannot be 2. Use a number, above 0, at most 1"),
        ("agent.net.sizes=[0]", "each item an integer, at least 1"),
        ("agent.net=1", "is a table"),
        ("agent.stack=9", "Lower agent.stack"),
        ("agent.kind=lab.agents:mine", "has no agent 'mine'. Did you mean 'Mine'"),
        ("agent.kind=lab.agents:Half", "Implement act"),
        ("agent.kind=lab.agent:Mine", "No module named 'lab.agent'"),
        ("agent.kind=labs:Mine", "There is no module labs"),
        ("agent.kind=lab/agents.py:Mine", "agents.mine for agents/mine.py"),
        ("agent.kind=__main__:Mine", "Move the code to a module"),
        ("agent.kind=lab.agents.Mine", "or package.module:Class"),
    ],
)
def test_invalid_override_raises_a_descriptive_error(root, change, message):
    with pytest.raises(InputError, match=message):
        preview_launch(root, expand_user_runs(change))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("limit: int | None = None", "agent.limit has an unsupported type"),
        ("shape: tuple[int, int] = (1, 2)", "agent.shape has an unsupported type"),
        ("act: type = int", "agent.act has an unsupported type"),
        ("Gamma: float = 0.9", "rename agent.Gamma"),
        ("n: Annotated[int, Meta(ge=1)] = 0", "the default of agent.n cannot be 0"),
        ("1 / 0", r"ZeroDivisionError: .*agents.py, line 15"),
        ("raise SystemExit(2)", "Cannot import lab.agents: SystemExit"),
        ("def (", "SyntaxError: .*line 15"),
    ],
)
def test_invalid_module_raises_a_descriptive_error(extra, message):
    with pytest.raises(InputError, match=message):
        expand_user_runs(extra=extra)


def test_agent_options_are_optional():
    (spec,) = expand_user_runs(module=MODULE.replace("options: Options", ""))
    assert to_nested_settings(spec.settings)["agent"] == {"kind": "lab.agents:Mine"}


@pytest.mark.parametrize(
    ("name", "message"),
    [("CartPol-v1", "Did you mean 'CartPole-v1'"), ("mazes:Maze-v0", "There is no module mazes")],
)
def test_unknown_environment_creates_no_run(ridgeline, root, name, message):
    overrides = ["--set", "env.kind=gym", "--set", f"env.id={name}"]
    assert message in ridgeline("run", "a3c", *overrides, status=2).stderr
    assert not root.exists()
