"""The steady-state throughput of each agent on each environment, with the default core count.

`a3c.py` has plain A3C on the path and on Atari.
"""

from collections.abc import Iterator

from harness import COURSE, GAME, UNLIMITED_STEPS, BenchmarkContext, keep_running, measure_step_rate
from measurements import ResultRow, capture_failure, make_rate

SECONDS = 3

_PATH = {"env.kind": "path", "env.course": COURSE}
_ATARI = {"env.kind": "atari", "env.game": GAME}
_VECTORS = {"env.kind": "gym", "env.id": "Acrobot-v1"}
_IMAGES = {"env.kind": "gym", "env.id": "ridgeline/Path-v0"}

_AGENTS = {
    "a3c": UNLIMITED_STEPS,
    "dqn": {"agent.prefill": 2000},
    "twm small": {"agent.prefill": 400, "agent.pretrain": 0, "eval.every": 0},
}
_CASES = [
    ("a3c", "Gymnasium's Acrobot", _VECTORS),
    ("a3c", "the path, with gaze control", _PATH | {"env.gaze": True}),
    ("a3c", "the path, with curiosity", _PATH | {"agent.curiosity": 0.05}),
    ("dqn", "the path", _PATH),
    ("dqn", f"{GAME}'s RAM", _ATARI),
    ("dqn", "Gymnasium's Acrobot", _VECTORS),
    ("twm small", "the path", _PATH),
    ("twm small", GAME, _ATARI),
    ("twm small", "Gymnasium images", _IMAGES),
]


def measure_agents(context: BenchmarkContext) -> Iterator[ResultRow]:
    for presets, description, env in _CASES:
        name = f"{presets} on {description}"
        with (
            capture_failure(name) as failures,
            keep_running(presets, _AGENTS[presets] | env) as run,
        ):
            rate = measure_step_rate(context, run, SECONDS, warm_up=3 if presets == "a3c" else 0)
        yield from failures or [make_rate(name, rate, "steps/s")]
