import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ridgeline.errors import InputError
from ridgeline.settings.keys import format_value, parse_value
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs, parse_overrides, parse_seeds

REPOSITORY = Path(__file__).parents[2]


def expand_settings(*names, text=None, overrides=()):
    if text is not None:
        Path("experiments.toml").write_bytes(text.encode() if isinstance(text, str) else text)
    return [
        run.settings for run in expand_runs(PresetRegistry(), names, parse_overrides(overrides))
    ]


def test_a_preset_extends_sweeps_and_seeds():
    runs = expand_settings(
        "mine",
        text="""
        [mine]
        extends = ["a3c"]
        steps = 500_000
        seeds = [0, 1]
        env.course = "8,L4,R6,R3"
        sweep."env.pitch" = [0, -30]
        """,
    )
    assert [(run.env.pitch, run.seed) for run in runs] == [(0, 0), (0, 1), (-30, 0), (-30, 1)]
    assert {(run.steps, run.env.course, run.eval.episodes) for run in runs} == {
        (500_000, "8,L4,R6,R3", 1000)
    }


def test_presets_stack_left_to_right():
    text = "[a]\nsteps = 1\nagent.lr = 0.1\n[b]\nsteps = 2"
    assert [(run.steps, run.agent.lr) for run in expand_settings("a", "b", text=text)] == [(2, 0.1)]
    assert expand_settings("b", "a")[0].steps == 1


def test_set_overrides_a_sweep():
    assert [run.env.pitch for run in expand_settings("demo", overrides=["env.pitch=-10"])] == [-10]


def test_changing_a_kind_resets_its_table():
    (run,) = expand_settings("viewing-direction", "atari")
    assert (run.env.game, run.steps) == ("MsPacman", 2_000_000)
    assert len(expand_settings("viewing-direction", "path")) == 3


def test_later_presets_stack_on_each_swept_preset():
    text = """
    [fast]\nagent.lr = 0.1\n[slow]\nagent.lr = 0.001
    [both]\nsweep.preset = ["fast", "slow"]\nsteps = 7\n[short]\neval.episodes = 3
    """
    Path("experiments.toml").write_text(text)
    runs = expand_runs(PresetRegistry(), ["both", "short"])
    assert [(run.variant, run.settings.agent.lr) for run in runs] == [
        ("fast", 0.1),
        ("slow", 0.001),
    ]
    assert {(run.settings.steps, run.settings.eval.episodes) for run in runs} == {(7, 3)}


def test_defaults_depend_on_the_env_kind():
    assert expand_settings("a3c")[0].agent.discount == 0.95
    assert expand_settings("a3c", "atari")[0].agent.discount == 0.99
    assert expand_settings("a3c", overrides=["agent.discount=0.99"])[0].agent.discount == 0.99


def test_conditional_value_applies_to_one_env_kind():
    text = "[x]\nagent.lr = 0.1\non.atari.agent.lr = 0.2"
    stacks = [["x"], ["x", "atari"], ["atari", "x"], ["atari", "x", "path"]]
    assert [expand_settings(*names, text=text)[0].agent.lr for names in stacks] == [
        0.1,
        0.2,
        0.2,
        0.1,
    ]
    assert expand_settings("x", "atari", overrides=["agent.lr=0.3"])[0].agent.lr == 0.3
    assert expand_settings("x", "dqn")[0].agent.lr == expand_settings("dqn")[0].agent.lr


