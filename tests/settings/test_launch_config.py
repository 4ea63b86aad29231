import json
import shlex
from pathlib import Path

import pytest

from ridgeline.errors import InputError
from ridgeline.runs.run import read_run
from ridgeline.scheduler.submission import create_runs
from ridgeline.settings.keys import flatten_settings, to_nested_settings
from ridgeline.settings.launch_config import (
    LaunchConfig,
    clone_launch_config,
    format_command_line,
    save_preset,
)
from ridgeline.settings.presets import PresetRegistry
from ridgeline_console.tui.pages.launch import LaunchForm


def make_sweep_config():
    config = (
        LaunchConfig(PresetRegistry(), ("demo",))
        .with_value("seed", "1-2")
        .with_value("env.course", "4,L3")
    )
    return config.with_sweep("agent.lr", [1e-05, 0.001]).with_value(
        "slurm.options", ['--comment=it\'s "$x" \\ é']
    )


def get_run_settings(config):
    return [to_nested_settings(run.settings) for run in config.run_specs]


def test_command_line_expands_to_the_same_runs(ridgeline):
    config = make_sweep_config()
    _, *arguments = shlex.split(format_command_line(config, "--dry-run", "--json"))
    assert len(config.run_specs) == 12
    assert [
        run["settings"] for run in json.loads(ridgeline(*arguments).stdout)
    ] == get_run_settings(config)


@pytest.mark.parametrize(
    "original_content",
    [b"", b"# mine\n[a]  # kept\nsteps = 1_0", b"\xef\xbb\xbf# mine\r\n[a]\r\nsteps = 10\r\n"],
)
def test_saved_preset_expands_to_the_same_runs_and_preserves_the_file(original_content):
    path = Path("experiments.toml")
    path.write_bytes(original_content)
    save_preset(make_sweep_config(), "mine")
    saved_content = path.read_bytes()
    assert saved_content.startswith(original_content)
    assert saved_content.count(b"\r\n") in (0, saved_content.count(b"\n"))
    assert get_run_settings(LaunchConfig(PresetRegistry(), ("mine",))) == get_run_settings(
        make_sweep_config()
    )


def test_form_trusts_a_presets_module_only_after_selection():
    Path("untrusted.py").write_text("open('imported', 'w')")
    Path("experiments.toml").write_text('[custom]\nagent.kind = "untrusted:Agent"')
    form = LaunchForm(PresetRegistry())
    assert "ridgeline trust untrusted" in form.error
    assert not Path("imported").exists()
    form.select_preset()
    assert "ridgeline trust" not in form.error
    assert Path("imported").exists()


def test_save_option_writes_a_preset_and_starts_no_run(root, ridgeline):
    _, *arguments = shlex.split(format_command_line(make_sweep_config(), "--save", "mine"))
    ridgeline(*arguments, "--dry-run", status=2)
    ridgeline(*arguments)
    assert get_run_settings(LaunchConfig(PresetRegistry(), ("mine",))) == get_run_settings(
        make_sweep_config()
    )
    assert not root.exists()


@pytest.mark.parametrize("name", ["DEMO", "a", "two words", "x]\n[y", ""])
def test_duplicate_or_invalid_preset_name_is_rejected(name):
    path = Path("experiments.toml")
    path.write_text("[a]\n")
    with pytest.raises(InputError, match=r"name|Name"):
        save_preset(make_sweep_config(), name)
    assert path.read_text() == "[a]\n"


def test_changing_a_kind_drops_the_overrides_of_the_previous_kind():
    config = (
        LaunchConfig(PresetRegistry(), ("a3c",)).with_value("env.pitch", -10).with_value("steps", 5)
    )
    config = config.with_value("env.kind", "atari").with_value("env.game", "Alien")
    assert config.values["env.game"] == ["Alien"]
    assert config.without_override("env.kind").changes == {"steps": 5}


def test_clone_has_equal_settings_and_keeps_its_preset_if_available():
    original = to_nested_settings(make_sweep_config().run_specs[-1].settings)
    for presets, expected in ((["demo"], ("demo",)), (["missing"], ("a3c",))):
        config = clone_launch_config(PresetRegistry(), presets, flatten_settings(original))
        assert (config.presets, get_run_settings(config)) == (expected, [original])


@pytest.mark.parametrize("presets", ["semantic-exploration small", "twm-bc-pca small path", "bc"])
def test_each_run_of_a_study_is_cloned_with_its_own_variant(root, presets):
    for run in LaunchConfig(PresetRegistry(), tuple(presets.split())).run_specs[::5]:
        config = LaunchForm.from_run(
            PresetRegistry(), read_run(create_runs(root, [run])[0].path)
        ).draft
        assert get_run_settings(config) == [to_nested_settings(run.settings)]
        assert config.presets == ((run.variant,) if run.variant else run.presets)


@pytest.mark.parametrize(
    ("key", "text", "values"),
    [
        ("env.pitch", "0, -10", [0, -10]),
        ("env.pitch", "[0,-10]", [0, -10]),
        ("env.backend", "simulator, malmo", ["simulator", "malmo"]),
        ("env.course", '"3,R2", "4"', ["3,R2", "4"]),
        ("env.speeds", "[.5, 1], [1]", [[0.5, 1], [1]]),
        ("seed", "1,4-5", [1, 4, 5]),
    ],
)
def test_sweep_input_is_parsed_and_round_trips(key, text, values):
    form = LaunchForm(PresetRegistry(), ("a3c",))
    form.draft = form.parse_override(key, text, is_sweep=True)
    assert form.draft.values[key] == values
    assert form.parse_override(key, form.format_setting(key), is_sweep=True).values[key] == values
