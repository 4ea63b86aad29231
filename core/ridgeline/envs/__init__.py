"""Environments. Importing this package registers `ridgeline/Path-v0` with Gymnasium."""

import gymnasium

# String entry points, so that numba is imported only by `gymnasium.make`.
gymnasium.register(
    "ridgeline/Path-v0",
    entry_point="ridgeline.envs.path.simulator:PathEnv",
    vector_entry_point="ridgeline.envs.path.simulator:make_vector_env",
)
