import ale_py
import gymnasium
import numpy as np
import pytest

from ridgeline.common import atari_roms, published_scores
from ridgeline.common.images import preprocess_image
from ridgeline.envs.atari import AtariEnvs, preprocess_frames
from ridgeline.envs.base import View
from ridgeline.errors import InputError
from ridgeline.settings.environments import ATARI_GAMES, AtariSettings
from ridgeline.settings.validation import validate_nested_settings

FIRST_ENV = np.array([0])
GREY, COLOUR, RAM = View(64, grey=True), View(), View(memory=True)


def make_reset_env(training=False, seed=0, **settings):
    envs = AtariEnvs(AtariSettings(**settings), 1, seed, training)
    envs.reset(FIRST_ENV)
    return envs


def play_random_steps(envs, steps, view=RAM, seed=0):
    """Random play: the observation and the outcome of each step."""
    for action in np.random.default_rng(seed).integers(len(envs.action_names), size=(steps, 1)):
        outcome = envs.step(action, FIRST_ENV)
        yield envs.observe(view, FIRST_ENV)[0], outcome
        if outcome.ended[0]:
            envs.reset(FIRST_ENV)


def record_trajectory(*args):
    return [
        (observation.tobytes(), o.rewards[0], o.ended[0], o.episodes)
        for observation, o in play_random_steps(*args)
    ]


def play_first_game(envs):
    outcomes = []
    for _, outcome in play_random_steps(envs, 5000):
        outcomes.append(outcome)
        if outcome.episodes:
            return outcomes
    raise AssertionError("the game never ended")


@pytest.mark.parametrize(
    "name", ["ms_pacman", "ALE/MsPacman-v5", "MsPacmanNoFrameskip-v4", " Ms. Pac-Man", "MSPACMAN"]
)
def test_game_name_spellings_are_normalized(name):
    assert AtariSettings(game=name) == AtariSettings(game="MsPacman")


def test_unknown_game_error_suggests_the_closest_name():
    with pytest.raises(InputError, match=r"mine: env\.game: 'ALE/Alein-v5' .* mean 'Alien'"):
        validate_nested_settings({"env": {"kind": "atari", "game": "ALE/Alein-v5"}}, "mine")


def test_every_game_plays_and_has_published_scores():
    assert tuple(published_scores.load_atari100k_scores()) == ATARI_GAMES
    assert len({atari_roms.compute_rom_hash(game) for game in ATARI_GAMES}) == 26
    for game in ATARI_GAMES:
        envs = make_reset_env(game=game)
        envs.step(FIRST_ENV, FIRST_ENV)
        for view in (GREY, COLOUR, RAM):
            observation = envs.observe(view, FIRST_ENV)
            assert observation.shape == (1, *envs.shape(view)) and observation.any()


def test_human_normalized_scores_match_the_published_means():
    table = published_scores.load_semantic_exploration_scores()
    for method, mean in {"twm": 0.1046, "bc": 0.0578, "twm-bc-pca": 0.1584}.items():
        scores = [
            published_scores.compute_human_normalized_score(game, table[game][method])
            for game in table
        ]
        assert np.mean(scores) == pytest.approx(mean, abs=1e-4)


def test_frames_and_rewards_match_gymnasiums_preprocessing():
    gymnasium.register_envs(ale_py)
    reference_env = gymnasium.wrappers.AtariPreprocessing(
        gymnasium.make("MsPacmanNoFrameskip-v4"), noop_max=0, screen_size=64
    )
    envs = make_reset_env()
    assert np.array_equal(envs.observe(GREY, FIRST_ENV)[0, ..., 0], reference_env.reset(seed=0)[0])
    for action in np.random.default_rng(0).integers(9, size=(200, 1)):
        frame, reward, *_ = reference_env.step(action[0])
        assert envs.step(action, FIRST_ENV).rewards[0] == reward
        assert np.array_equal(envs.observe(GREY, FIRST_ENV)[0, ..., 0], frame)


@pytest.mark.parametrize("game", ATARI_GAMES)
def test_preprocessing_matches_emulator_palette_and_area_resize(game):
    emulator, frames, colour, grey = atari_roms.create_emulator(game), [], [], []
    for _ in range(2):
        for _ in range(31):
            emulator.act(1)
        frames.append(emulator.getScreen())
        colour.append(emulator.getScreenRGB())
        grey.append(emulator.getScreenGrayscale()[..., None])
    # Where a mean lies halfway between two levels, OpenCV may round the other way.
    for screens, size, tolerance in (
        (colour, None, 0),
        (grey, 64, 0),
        (colour, 84, 1),
        (grey, 9, 1),
    ):
        expected = preprocess_image(np.maximum(*screens), size, grey=False)
        preprocess_frames(np.array(frames), observation := np.empty_like(expected))
        assert np.abs(observation.astype(int) - expected).max() <= tolerance


@pytest.mark.parametrize(
    ("training", "lost_life_ends", "termination_count"),
    [(True, True, 3), (True, False, 1), (False, True, 1)],
)
def test_lost_lives_end_training_episodes_but_scores_cover_the_game(
    training, lost_life_ends, termination_count
):
    outcomes = play_first_game(make_reset_env(training, lost_life_ends=lost_life_ends))
    assert sum(outcome.terminated[0] for outcome in outcomes) == termination_count
    score = sum(outcome.rewards[0] for outcome in outcomes)
    assert outcomes[-1].episodes == {0: {"score": score, "length": len(outcomes)}}


def test_losing_the_last_life_terminates_only_at_game_over():
    """BankHeist starts with 4 lives, and reports 0 for many steps before the game is over."""
    outcomes = play_first_game(make_reset_env(True, game="BankHeist"))
    assert sum(outcome.terminated[0] for outcome in outcomes) == 4


def test_the_time_limit_counts_per_game_and_restarts_it():
    envs = make_reset_env(True, time_limit=350)
    outcomes = play_first_game(envs)
    assert any(outcome.terminated[0] for outcome in outcomes[:-1])
    assert len(outcomes) == 350 and outcomes[-1].truncated[0] and not outcomes[-1].terminated[0]
    envs.reset(FIRST_ENV)
    assert envs.get_info(0) == {"lives": 3}


def test_fire_is_pressed_after_each_lost_life():
    envs = make_reset_env(game="Breakout")
    assert any(envs.step(FIRST_ENV, FIRST_ENV).episodes for _ in range(400))


def test_only_noops_and_sticky_actions_make_seeds_differ():
    def seeds_differ(training, **settings):
        a, b = (
            record_trajectory(make_reset_env(training, seed, game="Alien", **settings), 40)
            for seed in (0, 1)
        )
        return a != b

    assert not seeds_differ(False)
    assert seeds_differ(True)
    assert seeds_differ(False, sticky=0.25)


@pytest.mark.parametrize("game", ["Alien", "DemonAttack", "MsPacman", "Qbert"])
def test_restored_state_reproduces_the_trajectory(game):
    settings = AtariSettings(game=game, sticky=0.25, time_limit=300)
    envs, restored = AtariEnvs(settings, 1, 0, True), AtariEnvs(settings, 1, 5, True)
    envs.reset(FIRST_ENV)
    record_trajectory(envs, 150, GREY)
    restored.load(envs.save())
    assert np.array_equal(restored.observe(GREY, FIRST_ENV), envs.observe(GREY, FIRST_ENV))
    assert record_trajectory(restored, 300, GREY) == record_trajectory(envs, 300, GREY)
