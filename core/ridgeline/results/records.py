"""Results as unrounded records for CSV, JSON and the Python API. Field names are public."""

from collections.abc import Iterator, Mapping
from typing import Any

from ridgeline.common.course import RANDOM_COURSE
from ridgeline.common.published_scores import PublishedResult, list_published_results
from ridgeline.results.falls import FallStatistics
from ridgeline.results.groups import DEMONSTRATIONS_CAVEAT, RunGroup, find_caveats
from ridgeline.results.tables import (
    GAME_KEY,
    MEASURE_TITLES,
    BenchmarkSummary,
    LeaderComparison,
    ResultTable,
    get_measure_values,
    summarize_measure,
)

Record = dict[str, Any]


def make_result_rows(table: ResultTable, all_published: bool) -> Iterator[Record]:
    """Yield a row for each group, then one for each published score."""
    caveats = find_caveats(table.groups)
    for group in table.groups:
        settings = group.settings | group.values
        row = {"group": group.label} | {key: settings.get(key) for key in table.keys}
        row |= {"n": len(group.results), "seeds": len(group.runs)}
        for measure in table.measures:
            summary = summarize_measure(group, measure)
            row |= {measure: summary and summary.mean, f"{measure}_sd": summary and summary.sd}
        yield row | {
            "best": " ".join(m for m in table.measures if (group, m) in table.significant_leaders),
            "missing": ", ".join(
                f"{count} {state}" for state, count in group.missing_counts.items()
            ),
            "caveats": ", ".join(caveats[group]),
        }
    for published in _list_published_results(table, all_published):
        caveat = DEMONSTRATIONS_CAVEAT if published.demonstrations else ""
        for game, score in published.scores.items():
            row = {"group": published.name, GAME_KEY: game, "score": score}
            yield row | {"caveats": caveat, "source": published.source}


def make_aggregate_rows(benchmark_summary: BenchmarkSummary) -> Iterator[Record]:
    for method, aggregates in benchmark_summary.aggregates.items():
        row: Record = {"method": method.label, "runs": sum(map(len, method.scores))}
        for name, (value, low, high) in aggregates.items():
            row |= {name: value, f"{name}_low": low, f"{name}_high": high}
        yield row | {"enough_runs": method.has_enough_runs}


def make_comparison_rows(benchmark_summary: BenchmarkSummary) -> Iterator[Record]:
    for comparison in benchmark_summary.comparisons:
        row: Record = {"method": comparison.first.label, "over": comparison.second.label}
        row |= dict(zip(("probability", "low", "high"), comparison.probability, strict=True))
        yield row | {"decided": comparison.is_significant}


def make_fall_rows(falls: Mapping[str, FallStatistics]) -> Iterator[Record]:
    for name, statistics in falls.items():
        yield {"group": name} | _make_outcome_fields(statistics) | _make_section_fields(statistics)


def make_falls_json(falls: FallStatistics) -> Record:
    return {
        "course": falls.course.text if falls.course else RANDOM_COURSE,
        **_make_outcome_fields(falls),
        "stretches": _make_section_fields(falls),
        "pitches": falls.mean_pitches,
        "spots": [
            {"x": x, "z": z, "falls": count} | ({"course": course} if course else {})
            for (x, z, course), count in sorted(falls.positions.items())
        ],
    }


def make_table_json(table: ResultTable, all_published: bool) -> Record:
    caveats = find_caveats(table.groups)
    record: Record = {
        "env": table.env_kind,
        "rows": table.rows,
        "columns": table.columns,
        "groups": [_make_group_json(group, caveats[group]) for group in table.groups],
        "verdicts": [_make_leader_json(comparison) for comparison in table.leader_comparisons],
        "unreadable": table.unreadable_run_ids,
    }
    if published_results := _list_published_results(table, all_published):
        record["published"] = [published._asdict() for published in published_results]
    if benchmark_summary := table.benchmark_summary:
        record["games"] = benchmark_summary.games
        record["normalised"] = list(make_aggregate_rows(benchmark_summary))
        record["improvement"] = list(make_comparison_rows(benchmark_summary))
    return record


def _make_outcome_fields(falls: FallStatistics) -> Record:
    return {
        "episodes": falls.episode_count,
        "goals": falls.goal_count,
        "timeouts": falls.timeout_count,
        "falls": falls.fall_count,
        "on_first_straight": falls.first_straight_fall_count,
        "at_corners": falls.corner_fall_count,
        "corner_share_of_course": falls.corner_fraction,
    }


def _make_section_fields(falls: FallStatistics) -> dict[str, int]:
    return {str(section): count for section, count in falls.falls_by_section.items()}


def _make_group_json(group: RunGroup, caveats: list[str]) -> Record:
    return {
        "label": group.label,
        "settings": group.values,
        "n": len(group.results),
        "distinct_episodes": [result.distinct_episodes for _, result in group.results],
        "missing": group.missing_counts,
        **{
            measure: {
                "mean": summary.mean,
                "sd": summary.sd,
                "values": get_measure_values(group, measure),
            }
            for measure in MEASURE_TITLES
            if (summary := summarize_measure(group, measure))
        },
        "runs": [{"id": run.id, "seed": run.seed, "state": run.state} for run in group.runs],
        "repeats": [run.id for run in group.duplicate_runs],
        "code": sorted(group.code_hashes),
        "dataset": group.dataset_hash or None,
        "caveats": caveats,
    }


def _make_leader_json(comparison: LeaderComparison) -> Record:
    return {
        "task": comparison.task,
        "measure": comparison.measure,
        "leader": comparison.leader.label,
        "rival": comparison.runner_up.label,
        "lead": comparison.difference and comparison.difference._asdict(),
        "decided": comparison.is_significant,
    }


def _list_published_results(table: ResultTable, all_published: bool) -> list[PublishedResult]:
    games = dict.fromkeys(
        group.settings[GAME_KEY] for group in table.groups if GAME_KEY in group.settings
    )
    return list_published_results(list(games), all_published=all_published)
