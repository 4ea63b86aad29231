"""Base classes of settings tables. This module imports no user code.

`AgentSettings` describes an agent to the scheduler and the reports without importing torch.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import msgspec

from ridgeline.errors import InputError


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field=None):
    """A TOML table of settings.

    Declare each field as `name: Annotated[type, Meta(range, description=help)] = default`.
    `Meta(extra={"atari": 4})` overrides the default for an `env.kind`. Validation, the launch form
    and the reference page all read that declaration. A constraint on several fields goes in
    `__post_init__` and raises `ValueError` with the cause and the fix.
    """


class TaggedTable(Table, frozen=True, tag_field="kind"):
    """A member of a tagged union of tables, selected by its `kind` key."""


USER_CODE_KEYS = ("agent.kind", "env.id", "env.wrappers")
"""The settings whose value, or each of whose items, may be `module:Name`."""

BASE_KIND_KEY = "agent.base_kind"
"""Stores the built-in agent that a user's class derives from, so that no reader imports it."""


class UserClass(msgspec.Struct, frozen=True):
    """A user's agent class and the values of the settings that it declares, as plain data."""

    name: str
    """Its `agent.kind`: `package.module:Class`."""
    encoded: str
    """The values as JSON, because a dict is not hashable."""
    checked: bool = False
    """Whether the values have been validated against the class."""

    @property
    def values(self) -> dict[str, Any]:
        return msgspec.json.decode(self.encoded, type=dict[str, Any])

    def decode_options(self, table: type[Table]) -> Table:
        """Decode the values into `table`, the options type that the agent declares."""
        try:
            return msgspec.json.decode(self.encoded, type=table)
        except msgspec.ValidationError as error:
            raise InputError(f"{self.name} rejects these settings: {error}") from None


def get_module_name(name: Any) -> str:
    """Return `module` from `module:Name`, or an empty string for a built-in name."""
    return name.rpartition(":")[0] if isinstance(name, str) else ""


def find_referenced_modules(values: Mapping[str, Any]) -> tuple[str, ...]:
    """The modules that a run with these values, by dotted key, would import."""
    names = [values.get("agent.kind"), values.get("env.id")]
    wrappers = values.get("env.wrappers")
    for wrapper in wrappers if isinstance(wrappers, list | tuple) else [wrappers]:
        names.append(str(wrapper).partition("(")[0].strip())  # an argument may contain a colon
    return tuple(dict.fromkeys(filter(None, map(get_module_name, names))))


USER_CLASS_FIELD = "user_class"
"""The one field of `AgentSettings` that is not a setting."""


class ResourceEstimate(NamedTuple):
    """Approximate costs of one run."""

    checkpoint_bytes: int = 30_000_000
    """Peak size of the checkpoints on disk, without the replay buffer."""
    replay_bytes: int = 0
    """Uncompressed size of the full replay buffer."""
    model_bytes: int = 0
    """Memory for weights, optimizer state and activations."""
    update_flops: float = 0.0
    total_flops: float = 0.0
    cpu_preset: str = ""
    """A preset that makes the model small enough for a CPU."""


class DatasetRequest(NamedTuple):
    """The demonstrations that a run learns from."""

    dataset: str
    """Name of an existing dataset; empty to record one from `teacher`."""
    teacher: str
    """A finished run or a teacher file; empty for the shipped teacher."""
    frame_count: int
    image_size: int
    grey: bool
    allow_mismatch: bool = False
    """Accept a dataset whose provenance lists `mismatches`."""


class AgentSettings(TaggedTable, frozen=True, kw_only=True):
    """The `agent` table. The defaults describe a single-process agent without demonstrations.

    A user's subclass of a built-in agent has its parent's settings type, with `user_class` set.
    """

    user_class: UserClass | None = None

    action_spaces: ClassVar[tuple[str, ...]] = ()
    """Names of the supported Gymnasium action space classes; empty if all are supported."""
    requires_images: ClassVar[bool] = False
    supports_gpu: ClassVar[bool] = True
    has_published_size: ClassVar[bool] = False
    """Whether `is_smaller_than_published` can be true."""
    supports_steering: ClassVar[bool] = False
    """Whether `Agent.create_steered_policy` returns a policy."""
    standard_names: ClassVar[Mapping[str, str]] = {}
    """Entries that extend or override `suggestions.STANDARD_NAMES` for this agent."""

    @property
    def base_kind(self) -> str:
        """The built-in agent that this is or derives from; empty if there is none."""
        return str(self.__struct_config__.tag)

    @property
    def worker_count(self) -> int | None:
        """Single-threaded worker processes: 0 if the launch decides, None if there are none."""
        return None

    @property
    def env_count(self) -> int:
        """Training environments per process. An evaluation opens no more Gymnasium instances."""
        return int(getattr(self, "envs", 1))

    @property
    def is_smaller_than_published(self) -> bool:
        return False

    @classmethod
    def depends_on_budget(cls, values: Mapping[str, Any]) -> bool:
        """Whether an extended run may differ from one that had the longer budget from the start.

        `values` are the run's settings by dotted key.
        """
        return bool(values.get("agent.anneal", True))

    def with_worker_count(self, worker_count: int) -> Self:
        """Required if `worker_count` can be 0."""
        raise NotImplementedError

    def get_step_budget(self, steps: int) -> int:
        """The environment steps that a run takes when the setting `steps` has this value."""
        return steps

    def estimate_resources(self, steps: int, env: TaggedTable) -> ResourceEstimate:
        return ResourceEstimate()

    def get_dataset_request(self) -> DatasetRequest | None:
        return None

    def with_teacher(self, teacher: str) -> Self:
        """Required if `get_dataset_request` can name a teacher."""
        raise NotImplementedError

    def check_action_space(self, space_name: str, env_name: str) -> None:
        """Raise `InputError` unless the action space class `space_name` is supported."""
        if self.action_spaces and space_name not in self.action_spaces:
            supported = " or ".join(self.action_spaces)
            raise InputError(
                f"{env_name} has {space_name} actions, and the agent {self.base_kind} supports "
                f"only {supported} actions. Set env.id to an environment with {supported} "
                "actions, or agent.kind to an agent that supports these."
            )

    def to_nested_settings(self) -> dict[str, Any]:
        """The table as `settings.toml` stores it."""
        values = msgspec.json.decode(msgspec.json.encode(self), type=dict[str, Any])
        del values[USER_CLASS_FIELD]
        if not self.user_class:
            return values
        del values["kind"]
        base_kind = {BASE_KIND_KEY.removeprefix("agent."): self.base_kind} if self.base_kind else {}
        return {"kind": self.user_class.name} | base_kind | self.user_class.values | values


class UserAgentSettings(AgentSettings, frozen=True, tag="own"):
    """The table of a user's agent that derives from no built-in agent."""

    @property
    def base_kind(self) -> str:
        return ""
