import csv
import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ridgeline.common import published_scores
from ridgeline.results.bootstrap import compute_aggregates, compute_probability_of_improvement
from ridgeline.results.statistics import (
    compute_critical_t,
    compute_welch_interval,
    summarize_sample,
)

SEED_SCORES = Path(__file__).parents[3] / "shared" / "twm-seed-scores.csv"
THREE_GAMES = ("Alien", "DemonAttack", "MsPacman")


@pytest.mark.parametrize(
    ("degrees_of_freedom", "expected"),
    [(1, 12.706), (2, 4.303), (5, 2.571), (30, 2.042), (10_000, 1.960)],
)
def test_critical_t_matches_the_tables(degrees_of_freedom, expected):
    assert compute_critical_t(degrees_of_freedom) == pytest.approx(expected, abs=0.001)


def test_welchs_interval_matches_a_manual_calculation():
    # Variances 1 and 1 with 3 seeds each: error sqrt(2/3), 4 degrees of freedom, t = 2.7764.
    first, second = summarize_sample([4, 5, 6]), summarize_sample([1, 2, 3])
    assert first == (5, pytest.approx(1), 3)
    assert compute_welch_interval(first, second) == pytest.approx((3, 0.7330, 5.2670), abs=0.001)
    assert compute_welch_interval(first, summarize_sample([1])) is None


def test_equal_methods_are_rarely_significantly_different_with_two_or_three_seeds():
    rng = np.random.default_rng(0)
    for seeds in (2, 3):
        pairs = rng.normal(size=(1000, 2, seeds))
        intervals = [
            compute_welch_interval(summarize_sample(first), summarize_sample(second))
            for first, second in pairs
        ]
        assert np.mean([interval.low > 0 or interval.high < 0 for interval in intervals]) < 0.06


def test_aggregates_match_a_manual_calculation_with_unequal_run_counts():
    actual = compute_aggregates(((0.0, 0.2), (0.4, 0.6, 0.8), (3.0,)))
    values = {name: interval.value for name, interval in actual.items()}
    assert values == pytest.approx(
        {"mean": 3.7 / 3, "median": 0.6, "iqm": 0.5, "optimality_gap": 0.5}
    )


def test_runs_are_resampled_only_within_their_game():
    assert compute_aggregates(((0.0, 0.0), (1.0, 1.0)))["mean"] == (0.5, 0.5, 0.5)
    assert compute_aggregates(((0.0, 1.0), (1.0, 1.0)))["mean"] == (0.75, 0.5, 1.0)


game_scores = st.lists(st.integers(0, 3).map(float), min_size=1, max_size=4).map(tuple)


@settings(max_examples=15)
@given(st.lists(st.tuples(game_scores, game_scores), min_size=1, max_size=2))
def test_improvement_is_the_fraction_of_pairs_won(games):
    win_rates = [
        np.mean([(x > y) + (x == y) / 2 for x, y in itertools.product(*game)]) for game in games
    ]
    actual = compute_probability_of_improvement(*zip(*games, strict=True))
    assert actual.value == pytest.approx(np.mean(win_rates))
    assert 0 <= actual.low <= actual.high <= 1


@pytest.mark.skipif(not SEED_SCORES.exists(), reason="TWM's per-seed scores are not distributed")
@pytest.mark.parametrize(
    ("games", "mean", "median", "iqm", "gap", "probability"),
    [
        (None, (0.9562, 0.863, 1.057), 0.5054, (0.4592, 0.402, 0.519), 0.5126, 0.4167),
        (THREE_GAMES, (0.1222, 0.105, 0.139), 0.1089, (0.1173, 0.094, 0.140), 0.8778, 0.6111),
    ],
)
def test_twms_own_runs_give_the_known_values(games, mean, median, iqm, gap, probability):
    rows = list(csv.DictReader(SEED_SCORES.read_text().splitlines()))
    scores = tuple(
        tuple(
            published_scores.compute_human_normalized_score(game, float(row["score"]))
            for row in rows
            if row["game"] == game
        )
        for game in games or published_scores.load_atari100k_scores()
    )
    actual = compute_aggregates(scores)
    values = [interval.value for interval in actual.values()]
    assert values == pytest.approx([mean[0], median, iqm[0], gap], abs=0.0001)
    assert actual["mean"][1:] + actual["iqm"][1:] == pytest.approx(mean[1:] + iqm[1:], abs=0.005)
    first, rest = tuple(game[:2] for game in scores), tuple(game[2:] for game in scores)
    assert compute_probability_of_improvement(first, rest).value == pytest.approx(
        probability, abs=0.0001
    )
