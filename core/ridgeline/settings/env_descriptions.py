"""What the launch check found out about Gymnasium environments, which settings alone do not show.

The check executes user code in a subprocess. Its latest results stay in this process, so that
resource estimates and run metadata can read them without executing anything.
"""

import math

import msgspec

from ridgeline.settings.base import TaggedTable


class EnvDescription(msgspec.Struct, frozen=True):
    action_space: str
    """The name of its Gymnasium class."""
    observation: str
    """How each component of the observation is read."""
    grey_channel_count: int
    """Channels of all image components after greyscale conversion; 0 if there are no images."""
    feature_count: int
    """The size of the other components, flattened."""
    warnings: tuple[str, ...] = ()
    """Problems that do not prevent training."""

    def count_observation_bytes(self, image_size: int) -> int:
        """Of one observation, with greyscale images of `image_size` x `image_size` pixels."""
        if not self.grey_channel_count:
            return 4 * self.feature_count
        pixel_count = image_size**2
        return pixel_count * (self.grey_channel_count + math.ceil(self.feature_count / pixel_count))


ENV_DESCRIPTIONS: dict[TaggedTable, EnvDescription | None] = {}
"""By the `env` table. None if the environment cannot be created on this machine."""
