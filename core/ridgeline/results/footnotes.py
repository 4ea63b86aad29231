"""The footnotes of result tables: statistical methods, excluded runs and caveats."""

from collections.abc import Iterable, Iterator, Sequence

from ridgeline.common.numbers import format_decimals
from ridgeline.results.groups import (
    DATASET_KEY,
    DEMONSTRATIONS_CAVEAT,
    RunGroup,
    format_caveat_footnotes,
)
from ridgeline.results.tables import (
    MEASURE_TITLES,
    MIN_RUNS_PER_GAME,
    MIN_TOTAL_RUNS,
    BenchmarkSummary,
    LeaderComparison,
    ResultTable,
)
from ridgeline.runs.identity import EXTENDED_FROM_KEY, SOURCE_KEY

COMPARISON_FOOTNOTE = (
    "The probability that a run of the first method outscores one of the second on a random "
    f"game. A verdict requires an interval above 0.5, {MIN_RUNS_PER_GAME} runs per game and "
    f"{MIN_TOTAL_RUNS} in total."
)

FALLS_FOOTNOTE = (
    "A fall counts for the nearest block. A corner is the turning block and one each side. "
    "Falls gather at corners if their share there is well above the corners' share of blocks."
)

_MAX_LISTED_NAMES = 4

_IDENTITY_NOTES = {
    SOURCE_KEY: f"{SOURCE_KEY}: the hash of your modules; old>new after `resume --latest-code`.",
    EXTENDED_FROM_KEY: f"{EXTENDED_FROM_KEY}: its schedule followed that budget first, "
    "up to any @STEP.",
}


def make_score_footnotes(table: ResultTable, caveats: dict[RunGroup, list[str]]) -> list[str]:
    episodes = sorted({result.episodes for group in table.groups for _, result in group.results})
    if episodes:
        count = f"{episodes[0]:,}" + (f" to {episodes[-1]:,}" if episodes[1:] else "")
        notes = [f"Mean ± standard deviation over n seeds, of {count} evaluation episodes each."]
    else:
        notes = ["No results yet: a run is evaluated when it finishes."]
    if table.significant_leaders:
        notes.append(
            "* Best of our groups: the 95% interval of its lead over each other is above 0."
        )
    notes += _describe_identical_episodes(table.groups)
    notes += _describe_insignificant_leads(table)
    notes += [text for key, text in _IDENTITY_NOTES.items() if key in table.keys]
    if DATASET_KEY in table.keys:
        notes.append(
            f"{DATASET_KEY}=N: runs that asked for the same demonstrations got different ones, "
            "numbered from 1 on each game or course."
        )
    if duplicate_ids := [run.id for group in table.groups for run in group.duplicate_runs]:
        names = _format_name_list(duplicate_ids)
        notes.append(f"A seed counts once, by its newest result. Left out: {names}.")
    if table.unreadable_run_ids:
        notes.append(
            f"Left out, as they cannot be read: {_format_name_list(table.unreadable_run_ids)}."
        )
    return notes + format_caveat_footnotes(
        caveat for group_caveats in caveats.values() for caveat in group_caveats
    )


def make_paper_footnotes(groups: Sequence[RunGroup]) -> list[str]:
    """Return the footnotes for a table with published scores that used demonstrations."""
    notes = format_caveat_footnotes([DEMONSTRATIONS_CAVEAT])
    cloning_settings = [
        group.settings for group in groups if group.settings.get("agent.cloning.enabled")
    ]
    if any(not settings.get("agent.cloning.dataset") for settings in cloning_settings):
        notes.append("Ours learned from our own teacher; the paper's, from the DQN Replay Dataset.")
    return notes


def make_aggregate_footnotes(benchmark_summary: BenchmarkSummary) -> list[str]:
    notes = ["0 is random play and 1 is human. In brackets: 95% stratified bootstrap interval."]
    if not all(method.has_enough_runs for method in benchmark_summary.aggregates):
        fewest = min(len(game) for method in benchmark_summary.aggregates for game in method.scores)
        notes.append(
            f"With {fewest} runs on a game, these intervals are too narrow."
            if fewest > 1
            else "One run on a game shows no spread, so any interval here is too narrow."
        )
    return notes


def _describe_identical_episodes(groups: Sequence[RunGroup]) -> list[str]:
    counts = [
        f"{result.distinct_episodes:,} of {result.episodes:,} in {run.id}"
        for group in groups
        for run, result in group.results
        if result.distinct_episodes and result.distinct_episodes < result.episodes
    ]
    return (
        [f"Some episodes are identical. Distinct: {_format_name_list(counts)}."] if counts else []
    )


def _describe_insignificant_leads(table: ResultTable) -> Iterator[str]:
    """Yield the reasons why no group is marked best on the table's first measure."""
    measure = table.measures[0]
    comparisons = [
        comparison for comparison in table.leader_comparisons if comparison.measure == measure
    ]
    reasons: dict[str, list[str]] = {}
    for comparison in comparisons:
        if not comparison.is_significant:
            reason = _describe_lead(comparison, detailed=len(comparisons) == 1)
            reasons.setdefault(reason, []).append(comparison.task)
    for reason, tasks in reasons.items():
        task_suffix = f" on {_format_name_list(tasks)}" if comparisons[1:] else ""
        yield f"No best {MEASURE_TITLES[measure]}{task_suffix}: {reason}."


def _describe_lead(comparison: LeaderComparison, *, detailed: bool) -> str:
    if comparison.difference is None:
        return "a comparison requires two seeds per group"
    if not detailed:
        return "the 95% interval of the lead includes zero"
    value, low, high = format_decimals(comparison.difference, 2, min_digits=1, grouping=True)
    return (
        f"{comparison.leader.label} leads {comparison.runner_up.label} by {value}, "
        f"with a 95% interval from {low} to {high}"
    )


def _format_name_list(names: Iterable[str]) -> str:
    names = list(names)
    suffix = f" and {len(names) - _MAX_LISTED_NAMES:,} more" if names[_MAX_LISTED_NAMES:] else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix
