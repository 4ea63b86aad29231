"""The interface between an agent and the training loop, evaluation and playback.

N environments, S stacked observations, A actions; H, W, C image height, width and channels.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, get_type_hints

import numpy as np
import torch
from numpy.typing import NDArray

from ridgeline.agents.common.distributions import Categorical, Distribution
from ridgeline.agents.common.frame_stack import Sight
from ridgeline.common.playback_messages import Steering, SteeringEffect
from ridgeline.data.frame_storage import ArrayDict
from ridgeline.envs.base import Envs, Episode, get_space_name
from ridgeline.settings.base import Table
from ridgeline.settings.schema import Settings

if TYPE_CHECKING:
    from ridgeline.data.store import Dataset


class Work(NamedTuple):
    """The progress of a phase without environment steps, in that phase's units."""

    done: int
    total: int


@dataclass
class Progress:
    """The result of one call of `Agent.advance`."""

    step: int
    """Environment steps so far."""
    phase: str = "training"
    work: Work | None = None
    """Set during a phase without environment steps, such as pretraining."""
    episodes: Sequence[Episode] = ()
    means: Mapping[str, float] = field(default_factory=dict)
    """Metrics that are averaged into the next logged row, such as losses."""
    totals: Mapping[str, float] = field(default_factory=dict)
    """Metrics whose latest value is logged, such as the update count."""
    notice: str = ""
    """A message to the user, displayed for as long as it is reported."""
    finished: bool = False


class Decision:
    """A policy's output for N observations.

    The caller samples the actions, so evaluation never advances the agent's generators.
    """

    def __init__(
        self,
        probabilities: NDArray[Any] | None = None,
        values: NDArray[Any] | None = None,
        *,
        distribution: Distribution | None = None,
        state: NDArray[Any] | None = None,
    ) -> None:
        """Pass `probabilities` (N, A) of discrete actions, or any other action `distribution`.

        `values` (N,) are state values. `state` (N, ...) is a recurrent policy's next state.
        """
        if distribution is None and isinstance(probabilities, np.ndarray):
            distribution = Categorical(probabilities)
        elif distribution is None or probabilities is not None:
            raise TypeError("Decision takes a NumPy array of probabilities, or distribution=...")
        self.distribution: Distribution = distribution
        if values is None:
            values = np.zeros(len(next(iter(distribution))), np.float32)
        self.values: NDArray[Any] = values
        self.state = state

    @property
    def probabilities(self) -> NDArray[Any]:
        """(N, A), if the distribution is categorical."""
        if not isinstance(self.distribution, Categorical):
            raise AttributeError(f"A {type(self.distribution).__name__} has no probabilities.")
        return self.distribution.probabilities

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return iter((self.probabilities, self.values))


class Tape(NamedTuple):
    """Replay rows `start` to `stop`, indexed from the run's first row. Rows are immutable."""

    start: int
    stop: int
    read: Callable[[int, int], ArrayDict]
    """Maps a range of row indices to arrays whose first axis is the row."""


@dataclass
class Snapshot:
    """The state from which an agent resumes."""

    weights: dict[str, torch.Tensor]
    """Sufficient for `Agent.act`."""
    training: dict[str, Any]
    """The rest: tensors, arrays, numbers, strings, bytes and None, in dicts, lists and tuples."""
    replay: Tape | None = None
    """Only the rows that no earlier checkpoint contains are read and written."""


class WorkerConnection(Protocol):
    """One end of the pipe between a run's main process and a worker process."""

    def send(self, message: Any) -> None: ...

    def poll(self) -> bool:
        """Whether `recv` would return without blocking."""

    def recv(self) -> Any: ...


class Spawn(Protocol):
    def __call__(self, target: Callable[..., None], *args: Any) -> WorkerConnection:
        """Run `target(connection, *args)` in a new process, which exits with this one."""


