"""Atari scores that others have published. assets/scores/README.md credits them."""

import csv
import functools
from collections.abc import Sequence
from typing import NamedTuple

from ridgeline.common.paths import get_bundled_path

ScoreTable = dict[str, dict[str, float]]
"""Mean raw scores by game, then by method."""

METHOD_TITLES = {
    "random": "Random", "human": "Human", "simple": "SimPLe", "spr": "SPR", "twm": "TWM",
    "iris": "IRIS", "dreamerv3": "DreamerV3", "storm": "STORM", "diamond": "DIAMOND",
    "efficientzero": "EfficientZero", "bbf": "BBF",
    "bc": "BC", "twm-bc": "BC+TWM", "twm-bc-pca": "BC+PCA+TWM",
}  # fmt: skip
"""Each method's name as its authors write it."""


def load_atari100k_scores() -> ScoreTable:
    """The benchmark's 26 games: `random`, `human`, `twm` and other systems."""
    return _read_score_table("atari100k")


def load_semantic_exploration_scores() -> ScoreTable:
    """Table 1 of Tatsumatsu et al.: three games, and `twm`, `bc`, `twm-bc` and `twm-bc-pca`."""
    return _read_score_table("semantic-exploration")


def compute_human_normalized_score(game: str, score: float) -> float:
    """The human-normalised score: 0 is random play and 1 is the human's."""
    reference = load_atari100k_scores()[game]
    return (score - reference["random"]) / (reference["human"] - reference["random"])


@functools.cache
def _read_score_table(name: str) -> ScoreTable:
    with get_bundled_path(f"assets/scores/{name}.csv").open(encoding="utf-8", newline="") as file:
        return {
            row["game"]: {method: float(text) for method, text in row.items() if method != "game"}
            for row in csv.DictReader(file)
        }


_PAPER_SOURCE = "Tatsumatsu, Tsunashima and Morishima, Table 1"
_BENCHMARK_SOURCE = "Atari 100K, as published"
_NOOP_START_METHODS = ("dreamerv3", "bbf")
"""Their released code starts the scored episodes with up to 30 no-ops."""
_DEFAULT_METHODS = ("random", "human", "twm")
_AUTHORS = {
    "twm": "Robine et al.", "simple": "Kaiser et al.", "spr": "Schwarzer et al.",
    "iris": "Micheli et al.", "dreamerv3": "Hafner et al.", "storm": "Zhang et al.",
    "diamond": "Alonso et al.", "efficientzero": "Ye et al.", "bbf": "Schwarzer et al.",
}  # fmt: skip


class PublishedResult(NamedTuple):
    """One method's published mean scores."""

    name: str
    source: str
    scores: dict[str, float]
    """By game, for the games that it reports."""
    demonstrations: bool


def list_published_results(
    games: Sequence[str], *, all_published: bool = False
) -> list[PublishedResult]:
    """The paper's four methods, then random play, the human and TWM, or every system."""
    results = [
        PublishedResult(METHOD_TITLES[method], _PAPER_SOURCE, scores, "bc" in method.split("-"))
        for method, scores in _group_by_method(load_semantic_exploration_scores(), games).items()
    ]
    for method, scores in _group_by_method(load_atari100k_scores(), games).items():
        if all_published or method in _DEFAULT_METHODS:
            credit = f" ({_AUTHORS[method]})" if method in _AUTHORS else ""
            protocol = ", with no-op starts (eval.noops)" if method in _NOOP_START_METHODS else ""
            source = _BENCHMARK_SOURCE + protocol
            results.append(PublishedResult(METHOD_TITLES[method] + credit, source, scores, False))
    return results


def _group_by_method(scores: ScoreTable, games: Sequence[str]) -> dict[str, dict[str, float]]:
    methods: dict[str, dict[str, float]] = {}
    for game in games:
        for method, score in scores.get(game, {}).items():
            methods.setdefault(method, {})[game] = score
    return methods