def test_file_with_bom_crlf_and_mixed_case_is_parsed():
    text = b'\xef\xbb\xbf[Mine]\r\nExtends = "A3C"\r\nSteps = 2e6\r\nEnv.Backend = "Simulator"\r\n'
    (run,) = expand_settings("mine", text=text)
    assert (run.steps, run.env.backend) == (2_000_000, "simulator")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[x]\nenv.pich = 1", ["[x]", "'env.pich'", "'env.pitch'"]),
        ("[x]\npitch = 1", ["[x]", "'env.pitch'"]),
        ('[x]\nsteps = "many"', ["[x]", "steps", "an integer"]),
        ('[x]\nagent.lr = "fast"', ["agent.lr", "a number"]),
        ("[x]\nsteps = 2M\nsteps = 3\n", ["line 3", "overwrite"]),
        ("[x]\nenv.game = Alien", ["line 2", "double quotes: env.game = Alien"]),
        ("[x]\nsteps =\u00a0'a'", ["line 2", "no-break space"]),
        ("[x]\nabout = “a”", ["line 2", "quotation mark"]),
        ("```toml\n[x]\n```", ["line 1", "code fence"]),
        ("[x]\nsteps = 1.5", ["steps", "an integer"]),
        ("[x]\nenv.pitch = 100", ["env.pitch", "-90 to 90"]),
        ("[x]\nagent.lr = nan", ["agent.lr"]),
        ('[x]\nagent.kind = "a2c"', ["agent.kind", "a3c"]),
        ('[x]\nenv.game = "Alien"', ["env.game", "env.kind", "atari"]),
        ('[x]\nenv.course = "3,R1,R1,R3"', ["[x]", "R"]),
        ('[x]\nextends = ["y"]\n[y]\nextends = ["x"]', ["cycle", "x -> y -> x"]),
        ('[x]\nextends = ["a3x"]', ["[x]", "'a3c'"]),
        ("[x]\nsweep.steps = 3", ["sweep.steps", "list"]),
        ('[x]\nsweep."env.pich" = [1]', ["'env.pitch'"]),
        ("[x]\nsteps = = 1", ["line 2", "steps = = 1"]),
        ("[x]\non.atri.steps = 1", ["on.atri.steps", "'atari'"]),
        ("steps = 1", ["outside any preset"]),
        ("[x]\nsteps = " + "[" * 5000 + "]" * 5000, ["nests deeper"]),
        ("[x]".encode("utf-16"), ["UTF-8"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_preset_error_names_the_file_and_cause(text, expected):
    with pytest.raises(InputError) as error:
        expand_settings("x", text=text)
    assert [word for word in ["experiments.toml", *expected] if word not in str(error.value)] == []


def test_oversized_sweeps_are_rejected_before_expansion():
    with pytest.raises(InputError, match="limit is 10,000"):
        expand_settings("demo", overrides=["seeds=0-9999"])
    with pytest.raises(InputError, match="limit is 10,000"):
        parse_seeds("0-999999999999")
    exponential_presets = "".join(
        f'[p{i}]\nextends = ["p{i + 1}", "p{i + 1}"]\n' for i in range(40)
    )
    with pytest.raises(InputError, match="times in all"):
        expand_settings("p0", text=exponential_presets + "[p40]")


def test_seed_lists_and_ranges_are_parsed():
    assert parse_seeds("1, 3,10-12") == [1, 3, 10, 11, 12]
    with pytest.raises(InputError, match="0-4"):
        parse_seeds("4-0")


@given(st.integers(-(2**62), 2**62) | st.floats(allow_nan=False) | st.booleans() | st.text())
def test_format_value_round_trips(value):
    assert parse_value(format_value(value)) == value


def test_every_built_in_preset_resolves():
    registry = PresetRegistry()
    for preset in registry.list_presets():
        stacked = preset.description.startswith("Stack on")
        assert expand_runs(registry, ["twm", preset.name] if stacked else [preset.name])


def test_the_reference_page_is_current():
    script = REPOSITORY / "scripts/settings_reference.py"
    page = subprocess.check_output([sys.executable, script], text=True)
    assert page == (REPOSITORY / "docs/settings.md").read_text(), "run `make docs`"


def test_overriding_the_preset_sweep_selects_a_subset_of_a_study():
    study = expand_runs(PresetRegistry(), ["semantic-exploration", "small"])
    subset = expand_runs(
        PresetRegistry(), ["semantic-exploration", "small"], {"sweep.preset": ["bc"]}
    )
    assert subset == [run for run in study if run.variant == "bc"] and len(subset) == 6
    variants = expand_runs(PresetRegistry(), ["a3c"], {"sweep.preset": ["fine", "sparse"]})
    assert [run.variant for run in variants] == ["fine", "sparse"]


def test_missing_preset_error_names_an_empty_file():
    Path("empty.toml").touch()
    with pytest.raises(InputError, match=r"empty\.toml is empty"):
        PresetRegistry(Path("empty.toml")).get_preset("mine")
