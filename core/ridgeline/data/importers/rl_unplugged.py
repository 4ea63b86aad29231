"""RL Unplugged's Atari episodes (Gulcehre et al. 2020): TFRecords, read without TensorFlow."""

import functools
import re
import struct
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import cv2
import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from ridgeline.common.images import ImageArray
from ridgeline.data.importers.base import (
    DQN_FRAME_SIZE,
    DQNEpisodeReader,
    EpisodeReader,
    GzipReader,
    ImportedEpisode,
)
from ridgeline.errors import InputError

FILE_NAME_PATTERN = re.compile(r"(?P<run>.+)-[0-9]{5}-of-[0-9]{5}(\.gz)?")

_REQUIRED_FEATURES = ("observations", "actions", "unclipped_rewards", "discounts")
_SHARD_HINT = "Import a shard of atari_episodes_ordered."
_PNG_SIZE_HEADER = b"IHDR" + struct.pack(">II", DQN_FRAME_SIZE, DQN_FRAME_SIZE)
_DECODER_THREADS = 4
"""PNG decoding dominates the import time, and OpenCV releases the GIL for it."""
_DECODE_BATCH_SIZE = 1024


def open_shards(files: Sequence[Path]) -> list[EpisodeReader]:
    return [ShardReader(file) for file in sorted(files)]


class ShardReader(DQNEpisodeReader):
    source = "rl-unplugged"

    def read_episode_lengths(self) -> list[int]:
        lengths = []
        for episode in self.read_episodes(0):
            lengths.append(len(episode.actions))
            # The published `unclipped_rewards` are clipped despite their name, so check them.
            self.rewards_clipped &= bool((np.abs(episode.rewards) <= 1).all())
        return lengths

    def read_episodes(self, skip: int) -> Iterator[ImportedEpisode]:
        with ThreadPool(_DECODER_THREADS) as pool:
            for features in read_examples(self.path, skip):
                yield self._parse_episode(features, pool)

    def _parse_episode(self, features: dict[str, Any], pool: ThreadPool) -> ImportedEpisode:
        if "o_t" in features:
            raise InputError(
                f"{self.path} holds single transitions out of order, not episodes. {_SHARD_HINT}"
            )
        if missing := [name for name in _REQUIRED_FEATURES if name not in features]:
            raise InputError(f"{self.path} has no {', '.join(missing)}. {_SHARD_HINT}")
        images = features["observations"].bytes.value
        actions = np.array(features["actions"].ints.value, np.int64)
        rewards = np.array(features["unclipped_rewards"].floats.value, np.float32)
        discounts = features["discounts"].floats.value
        if not len(images) == len(actions) == len(rewards) == len(discounts):
            raise InputError(
                f"{self.path} has an episode whose lengths do not match: {len(images)} frames, "
                f"{len(actions)} actions, {len(rewards)} rewards and {len(discounts)} discounts. "
                "Copy it again."
            )
        terminated = len(discounts) > 0 and discounts[-1] == 0
        # Record row t holds the reward of action t + 1, so the first action's reward is unknown.
        rewards = np.insert(rewards, 0, 0)[:-1]
        frames = (
            frame
            for start in range(0, len(images), _DECODE_BATCH_SIZE)
            for frame in pool.map(self._decode_png, images[start : start + _DECODE_BATCH_SIZE])
        )
        return ImportedEpisode(frames, actions, rewards, terminated)

    def _decode_png(self, png: bytes) -> ImageArray:
        # The size is checked first, because a small PNG can decode to a huge image.
        has_expected_size = png[12:24] == _PNG_SIZE_HEADER
        image = (
            cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_GRAYSCALE)
            if has_expected_size
            else None
        )
        if image is None:
            raise InputError(f"{self.path} has a frame that is not an 84x84 PNG. Copy it again.")
        return image.astype(np.uint8, copy=False)[..., None]


MAX_RECORD_BYTES = 256 << 20

_Field = descriptor_pb2.FieldDescriptorProto
_MESSAGES: dict[str, list[tuple[str, Any, bool]]] = {  # each field's name, type and repetition
    "Bytes": [("value", _Field.TYPE_BYTES, True)],
    "Floats": [("value", _Field.TYPE_FLOAT, True)],
    "Integers": [("value", _Field.TYPE_INT64, True)],
    "Feature": [
        ("bytes", "Bytes", False),
        ("floats", "Floats", False),
        ("ints", "Integers", False),
    ],
    "Entry": [("name", _Field.TYPE_STRING, False), ("feature", "Feature", False)],
    "Features": [("entries", "Entry", True)],
    "Example": [("features", "Features", False)],
}


def read_examples(path: Path, skip: int = 0) -> Iterator[dict[str, Any]]:
    """Each record's features by name. Each has `bytes`, `floats` and `ints`, with a `value`."""
    for number, record in enumerate(_read_records(path)):
        if number < skip:
            continue
        try:
            example = _build_example_type().FromString(record)
        except message.DecodeError:
            raise InputError(
                f"Record {number} of {path} is not a TensorFlow Example. Import an episode shard."
            ) from None
        yield {entry.name: entry.feature for entry in example.features.entries}


def _read_records(path: Path) -> Iterator[bytes]:
    with GzipReader(path) as stream:
        while not stream.is_at_end():
            (size,) = struct.unpack("<Q", _read_checksummed(stream, 8))
            if size > MAX_RECORD_BYTES:
                raise InputError(
                    f"{path} has a record over {MAX_RECORD_BYTES >> 20} MiB, more than any "
                    "episode takes. Import an episode shard."
                )
            yield _read_checksummed(stream, size)


def _read_checksummed(stream: GzipReader, size: int) -> bytes:
    """Read `size` bytes and verify the masked CRC-32C that follows them."""
    data = stream.read(size)
    crc = google_crc32c.value(data)
    if stream.read(4) != struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32):
        raise InputError(f"{stream.path} is corrupt: a record fails its checksum. Copy it again.")
    return data


@functools.cache
def _build_example_type() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message_type = file.message_type.add(name=name)
        for number, (field, field_type, repeated) in enumerate(fields, start=1):
            label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
            type_argument: dict[str, Any] = {
                "type_name" if field_type in _MESSAGES else "type": field_type
            }
            message_type.field.add(name=field, number=number, label=label, **type_argument)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
