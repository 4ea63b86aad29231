"""Creating the environments that a run's settings specify."""

from ridgeline.envs.base import Envs
from ridgeline.settings.environments import AtariSettings, PathSettings
from ridgeline.settings.schema import EnvSettings


def make_envs(
    settings: EnvSettings,
    count: int,
    seed: int,
    *,
    training: bool,
    worker: int = 0,
    eval_noops: int = 0,
) -> Envs:
    """Up to `count` environments. `seed` is any non-negative integer.

    `training` selects the training protocol instead of the evaluation protocol. `worker` is the
    index of the calling process, which selects its Malmo server. `eval_noops` is `eval.noops`.
    """
    # Imported on demand: each backend is slow to import.
    if isinstance(settings, PathSettings):
        return make_path_envs(settings, count, seed, worker, training)
    if isinstance(settings, AtariSettings):
        from ridgeline.envs.atari import AtariEnvs

        return AtariEnvs(settings, count, seed, training, eval_noops)
    from ridgeline.envs.gym import GymEnvs

    return GymEnvs(settings, count, seed, training)


def make_path_envs(
    settings: PathSettings, count: int, seed: int, worker: int = 0, training: bool = True
) -> Envs:
    """`count` simulated environments, or one on the Malmo server with index `worker`."""
    if not settings.malmo_addresses:
        from ridgeline.envs.path.simulator import Simulator

        return Simulator(settings, count, seed, training)
    settings.validate_worker_count(worker + 1)
    # Imported on demand: malmoenv and OpenCV take time and memory that the simulator does not need.
    from ridgeline.envs.path.malmo.backend import MalmoEnvs

    return MalmoEnvs(settings, seed, settings.malmo_addresses[worker], training)
