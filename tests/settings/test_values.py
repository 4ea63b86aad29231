"""Values and keys as users type them, through every input that accepts a setting."""

import re
from pathlib import Path
from typing import Any

import pytest
from benchmarks.synthetic_runs import make_run
from hypothesis import given
from hypothesis import strategies as st

from ridgeline import api
from ridgeline.agents.registry import AGENTS
from ridgeline.common.numbers import parse_number
from ridgeline.errors import InputError
from ridgeline.settings.fields import SettingField, find_kinds_with_key, get_fields
from ridgeline.settings.keys import parse_value, to_flat_settings
from ridgeline.settings.launch_config import LaunchConfig
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.suggestions import STANDARD_NAMES
from ridgeline.settings.sweeps import expand_runs, parse_overrides
from ridgeline_console.tui.pages.launch import LaunchForm


def expand_overrides(overrides, preset="a3c"):
    specs = expand_runs(PresetRegistry(), [preset], overrides)
    return [to_flat_settings(spec.settings) for spec in specs]


def parse_set_option(key, text):
    return expand_overrides(parse_overrides([f"{key}={text}"]))


def parse_api_string(key, text):
    return expand_overrides({key: text})


def parse_preset_file(key, text):
    Path("experiments.toml").write_bytes(f"[x]\r\n{key} = {text}  # comment\r\n".encode())
    return expand_overrides({}, "x")


def parse_form_input(key, text):
    form = LaunchForm(PresetRegistry(), ("a3c",))
    config = form.parse_override(key.removeprefix("sweep."), text, key.startswith("sweep."))
    return [to_flat_settings(spec.settings) for spec in config.run_specs]


parametrize_inputs = pytest.mark.parametrize(
    "parse", [parse_set_option, parse_api_string, parse_preset_file, parse_form_input]
)

VALID_VALUES = [
    ("agent.discount", ".9", [0.9]),
    ("agent.lr", "1.e-4", [1e-4]),
    ("env.pitch", "-15.", [-15]),
    ("env.pitch", "−15", [-15]),
    ("steps", "2M", [2_000_000]),
    ("steps", "1.1k", [1100]),
    ("steps", "100,000", [100_000]),
    ("steps", "12,500", [12_500]),
    ("steps", "1\u00a0500\u00a0000", [1_500_000]),
    ("steps", "1.000.000", [1_000_000]),
    ("steps", "２０００", [2000]),
    ("checkpoint.seconds", "100.000", [100]),
    ("env.gaze", "True", [True]),
    ("env.speeds", "[.5, 1.]", [[0.5, 1]]),
    ("queue.gpus", "0,1", [[0, 1]]),
    ("slurm.partition", "2M", ["2M"]),
    ("sweep.env.gaze", "[True, False]", [True, False]),
    ("sweep.agent.discount", "(.9, .99)", [0.9, 0.99]),
    ("sweep.steps", "[1.5k,2M]", [1500, 2_000_000]),
    ("sweep.steps", "[50,000, 100,000]", [50_000, 100_000]),
    ("sweep.env.speeds", "[[.5, 1], [1.]]", [[0.5, 1], [1]]),
]
AMBIGUOUS_VALUES = [
    ("steps", "100.000", "thousands separator.* 100000 or 100"),
    ("steps", "27.500", "thousands separator, write 27500"),
    ("steps", "1.2345k", "an integer"),
    ("sweep.steps", "[100.000, 200.000]", "100000 or 100"),
    ("sweep.steps", "[50,000,100,000]", "thousands separators"),
    ("env.pitch", "0,-30", re.escape("sweep.env.pitch=[0,-30]")),
    ("eval.episodes", "100,200", r"100200.*sweep\.eval\.episodes=\[100,200]"),
    ("agent.lr", "0,001", r"write 0\.001"),
    ("checkpoint.seconds", "3,600", r"3600 or 3\.6"),
    ("checkpoint.seconds", "5m", "Use a number"),
    ("queue.spare_disk_gb", "500M", "gigabytes"),
]


@parametrize_inputs
def test_unambiguous_spellings_are_parsed(parse):
    for key, text, expected in VALID_VALUES:
        assert [run[key.removeprefix("sweep.")] for run in parse(key, text)] == expected, text


