"""Atari datasets of the Minari library, read through it."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ridgeline.common.images import get_image_shape, preprocess_image
from ridgeline.data.importers.base import DQN_FRAME_SIZE, EpisodeReader, ImportedEpisode
from ridgeline.data.mismatches import JPEG_FRAMES, UNPOOLED_FRAMES
from ridgeline.errors import InputError

FRAME_SIZE = 64
"""Full screens are resized directly to this size, as `AtariEnvs` resizes them for an agent."""

_POOLING_WRAPPERS = ("AtariPreprocessing", "MaxAndSkipObservation")


def is_minari_file(file: Path) -> bool:
    return file.name == "main_data.hdf5" or file.absolute().match("data/metadata.json")


def open_dataset(files: Sequence[Path]) -> list[EpisodeReader]:
    return [MinariReader(files[0].parent)]


class _Metadata(msgspec.Struct):
    """The spaces are required: without them, Minari executes the entry point in the file."""

    observation_space: str
    action_space: str
    jpeg_encoding: bool = True


class MinariReader(EpisodeReader):
    source = "minari"
    rewards_clipped = False

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._translate_errors():
            metadata = msgspec.json.decode((path / "metadata.json").read_bytes(), type=_Metadata)
            import minari

            self._dataset: Any = minari.MinariDataset(path)
        shape = get_image_shape(self._dataset.observation_space)
        self.declared_action_count = getattr(self._dataset.action_space, "n", None)
        if not shape or not self.declared_action_count:
            raise InputError(
                f"{path} does not hold single images with discrete actions. "
                "Import an Atari dataset whose frames are not stacked."
            )
        spec = self._dataset.env_spec
        options = spec.kwargs if spec else {}
        wrappers = spec.additional_wrappers if spec else ()
        self._is_pooled = any(wrapper.name in _POOLING_WRAPPERS for wrapper in wrappers)
        self._is_jpeg = metadata.jpeg_encoding
        self.declared_game = spec.id if spec else ""
        self.sticky_action_probability = options.get("repeat_action_probability")
        self._frame_size = FRAME_SIZE if max(shape) > DQN_FRAME_SIZE else None
        if self._frame_size and options.get("frameskip", 4) != 4 and not wrappers:
            raise InputError(
                f"{path} was played with frameskip {options['frameskip']}, and agents act every "
                "4 frames. Import a dataset with frameskip 4."
            )
        steps = [f"{shape[0]}x{shape[1]} as Minari stored it", "grey"]
        self.preprocessing = ", ".join(
            steps + [f"to {FRAME_SIZE}x{FRAME_SIZE} by area"] * bool(self._frame_size)
        )

    def get_mismatches(self, game: str) -> tuple[str, ...]:
        applies = {JPEG_FRAMES: self._is_jpeg, UNPOOLED_FRAMES: not self._is_pooled}
        return tuple(mismatch for mismatch in applies if applies[mismatch])

    def read_episode_lengths(self) -> list[int]:
        with self._translate_errors():
            metadata = self._dataset.storage.get_episode_metadata(self._dataset.episode_indices)
            return [int(episode["total_steps"]) for episode in metadata]

    def read_episodes(self, skip: int) -> Iterator[ImportedEpisode]:
        with self._translate_errors():
            for episode in self._dataset.iterate_episodes(self._dataset.episode_indices[skip:]):
                observations = episode.observations[:-1]  # the last one has no action
                frames = [
                    preprocess_image(np.atleast_3d(image), self._frame_size, grey=True)
                    for image in observations
                ]
                yield ImportedEpisode(
                    iter(frames), episode.actions, episode.rewards, bool(episode.terminations[-1])
                )

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            raise InputError(
                f"Reading {self.path} needs a package that is not installed ({error}). "
                "Install it: pip install 'minari[hdf5]'."
            ) from None
        except Exception as error:  # Minari and its back ends raise many exception types
            cause = str(error).partition("\n")[0][:200] or type(error).__name__
            raise InputError(
                f"{self.path} is not a valid Minari dataset: {cause}. Copy it again."
            ) from None
