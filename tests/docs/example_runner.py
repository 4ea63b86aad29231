"""Executes the manual's shell examples in this process, after creating the runs that they name.

A launch becomes a dry run, and evaluation and recording are shortened. Commands that need a
terminal, a Malmo server or training only have their arguments validated.
"""

import contextlib
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import msgspec
import typer.main

from data.source_files import play_random_episodes, write_dqn_replay
from docs.pages import REPOSITORY
from ridgeline.data.teachers import find_game_without_teacher
from ridgeline.errors import InputError
from ridgeline.runs.directory import RunDirectory, encode_settings
from ridgeline.runs.records import RUN_FORMAT_VERSION, RunMetadata
from ridgeline.runs.selectors import find_runs
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs, parse_overrides
from ridgeline_console.cli.app import app

COMMAND = typer.main.get_command(app)
TRAINED_RUN = REPOSITORY / "tests/runs/format-1/twm-tiny-path-5c9f0b"
"""Copied as `RUN`, and with other settings as the runs of every study."""

SHORTENING_OPTIONS = {
    "run": ["--dry-run"],
    "eval": ["--episodes", "2"],
    "record": ["--frames", "300"],
    "teacher": ["--episodes", "2"],
    "report": ["--no-play"],
}
VALIDATE_ONLY_COMMANDS = ("console", "watch", "doctor", "wait", "resume")
EXAMPLE_SWEEP = {"sweep.agent.lr": [1e-3, 1e-4], "sweep.env.pitch": [0, -45]}


def split_commands(script):
    """Yield each command of `script` as a list of words, after checking its syntax with bash."""
    subprocess.run([shutil.which("bash"), "-n"], input=script, text=True, check=True)
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        while words:
            end = next(
                (index for index, word in enumerate(words) if word in ("&&", ">", "|")), len(words)
            )
            yield words[:end]
            words = words[end + 1 :] if words[end : end + 1] == ["&&"] else []


def parse_command(arguments):
    """The subcommand's click context. Raises on an unknown option or a missing argument."""
    words = list(arguments)
    if not words or words[0] not in COMMAND.commands:
        words.insert(0, "console")
    command, name = COMMAND, "ridgeline"
    while words and words[0] in getattr(command, "commands", ()):
        name = words.pop(0)
        command = command.commands[name]
    return command.make_context(name, words)


class ExampleRunner:
    def __init__(self, root):
        self._root = root
        shutil.copytree(TRAINED_RUN, root / "RUN")

    def run_script(self, script):
        for program, *arguments in split_commands(script):
            if program == "ridgeline":
                self.run_command(arguments)
            elif program == "make":
                targets = re.findall(r"^([\w-]+):", (REPOSITORY / "Makefile").read_text(), re.M)
                assert arguments[0] in targets
            for word in arguments:
                if re.match(r"(benchmarks|scripts|tests|results)/", word):
                    assert (REPOSITORY / word).exists(), word

    def run_command(self, arguments):
        if any(arguments[0] in option.opts for option in COMMAND.params if arguments):
            return  # installing completion would edit the shell's files
        context = parse_command(arguments)
        name, parameters = context.command.name, context.params
        self._create_prerequisites(name, parameters)
        connects_to_malmo = name != "run" and "env.backend=malmo" in arguments
        trains_teacher = name == "record" and find_game_without_teacher(parameters["teacher"])
        if name in VALIDATE_ONLY_COMMANDS or connects_to_malmo or trains_teacher:
            self._validate_arguments(parameters)
            return
        arguments = [word for word in arguments if word not in ("--console", "--detach")]
        extra_options = [] if "--save" in arguments else SHORTENING_OPTIONS.get(name, [])
        assert not COMMAND.main([*arguments, *extra_options], "ridgeline", standalone_mode=False)

    def _validate_arguments(self, parameters):
        changes = parse_overrides(parameters.get("changes") or [])
        if parameters.get("presets"):
            expand_runs(PresetRegistry(), parameters["presets"], changes)
        for run in (
            find_runs(self._root, _get_selectors(parameters)) if _get_selectors(parameters) else ()
        ):
            run.parse_settings(changes)

    def _create_prerequisites(self, command, parameters):
        """Create the files and runs that the example assumes."""
        if str(parameters.get("runs")).startswith("results/") and not Path("results").exists():
            shutil.copytree(REPOSITORY / "results", "results")
        if command == "import":
            write_dqn_replay(
                Path(parameters["path"]).expanduser(), play_random_episodes(parameters["game"]), 400
            )
        for word in [*_get_selectors(parameters), *(parameters.get("presets") or [])[:1]]:
            exists = (self._root / word).exists() or (self._root / f"{word}-0").exists()
            if not exists and "=" not in word:
                with contextlib.suppress(InputError):  # the command reports an invalid selector
                    self._create_study(word)

    def _create_study(self, word):
        study = re.sub(r"-3f$", "", word)
        presets, changes = (
            (["a3c"], EXAMPLE_SWEEP) if study == "my-sweep" else (study.split("+"), {})
        )
        specs = expand_runs(PresetRegistry(), presets, changes, trust_modules=True)
        for index, spec in enumerate(specs[:1] if word != study else specs[:24]):
            directory = RunDirectory(self._root / (word if word != study else f"{study}-{index}"))
            shutil.copytree(TRAINED_RUN, directory.path, dirs_exist_ok=True)
            directory.settings_file.write_bytes(encode_settings(spec.settings))
            directory.metadata_file.write_bytes(
                msgspec.json.encode(RunMetadata(RUN_FORMAT_VERSION, 0, (study,), spec.variant))
            )


def _get_selectors(parameters):
    selector = parameters.get("selector") or parameters.get("run")
    return [selector] if selector else list(parameters.get("selectors") or [])
