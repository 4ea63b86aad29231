import gymnasium
import numpy as np
import pytest

from ridgeline.common.course import parse_course
from ridgeline.envs.factory import make_envs
from ridgeline.envs.path.task import get_training_courses, is_held_out
from ridgeline.settings.environments import PathSettings

MIRROR = str.maketrans("LR", "RL")


def sample_courses(seed, training, **settings):
    envs = make_envs(PathSettings(course="random", **settings), 300, seed, training=training)
    envs.reset(np.arange(300))
    return {envs.get_info(index)["course"] for index in range(300)}


def test_training_courses_are_independent_of_seed():
    expected = {course.text for course in get_training_courses(5)}
    assert len(expected) == 5
    assert (
        sample_courses(1, True, training_courses=5)
        == expected
        == sample_courses(2, True, training_courses=5)
    )
    assert sample_courses(3, False, training_courses=5, test_courses="training") == expected


def test_evaluation_excludes_training_courses_and_their_mirror_images():
    trained = {course.text for course in get_training_courses(5000)}
    trained |= {text.translate(MIRROR) for text in trained}
    unseen = sample_courses(1, False, training_courses=5000)
    assert len(unseen) > 250
    assert not unseen & trained
    assert unseen == sample_courses(1, False, training_courses=1)
    assert len(sample_courses(1, False) & trained) > 50  # Without a split, the sets overlap.


@pytest.mark.parametrize("training", [True, False])
def test_training_keyword_selects_the_split(training):
    env = gymnasium.make(
        "ridgeline/Path-v0", course="random", training_courses=9, training=training
    )
    courses = [parse_course(env.reset()[1]["course"]) for _ in range(20)]
    assert {is_held_out(course) for course in courses} == {not training}
