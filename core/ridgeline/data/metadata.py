"""Dataset metadata and dataset paths. docs/data.md specifies the format.

Readers ignore unknown keys, so adding a field with a default needs no new format version.
"""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from ridgeline.common.paths import get_data_directory
from ridgeline.data.mismatches import UNCHECKED_MINARI_FRAMES, get_dqn_replay_mismatches
from ridgeline.errors import InputError, suggest_closest

DATASET_FORMAT_VERSION = 1
DATASET_REVISION = 1
METADATA_FILE, FRAMES_FILE, STEPS_FILE = "dataset.json", "frames.bin", "steps.zst"
DEFAULT_FRAME_COUNT = 700_000
MAX_FRAME_COUNT = 10_000_000

FrameDtype = Literal["uint8", "float32"]

_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


class Provenance(msgspec.Struct, frozen=True):
    """The source of a dataset and the preprocessing of its frames."""

    source: str
    """`teacher`, `run`, `dqn-replay`, `rl-unplugged` or `minari`."""
    origin: str
    """The teacher's name, the run id or the imported path."""
    env: dict[str, Any]
    """The known `env.*` settings."""
    action_names: tuple[str, ...]
    preprocessing: str
    rewards_clipped: bool = False
    player_score: float | None = None
    """The mean evaluation score of the behaviour policy, if known."""
    rom: str = ""
    """MD5 of the ROM, if known."""
    seed: int | None = None
    mismatches: tuple[str, ...] = ()
    """How the frames differ from the environment's. Cloning refuses a dataset with any."""

    @property
    def game(self) -> str:
        return get_task_name(self.env)


class DatasetMetadata(msgspec.Struct, frozen=True):
    """`dataset.json`."""

    format: int
    created: float
    provenance: Provenance
    frame_count: int = msgspec.field(name="frames")
    episode_count: int = msgspec.field(name="episodes")
    score: float | None
    """Mean return of the complete episodes."""
    shape: tuple[int, ...]
    dtype: FrameDtype
    block_size: Annotated[int, msgspec.Meta(ge=1)] = msgspec.field(name="block")
    """Frames per compressed block."""
    checksums: dict[str, str]
    """SHA-256 of the other files."""
    revision: int = 0
    """Revision 0 stored no `mismatches`, and stored RL Unplugged's rewards one row early."""

    @property
    def has_images(self) -> bool:
        """Whether frames are images. The format stores those as (H, W, C), and all else as (F,)."""
        return len(self.shape) == 3

    @property
    def has_early_rewards(self) -> bool:
        """Whether the stored row t holds the reward of action t + 1."""
        return self.revision == 0 and self.provenance.source == "rl-unplugged"

    @property
    def stored_hash(self) -> str:
        """A hash of the stored frames and steps, independent of name, date and provenance."""
        return _compute_hash([self.shape, self.dtype, self.checksums])

    @property
    def hash(self) -> str:
        """A hash of the data as `Dataset` returns it, which is after correcting early rewards."""
        if self.has_early_rewards:
            return _compute_hash([self.stored_hash, "rewards delayed"])
        return self.stored_hash


def _compute_hash(content: list[Any]) -> str:
    return hashlib.sha256(msgspec.json.encode(content, order="sorted")).hexdigest()[:16]


def get_task_name(env: dict[str, Any]) -> str:
    """The Atari game, the Gymnasium id, or `path`."""
    return str(env.get("game") or env.get("id") or env.get("kind"))


def get_dataset_path(name: str) -> Path:
    if not _NAME_PATTERN.fullmatch(name):
        raise InputError(
            f"{name[:100]!r} is not a valid dataset name. Use up to 100 letters, digits, dots, "
            "dashes and underscores, beginning with a letter or a digit."
        )
    return get_data_directory() / name


def list_dataset_names() -> list[str]:
    directories = (metadata.parent for metadata in get_data_directory().glob(f"*/{METADATA_FILE}"))
    return sorted(
        directory.name for directory in directories if _NAME_PATTERN.fullmatch(directory.name)
    )


def read_dataset_metadata(name: str) -> DatasetMetadata:
    path = get_dataset_path(name)
    if not path.exists():
        known_names = list_dataset_names()
        hint = (
            suggest_closest(name, known_names)
            if known_names
            else "Make one with `ridgeline data record`."
        )
        raise InputError(f"There is no dataset {name!r} in {path.parent}. {hint}")
    try:
        text = (path / METADATA_FILE).read_bytes()
        if (
            version := msgspec.json.decode(text, type=_FormatHeader).format
        ) > DATASET_FORMAT_VERSION:
            raise InputError(
                f"Dataset {name} is in format {version}, and this ridgeline reads up to "
                f"{DATASET_FORMAT_VERSION}. Upgrade ridgeline."
            )
        metadata = msgspec.json.decode(text, type=DatasetMetadata)
    except (OSError, ValueError, RecursionError):
        raise make_corrupt_file_error(path / METADATA_FILE) from None
    if metadata.revision == 0:
        mismatches = _infer_mismatches(metadata.provenance)
        provenance = msgspec.structs.replace(metadata.provenance, mismatches=mismatches)
        return msgspec.structs.replace(metadata, provenance=provenance)
    return metadata


def _infer_mismatches(provenance: Provenance) -> tuple[str, ...]:
    if provenance.source in ("dqn-replay", "rl-unplugged"):
        return get_dqn_replay_mismatches(provenance.game)
    return (UNCHECKED_MINARI_FRAMES,) if provenance.source == "minari" else ()


def make_corrupt_file_error(file: Path) -> InputError:
    return InputError(
        f"{file} is missing or corrupt. Restore it from a backup, or delete its directory and "
        "create the dataset again."
    )


class _FormatHeader(msgspec.Struct):
    format: int


DatasetSummary = dict[str, Any]


def list_datasets() -> list[DatasetSummary]:
    """Summarize each dataset's metadata. An unreadable one has only `name` and `damage`."""
    summaries = []
    for name in list_dataset_names():
        try:
            summaries.append(summarize_metadata(name, read_dataset_metadata(name)))
        except InputError as error:
            summaries.append({"name": name, "damage": str(error)})
    return summaries


def summarize_metadata(name: str, metadata: DatasetMetadata) -> DatasetSummary:
    path = get_dataset_path(name)
    return {
        "name": name,
        "path": str(path),
        "hash": metadata.hash,
        "created": metadata.created,
        "bytes": sum(file.stat().st_size for file in path.iterdir()),
        "game": metadata.provenance.game,
        "frames": metadata.frame_count,
        "episodes": metadata.episode_count,
        "score": metadata.score,
        "shape": metadata.shape,
        **msgspec.structs.asdict(metadata.provenance),
    }
