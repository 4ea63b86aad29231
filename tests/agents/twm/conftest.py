import numpy as np
import pytest
import torch

from ridgeline.data.metadata import Provenance
from ridgeline.data.store import Dataset
from ridgeline.data.writer import EpisodeCompressor, open_dataset_writer


@pytest.fixture(autouse=True, scope="module")
def single_torch_thread():
    """More threads only slow networks of this size."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def dataset():
    """A teacher whose action, 0 to 2, is the colour that the newest frame shows."""
    rng = np.random.default_rng(0)
    with open_dataset_writer("colours") as draft:
        for _ in range(10):
            packer = EpisodeCompressor()
            for action in rng.integers(3, size=60):
                frame = np.zeros((32, 32, 3), np.uint8)
                frame[..., action] = rng.integers(200, 256)
                packer.add_step(frame, int(action), 0.0)
            draft.add_episodes([packer.finish_episode(terminated=True)])
        draft.commit(Provenance("run", "a test", {"kind": "path"}, tuple("abcdef"), "none"))
    return Dataset("colours")
