"""The built-in agents. Every command imports this module, so it loads neither torch nor numpy."""

from typing import NamedTuple

from ridgeline.agents.a3c.settings import A3CSettings
from ridgeline.agents.dqn.settings import DQNSettings
from ridgeline.agents.twm.settings import TWMSettings
from ridgeline.settings.base import AgentSettings


class AgentEntry(NamedTuple):
    settings_type: type[AgentSettings]
    class_path: str
    """`module:Class`, imported only by processes that run the agent."""


AGENTS: dict[str, AgentEntry] = {
    "a3c": AgentEntry(A3CSettings, "ridgeline.agents.a3c.agent:A3C"),
    "dqn": AgentEntry(DQNSettings, "ridgeline.agents.dqn.agent:DQN"),
    "twm": AgentEntry(TWMSettings, "ridgeline.agents.twm.agent:TWM"),
}
"""By `agent.kind`, which is also the settings' tag and the name of the agent's basic preset."""

DEFAULT_AGENT = "a3c"
