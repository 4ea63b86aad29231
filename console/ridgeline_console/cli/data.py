"""The `data` commands: `ls`, `info`, `record`, `import` and `teacher`."""

from pathlib import Path
from typing import Annotated

import typer

from ridgeline.common.paths import get_data_directory, get_runs_directory
from ridgeline.data.metadata import DEFAULT_FRAME_COUNT, MAX_FRAME_COUNT
from ridgeline.errors import InputError
from ridgeline_console.cli.options import (
    JsonOption,
    OverridesOption,
    RunArgument,
    RunsDirectoryOption,
    make_integer_option,
)
from ridgeline_console.cli.output import (
    get_render_style,
    get_stderr,
    get_stdout,
    print_notes,
    show_progress_bar,
    write_json,
)

app = typer.Typer()
data_app = typer.Typer(
    help="List, record and import the datasets that agents clone from.\n\n"
    "They are stored in $RIDGELINE_DATA, or else in the user data directory.\n\n"
    "Example: ridgeline data record MsPacman --name pacman",
    no_args_is_help=True,
)
app.add_typer(data_app, name="data")

_NAME_HELP = "The new dataset's name. It must not exist yet."


@data_app.command("ls")
def list_datasets(json: JsonOption = False) -> None:
    """List the datasets.

    Example: ridgeline data ls --json
    """
    from ridgeline.data.metadata import list_datasets
    from ridgeline_console.rendering.details import render_dataset_list

    datasets = list_datasets()
    if json:
        write_json(datasets)
    elif datasets:
        get_stdout().print(render_dataset_list(datasets, get_render_style()))
    else:
        get_stderr().print(
            f"No datasets in {get_data_directory()}. Try `ridgeline data record MsPacman`."
        )


@data_app.command("info")
def show_dataset(
    name: Annotated[str, typer.Argument(metavar="NAME")], json: JsonOption = False
) -> None:
    """Check a dataset, and show its origin, scores and actions.

    Example: ridgeline data info pacman
    """
    from ridgeline.data.store import describe_dataset
    from ridgeline_console.rendering.details import render_dataset_details

    if json:
        write_json(describe_dataset(name))
    else:
        get_stdout().print(render_dataset_details(describe_dataset(name), get_render_style()))


@data_app.command("record")
def record_dataset(
    teacher: Annotated[
        str,
        typer.Argument(
            metavar="TEACHER",
            help="A game, `path`, a finished run or a teacher file.",
        ),
    ],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help=_NAME_HELP)] = "",
    frames: Annotated[
        int, make_integer_option(min=1, max=MAX_FRAME_COUNT, help="Frames to record.")
    ] = DEFAULT_FRAME_COUNT,
    size: Annotated[
        int, make_integer_option(min=8, max=256, help="Frame width and height in pixels.")
    ] = 64,
    colour: Annotated[bool, typer.Option("--colour", help="Keep colour.")] = False,
    seed: Annotated[
        int, make_integer_option(min=0, max=2**31 - 1, help="Seed of the recording.")
    ] = 0,
    steps: Annotated[
        int | None,
        make_integer_option(min=1, help="Steps to train a teacher for, if a game has none."),
    ] = None,
    changes: OverridesOption = None,
    json: JsonOption = False,
    runs: RunsDirectoryOption = None,
) -> None:
    """Record a teacher or a finished run, on all cores.

    It plays in the environment that it learned in; --set may change `env.*`. Without --name, the
    dataset gets the name that a cloning run would look for. For a game without a teacher, it first
    trains one, and keeps it for cloning runs.

    Example: ridgeline data record MsPacman --name pacman --frames 100000
    """
    from ridgeline.common.subprocess_rpc import SubprocessCall
    from ridgeline.data.metadata import get_dataset_path
    from ridgeline.data.teachers import find_game_without_teacher
    from ridgeline.runs.code_snapshot import get_process_options
    from ridgeline.scheduler.references import find_teacher_run
    from ridgeline.settings.sweeps import parse_overrides, trust_referenced_modules

    overrides = parse_overrides(changes or [])
    if invalid_keys := [key for key in overrides if not key.startswith("env.")]:
        raise InputError(f"A recording cannot change {invalid_keys[0]}. Set only env.* keys.")
    if name:
        get_dataset_path(name)
    trust_referenced_modules(overrides)
    if game := find_game_without_teacher(teacher):
        _train_teacher(game, steps, get_runs_directory(runs))
    elif steps:
        raise InputError(f"--steps is for a game without a teacher. Leave it out for {teacher}.")
    options = None
    if teacher_run := find_teacher_run(teacher, get_runs_directory(runs)):
        teacher, options = str(teacher_run.directory.path), get_process_options(teacher_run)
    with SubprocessCall(
        "ridgeline.inference.recording:serve_recording",
        options,
        teacher=teacher,
        root=str(get_runs_directory(runs)),
        name=name,
        frames=frames,
        view=[size, not colour],
        seed=seed,
        changes=overrides,
    ) as call:
        name = next(items := iter(call))
        show_progress_bar("Recording", items)
    show_dataset(name, json)


