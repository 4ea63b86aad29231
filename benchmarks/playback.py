"""`eval`, `watch` and a report's videos. A command's time includes its startup."""

from collections.abc import Iterator

from harness import COURSE, GAME, BenchmarkContext, run_to_completion, time_ridgeline
from measurements import ResultRow, make_cost, make_scaling_rows
from terminal import RIDGELINE, Terminal

_UNTRAINED = {"steps": 320, "eval.episodes": 1, "agent.workers": 1}
"""The policy stays near random, so the episode length does not depend on the episode count."""


def measure_evaluation(context: BenchmarkContext) -> Iterator[ResultRow]:
    tasks = {
        "episodes on the path": ({"env.course": COURSE}, context.scale_sizes(1000, 10_000)),
        f"episodes of {GAME}": (
            {"env.kind": "atari", "env.game": GAME},
            context.scale_sizes(4, 40),
        ),
    }
    for description, (env, sizes) in tasks.items():
        run = run_to_completion("a3c", _UNTRAINED | env | {"agent.envs": 4})
        seconds = {size: time_ridgeline("eval", run.id, "--episodes", size) for size in sizes}
        yield from make_scaling_rows(f"{{}} {description}", seconds)


def measure_playback(context: BenchmarkContext) -> Iterator[ResultRow]:
    changes = {"steps": 100, "agent.prefill": 100, "agent.pretrain": 0, "eval.episodes": 1}
    run = run_to_completion("twm small path", changes | {"env.course": COURSE, "eval.every": 0})
    with Terminal([RIDGELINE, "watch", run.id], (120, 40)) as terminal:
        seconds = terminal.wait_for("imagination") - terminal.start_time
        yield make_cost("twm small: to the first frame", seconds)
        terminal.press_keys(" ")
        terminal.wait_for("halted")
        expectations = {
            "p": ("steering, with the PCA fit", "+5σ"),
            ">": ("changing the strength", "+10σ"),
        }
        for key, (name, expected) in expectations.items():
            press_time = terminal.press_keys(key)
            yield make_cost(name, terminal.wait_for(expected) - press_time)
    yield make_cost("a report with a view and a video", time_ridgeline("report", "--out", "report"))
