"""Tab completion in a real bash."""

import os
import subprocess
from pathlib import Path

import pexpect
import pytest
import tomli_w
from benchmarks.synthetic_runs import make_run

from ridgeline.common import user_code
from ridgeline.runs.run import read_run
from scheduler.harness import RIDGELINE


@pytest.fixture
def complete_line(root):
    """A function that types a line, presses Tab and returns the completed line."""
    environment = os.environ | {"PATH": f"{Path(RIDGELINE).parent}:{os.defpath}", "TERM": "dumb"}
    environment |= {"INPUTRC": os.devnull, "HISTFILE": os.devnull, "PS1": "ready> "}
    with pexpect.spawn("bash", ["--norc"], env=environment, timeout=120, encoding="utf-8") as bash:
        bash.expect_exact("ready> ")
        bash.sendline('eval "$(ridgeline --show-completion)"')
        bash.expect_exact("ready> ")
        bash.sendline(r"""bind -x '"\C-t": echo "<$READLINE_LINE>"; READLINE_LINE='""")
        bash.expect_exact("ready> ")

        def press_tab(line):
            bash.send(f"ridgeline {line}\t\x14")
            bash.expect(r"<ridgeline ([^\n]*)>\r\n.*ready> ")
            assert "Traceback" not in bash.before
            return bash.match[1]

        yield press_tab


def get_completions(*words):
    variables = {"COMP_WORDS": "\n".join(["ridgeline", *words]), "COMP_CWORD": str(len(words))}
    environment = os.environ | variables | {"_RIDGELINE_COMPLETE": "complete_bash"}
    process = subprocess.run(
        [RIDGELINE], env=environment, capture_output=True, text=True, check=True
    )
    assert not process.stderr
    return process.stdout.split()


def test_bash_completes_commands_presets_settings_values_and_runs(root, complete_line):
    make_run(root, "pitches-1f2e3d", {"env.pitch": -30}, study="angles")
    expected = {
        "comp": "compare ",
        "run viewing-d": "run viewing-direction ",
        "run a3c --set env.pit": "run a3c --set env.pitch=",
        "run a3c --set=env.backend=mal": "run a3c --set=env.backend=malmo ",
        "run a3c --set env.kind=atari --set env.ga": "run a3c --set env.kind=atari --set env.game=",
        "run twm --set sweep.agent.pref": "run twm --set sweep.agent.prefill=",
        "show pi": "show pitches-1f2e3d ",
        "pause ang": "pause angles ",
        "ls angles pitch=-": "ls angles pitch=-30 ",
    }
    assert {line: complete_line(line) for line in expected} == expected


def test_only_what_a_command_may_change_is_completed(root):
    make_run(root, "one")
    assert get_completions("resume", "one", "--set", "agent.") == [
        "agent.workers=0",
        "agent.workers=",
    ]
    assert get_completions("eval", "one", "--set", "agent.") == []


def test_invalid_input_and_names_with_shell_syntax_have_no_completions(root):
    make_run(root, "a$(touch x)", study="b")
    assert get_completions("show", "a") == []
    assert get_completions("run", "nothing", "--set", "") == []


def test_a_users_agent_has_the_settings_of_its_runs_and_is_not_imported(root):
    Path("mine.py").write_text("open('imported', 'w').close()")
    user_code.trust_module("mine")
    Path("experiments.toml").write_text('[mine]\nagent.kind = "mine:Agent"')
    run = read_run(make_run(root, "one").path)
    agent = {"kind": "mine:Agent", "width": 8}
    run.directory.settings_file.write_text(tomli_w.dumps(run.settings | {"agent": agent}))
    assert get_completions("run", "mine", "--set", "agent.") == ["agent.kind=", "agent.width="]
    assert not Path("imported").exists()
