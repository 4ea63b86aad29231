"""The schema of all settings of one run."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Union

from msgspec import Meta, structs

from ridgeline.agents.registry import AGENTS, DEFAULT_AGENT
from ridgeline.settings.base import (
    BASE_KIND_KEY,
    AgentSettings,
    Table,
    UserAgentSettings,
    find_referenced_modules,
    get_module_name,
)
from ridgeline.settings.environments import AtariSettings, GymSettings, PathSettings

# Values go into the batch script, where a line break would begin a command.
_SLURM_NAME_PATTERN = r"^[^\s'\"\\]*\Z"
_SBATCH_OPTION_PATTERN = r"^(--)?[a-z][a-z-]*(=[^\r\n]*)?\Z"


class QueueSettings(Table, frozen=True):
    """Scheduling on the local machine."""

    at_once: Annotated[
        bool, Meta(description="Start without waiting for free cores or memory.")
    ] = False
    gpus: Annotated[
        tuple[Annotated[int, Meta(ge=0)], ...],
        Meta(description="Allowed GPUs, by nvidia-smi index; empty allows all."),
    ] = ()
    runs_per_gpu: Annotated[
        int, Meta(ge=1, le=64, description="Maximum runs on its GPU, including this one.")
    ] = 1
    share_gpu: Annotated[
        bool, Meta(description="Also use a GPU that another user's process is on.")
    ] = False
    memory_gb: Annotated[
        float, Meta(ge=0, le=1e6, description="Memory to reserve; 0 uses an estimate.")
    ] = 0.0
    spare_disk_gb: Annotated[
        float, Meta(ge=0, le=1e9, description="Disk space that must remain free for it to start.")
    ] = 0.5


class SlurmSettings(Table, frozen=True):
    """The resources that `run --slurm` requests for each run."""

    partition: Annotated[
        str,
        Meta(pattern=_SLURM_NAME_PATTERN, description="A partition name; empty for the default."),
    ] = ""
    account: Annotated[
        str,
        Meta(pattern=_SLURM_NAME_PATTERN, description="An account name; empty for the default."),
    ] = ""
    minutes: Annotated[
        int, Meta(ge=2, le=525_600, description="Time limit of a job. A longer run requeues.")
    ] = 240
    cpus: Annotated[
        int, Meta(ge=1, le=256, description="Cores, unless `agent.workers` gives the number.")
    ] = 4
    gpu: Annotated[
        str,
        Meta(
            pattern=_SLURM_NAME_PATTERN,
            description="A GPU type such as `a100`; empty for any. `device = cpu` requests none.",
        ),
    ] = ""
    parallel: Annotated[
        int, Meta(ge=1, le=10_000, description="Maximum concurrent jobs of one job array.")
    ] = 256
    options: Annotated[
        tuple[Annotated[str, Meta(pattern=_SBATCH_OPTION_PATTERN)], ...],
        Meta(description='More options of sbatch, such as `["qos=long", "exclusive"]`.'),
    ] = ()


EnvSettings = PathSettings | AtariSettings | GymSettings
if TYPE_CHECKING:
    AnyAgentSettings = AgentSettings
else:  # msgspec decodes a tagged union, which a type checker cannot build from the registry
    AnyAgentSettings = Union[*(entry.settings_type for entry in AGENTS.values()), UserAgentSettings]


class EvalSettings(Table, frozen=True):
    """Evaluation episodes, which do not count toward `steps`."""

    episodes: Annotated[
        int, Meta(ge=1, le=1_000_000, description="Episodes of the final evaluation.")
    ] = 100
    every: Annotated[
        int, Meta(ge=0, description="Steps between periodic evaluations; 0 for none.")
    ] = 0
    interim_episodes: Annotated[
        int, Meta(ge=1, le=1_000_000, description="Episodes of each periodic evaluation.")
    ] = 10
    noops: Annotated[
        int, Meta(ge=0, le=100, description="Atari: maximum no-ops at the start of an episode.")
    ] = 0
    max_steps: Annotated[
        int,
        Meta(
            ge=0,
            description="An evaluation starts no episode that would probably exceed this many "
            "steps in total; 0 for no limit.",
            extra={"gym": 100_000},
        ),
    ] = 0


class CheckpointSettings(Table, frozen=True):
    """Checkpoints, from which a run resumes."""

    seconds: Annotated[float, Meta(gt=0, description="Checkpoint interval.")] = 300.0


class Settings(Table, frozen=True):
    """The settings of one run."""

    steps: Annotated[
        int, Meta(ge=0, le=10**12, description="Total environment steps (timesteps).")
    ] = 400_000
    seed: Annotated[
        int, Meta(ge=0, le=2**31 - 1, description="The run's seed; `seeds` makes a run for each.")
    ] = 0
    device: Annotated[
        str,
        Meta(
            pattern=r"^(auto|cpu|cuda(:[0-9]+)?)\Z",
            description="`auto`, `cpu`, `cuda` or `cuda:N`.",
        ),
    ] = "auto"
    start_from: Annotated[
        str, Meta(description="The run (id or directory) that provides the initial weights.")
    ] = ""
    env: EnvSettings = PathSettings()
    agent: AnyAgentSettings = AGENTS[DEFAULT_AGENT].settings_type()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    queue: QueueSettings = QueueSettings()
    slurm: SlurmSettings = SlurmSettings()

    def __post_init__(self) -> None:
        if self.device.startswith("cuda") and not self.agent.supports_gpu:
            name = self.agent.base_kind.upper()
            raise ValueError(f"{name} runs on the CPU. Set device to 'auto' or 'cpu'.")
        if self.eval.noops and not isinstance(self.env, AtariSettings):
            raise ValueError("eval.noops applies only to env.kind = 'atari'. Set it to 0.")
        env = self.env
        if (
            self.agent.requires_images
            and isinstance(env, GymSettings)
            and env.observation == "auto"
        ):
            structs.force_setattr(self, "env", structs.replace(env, observation="image"))
        structs.force_setattr(self, "steps", self.agent.get_step_budget(self.steps))


def get_agent_settings_type(values: Mapping[str, Any]) -> type[AgentSettings]:
    """The type of the `agent` table of a run with these `values`, by dotted key."""
    kind = values.get("agent.kind", DEFAULT_AGENT)
    entry = AGENTS.get(str(values.get(BASE_KIND_KEY) if get_module_name(kind) else kind))
    return entry.settings_type if entry else UserAgentSettings


def get_basic_preset(values: Mapping[str, Any]) -> str:
    """The built-in preset closest to a run with these `values`: the one named after its agent."""
    return get_agent_settings_type(values)().base_kind or DEFAULT_AGENT


def get_user_modules(settings: Settings) -> tuple[str, ...]:
    """Return the user modules that a run with `settings` imports."""
    agent, env = settings.agent, settings.env
    return find_referenced_modules(
        {
            "agent.kind": agent.user_class.name if agent.user_class else "",
            "env.id": env.id if isinstance(env, GymSettings) else "",
            "env.wrappers": env.wrappers if isinstance(env, GymSettings) else (),
        }
    )
