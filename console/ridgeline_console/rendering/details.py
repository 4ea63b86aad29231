"""Details of a run and of datasets, as `show`, `data ls` and `data info` print them."""

from collections.abc import Iterator, Sequence

from humanize import naturalsize
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from ridgeline.data.metadata import DatasetSummary
from ridgeline.runs.records import Attempt, Evaluation
from ridgeline.runs.run import Run
from ridgeline.settings.keys import format_value
from ridgeline_console.rendering import runs
from ridgeline_console.rendering.runs import render_progress_bar
from ridgeline_console.rendering.style import RenderStyle
from ridgeline_console.rendering.text import format_number, format_timestamp, sanitize_text


def render_run_details(run: Run, render_style: RenderStyle) -> RenderableType:
    rate, remaining = runs.format_rate(run), runs.format_remaining_time(run)
    fields: dict[str, str | Text] = {
        "state": runs.render_state(run, render_style),
        "note": sanitize_text(run.message),
        "step": f"{run.step:,} of {run.steps:,}",
        "speed": ", ".join(
            filter(None, [rate and f"{rate} steps/s", remaining and f"{remaining} left"])
        ),
        "score": " ".join(
            [runs.format_score_sparkline(run, 40), format_number(run.status.score)]
        ).strip(),
        "study": sanitize_text(" ".join(filter(None, [run.study, run.metadata.variant]))),
        "directory": sanitize_text(run.directory.path),
        "observation": sanitize_text(run.metadata.observation),
        **dict(list_provenance(run)),
    }
    sections: dict[str, list[tuple[str, str | Text]]] = {
        sanitize_text(run.id): [(name, value) for name, value in fields.items() if value],
        "Evaluations": [
            (format_timestamp(e.time), f"{sanitize_text(e.name)}: {format_evaluation(e)}")
            for e in run.read_evaluations()
        ],
        "Attempts": [
            (format_timestamp(a.time), format_attempt(a)) for a in run.directory.read_attempts()
        ],
        "Settings": [
            (sanitize_text(key), sanitize_text(format_value(value)))
            for key, value in run.flat.items()
        ],
    }
    parts: list[RenderableType] = []
    for title, rows in sections.items():
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style=render_style.palette.muted, no_wrap=True)
        grid.add_column(overflow="fold")
        for name, value in rows:
            grid.add_row(f"  {name}", value)
        parts += [Text(title, "bold"), grid] if rows else []
    return Group(*parts)


def list_provenance(run: Run) -> Iterator[tuple[str, str]]:
    """The git state, and the parts of the run's identity that its settings do not show."""
    if git := run.metadata.git:
        yield "git", sanitize_text(f"{git.commit} ({'dirty' if git.dirty else 'clean'})")
    for key, value in run.identity.items():
        if value != run.flat.get(key):
            yield key, sanitize_text(value)
    if snapshot := run.metadata.user_snapshot:
        yield "snapshot", sanitize_text(run.directory.get_archive_path(snapshot.hash))


def format_evaluation(evaluation: Evaluation) -> str:
    """`score 3.41, progress 97, goal rate 0.94 (1,000 episodes at step 400,000)`."""
    measures = {
        "score": evaluation.score,
        "progress": evaluation.progress,
        "goal rate": evaluation.goal_rate,
        "success rate": evaluation.success_rate,
        "human-normalised": evaluation.normalised,
    }
    summary = ", ".join(
        f"{name} {format_number(v)}" for name, v in measures.items() if v is not None
    )
    changes = "".join(f", {key}={format_value(v)}" for key, v in evaluation.changes.items())
    episodes = f"{evaluation.episodes:,} episode{'s' * (evaluation.episodes != 1)}"
    if evaluation.episodes < evaluation.settings.get("eval", {}).get("episodes", 0):
        episodes += " within eval.max_steps"
    if evaluation.distinct_episodes and evaluation.distinct_episodes < evaluation.episodes:
        episodes += f", {evaluation.distinct_episodes:,} distinct,"
    return sanitize_text(f"{summary} ({episodes} at step {evaluation.step:,}{changes})")


