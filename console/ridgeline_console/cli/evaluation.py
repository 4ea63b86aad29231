"""The `eval` command."""

import itertools
from typing import TYPE_CHECKING, Annotated

import typer

from ridgeline.common.paths import get_runs_directory
from ridgeline.errors import InputError
from ridgeline_console.cli.options import (
    JsonOption,
    LatestCodeOption,
    OverridesOption,
    RunArgument,
    RunsDirectoryOption,
    make_integer_option,
)
from ridgeline_console.cli.output import (
    get_stdout,
    show_progress_bar,
    write_json,
)

if TYPE_CHECKING:
    pass

app = typer.Typer()


@app.command("eval")
def evaluate_run(
    selector: RunArgument,
    episodes: Annotated[
        int | None, make_integer_option(min=1, help="Short for --set eval.episodes=N.")
    ] = None,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="Store it under this name, not eval-N.")
    ] = "",
    changes: OverridesOption = None,
    latest_code: LatestCodeOption = False,
    json: JsonOption = False,
    runs: RunsDirectoryOption = None,
) -> None:
    """Evaluate a run's latest checkpoint, and store that beside its result.

    --set may change `env.*`, `eval.episodes`, `eval.max_steps`, `eval.noops`, `seed` and `device`.
    The run's result stays the evaluation that ended its training.

    Example: ridgeline eval demo-3f --episodes 200 --set env.course=8,L4,R6
    """
    import msgspec

    from ridgeline.common.subprocess_rpc import SubprocessCall
    from ridgeline.runs.code_snapshot import get_process_options
    from ridgeline.runs.inputs import RunInputs
    from ridgeline.runs.records import Evaluation
    from ridgeline.runs.selectors import find_run
    from ridgeline.scheduler.queue_control import require_free_malmo_servers
    from ridgeline.scheduler.resource_estimates import get_malmo_addresses
    from ridgeline.settings.keys import can_change_on_eval
    from ridgeline.settings.schema import get_user_modules
    from ridgeline.settings.sweeps import parse_overrides, trust_referenced_modules
    from ridgeline_console.rendering.details import format_evaluation

    run = find_run(get_runs_directory(runs), selector)
    overrides = parse_overrides(changes or [])
    if episodes is not None:
        overrides["eval.episodes"] = episodes
    if "eval.episodes" in overrides and run.flat.get("eval.max_steps"):
        overrides.setdefault("eval.max_steps", 0)  # play every requested episode
    settings = run.parse_settings(overrides)
    for key in overrides:
        if not can_change_on_eval(key):
            raise InputError(
                f"An evaluation cannot change {key}. Set env.*, eval.episodes, eval.max_steps, "
                "eval.noops, seed or device."
            )
    require_free_malmo_servers(get_malmo_addresses(settings))
    trust_referenced_modules(overrides)
    run.choose_evaluation_name(name)
    if latest_code:
        inputs = RunInputs(get_runs_directory(runs))
        options = None
        source = inputs.use_latest_source(run.metadata, get_user_modules(settings)).source_hash
    else:
        options, source = get_process_options(run), run.metadata.source_hash
    with SubprocessCall(
        "ridgeline.inference.evaluation:evaluate_run",
        options,
        path=str(run.directory.path),
        changes=overrides,
        name=name,
        source=source,
    ) as call:
        items = iter(call)
        percentages = itertools.takewhile(bool, items)
        show_progress_bar("Evaluation", ((percentage, 100) for percentage in percentages))
        item = next(items)
    if json:
        write_json(item)
    else:
        get_stdout().print(format_evaluation(msgspec.convert(item, Evaluation)))
