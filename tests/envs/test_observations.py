import numpy as np
import pytest
from gymnasium import spaces

from ridgeline.agents.common.normalizer import WEIGHTS_KEY, Normalizer
from ridgeline.envs.base import ImageSpace, View
from ridgeline.envs.observations import ObservationAdapter
from ridgeline.errors import InputError, RidgelineError
from ridgeline.settings.environments import GymSettings

RGB = np.random.default_rng(0).integers(256, size=(40, 48, 3), dtype=np.uint8)
STACK = np.stack([RGB, RGB[::-1]])


def convert_observation(space, observation, view=None, mode="auto"):
    adapter, view = ObservationAdapter(space, mode), view or View()
    adapter.validate_observation(observation)
    (row,) = adapter.build_batch([adapter.split_observation(observation)], view)
    assert row in adapter.get_space(view)
    return row


def make_box(array, low=0, high=255):
    return spaces.Box(low, high, array.shape, array.dtype)


def make_normalizer(min_stds, worker_count=1):
    normalizer = Normalizer(GymSettings(), worker_count)
    normalizer.configure_features(np.array(min_stds, float))
    return normalizer


@pytest.mark.parametrize(
    ("observation", "low", "high", "expected"),
    [
        (RGB, 0, 255, RGB),
        (RGB.transpose(2, 0, 1), 0, 255, RGB),
        (RGB[..., 0], 0, 255, RGB[..., :1]),
        (RGB.astype(np.int64), 0, 255, RGB),
        (RGB / np.float32(255), 0, 1, RGB),
        (RGB / 127.5 - 1, -1, 1, RGB),
        (RGB.astype(np.uint16) * 257, 0, 65535, RGB),
        (RGB // 128, 0, 1, RGB // 128 * 255),
        (RGB > 127, 0, 1, RGB // 128 * 255),
        (STACK[..., 0], 0, 255, np.dstack(STACK[..., 0])),
        (STACK, 0, 255, np.dstack(STACK)),
        (STACK.transpose(0, 3, 1, 2), 0, 255, np.dstack(STACK)),
    ],
)
def test_every_layout_and_range_gives_the_same_image(observation, low, high, expected):
    space = make_box(observation, low, high)
    assert np.array_equal(convert_observation(space, observation), expected)
    resized = convert_observation(space, observation, View(32, grey=True))
    assert resized.shape[:2] == (32, 32)


def test_greyscale_conversion_keeps_stacked_frames_apart():
    frames = np.arange(6, dtype=np.uint8)[:, None, None] * np.ones((40, 48), np.uint8)
    image = convert_observation(make_box(frames), frames, View(17, grey=True))
    assert image[3, 5].tolist() == list(range(6))
    assert convert_observation(make_box(STACK), STACK, View(17, grey=True)).shape == (17, 17, 2)


@pytest.mark.parametrize(
    ("space", "mode", "is_image"),
    [
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), "image", False),
        (spaces.Box(0, 255, (19, 19, 3), np.uint8), "auto", False),
        (spaces.Box(0, 255, (19, 19, 3), np.uint8), "image", True),
        (spaces.Box(0, 255, (19, 19, 3), np.uint8), "legacy", True),
        (spaces.Box(0, 255, (4, 128), np.uint8), "auto", False),
        (spaces.Box(-np.inf, np.inf, (40, 40)), "auto", False),
        (spaces.Box(0, np.tile(np.arange(1, 41, dtype=np.float32), (40, 1))), "auto", False),
        (make_box(RGB), "vector", False),
        (spaces.Box(0, 255, (3, 40, 40), np.uint8), "legacy", False),
        (spaces.Dict(image=make_box(RGB), lives=spaces.Discrete(3)), "legacy", False),
    ],
)
def test_a_component_that_is_not_an_image_keeps_its_values(space, mode, is_image):
    space.seed(0)
    observation = space.sample()
    assert isinstance(ObservationAdapter(space, mode).get_space(View()), ImageSpace) == is_image
    row = convert_observation(space, observation, mode=mode)
    assert np.array_equal(row.ravel(), spaces.flatten(space, observation))


def test_nested_components_become_channels_and_text_is_skipped():
    space = spaces.Dict(
        cameras=spaces.Tuple([make_box(RGB), spaces.Box(0, 1, (64, 64))]),
        mission=spaces.Text(9),
        state=spaces.Box(-9, 9, (3,)),
    )
    observation = {
        "cameras": (RGB, np.ones((64, 64), np.float32)),
        "mission": "go",
        "state": np.array([-1, 0, 2], np.float32),
    }
    image = convert_observation(space, observation)
    assert np.array_equal(image[..., :3], RGB) and (image[..., 3] == 255).all()
    assert np.unique(image[..., 4]).tolist() == [96, 128, 192]
    assert ObservationAdapter(space, "auto").describe(is_normalized=True).split("; ") == [
        "cameras.0: uint8 (40, 48, 3) as an image (H, W, C)",
        "cameras.1: float32 (64, 64) as an image (H, W), scaled from [0, 1]",
        "state: float32 (3,) as 3 normalized features in image channels",
        "mission: text, skipped",
    ]


def test_more_features_than_pixels_use_more_channels():
    space = spaces.Tuple([make_box(RGB), spaces.Box(-4, 4, (40,))])
    features = np.arange(40, dtype=np.float32) / 32
    image = convert_observation(space, (RGB, features), View(4))
    assert image.shape == (4, 4, 6) and set(image[..., 3:].flat) == set(range(128, 168))


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Dict(items=spaces.Sequence(spaces.Discrete(2))), r"\['items'\] is a Sequence"),
        (spaces.Space(), "is a Space space"),
        (spaces.Text(5), "only text"),
    ],
)
def test_an_unreadable_space_is_refused(space, message):
    with pytest.raises(InputError, match=message):
        ObservationAdapter(space, "auto")


@pytest.mark.parametrize("worker_count", [1, 3])
def test_running_statistics_equal_those_of_all_batches(worker_count):
    rng = np.random.default_rng(0)
    vectors = rng.normal([1e6, 0, 0], [1, 1e-5, 3], (60, 3)).astype(np.float32)
    normalizer = make_normalizer([1e-8, 1e-8, 0], worker_count)
    assert np.array_equal(normalizer.normalize(vectors), vectors)
    for index, batch in enumerate(np.split(vectors, [1, 8, 30, 31])):
        normalizer.worker_index = index % worker_count
        normalizer.update(batch)
    exact = vectors.astype(float)
    expected = (exact - exact.mean(0)) / exact.std(0)
    expected[:, 2] = vectors[:, 2]
    np.testing.assert_allclose(normalizer.normalize(vectors), expected, atol=0.04)
    restored = make_normalizer([1e-8, 1e-8, 0])
    restored.load(normalizer.save()[WEIGHTS_KEY])
    assert np.array_equal(restored.normalize(vectors), normalizer.normalize(vectors))


def test_rare_symbols_of_an_integer_grid_stay_distinct():
    normalizer = make_normalizer(ObservationAdapter(spaces.Box(0, 9, (1,), int), "auto").min_stds)
    normalizer.update(np.zeros((100, 1), np.float32))
    assert normalizer.normalize(np.array([[2], [3]], np.float32)).tolist() == [[2], [3]]


def test_a_nan_observation_does_not_reach_the_statistics():
    normalizer = make_normalizer([1, 1])
    with pytest.raises(RidgelineError, match="Feature 1 of an observation is NaN"):
        normalizer.update(np.array([[0, np.nan]], np.float32))
    assert normalizer.save() == {}