def format_attempt(attempt: Attempt) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in attempt.versions.items())
    source = f", source {attempt.source_hash[:8]}" if attempt.source_hash else ""
    dataset = f", dataset {attempt.dataset_hash[:12]}" if attempt.dataset_hash else ""
    return sanitize_text(
        f"from step {attempt.step:,} on {attempt.host} ({attempt.device}); "
        f"code {attempt.code_hash}{source}{dataset}; {versions}"
    )


_BAR_WIDTH = 40


def render_dataset_list(
    datasets: Sequence[DatasetSummary], render_style: RenderStyle
) -> RenderableType:
    numbers = [Column(name, justify="right") for name in ("FRAMES", "SCORE", "DISK")]
    table = Table(
        Column("NAME", overflow="fold"), "GAME", "SOURCE", *numbers, box=None, pad_edge=False
    )
    notes = []
    for dataset in datasets:
        if "damage" in dataset:
            table.add_row(Text(dataset["name"]), Text("damaged", render_style.palette.error))
            notes.append(Text(sanitize_text(dataset["damage"]), render_style.palette.muted))
            continue
        labels = [Text(sanitize_text(dataset[key])) for key in ("name", "game", "source")]
        score = format_number(dataset["score"]) + "*" * dataset["rewards_clipped"]
        table.add_row(*labels, f"{dataset['frames']:,}", score, naturalsize(dataset["bytes"]))
    if any(dataset.get("rewards_clipped") for dataset in datasets):
        notes.append(
            Text("* a sum of clipped rewards, not the game's points", render_style.palette.muted)
        )
    return Group(table, *notes)


def render_dataset_details(dataset: DatasetSummary, render_style: RenderStyle) -> RenderableType:
    env = {key: value for key, value in dataset["env"].items() if key not in ("kind", "game", "id")}
    scores = {
        name: format_number(value) for name, value in dataset["scores"].items() if value is not None
    }
    policy_score = format_number(dataset["player_score"])
    fields = {
        "game": ", ".join([dataset["game"], *(f"{k}={format_value(v)}" for k, v in env.items())]),
        "source": f"{dataset['source']}: {dataset['origin']}",
        "policy": policy_score and f"scored {policy_score} in its own evaluation",
        "frames": f"{dataset['frames']:,} of {'x'.join(map(str, dataset['shape']))}",
        "preprocessing": dataset["preprocessing"],
        "episodes": f"{dataset['episodes']:,}, of which {dataset['whole_episodes']:,} complete",
        "scores": ", ".join(f"{name} {value}" for name, value in scores.items()),
        "rewards": "clipped to [-1, 1]" if dataset["rewards_clipped"] else "raw",
        "ROM": dataset["rom"],
        "mismatches": "; ".join(dataset["mismatches"]),
        "hash": dataset["hash"],
        "directory": f"{dataset['path']} ({naturalsize(dataset['bytes'])})",
    }
    grid = Table.grid(
        Column(style=render_style.palette.muted), Column(overflow="fold"), padding=(0, 2)
    )
    for name, value in fields.items():
        if value:
            grid.add_row(f"  {name}", Text(sanitize_text(value)))
    return Group(
        Text(dataset["name"], "bold"),
        grid,
        Text("Actions", "bold"),
        _render_action_histogram(dataset, render_style),
    )


def _render_action_histogram(dataset: DatasetSummary, render_style: RenderStyle) -> Table:
    counts = dataset["actions"]
    numbers = (Column(justify="right"), Column(justify="right"))
    grid = Table.grid(Column(style=render_style.palette.muted), *numbers, Column(), padding=(0, 2))
    for action, count in counts.items():
        bar = render_progress_bar(
            count / max(counts.values()), _BAR_WIDTH, render_style.palette.accent, render_style
        )
        percentage = f"{count / dataset['frames']:.1%}"
        grid.add_row(Text(f"  {sanitize_text(action)}"), f"{count:,}", percentage, bar)
    return grid
