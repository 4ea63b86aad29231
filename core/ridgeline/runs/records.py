"""The records in a run directory. With `directory.py`, this defines the format on disk.

Readers ignore unknown keys, so a field with a default can be added freely. Any other change needs a
new `RUN_FORMAT_VERSION` and a migration. `msgspec.field(name=...)` gives a field's stored key.
"""

import re
from typing import Any, Literal

import msgspec

RUN_FORMAT_VERSION = 2

FINAL_EVALUATION = "final"
"""The name of the evaluation that ends a budget. Only those are results."""

RunState = Literal[
    "queued", "running", "paused", "finished", "stopped", "failed", "killed", "unreachable",
    "unreadable",
]  # fmt: skip
ControlRequest = Literal["pause", "stop"]
HoldCause = Literal["user", "failures", "disk", "slurm"]

STATE_AFTER_REQUEST: dict[ControlRequest, RunState] = {"pause": "paused", "stop": "stopped"}
"""The state that each request leads to."""


class UserSnapshot(msgspec.Struct, frozen=True):
    """The archive of a user's source, and where that source was at launch."""

    hash: str
    import_roots: dict[str, str]
    """The directory of each top-level file or package in the archive."""
    working_directory: str


class EngineSnapshot(msgspec.Struct, frozen=True):
    """The archive of an editable install of ridgeline."""

    engine_hash: str
    protocol: int


class GitState(msgspec.Struct, frozen=True):
    commit: str
    dirty: bool
    """Whether tracked files differed from the commit, or the snapshot has untracked ones."""


class InitialWeights(msgspec.Struct, frozen=True):
    """The weights that `start_from` named at launch."""

    hash: str
    """Empty for a run of format 1, which did not keep them."""
    run: str
    step: int

    @property
    def public_name(self) -> str:
        """`run` if it is a generated id. A name that the user chose may be personal."""
        return self.run if re.fullmatch(r"[a-z0-9-]+-[0-9a-f]{6}", self.run) else "run"


class Revision(msgspec.Struct, frozen=True):
    """The budget, worker count and source that a run trained with until a resume changed one."""

    until_checkpoint: int
    until_step: int
    steps: int
    workers: Any
    """The value of `agent.workers`; None for an agent without that setting."""
    source: str


class RunMetadata(msgspec.Struct, frozen=True, omit_defaults=True):
    """`run.json`: written when the run is made, and when it is resumed."""

    format: int
    created: float = 0.0
    presets: tuple[str, ...] = ()
    variant: str = ""
    """The preset that `sweep.preset` chose."""
    code_hash: str = msgspec.field(default="", name="code")
    """Hash of ridgeline's training code when the run was made or last took the installed one."""
    source_hash: str = msgspec.field(default="", name="source")
    """Hash of the user's source. It stays in an export, unlike the snapshots."""
    user_snapshot: UserSnapshot | None = None
    engine_snapshot: EngineSnapshot | None = None
    git: GitState | None = None
    initial_weights: InitialWeights | None = None
    observation: str = ""
    """How a Gymnasium environment's observation is read, according to the launch check."""
    revisions: tuple[Revision, ...] = ()
    """Oldest first."""


class RunStatus(msgspec.Struct, frozen=True):
    """`status.json`: replaced at every change, and each second by a worker as its heartbeat."""

    state: RunState = "queued"
    """As last written. `lease.resolve_state` detects a worker that has since died."""
    lease_token: str = msgspec.field(default="", name="ticket")
    """Regenerated whenever the run is queued. Only the worker that holds it may write."""
    time: float = 0.0
    host: str = ""
    pid: int | None = None
    process_fingerprint: str = msgspec.field(default="", name="process")
    """The boot id and start time of `pid`, to detect pid reuse."""
    directory_inode: str = msgspec.field(default="", name="place")
    """The run directory's inode, which differs in a copy of the directory."""
    job_id: str = msgspec.field(default="", name="job")
    """Slurm's job id."""
    device: str = ""
    cores: int = 0
    """The cores allocated to its worker."""
    step: int = 0
    checkpoint: int = 0
    """Number of the latest checkpoint, which tells a lost one from one that was never taken."""
    phase: str = ""
    phase_progress: float | None = msgspec.field(default=None, name="phase_done")
    """The completed fraction of a phase that takes no steps."""
    steps_per_second: float | None = msgspec.field(default=None, name="rate")
    """Over a recent window."""
    remaining_seconds: float | None = msgspec.field(default=None, name="left")
    """To the end of the run; during a phase that takes no steps, to the end of that phase."""
    score: float | None = None
    """Mean of the latest training episodes."""
    score_curve: tuple[float, ...] = msgspec.field(default=(), name="curve")
    """Mean scores over equal spans of steps: a sparkline without reading the metrics."""
    message: str = ""
    """Why it failed or waits, or the agent's notice."""
    hold: HoldCause | None = None
    """Of a queued run: what prevents it from starting until the user acts."""


class Attempt(msgspec.Struct, frozen=True):
    """A row of `attempts.jsonl`: the provenance of one worker."""

    time: float
    step: int
    host: str
    device: str
    code_hash: str = msgspec.field(name="code")
    versions: dict[str, str]
    dataset_hash: str = msgspec.field(default="", name="dataset")
    """Hash of the demonstrations."""
    source_hash: str = msgspec.field(default="", name="source")
    """Hash of the user's source."""


class Evaluation(msgspec.Struct, frozen=True, omit_defaults=True):
    """A row of `evaluations.jsonl`."""

    step: int
    time: float
    episodes: int
    score: float
    file: str
    """Name of the file in `evaluations/` that has a row per episode."""
    settings: dict[str, Any]
    """The `seed` and the `env` and `eval` tables of the evaluation."""
    changes: dict[str, Any] = {}
    """The `env.*` settings that differed from the run's own."""
    progress: float | None = None
    goal_rate: float | None = None
    success_rate: float | None = None
    """The fraction of episodes whose final `info` has a true `is_success`."""
    normalised: float | None = None
    """Human-normalised score, on Atari."""
    name: str = ""
    """`FINAL_EVALUATION`, or a name that is unique in the run. Format 1 has none."""
    revision: int = 0
    """Of a final evaluation: how many revisions the run had."""
    distinct_episodes: int | None = None
    """How many episodes differ in an observation, an action or the score. None in format 1."""
    source: str = ""
    """Hash of the user's source that it executed."""
