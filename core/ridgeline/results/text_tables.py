"""Result tables as text cells with footnotes, shared by the terminal, Markdown, LaTeX and HTML."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ridgeline.common import published_scores
from ridgeline.common.numbers import format_decimals, format_percentage
from ridgeline.common.published_scores import PublishedResult, list_published_results
from ridgeline.common.sanitize import sanitize_file_name
from ridgeline.results.falls import FallStatistics
from ridgeline.results.footnotes import (
    COMPARISON_FOOTNOTE,
    FALLS_FOOTNOTE,
    make_aggregate_footnotes,
    make_paper_footnotes,
    make_score_footnotes,
)
from ridgeline.results.groups import (
    DEMONSTRATIONS_CAVEAT,
    RunGroup,
    append_caveat_marks,
    find_caveats,
    format_caveat_footnotes,
)
from ridgeline.results.labels import (
    MAX_LABEL_KEYS,
    diff_settings,
    format_label,
    format_label_value,
    get_run_values,
    shorten_keys,
)
from ridgeline.results.redaction import redact_values
from ridgeline.results.statistics import ConfidenceInterval
from ridgeline.results.tables import (
    GAME_KEY,
    MEASURE_TITLES,
    BenchmarkSummary,
    ResultTable,
    summarize_measure,
)
from ridgeline.runs.run import Run

AGGREGATE_TITLES = {
    "mean": "mean",
    "median": "median",
    "iqm": "IQM",
    "optimality_gap": "optimality gap",
}

_KIND_TITLES = {"path": "Path", "atari": "Atari", "gym": "Gymnasium"}
_MAX_FALL_ROWS = 16
"""With more rows than this, sections without falls are omitted."""


class TableCell(NamedTuple):
    text: str = ""
    detail: str = ""
    """An interval or a count, which may be rendered on a separate line."""
    is_best: bool = False

    def __str__(self) -> str:
        return " ".join(filter(None, [self.text, "*" * self.is_best, self.detail]))


class TableRow(NamedTuple):
    label: str
    cells: list[TableCell]
    section: str = ""
    """The heading of a run of consecutive rows, such as their publication."""


class TextTable(NamedTuple):
    name: str
    """A valid file name, unique among the tables of a report."""
    title: str
    label_heading: str
    """The heading of the label column."""
    headings: list[str]
    rows: list[TableRow]
    footnotes: list[str]


def make_text_tables(
    tables: Sequence[ResultTable], *, all_published: bool = False
) -> list[TextTable]:
    """Convert `tables`. Atari adds published scores, aggregates and pairwise comparisons."""
    text_tables = []
    for table in tables:
        text_tables.append(score_table := _make_score_table(table))
        if table.env_kind == "atari":
            text_tables += _make_atari_tables(table, score_table, all_published)
    return text_tables


def get_env_kind_title(kind: str) -> str:
    return _KIND_TITLES.get(kind, kind)


def make_falls_table(falls: Mapping[str, FallStatistics], episodes: str) -> TextTable:
    """Tabulate outcomes, a column per label. `episodes` names the episodes in the title."""
    columns = list(falls.values())
    counts = {
        "goal": [column.goal_count for column in columns],
        "timeout": [column.timeout_count for column in columns],
    }
    counts["fall"] = [column.fall_count for column in columns]
    for section in sorted({section for column in columns for section in column.falls_by_section}):
        counts[f"  {section}"] = [column.falls_by_section.get(section, 0) for column in columns]
    rows = [TableRow("episodes", [TableCell(f"{column.episode_count:,}") for column in columns])]
    for name, row_counts in counts.items():
        if any(row_counts) or len(counts) <= _MAX_FALL_ROWS or not name.startswith(" "):
            fractions = zip(row_counts, (column.episode_count for column in columns), strict=True)
            rows.append(
                TableRow(name, [_make_percentage_cell(count, total) for count, total in fractions])
            )
    corner_fractions = (column.corner_fraction for column in columns)
    fall_locations = {
        "count": [TableCell(f"{column.fall_count:,}") for column in columns],
        "on straight 1": [
            _make_percentage_cell(column.first_straight_fall_count, column.fall_count)
            for column in columns
        ],
        "at corners": [
            _make_percentage_cell(column.corner_fall_count, column.fall_count) for column in columns
        ],
        "corners' share of blocks": [
            TableCell("-" if fraction is None else f"{fraction:.1%}")
            for fraction in corner_fractions
        ],
    }
    rows += [TableRow(name, cells, "Of the falls") for name, cells in fall_locations.items()]
    return TextTable("falls", f"How {episodes} ended", "", list(falls), rows, [FALLS_FOOTNOTE])


def make_settings_table(runs: Mapping[str, Run]) -> TextTable:
    """Tabulate the settings in which `runs` differ, with a column per label."""
    differences = diff_settings([redact_values(run.identity) for run in runs.values()])
    rows = [
        TableRow(key, [TableCell(text or "-") for text in texts])
        for key, texts in differences.items()
    ]
    footnotes = [] if rows else ["All settings are the same."]
    return TextTable("settings", "Settings that differ", "", list(runs), rows, footnotes)


def _make_percentage_cell(count: int, total: int) -> TableCell:
    return TableCell(format_percentage(count / total, 1) if count else "-")


def _make_score_table(table: ResultTable) -> TextTable:
    caveats, decimals = find_caveats(table.groups), _choose_decimals(table)
    grid: dict[str, dict[str, RunGroup]] = defaultdict(dict)
    for group in table.groups:
        row = (
            _format_heading(table, group, table.rows, value_only=len(table.rows) == 1) or group.name
        )
        grid[row][_format_heading(table, group, table.columns)] = group
    columns = list(dict.fromkeys(column for row in grid.values() for column in row))

    def make_cell(group: RunGroup | None, measure: str, common_count: str) -> TableCell:
        if group is None:
            return TableCell()
        text, count = (
            "-",
            "" if group.seed_count_text == common_count else f"({group.seed_count_text})",
        )
        if summary := summarize_measure(group, measure):
            numbers = [number for number in (summary.mean, summary.sd) if number is not None]
            text = " ± ".join(format_decimals(numbers, decimals[measure]))
        return TableCell(text, count, (group, measure) in table.significant_leaders)

    rows = []
    for name, groups in grid.items():
        # The last column has the row's most common seed count; other counts appear in their cells.
        common_count = statistics.mode(
            sorted((group.seed_count_text for group in groups.values()), key=len)
        )
        cells = [make_cell(groups.get(c), m, common_count) for c in columns for m in table.measures]
        marks = (caveat for group in groups.values() for caveat in caveats[group])
        cells.append(TableCell(common_count.removeprefix("n=")))
        rows.append(TableRow(append_caveat_marks(name, marks), cells))
    headings = [
        column
        if column and len(table.measures) == 1
        else f"{column} {MEASURE_TITLES[measure]}".strip()
        for column in columns
        for measure in table.measures
    ]
    subject = MEASURE_TITLES[table.measures[0]] if len(table.measures) == 1 else "results"
    return TextTable(
        sanitize_file_name(table.env_kind),
        f"{get_env_kind_title(table.env_kind)}: evaluation {subject}",
        shorten_keys(table.keys)[table.rows[0]] if len(table.rows) == 1 else "",
        [*headings, "n"],
        rows,
        make_score_footnotes(table, caveats),
    )


def _format_heading(
    table: ResultTable, group: RunGroup, keys: Sequence[str], *, value_only: bool = False
) -> str:
    """With `value_only`, omit the name of the single key, which `label_heading` shows."""
    values = redact_values(get_run_values(group.runs[0], keys))
    values |= {key: value for key, value in group.values.items() if key in keys}
    if value_only and values:
        return format_label_value(values[keys[0]], group.rounded_floats)
    common_values = group.common_values if len(keys) > MAX_LABEL_KEYS else ()
    values = {key: values[key] for key in keys if key in values}
    return format_label(values, shorten_keys(table.keys), common_values, group.rounded_floats)


def _choose_decimals(table: ResultTable) -> dict[str, int]:
    scores = (abs(result.score) for group in table.groups for _, result in group.results)
    is_large = table.env_kind == "atari" or max(scores, default=0) >= 100
    return {
        "score": 1 if is_large else 2,
        "progress": 1,
        "goal_rate": 3,
        "success_rate": 3,
        "normalised": 3,
    }


def _make_atari_tables(
    table: ResultTable, score_table: TextTable, all_published: bool
) -> Iterator[TextTable]:
    """Yield the tables after `score_table`, which gets the published rows if it lists games."""
    is_inline = table.columns == [GAME_KEY] and table.measures == ["score"]
    games = list(dict.fromkeys(str(group.settings.get(GAME_KEY)) for group in table.groups))
    games = (
        [heading for heading in score_table.headings if heading in games] if is_inline else games
    )
    if published_results := list_published_results(games, all_published=all_published):
        text_table = (
            score_table
            if is_inline
            else TextTable("published", "Atari: published score", "", games, [], [])
        )
        for published in published_results:
            scores = (published.scores.get(heading) for heading in text_table.headings)
            cells = [TableCell("" if score is None else f"{score:.1f}") for score in scores]
            text_table.rows.append(_make_published_row(published, cells))
        if any(published.demonstrations for published in published_results):
            text_table.footnotes.extend(
                note
                for note in make_paper_footnotes(table.groups)
                if note not in text_table.footnotes
            )
        if not is_inline:
            yield text_table
    if benchmark_summary := table.benchmark_summary:
        yield _make_aggregate_table(
            benchmark_summary, find_caveats(table.groups), published_results
        )
        if benchmark_summary.comparisons:
            yield _make_comparison_table(benchmark_summary)


def _make_published_row(published: PublishedResult, cells: list[TableCell]) -> TableRow:
    return TableRow(
        append_caveat_marks(published.name, [DEMONSTRATIONS_CAVEAT] * published.demonstrations),
        cells,
        published.source,
    )


def _make_aggregate_table(
    benchmark_summary: BenchmarkSummary,
    caveats: dict[RunGroup, list[str]],
    published_results: Sequence[PublishedResult],
) -> TextTable:
    games, rows = benchmark_summary.games, []
    for method in benchmark_summary.methods:
        cells = [
            _make_interval_cell(value)
            for value in benchmark_summary.aggregates.get(method, {}).values()
        ]
        missing = [TableCell("-", f"({sum(map(bool, method.scores))}/{len(games)} games)")]
        marks = (caveat for group in method.groups for caveat in caveats[group])
        rows.append(
            TableRow(
                append_caveat_marks(method.label, marks), cells or missing + [TableCell("-")] * 3
            )
        )
    for published in published_results:
        if published.scores.keys() >= set(games):
            scores = [
                published_scores.compute_human_normalized_score(game, published.scores[game])
                for game in games
            ]
            if set(scores) not in ({0}, {1}):  # random play and the human, by definition
                averages = (statistics.fmean(scores), statistics.median(scores))
                cells = [TableCell(f"{average:z.3f}") for average in averages] + [TableCell()] * 2
                rows.append(_make_published_row(published, cells))
    title = f"Atari: human-normalised score on {f'{len(games)} games' if games[1:] else games[0]}"
    headings = list(AGGREGATE_TITLES.values())
    used_caveats = [caveat for group_caveats in caveats.values() for caveat in group_caveats]
    used_caveats += [
        DEMONSTRATIONS_CAVEAT for published in published_results if published.demonstrations
    ]
    footnotes = make_aggregate_footnotes(benchmark_summary) + format_caveat_footnotes(used_caveats)
    return TextTable("normalised", title, "", headings, rows, footnotes)


def _make_comparison_table(benchmark_summary: BenchmarkSummary) -> TextTable:
    rows = [
        TableRow(
            f"{comparison.first.label} over {comparison.second.label}",
            [
                _make_interval_cell(comparison.probability),
                TableCell("better" if comparison.is_significant else "undecided"),
            ],
        )
        for comparison in benchmark_summary.comparisons
    ]
    title = "Atari: probability of improvement"
    return TextTable(
        "improvement", title, "", ["probability", "verdict"], rows, [COMPARISON_FOOTNOTE]
    )


def _make_interval_cell(estimate: ConfidenceInterval) -> TableCell:
    value, low, high = format_decimals(estimate, 3, min_digits=1)
    return TableCell(value, f"[{low}, {high}]" if estimate.low < estimate.high else "")
