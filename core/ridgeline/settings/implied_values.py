"""The values that stored settings imply for keys that were added after they were written.

They are kept apart from the defaults, so that a default can change without changing an old run.
Every new setting needs an entry that reproduces the behaviour before it. Never edit an entry.
"""

from ridgeline.settings.base import BASE_KIND_KEY
from ridgeline.settings.keys import FlatSettings, NestedSettings, flatten_settings

IMPLIED_VALUES: dict[tuple[str, str], FlatSettings] = {
    ("env.kind", "path"): {
        "env.block_reward": 0.1,
        "env.gaze": False,
        "env.gaze_rate": 0.5,
        "env.speeds": [1.0],
        "env.turn_rates": [1.0],
        "env.training_courses": 0,
        "env.test_courses": "unseen",
    },
    ("env.kind", "gym"): {
        "env.wrappers": [],
        "env.observation": "legacy",
        "env.normalize": False,
    },
    ("agent.kind", "a3c"): {"agent.curiosity": 0.0},
    ("agent.kind", "twm"): {
        "agent.actor.reads": "latent",
        "agent.cloning.reconstructed": 1.0,
        "agent.cloning.latent": "sample",
        "agent.cloning.objective": "imitation",
        "agent.cloning.beta": 1.0,
        "agent.cloning.most_weight": 20.0,
        "agent.cloning.temperature": 1.0,
        "agent.cloning.pull": "forward",
        "agent.cloning.later_entropy_scale": 1.0,
        "agent.cloning.replayed": 0,
        "agent.cloning.freeze": False,
        "agent.cloning.allow_mismatch": True,
        "agent.noise.along": "principal",
        "agent.noise.where": "after",
        "agent.noise.prefill": False,
        "agent.noise.first": 1,
        "agent.lean.enabled": False,
        "agent.lean.envs": 4,
        "agent.lean.channels": 32,
        "agent.lean.width": 128,
        "agent.lean.predicted_q_weight": 0.5,
        "agent.lean.epsilon": 0.03,
    },
}
"""By the key and value that select a table."""

_IMPLIED_FOR_ALL_KINDS: FlatSettings = {"eval.noops": 0, "eval.max_steps": 0}


def flatten_stored_settings(stored: NestedSettings) -> FlatSettings:
    """`stored` by dotted key, with the implied value of each key that it lacks."""
    values = flatten_settings(stored)
    kinds = values | {"agent.kind": values.get(BASE_KIND_KEY, values.get("agent.kind"))}
    for (kind_key, kind), implied in IMPLIED_VALUES.items():
        if kinds.get(kind_key) == kind:
            values |= {key: value for key, value in implied.items() if key not in values}
    return values | {k: v for k, v in _IMPLIED_FOR_ALL_KINDS.items() if k not in values}
