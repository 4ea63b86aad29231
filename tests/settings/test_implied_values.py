"""A stored run's settings never depend on today's defaults."""

from pathlib import Path

import pytest

from ridgeline.runs.run import read_run
from ridgeline.settings.implied_values import IMPLIED_VALUES, flatten_stored_settings
from ridgeline.settings.keys import flatten_settings, is_execution_setting, to_flat_settings

TEST_DIRECTORY = Path(__file__).parents[1]
RUN_PATHS = [
    path.parent
    for directory in (TEST_DIRECTORY / "runs" / "format-1", TEST_DIRECTORY.parent / "results")
    for path in sorted(directory.rglob("run.json"))
]


def test_every_setting_that_a_stored_run_lacks_has_an_implied_value():
    """A failure names the keys to add to `settings/implied_values.py`."""
    assert RUN_PATHS
    missing = set()
    for run in map(read_run, RUN_PATHS):
        keys = (
            to_flat_settings(run.parse_settings()).keys()
            - flatten_stored_settings(run.settings).keys()
        )
        # An export omits execution settings, which do not change what a run learns.
        missing |= {key for key in keys if not is_execution_setting(key)}
    assert not missing


@pytest.mark.parametrize(
    ("name", "kind", "key"),
    [
        ("a3c-whole", ("agent.kind", "a3c"), "agent.curiosity"),
        ("twm-tiny-path-5c9f0b", ("env.kind", "path"), "env.block_reward"),
        ("twm-tiny-path-5c9f0b", ("agent.kind", "twm"), "agent.cloning.beta"),
    ],
)
def test_an_old_run_keeps_its_implied_value_if_the_default_differs(monkeypatch, name, kind, key):
    monkeypatch.setitem(IMPLIED_VALUES[kind], key, 0.375)
    run = read_run(TEST_DIRECTORY / "runs" / "format-1" / name)
    assert key not in flatten_settings(run.settings)
    assert run.identity[key] == to_flat_settings(run.parse_settings())[key] == 0.375
