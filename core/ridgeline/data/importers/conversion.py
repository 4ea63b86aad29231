"""Converting another project's files to a dataset, after detecting their format and game."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ridgeline.common import atari_roms
from ridgeline.common.images import ImageArray, preprocess_image
from ridgeline.data.importers import dqn_replay, minari, rl_unplugged
from ridgeline.data.importers.base import EpisodeReader, ImportedEpisode
from ridgeline.data.metadata import Provenance
from ridgeline.data.writer import CompressedEpisode, EpisodeCompressor, open_dataset_writer
from ridgeline.errors import InputError
from ridgeline.settings.environments import ATARI_GAMES, find_game_name


class _ReaderTail(NamedTuple):
    """The last `frame_count` frames of a reader."""

    reader: EpisodeReader
    lengths: list[int]
    frame_count: int


def import_dataset(
    path: Path, game: str, name: str, frames: int
) -> Generator[tuple[int, int], None, None]:
    """Store the last `frames` frames of complete episodes. Yields (frames done, total)."""
    action_names = atari_roms.get_action_names(atari_roms.create_emulator(game))
    with open_dataset_writer(name) as writer:
        tails = _select_last_frames(find_episode_readers(path), frames)
        if not tails:
            raise InputError(f"{path} contains no complete episode. Import a longer recording.")
        done, total = 0, sum(tail.frame_count for tail in tails)
        for tail in tails:
            for episode in _compress_episodes(tail, game, len(action_names)):
                writer.add_episodes([episode])
                done += len(episode.actions)
                yield done, total
        writer.commit(_make_provenance([tail.reader for tail in tails], game, action_names))


def _select_last_frames(readers: Sequence[EpisodeReader], frames: int) -> list[_ReaderTail]:
    tails: list[_ReaderTail] = []
    for reader in reversed(readers):
        if frames and (taken := min(frames, sum(lengths := reader.read_episode_lengths()))):
            tails.insert(0, _ReaderTail(reader, lengths, taken))
            frames -= taken
    return tails


def _compress_episodes(
    tail: _ReaderTail, game: str, action_count: int
) -> Iterator[CompressedEpisode]:
    reader, lengths, frame_count = tail
    excess = sum(lengths) - frame_count
    skip = int(np.cumsum(lengths).searchsorted(excess, side="right"))
    trim = excess - sum(lengths[:skip])
    is_game_validated = False
    for episode in reader.read_episodes(skip):
        if not len(episode.actions):
            continue
        compressor = EpisodeCompressor()
        steps = itertools.zip_longest(
            episode.frames, episode.actions.tolist(), episode.rewards.tolist()
        )
        for step, (frame, action, reward) in enumerate(steps):
            if frame is None or action is None or reward is None:
                raise _make_invalid_episode_error(reader, "unequal frame, action and reward counts")
            if not is_game_validated:
                validate_game(reader, frame, game)
                is_game_validated = True
            if step >= trim:
                compressor.add_step(frame, action, reward)
        _validate_episode(reader, episode, game, action_count)
        yield compressor.finish_episode(terminated=episode.terminated, complete=not trim)
        trim = 0


def _validate_episode(
    reader: EpisodeReader, episode: ImportedEpisode, game: str, action_count: int
) -> None:
    if episode.actions.dtype.kind not in "iu" or episode.actions.min() < 0:
        raise _make_invalid_episode_error(reader, "negative or non-integer actions")
    if not np.isfinite(episode.rewards).all():
        raise _make_invalid_episode_error(reader, "a non-finite reward")
    if reader.declared_action_count not in (None, action_count):
        raise make_wrong_game_error(
            reader, game, f"it has {reader.declared_action_count} actions, not {action_count}"
        )
    if (max_action := episode.actions.max()) >= action_count:
        raise make_wrong_game_error(
            reader, game, f"it has action {max_action}, and {game} has 0 to {action_count - 1}"
        )


def _make_invalid_episode_error(reader: EpisodeReader, defect: str) -> InputError:
    return InputError(f"{reader.path} has an episode with {defect}. Copy it again.")


def _make_provenance(
    readers: Sequence[EpisodeReader], game: str, action_names: tuple[str, ...]
) -> Provenance:
    first, last = readers[0], readers[-1]
    env: dict[str, Any] = {"kind": "atari", "game": game}
    if last.sticky_action_probability is not None:
        env["sticky"] = last.sticky_action_probability
    return Provenance(
        source=last.source,
        origin=str(first.path.absolute()) + (f" to {last.path.name}" if readers[1:] else ""),
        env=env,
        action_names=action_names,
        preprocessing=last.preprocessing,
        mismatches=last.get_mismatches(game),
        rewards_clipped=all(reader.rewards_clipped for reader in readers),
    )


MAX_DEPTH = 4
MAX_ENTRIES = 100_000

_ReaderFactory = Callable[[Sequence[Path]], list[EpisodeReader]]


def find_episode_readers(path: Path) -> list[EpisodeReader]:
    """The readers of one run, oldest first. `path` is one of its files or a parent directory."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_file():  # an unrecognised file can only be a renamed shard
        open_readers, _ = _detect_format(path) or (rl_unplugged.open_shards, "")
        return open_readers([path])
    for depth in range(1, MAX_DEPTH + 1):
        runs: dict[tuple[_ReaderFactory, str], list[Path]] = defaultdict(list)
        for file in sorted(itertools.islice(path.glob("/".join("*" * depth)), MAX_ENTRIES)):
            if run := _detect_format(file):
                runs[run].append(file)
        if len(runs) > 1:
            *_, (first, *_) = runs.values()
            example = (
                first if rl_unplugged.FILE_NAME_PATTERN.fullmatch(first.name) else first.parent
            )
            raise InputError(f"{path} holds {len(runs)} runs. Name one of them, such as {example}.")
        for (open_readers, _), files in runs.items():
            return open_readers(files)
    raise InputError(
        f"{path} holds no DQN Replay checkpoint, RL Unplugged shard or Minari dataset within "
        f"{MAX_DEPTH} levels. Name the directory of the files."
    )