@dataclass(frozen=True)
class Context:
    """Resources from the training loop. An agent that is only evaluated gets the defaults."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    spawn: Spawn | None = None
    dataset: "Dataset | None" = None
    """The demonstrations, if the settings have a dataset request."""


class Policy(Protocol):
    """The part of an agent that evaluation uses."""

    sight: Sight
    initial_state: NDArray[Any] | None

    def act(self, stacks: NDArray[Any], state: NDArray[Any] | None = None) -> Decision: ...


class FramePredictor(Protocol):
    """A world model's open-loop prediction of one episode."""

    def predict_frame(self, action: int) -> NDArray[np.uint8]:
        """Advance by `action`, and return the predicted frame (H, W, C)."""


class SteeredPolicy(Policy, Protocol):
    """A policy whose hidden activations playback can shift along a principal component."""

    is_fitted: bool
    """Whether the components are current. The caller clears it when the weights change."""

    def fit_components(
        self,
        read_training_state: Callable[[], dict[str, Any] | None],
        stack_batches: Iterable[NDArray[Any]],
    ) -> None:
        """Take the components from the checkpoint, or else fit them on batches (N, S, ...)."""

    def set_steering(self, steering: Steering | None) -> None:
        """Set the shift for later calls. A `steering` requires fitted components."""

    def compare_policies(self) -> tuple[NDArray[Any], NDArray[Any], SteeringEffect | None]:
        """The probabilities (A,) without and with the shift, on the last observation."""


class Agent(ABC):
    """A learning algorithm. It never accesses files, signals or the terminal.

    The constructor builds only the networks. Environments, replay buffers and processes are
    created by `advance` or `load`, so that evaluation starts quickly.
    """

    sight: Sight
    initial_state: NDArray[Any] | None = None
    """A recurrent policy's state at the start of an episode, for one environment."""
    options: Table
    """A user's agent declares its settings by narrowing this type, and reads their values here."""

    def __init__(self, settings: Settings, context: Context) -> None:
        self.settings = settings
        self.context = context
        if settings.agent.user_class:
            self.options = settings.agent.user_class.decode_options(self.get_options_type())

    @classmethod
    def get_options_type(cls) -> type[Table]:
        options_type: type[Table] = get_type_hints(cls)["options"]
        return options_type

    @abstractmethod
    def advance(self) -> Progress:
        """Do one short unit of training. A pause waits for it, and `save` may follow any call.

        It never exceeds `settings.steps`, and keeps reporting `finished` once it has reached them.
        """

    def flush_pending_work(self) -> Progress | None:
        """Wait for the work of other processes, and report it. It precedes every `save`."""
        return None

    @abstractmethod
    def act(self, stacks: NDArray[Any], state: NDArray[Any] | None = None) -> Decision:
        """The evaluation policy on observations (N, S, ...). It does not modify the agent.

        `state` (N, ...) is passed only if the agent has an `initial_state`.
        """

    @abstractmethod
    def save(self) -> Snapshot: ...

    @abstractmethod
    def load_weights(self, weights: dict[str, torch.Tensor]) -> None:
        """Load CPU weights from `save`, possibly of another run, to act or to start from."""

    @abstractmethod
    def load(self, training: dict[str, Any], replay: Iterable[tuple[int, ArrayDict]]) -> None:
        """Resume from a snapshot, after `load_weights`. `settings.steps` may have increased.

        `replay` yields consecutive blocks with the index of their first row. The first block may
        begin before the tape's `start`.
        """

    def close(self) -> None:  # noqa: B027 - an agent may hold no resources
        """Release environments and processes."""

    def create_frame_predictor(self, stack: NDArray[Any]) -> FramePredictor | None:
        """For playback: an open-loop prediction from one observation (S, H, W, C), if any."""
        return None

    def create_steered_policy(self) -> SteeredPolicy | None:
        """For playback. It is None unless the settings' `supports_steering` is true."""
        return None

    def check_action_space(self, envs: Envs) -> None:
        """Raise `InputError` unless the settings' `action_spaces` include that of `envs`."""
        self.settings.agent.check_action_space(get_space_name(envs.action_space), "The environment")
