"""The public API for user-defined agents. These names are stable across releases."""

from typing import TYPE_CHECKING

from msgspec import Meta

from ridgeline.agents.base import Agent, Context, Decision, Progress, Snapshot, Tape, Work
from ridgeline.agents.common.distributions import Categorical, DiagonalGaussian, draw_actions
from ridgeline.agents.common.frame_stack import Senses, Sight
from ridgeline.agents.factory import load_built_in_class
from ridgeline.agents.registry import AGENTS
from ridgeline.envs.base import Envs, ImageSpace, Outcome, View
from ridgeline.envs.factory import make_envs
from ridgeline.settings.base import Table
from ridgeline.settings.schema import Settings

if TYPE_CHECKING:  # for editors; at run time `__getattr__` imports them on first use
    from ridgeline.agents.a3c.agent import A3C as A3C
    from ridgeline.agents.dqn.agent import DQN as DQN
    from ridgeline.agents.twm.agent import TWM as TWM

_KINDS_BY_CLASS_NAME = {entry.class_path.rpartition(":")[2]: kind for kind, entry in AGENTS.items()}

__all__ = [
    "Agent", "Categorical", "Context", "Decision", "DiagonalGaussian", "Envs", "ImageSpace", "Meta",
    "Outcome", "Progress", "Senses", "Settings", "Sight", "Snapshot", "Table", "Tape", "View",
    "Work", "draw_actions", "make_envs",
]  # fmt: skip
__all__ += list(_KINDS_BY_CLASS_NAME)


def __getattr__(name: str) -> type[Agent]:
    """Every built-in agent in the registry, by its class name."""
    if name not in _KINDS_BY_CLASS_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return load_built_in_class(_KINDS_BY_CLASS_NAME[name])
