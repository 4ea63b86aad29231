"""The commands `presets` and `run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ridgeline.common.paths import get_runs_directory
from ridgeline.errors import InputError
from ridgeline_console.cli.options import (
    JsonOption,
    OverridesOption,
    PresetFileOption,
    PresetsArgument,
    RunsDirectoryOption,
)
from ridgeline_console.cli.output import get_stdout, print_notes, write_data, write_json
from ridgeline_console.cli.run_status import exit_with_summary, follow_runs
from ridgeline_console.rendering.text import sanitize_text

if TYPE_CHECKING:
    from ridgeline.scheduler.submission import LaunchPreview


app = typer.Typer()


@app.command("presets")
def show_presets(
    presets: PresetsArgument = None, changes: OverridesOption = None, file: PresetFileOption = None
) -> None:
    """List the presets, or show one resolved.

    Example: ridgeline presets twm small
    """
    from rich.table import Table

    from ridgeline.settings.presets import PresetRegistry
    from ridgeline.settings.sweeps import expand_runs, format_resolved_settings, parse_overrides

    registry = PresetRegistry(file)
    if presets or changes or registry.run_settings:
        runs = expand_runs(
            registry, presets or [], parse_overrides(changes or []), trust_modules=True
        )
        write_data(format_resolved_settings(runs).encode())
        return
    table = Table("PRESET", "ABOUT", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for preset in registry.list_presets():
        table.add_row(sanitize_text(preset.name), sanitize_text(preset.description))
    get_stdout().print(table)


@app.command("run")
def run_presets(
    presets: PresetsArgument = None,
    changes: OverridesOption = None,
    seeds: Annotated[
        str | None, typer.Option("--seeds", metavar="0-4", help="Make a run for each seed.")
    ] = None,
    file: PresetFileOption = None,
    again: Annotated[
        bool, typer.Option("--again", help="Create new runs, even if equal runs exist.")
    ] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Return immediately.")] = False,
    console: Annotated[bool, typer.Option("--console", help="Watch in the console.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the runs and their disk use; start nothing.")
    ] = False,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit the runs to Slurm.")] = False,
    save: Annotated[
        str | None,
        typer.Option("--save", metavar="NAME", help="Save as a preset; start nothing."),
    ] = None,
    json: JsonOption = False,
    runs: RunsDirectoryOption = None,
) -> None:
    """Launch presets, and show progress until their runs end.

    Ctrl-C pauses the runs; closing the terminal leaves them running. Repeating a launch skips the
    finished runs and resumes the others.

    Example: ridgeline run a3c --set env.pitch=-30 --seeds 0-2
    """
    from ridgeline.runs.run import read_run
    from ridgeline.scheduler.slurm.jobs import require_confirmed_slurm_options
    from ridgeline.scheduler.submission import launch_runs, preview_launch
    from ridgeline.settings.launch_config import LaunchConfig, save_preset
    from ridgeline.settings.presets import PresetRegistry
    from ridgeline.settings.sweeps import parse_overrides, parse_seeds

    if console and (detach or json):
        raise InputError("--console cannot be combined with --detach or --json.")
    overrides = parse_overrides(changes or [])
    if seeds is not None:
        overrides["seeds"] = parse_seeds(seeds)
    config = LaunchConfig(PresetRegistry(file), tuple(presets or []), overrides, trust_modules=True)
    root, run_specs = get_runs_directory(runs), config.run_specs
    if save is not None:
        if dry_run or console or detach or again or slurm or json:
            raise InputError("--save only writes a preset. Give it presets, --set and --seeds.")
        path = save_preset(config, save, file)
        print_notes([f"Saved [{save}] in {path}."])
        return
    if dry_run:
        _print_launch_preview(root, preview_launch(root, run_specs, again=again, slurm=slurm), json)
        return
    if slurm and file and config.registry.run_settings:
        require_confirmed_slurm_options(
            read_run(file.absolute().parent), run_specs[0].settings, overrides
        )
    result = launch_runs(root, run_specs, again=again, slurm=slurm)
    print_notes(result.notes)
    if console:
        from ridgeline_console.cli.console import open_console

        open_console(root, list(dict.fromkeys(run.study for run in result.runs)))
    elif detach:
        exit_with_summary(result.runs, json, ids_only=True)
    else:
        exit_with_summary(follow_runs(result.runs, json), json)


def _print_launch_preview(root: Path, preview: "LaunchPreview", json: bool) -> None:
    from humanize import naturalsize

    from ridgeline.results.labels import make_run_labels
    from ridgeline.runs.directory import RunDirectory
    from ridgeline.runs.records import RUN_FORMAT_VERSION, RunMetadata
    from ridgeline.runs.run import Run
    from ridgeline.scheduler.resource_estimates import estimate_disk_bytes
    from ridgeline.scheduler.resources import get_free_disk_bytes
    from ridgeline.settings.keys import to_nested_settings

    decisions = preview.decisions
    runs = [
        Run(
            RunDirectory(root / str(index)),
            "queued",
            RunMetadata(RUN_FORMAT_VERSION, presets=spec.presets, variant=spec.variant),
            to_nested_settings(spec.settings),
        )
        for index, spec in enumerate(decision.spec for decision in decisions)
    ]
    if json:
        write_json(
            [
                {
                    "id": decision.run and decision.run.id,
                    "action": decision.action,
                    "steps": run.steps,
                    "seed": run.seed,
                    "disk": estimate_disk_bytes(decision.spec.settings),
                    "settings": run.settings,
                }
                for decision, run in zip(decisions, runs, strict=True)
            ]
        )
    else:
        labels = make_run_labels(runs)
        lines = (
            f"{decision.action:<9}{decision.run.id if decision.run else run.study}  "
            + f"{labels[run.id]} seed={run.seed} steps={run.steps}".strip()
            for decision, run in zip(decisions, runs, strict=True)
        )
        get_stdout().out("\n".join(map(sanitize_text, lines)))
    queued_count = sum(decision.will_enqueue for decision in decisions)
    summary = (
        f"Would queue {queued_count:,} of {len(decisions):,}, taking about "
        f"{naturalsize(preview.disk_bytes)} "
        f"of disk; {naturalsize(get_free_disk_bytes(root))} is free."
    )
    print_notes([summary, *preview.notes])