@parametrize_inputs
def test_ambiguous_spellings_name_the_cause_and_the_fix(parse):
    for key, text, message in AMBIGUOUS_VALUES:
        with pytest.raises(InputError, match=message):
            parse(key, text)


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [("sweep.env.pitch", "0,-30", r"brackets: \[0,-30]"), ("seeds", "1,000", "0-4 or 1,3,5")],
)
def test_malformed_sweep_is_rejected(key, text, message):
    with pytest.raises(InputError, match=message):
        parse_set_option(key, text)


def test_untyped_setting_gets_python_literals_and_keeps_other_text():
    field = SettingField("env.kwargs.x", Any, None, "")
    texts = ["False", ".5", "100.000", "[100.000, True]", "2M"]
    values = [field.validate_value(parse_value(text)) for text in texts]
    assert values == [False, 0.5, 100.0, [100.0, True], "2M"]


def test_multiline_string_in_a_preset_file_is_not_rewritten():
    Path("experiments.toml").write_text('[x]\nabout = """\nsteps = 2M\n"""\nsteps = 2M')
    assert PresetRegistry().get_preset("x").description == "steps = 2M\n"
    assert LaunchConfig(PresetRegistry(), ("x",)).values["steps"] == [2_000_000]


@given(st.integers(0, 10**15), st.sampled_from([",", "_", " ", "'"]))
def test_grouped_integer_round_trips(value, separator):
    assert parse_number(f"{value:,}".replace(",", separator), integer=True) == value


@pytest.mark.parametrize(
    ("preset", "key", "expected"),
    [
        ("a3c", "gamma", "agent.discount"),
        ("a3c", "agent.learning-rate", "agent.lr"),
        ("a3c", "n_envs", "agent.envs"),
        ("a3c", "total_timesteps", "steps"),
        ("a3c", "ent_coef", "agent.entropy"),
        ("a3c", "n_steps", "agent.rollout"),
        ("dqn", "n_steps", "agent.n_step"),
        ("dqn", "exploration_final_eps", "agent.epsilon"),
        ("twm", "ent_coef", "agent.actor.entropy_weight"),
        ("twm", "batch_size", "agent.replay.batch"),
        ("twm", "imag_length", "agent.imagination.horizon"),
        ("a3c", "agent_lr", "agent.lr"),
        ("a3c", "evl.every", "eval.every"),
        ("a3c", "env.block_width", None),
        ("a3c", "clip_range", None),
        ("dqn", "ent_coef", None),
        ("twm", "exploration_final_eps", None),
    ],
)
def test_unknown_key_suggests_only_an_equivalent_or_similar_key(preset, key, expected):
    with pytest.raises(InputError, match=f"no setting '{key}'") as error:
        expand_overrides({key: 1}, preset)
    assert re.findall("Did you mean '(.*?)'", str(error.value)) == ([expected] if expected else [])


def test_standard_names_refer_to_existing_keys():
    assert all(key in get_fields({}) or find_kinds_with_key(key) for key in STANDARD_NAMES)
    for kind, entry in AGENTS.items():
        assert entry.settings_type.standard_names.keys() <= get_fields({"agent.kind": kind}).keys()


def test_selectors_parse_values_by_the_stored_type(root):
    make_run(root, "a", {"steps": 2_000_000, "agent.lr": 4.003444477940388e-05})
    make_run(root, "b", {"steps": 100, "agent.lr": 0.5, "env.gaze": True})
    expected_ids = {"steps=2M": "a", "steps=2,000,000": "a", "lr=4.003e-05": "a"}
    expected_ids |= {"lr=.5": "b", "gaze=yes": "b"}
    assert {text: run.id for text in expected_ids for run in api.find(text)} == expected_ids
    for text, message in {
        "steps=100.000": "100000 or 100",
        "pitch=0,-30": "env.pitch=0 env.pitch=-30",
        "lr=4e-05": "No run matches",
        "gamma=0.9": "Did you mean 'agent.discount'",
    }.items():
        with pytest.raises(InputError, match=message):
            api.find(text)


def test_form_search_finds_a_setting_by_its_standard_name():
    assert LaunchForm(PresetRegistry(), ("twm",)).find_setting("batch_size") == "agent.replay.batch"
