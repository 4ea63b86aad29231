"""Settings of DQN."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from ridgeline.settings.base import AgentSettings, ResourceEstimate, TaggedTable
from ridgeline.settings.env_descriptions import ENV_DESCRIPTIONS
from ridgeline.settings.environments import AtariSettings

IMAGE_SIZE = 64
_RAM_BYTES = 128
_TRANSITION_BYTES = 14
"""A replay row without its observation."""


class DQNSettings(AgentSettings, frozen=True, tag="dqn"):
    """Deep Q-learning (Mnih et al. 2015) with double Q, n-step returns and a dueling head.

    No schedule depends on `steps`, so an extended run equals one that was longer from the start.
    """

    action_spaces: ClassVar[tuple[str, ...]] = ("Discrete",)
    standard_names: ClassVar[Mapping[str, str]] = {
        "agent.n_step": "n_steps multi_step update_horizon",
        "agent.epsilon": "exploration_final_eps end_e final_epsilon epsilon_train",
        "agent.explore_steps": "exploration_fraction epsilon_timesteps epsilon_decay_period",
        "agent.test_epsilon": "epsilon_eval",
        "agent.rewards": "clip_reward clip_rewards",
        "agent.width": "net_arch fcnet_hiddens hidden_size",
    }

    sees: Annotated[
        Literal["ram", "pixels"],
        Meta(description="On Atari: the console's 128 bytes of RAM (much faster) or its screen."),
    ] = "ram"
    width: Annotated[
        int, Meta(ge=16, le=4096, description="Units in the first hidden layer; the next has half.")
    ] = 512
    envs: Annotated[int, Meta(ge=1, le=1024, description="Parallel environments.")] = 64
    replay: Annotated[
        int,
        Meta(ge=1000, le=10_000_000, description="Replay capacity in steps; 4 kB each on pixels."),
    ] = 500_000
    prefill: Annotated[int, Meta(ge=1, description="Random steps before learning begins.")] = 20_000
    batch: Annotated[int, Meta(ge=1, le=8192, description="Transitions per update.")] = 512
    update_every: Annotated[int, Meta(ge=1, description="Steps between updates.")] = 64
    target_every: Annotated[
        int, Meta(ge=1, description="Updates between copies to the target network.")
    ] = 100
    n_step: Annotated[int, Meta(ge=1, le=64, description="Rewards in an n-step return.")] = 5
    discount: Annotated[float, Meta(ge=0, le=1, description="Discount factor (gamma).")] = 0.99
    rewards: Annotated[
        Literal["root", "clipped", "raw", "scaled"],
        Meta(
            description="Reward transform: square root beyond 1, clipping to 1, none, or division "
            "by the prefill's mean nonzero magnitude.",
            extra={"path": "raw", "gym": "scaled"},
        ),
    ] = "root"
    gap: Annotated[
        float,
        Meta(ge=0, lt=1, description="Advantage learning coefficient; more widens the action gap."),
    ] = 0.5
    lr: Annotated[float, Meta(gt=0, le=1, description="Adam's initial learning rate.")] = 5e-4
    lr_halved_at: Annotated[
        int, Meta(ge=1, description="Step at which the rate is half; at twice that, a third.")
    ] = 2_000_000
    epsilon: Annotated[
        float, Meta(ge=0, le=1, description="Final epsilon of epsilon-greedy exploration.")
    ] = 0.02
    explore_steps: Annotated[
        int, Meta(ge=1, description="Steps after the prefill over which epsilon decays from 1.")
    ] = 100_000
    test_epsilon: Annotated[
        float, Meta(ge=0, le=1, description="Epsilon in evaluations and recordings.")
    ] = 0.01
    averaging: Annotated[
        float,
        Meta(
            ge=0, lt=1, description="Decay, per target update, of the weight average to evaluate."
        ),
    ] = 0.9
    precision: Annotated[
        Literal["auto", "float32", "bfloat16"],
        Meta(description="Dtype of the hidden layers; `auto` is bfloat16 where it is fast."),
    ] = "auto"

    def __post_init__(self) -> None:
        if min(self.replay, self.prefill) < (minimum := self.envs * (self.n_step + 4)):
            raise ValueError(
                f"agent.replay and agent.prefill must each hold {minimum:,} steps, which is "
                "agent.envs times (agent.n_step + 4). Raise them, or lower agent.envs."
            )

    @classmethod
    def depends_on_budget(cls, values: Mapping[str, Any]) -> bool:
        """Only a subclass can add a schedule that depends on `steps`."""
        return bool(values["agent.kind"] != cls.__struct_config__.tag)

    def observes_ram(self, env: TaggedTable) -> bool:
        return self.sees == "ram" and isinstance(env, AtariSettings)

    def estimate_resources(self, steps: int, env: TaggedTable) -> ResourceEstimate:
        row_bytes = _RAM_BYTES if self.observes_ram(env) else IMAGE_SIZE**2
        if description := ENV_DESCRIPTIONS.get(env):
            row_bytes = description.count_observation_bytes(IMAGE_SIZE) + _TRANSITION_BYTES
        return ResourceEstimate(replay_bytes=min(self.replay, steps) * row_bytes)
