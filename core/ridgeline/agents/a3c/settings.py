"""Settings of A3C."""

from typing import Annotated, ClassVar, Literal, Self

from msgspec import Meta, structs

from ridgeline.settings.base import AgentSettings

MAX_ROLLOUT_STEPS = 16_384


class A3CSettings(AgentSettings, frozen=True, tag="a3c"):
    """Asynchronous advantage actor-critic (Mnih et al. 2016). It runs on the CPU."""

    action_spaces: ClassVar[tuple[str, ...]] = ("Discrete",)
    supports_gpu: ClassVar[bool] = False

    workers: Annotated[
        int,
        Meta(ge=0, le=256, description="Worker processes; 0 splits the cores between the runs."),
    ] = 0
    envs: Annotated[int, Meta(ge=1, le=1024, description="Parallel environments per worker.")] = 32
    rollout: Annotated[
        int, Meta(ge=1, le=1024, description="Steps of each environment per update (n).")
    ] = 5
    lr: Annotated[float, Meta(gt=0, le=1, description="Adam's learning rate.")] = 5e-4
    anneal: Annotated[
        bool,
        Meta(description="Anneal the learning rate linearly to 0 at `steps`, as in the paper."),
    ] = True
    centre: Annotated[
        bool, Meta(description="Subtract each rollout's mean advantage, which stabilizes Adam.")
    ] = True
    discount: Annotated[
        float,
        Meta(ge=0, le=1, description="Discount factor (gamma).", extra={"path": 0.95}),
    ] = 0.99
    entropy: Annotated[
        float, Meta(ge=0, le=10, description="Weight of the entropy bonus; more explores longer.")
    ] = 0.01
    curiosity: Annotated[
        float, Meta(ge=0, le=10, description="Weight of the intrinsic reward (ICM); 0 for none.")
    ] = 0.0
    value: Annotated[float, Meta(ge=0, le=100, description="Weight of the value loss.")] = 0.5
    clip: Annotated[float, Meta(gt=0, description="Maximum gradient norm.")] = 0.5
    stack: Annotated[
        int, Meta(ge=1, le=16, description="Frames in the frame stack.", extra={"atari": 4})
    ] = 1
    precision: Annotated[
        Literal["auto", "float32", "bfloat16"],
        Meta(description="Dtype of the image layers; `auto` is bfloat16 where it is fast."),
    ] = "auto"

    def __post_init__(self) -> None:
        if self.envs * self.rollout > MAX_ROLLOUT_STEPS:
            raise ValueError(
                f"agent.envs times agent.rollout is over {MAX_ROLLOUT_STEPS:,}. Lower one of them."
            )

    @property
    def worker_count(self) -> int:
        return self.workers

    @property
    def process_count(self) -> int:
        """`workers`, or 1 if no launch has replaced a value of 0."""
        return max(self.workers, 1)

    def with_worker_count(self, worker_count: int) -> Self:
        return structs.replace(self, workers=worker_count)