def _detect_format(file: Path) -> tuple[_ReaderFactory, str] | None:
    """The reader factory for `file`, and a key that all files of its run share."""
    if dqn_replay.FILE_NAME_PATTERN.fullmatch(file.name):
        return dqn_replay.open_checkpoints, str(file.parent)
    if shard := rl_unplugged.FILE_NAME_PATTERN.fullmatch(file.name):
        return rl_unplugged.open_shards, str(file.with_name(shard["run"]))
    if minari.is_minari_file(file):
        return minari.open_dataset, str(file.parent)
    return None


MIN_SAME_GAME_CORRELATION = 0.9
"""Minimum correlation between two initial screens of the same game."""

_THUMBNAIL_SIZE = 32
_INITIAL_FRAME_COUNT = 150
"""Enough to cover the no-ops with which a recorded game may begin."""
_PARENT_DIRECTORY_COUNT = 3


def validate_game(reader: EpisodeReader, first_frame: ImageArray, game: str) -> None:
    """Raise if the metadata, `first_frame` or directory name indicates another game."""
    if reader.declared_game:
        if find_game_name(reader.declared_game) != game:
            raise make_wrong_game_error(reader, game, f"it was played on {reader.declared_game}")
    elif compute_game_similarity(first_frame, game) < MIN_SAME_GAME_CORRELATION:
        best_similarity, best_game = max(
            (compute_game_similarity(first_frame, other), other) for other in ATARI_GAMES
        )
        if best_similarity >= MIN_SAME_GAME_CORRELATION:
            raise make_wrong_game_error(reader, game, f"its frames show {best_game}")
        directories = reader.path.absolute().parents[:_PARENT_DIRECTORY_COUNT]
        named_games = (find_game_name(directory.name) for directory in directories)
        if (named_game := next(filter(None, named_games), game)) != game:
            raise make_wrong_game_error(reader, game, f"its directory is named {named_game}")


def make_wrong_game_error(reader: EpisodeReader, game: str, evidence: str) -> InputError:
    return InputError(f"{reader.path} is not {game}: {evidence}. Check --game and the path.")


def compute_game_similarity(image: ImageArray, game: str) -> float:
    """The highest correlation of `image` with the emulator's first frames of `game`."""
    emulator, screens = atari_roms.create_emulator(game), [image]
    for _ in range(_INITIAL_FRAME_COUNT):
        screens.append(emulator.getScreenGrayscale()[..., None])
        emulator.act(0)
    pixels = np.array(
        [preprocess_image(screen, _THUMBNAIL_SIZE, grey=True).ravel() for screen in screens],
        np.float32,
    )
    pixels -= pixels.mean(axis=1, keepdims=True)
    pixels /= np.linalg.norm(pixels, axis=1, keepdims=True) + 1e-6
    return float((pixels[1:] @ pixels[0]).max())
