"""Stateless random number streams, derived from a run's seed."""

import zlib

import numpy as np
import torch


def make_rng(seed: int, stream: str, counter: int = 0) -> np.random.Generator:
    """The generator for use number `counter` of the named `stream`.

    There is no state to checkpoint, and a new stream leaves the others unchanged. Renaming a
    `stream` changes its numbers, and with them every run that uses it.
    """
    return np.random.default_rng([seed, zlib.crc32(stream.encode()), counter])


def seed_torch(rng: np.random.Generator, device: torch.device) -> None:
    """Seed torch's global generator for `device`: dropout and CUDA graphs use no other."""
    seed = int(rng.integers(2**63))
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
