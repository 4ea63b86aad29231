"""Result tables: groups arranged by varying settings, their leaders, and Atari aggregates."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ridgeline.common import published_scores
from ridgeline.errors import InputError, suggest_closest
from ridgeline.results.groups import RunGroup, get_varying_group_keys, group_runs
from ridgeline.results.labels import format_label, shorten_keys
from ridgeline.results.statistics import (
    ConfidenceInterval,
    SampleSummary,
    compute_welch_interval,
    summarize_sample,
)
from ridgeline.runs.run import Run
from ridgeline.settings.keys import normalize_key

GAME_KEY = "env.game"

MIN_RUNS_PER_GAME = 3
MIN_TOTAL_RUNS = 5
"""With fewer runs, a bootstrap interval is too narrow to establish significance."""
MAX_PAIRWISE_METHODS = 6
"""With more methods, only the leader is compared with each of the others."""


@dataclass(frozen=True, eq=False)
class MethodScores:
    """Groups that differ only in the game."""

    label: str
    groups: tuple[RunGroup, ...]
    scores: tuple[tuple[float, ...], ...]
    """For each game of the table, the normalised score of each finished seed."""

    @property
    def has_all_games(self) -> bool:
        return all(self.scores)

    @property
    def has_enough_runs(self) -> bool:
        runs = [len(game) for game in self.scores]
        return min(runs) >= MIN_RUNS_PER_GAME and sum(runs) >= MIN_TOTAL_RUNS


class PairwiseComparison(NamedTuple):
    first: MethodScores
    second: MethodScores
    probability: ConfidenceInterval
    """The probability that a run of `first` outscores a run of `second`."""

    @property
    def is_significant(self) -> bool:
        return (
            self.probability.low > 0.5
            and self.first.has_enough_runs
            and self.second.has_enough_runs
        )


class BenchmarkSummary(NamedTuple):
    games: list[str]
    methods: list[MethodScores]
    aggregates: dict[MethodScores, dict[str, ConfidenceInterval]]
    """Only for the methods that have a result on every game."""
    comparisons: list[PairwiseComparison]
    """Each is ordered so that its probability is at least 0.5."""


def summarize_benchmark(groups: Sequence[RunGroup]) -> BenchmarkSummary | None:
    """Return None unless a game with published random and human scores has a result."""
    groups = [
        group
        for group in groups
        if group.settings.get(GAME_KEY) in published_scores.load_atari100k_scores()
    ]
    games = list(dict.fromkeys(group.settings[GAME_KEY] for group in groups if group.results))
    if not games:
        return None
    from ridgeline.results import bootstrap  # NumPy is slow to import, and only Atari needs it

    methods = [
        _make_method_scores(name, members, games)
        for name, members in group_by_method(groups).items()
    ]
    aggregates = {m: bootstrap.compute_aggregates(m.scores) for m in methods if m.has_all_games}
    ranked = sorted(aggregates, key=lambda method: -aggregates[method]["iqm"].value)
    pairs = list(itertools.combinations(ranked, 2))
    if len(ranked) > MAX_PAIRWISE_METHODS:
        pairs = pairs[: len(ranked) - 1]
    comparisons = []
    for first, second in pairs:
        value, low, high = bootstrap.compute_probability_of_improvement(first.scores, second.scores)
        if value < 0.5:
            first, second, value, low, high = second, first, 1 - value, 1 - high, 1 - low
        comparisons.append(PairwiseComparison(first, second, ConfidenceInterval(value, low, high)))
    return BenchmarkSummary(games, methods, aggregates, comparisons)


def group_by_method(groups: Sequence[RunGroup]) -> dict[str, list[RunGroup]]:
    """Map each label, without the game, to its groups."""
    names, methods = shorten_keys(get_varying_group_keys(groups)), defaultdict(list)
    for group in groups:
        values = {key: value for key, value in group.values.items() if key != GAME_KEY}
        label = format_label(values, names, group.common_values, group.rounded_floats)
        methods[label or group.name].append(group)
    return methods


def _make_method_scores(
    name: str, groups: Sequence[RunGroup], games: Sequence[str]
) -> MethodScores:
    results = {group.settings[GAME_KEY]: group.results for group in groups}
    scores = tuple(
        tuple(
            published_scores.compute_human_normalized_score(game, result.score)
            for _, result in results.get(game, ())
        )
        for game in games
    )
    return MethodScores(name, tuple(groups), scores)


MEASURE_TITLES = {
    "score": "score",
    "progress": "progress",
    "goal_rate": "goal rate",
    "success_rate": "success rate",
    "normalised": "normalised",
}
"""The fields of an evaluation that a table can show, with their headings."""

_TASK_KEYS = (GAME_KEY, "env.id", "env.course")


class LeaderComparison(NamedTuple):
    """The group with the highest mean of one measure, among the groups on one task."""

    task: str
    measure: str
    leader: RunGroup
    runner_up: RunGroup
    """The group whose `difference` from the leader has the lowest lower bound."""
    difference: ConfidenceInterval | None
    """None if either has a single seed."""

    @property
    def is_significant(self) -> bool:
        return self.difference is not None and self.difference.low > 0


@dataclass(frozen=True)
class ResultTable:
    """The groups of one kind of environment. Each key that varies is in `rows` or `columns`."""

    env_kind: str
    groups: list[RunGroup]
    rows: list[str]
    columns: list[str]
    measures: list[str]
    unreadable_run_ids: list[str]
    """Unreadable runs belong to no group. Only the first table lists them."""

    @property
    def keys(self) -> list[str]:
        return self.rows + self.columns

    @functools.cached_property
    def leader_comparisons(self) -> list[LeaderComparison]:
        tasks = defaultdict(list)
        for group in self.groups:
            tasks[get_group_task(group)].append(group)
        return [
            comparison
            for task, groups in tasks.items()
            for measure in self.measures
            if (comparison := _compare_with_leader(task, measure, groups))
        ]

    @functools.cached_property
    def benchmark_summary(self) -> BenchmarkSummary | None:
        return summarize_benchmark(self.groups)

    @functools.cached_property
    def significant_leaders(self) -> set[tuple[RunGroup, str]]:
        """The (group, measure) pairs whose lead over every other group is significant."""
        return {
            (comparison.leader, comparison.measure)
            for comparison in self.leader_comparisons
            if comparison.is_significant
        }


def make_result_tables(
    runs: Sequence[Run],
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    measures: Sequence[str] = (),
) -> list[ResultTable]:
    """Return a table for each environment kind among `runs`.

    Keys may be short names (`pitch`). An unspecified key goes to the columns if only `rows` is
    given, and otherwise to the rows, so no layout pools different experiments.
    """
    runs_by_kind: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        if not run.read_error:
            runs_by_kind[str(run.flat.get("env.kind"))] += run.split_by_budget()
    groups_by_kind = {kind: group_runs(members) for kind, members in runs_by_kind.items()}
    keys = {kind: get_varying_group_keys(groups) for kind, groups in groups_by_kind.items()}
    if "atari" in keys and GAME_KEY not in keys["atari"]:
        keys["atari"].append(GAME_KEY)
    known_keys = list(dict.fromkeys(key for kind in keys for key in keys[kind]))
    rows, columns = _resolve_keys(rows, known_keys), _resolve_keys(columns, known_keys)
    if overlap := [key for key in rows if key in columns]:
        raise InputError(f"{overlap[0]} cannot be in both rows and columns. Remove it from one.")
    measures = list(dict.fromkeys(map(_parse_measure, measures)))
    unreadable = [run.id for run in runs if run.read_error]
    tables = []
    for kind, groups in groups_by_kind.items():
        row_keys, column_keys = _assign_keys(keys[kind], rows, columns)
        default_measures = (
            ["score", "progress", "goal_rate"] if kind == "path" and not column_keys else ["score"]
        )
        if any(get_measure_values(group, "success_rate") for group in groups):
            default_measures.append("success_rate")
        tables.append(
            ResultTable(
                kind, groups, row_keys, column_keys, measures or default_measures, unreadable
            )
        )
        unreadable = []
    return tables


def get_group_task(group: RunGroup) -> str:
    """Return the game, Gymnasium id or course. Scores on different tasks are not comparable."""
    return " ".join(str(group.settings[key]) for key in _TASK_KEYS if key in group.settings)


def get_measure_values(group: RunGroup, measure: str) -> list[float]:
    """Return the value of `measure` for each seed that has a result."""
    values = (getattr(result, measure) for _, result in group.results)
    return [value for value in values if value is not None]


def summarize_measure(group: RunGroup, measure: str) -> SampleSummary | None:
    return summarize_sample(get_measure_values(group, measure))


def _compare_with_leader(
    task: str, measure: str, groups: Sequence[RunGroup]
) -> LeaderComparison | None:
    summaries = {
        group: summary for group in groups if (summary := summarize_measure(group, measure))
    }
    if len(summaries) < 2:
        return None
    leader = max(summaries, key=lambda group: summaries[group].mean)
    comparisons = (
        LeaderComparison(
            task, measure, leader, other, compute_welch_interval(summaries[leader], other_summary)
        )
        for other, other_summary in summaries.items()
        if other is not leader
    )
    return min(
        comparisons,
        key=lambda comparison: (
            comparison.difference.low if comparison.difference else -float("inf")
        ),
    )


def _assign_keys(
    keys: Sequence[str], rows: Sequence[str], columns: Sequence[str]
) -> tuple[list[str], list[str]]:
    row_keys, column_keys = (
        [key for key in rows if key in keys],
        [key for key in columns if key in keys],
    )
    if not row_keys and not column_keys and GAME_KEY in keys:
        column_keys = [GAME_KEY]
    remaining = [key for key in keys if key not in row_keys + column_keys]
    return (
        (row_keys, remaining)
        if row_keys and not column_keys
        else (row_keys + remaining, column_keys)
    )


def _resolve_keys(arguments: Sequence[str], known_keys: Sequence[str]) -> list[str]:
    names = shorten_keys(known_keys)
    keys_by_name = {name: key for key, name in names.items()} | {key: key for key in known_keys}
    requested = [
        normalize_key(requested_key.strip())
        for argument in arguments
        for requested_key in argument.split(",")
    ]
    for requested_key in requested:
        if requested_key not in keys_by_name:
            fix = (
                suggest_closest(requested_key, names.values())
                if known_keys
                else "They differ only in their seeds."
            )
            raise InputError(f"These runs do not differ in {requested_key!r}. {fix}")
    return list(dict.fromkeys(keys_by_name[requested_key] for requested_key in requested))


def _parse_measure(name: str) -> str:
    measure = name.strip().lower().replace(" ", "_").replace("-", "_")
    if measure not in MEASURE_TITLES:
        raise InputError(f"There is no measure {name!r}. {suggest_closest(name, MEASURE_TITLES)}")
    return measure