@data_app.command("import")
def import_files(
    path: Annotated[
        Path,
        typer.Argument(metavar="PATH", help="A run directory, a checkpoint file or a shard file."),
    ],
    game: Annotated[str, typer.Option("--game", metavar="GAME", help="The game that was played.")],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help=_NAME_HELP)],
    frames: Annotated[
        int,
        make_integer_option(
            min=1, max=MAX_FRAME_COUNT, help="Maximum frames, counted from the end."
        ),
    ] = DEFAULT_FRAME_COUNT,
    json: JsonOption = False,
) -> None:
    """Import DQN Replay, RL Unplugged or Minari files.

    It takes the last frames of the complete episodes, and detects the format from the file names.

    Example: ridgeline data import dqn/Alien/1/replay_logs --game Alien --name alien-late
    """
    from ridgeline.data.importers.conversion import import_dataset
    from ridgeline.settings.environments import parse_game_name

    try:
        game = parse_game_name(game)
    except ValueError as error:
        raise InputError(f"--game: {error}") from None
    show_progress_bar("Importing", import_dataset(path.expanduser(), game, name, frames))
    show_dataset(name, json)


@data_app.command("teacher")
def export_teacher(
    selector: RunArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new file, ending in .safetensors.")],
    episodes: Annotated[
        int, make_integer_option(min=1, max=1_000_000, help="Evaluation episodes.")
    ] = 100,
    json: JsonOption = False,
    runs: RunsDirectoryOption = None,
) -> None:
    """Export a run as a small, portable teacher file.

    It holds the newest weights at half precision, the settings, the command that trains it again,
    and a score measured with those weights.

    Example: ridgeline data teacher dqn-3f --out pong.safetensors
    """
    from ridgeline.data.teachers import TEACHER_SUFFIX, read_teacher_metadata
    from ridgeline.runs.selectors import find_run
    from ridgeline_console.rendering.text import sanitize_text

    out = out.expanduser()
    if out.suffix.lower() != TEACHER_SUFFIX or out.exists() or not out.parent.is_dir():
        raise InputError(f"--out {out}: name a new {TEACHER_SUFFIX} file in an existing directory.")
    _write_teacher_file(find_run(get_runs_directory(runs), selector).directory.path, out, episodes)
    metadata = read_teacher_metadata(out)
    if json:
        write_json(metadata)
    else:
        score = f"score {metadata.score:,.5g} over {metadata.episodes:,} episodes"
        get_stdout().print(sanitize_text(f"{out}: step {metadata.step:,}, {score}"))


def _write_teacher_file(run_path: Path, output_path: Path, episodes: int) -> None:
    from ridgeline.common.subprocess_rpc import SubprocessCall
    from ridgeline.runs.code_snapshot import get_process_options
    from ridgeline.runs.run import read_run

    function, options = (
        "ridgeline.inference.teachers:export_teacher",
        get_process_options(read_run(run_path)),
    )
    with SubprocessCall(
        function,
        options,
        path=str(run_path),
        output_path=str(output_path.absolute()),
        episodes=episodes,
    ) as call:
        show_progress_bar("Evaluation episodes", call)


def _train_teacher(game: str, steps: int | None, root: Path) -> None:
    from ridgeline.data.teachers import get_trained_teacher_path
    from ridgeline.scheduler.submission import launch_runs
    from ridgeline.settings.presets import PresetRegistry
    from ridgeline.settings.sweeps import expand_runs
    from ridgeline_console.cli.run_status import exit_with_summary, follow_runs

    changes = {"env.game": game} | ({"steps": steps} if steps else {})
    run_specs = expand_runs(PresetRegistry(), ["teacher"], changes)
    result = launch_runs(root, run_specs)
    print_notes(
        [f"{game} has no teacher yet, so one is trained first. Ctrl-C pauses.", *result.notes]
    )
    run = follow_runs(result.runs, json=False)[0]
    if run.state != "finished":
        exit_with_summary([run], json=False, exit_status=1)
    (file := get_trained_teacher_path(game)).parent.mkdir(parents=True, exist_ok=True)
    _write_teacher_file(run.directory.path, file, run_specs[0].settings.eval.episodes)
