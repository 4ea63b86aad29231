"""Every example in the README, under docs/ and in `--help`."""

import re

import pytest
import tomli

from docs.example_runner import COMMAND, ExampleRunner, parse_command, split_commands
from docs.pages import PAGES, read_code_blocks, write_example_files
from extending.conftest import in_process_rpc  # noqa: F401
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs, parse_overrides
from ridgeline_console.cli import output
from scheduler.conftest import clean_up_processes  # noqa: F401


@pytest.fixture
def runner(root, tmp_path, monkeypatch, in_process_rpc):  # noqa: F811
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("ridgeline.scheduler.slurm.client.is_installed", lambda: False)
    yield ExampleRunner(root)
    output.get_stdout.cache_clear()
    output.get_stderr.cache_clear()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run_in_order(page, runner):
    write_example_files(page)
    namespace = {}
    for block in read_code_blocks(page):
        assert block.language in ("sh", "toml", "python", "text", "json")
        if block.language == "sh":
            runner.run_script(block.text)
        elif block.language == "toml":
            for name, table in tomli.loads(block.text).items():
                base = ["twm"] * table.get("about", "").startswith("Stack on")
                assert expand_runs(PresetRegistry(), [*base, name], trust_modules=True)
        elif block.language == "python" and not block.file_name:
            exec(block.text, namespace)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ridgeline run a3c --set env.pich=0", "env.pitch"),
        ("ridgeline ls && ridgeline compare dmeo", "dmeo"),
        ("ridgeline watch RUN --colour", "--colour"),
        ("python benchmarks/gone.py", "gone.py"),
    ],
)
def test_invalid_example_raises(runner, line, message):
    with pytest.raises(Exception, match=message):
        runner.run_script(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def list_command_paths(command=COMMAND, path=()):
    yield path
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_command_paths(subcommand, (*path, name))


@pytest.mark.parametrize("path", list(list_command_paths()), ids=" ".join)
def test_every_help_has_an_example_that_parses(path, capsys):
    COMMAND.main([*path, "--help"], "ridgeline", standalone_mode=False, terminal_width=200)
    examples = re.search(r"Examples?:\s+((?: *ridgeline.*\n)+)", capsys.readouterr().out)
    assert examples
    commands = [arguments for _, *arguments in split_commands(examples[1])]
    assert any(tuple(arguments[: len(path)]) == path for arguments in commands)
    for parameters in (parse_command(arguments).params for arguments in commands):
        if parameters.get("presets"):
            expand_runs(
                PresetRegistry(),
                parameters["presets"],
                parse_overrides(parameters["changes"] or []),
            )
