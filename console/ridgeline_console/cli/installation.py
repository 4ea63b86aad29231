"""The commands that concern the installation: `trust` and `doctor`."""

import itertools
import os
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ridgeline.common.paths import get_runs_directory
from ridgeline_console.cli.options import (
    JsonOption,
    OverridesOption,
    PresetFileOption,
    PresetsArgument,
    RunsDirectoryOption,
)
from ridgeline_console.cli.output import (
    get_render_style,
    get_stderr,
    get_stdout,
    print_notes,
    write_json,
)
from ridgeline_console.rendering.style import is_ascii_locale
from ridgeline_console.rendering.text import sanitize_text

if TYPE_CHECKING:
    from ridgeline.scheduler.diagnostics import Diagnostic


app = typer.Typer()


@app.command("trust")
def trust_code(
    names: Annotated[
        list[str],
        typer.Argument(metavar="MODULE|RUN...", help="A module as `import` names it, or a run id."),
    ],
    runs: RunsDirectoryOption = None,
) -> None:
    """Let stored runs import these modules, or let these runs execute their code snapshots.

    Launching does the same. This is for runs that someone else made: read their code first.

    Example: ridgeline trust reinforce
    """
    from ridgeline.common import user_code
    from ridgeline.runs.code_snapshot import trust_run
    from ridgeline.runs.run import is_run_directory
    from ridgeline.runs.selectors import find_run

    root = get_runs_directory(runs)
    for name in names:
        if "-" in name or (is_run_directory(root / name) and not Path(f"{name}.py").exists()):
            run = find_run(root, name)
            notes = [f"Trusting the source in {path}." for path in trust_run(run)]
            print_notes(notes or [f"{run.id} has no code snapshot. Trust its modules by name."])
        else:
            print_notes([f"Trusting {name} in {user_code.trust_module(name).path}."])


@app.command("doctor")
def check_installation(
    presets: PresetsArgument = None,
    changes: OverridesOption = None,
    file: PresetFileOption = None,
    json: JsonOption = False,
    runs: RunsDirectoryOption = None,
) -> None:
    """Check torch, GPUs, ROMs, disk, the terminal and Slurm, and say how to fix what is wrong.

    It also connects to the Minecraft servers of the given presets, or else of your own presets.

    Example: ridgeline doctor malmo --set env.addresses=127.0.0.1:9001
    """
    from ridgeline.scheduler.diagnostics import list_user_malmo_addresses, run_diagnostics
    from ridgeline.scheduler.resource_estimates import get_malmo_addresses
    from ridgeline.settings.presets import PresetRegistry
    from ridgeline.settings.sweeps import expand_runs, parse_overrides

    registry = PresetRegistry(file)
    if presets or changes or registry.run_settings:
        run_specs = expand_runs(
            registry, presets or [], parse_overrides(changes or []), trust_modules=True
        )
        addresses = [address for run in run_specs for address in get_malmo_addresses(run.settings)]
    else:
        addresses = list_user_malmo_addresses(registry)
    diagnostics = itertools.chain(
        run_diagnostics(get_runs_directory(runs), list(dict.fromkeys(addresses))), _check_terminal()
    )
    if json:
        write_json(
            [diagnostic._asdict() | {"ok": not diagnostic.fix} for diagnostic in diagnostics]
        )
        return
    for diagnostic in diagnostics:
        _print_diagnostic(diagnostic)


def _check_terminal() -> Iterator["Diagnostic"]:
    from ridgeline.scheduler.diagnostics import Diagnostic

    console = get_stderr()
    if not console.is_terminal:
        yield Diagnostic("terminal", "not a terminal; only the console requires one")
        return
    fixes = {
        "Enlarge it to 80x24.": console.width < 80 or console.height < 24,
        "For colour, set TERM=xterm-256color.": console.color_system in (None, "standard"),
        "For finer charts, set LANG=C.UTF-8.": is_ascii_locale(),
    }
    text = f"{os.environ.get('TERM', 'unknown')}, {console.width}x{console.height}"
    yield Diagnostic("terminal", text, " ".join(fix for fix, needed in fixes.items() if needed))


def _print_diagnostic(diagnostic: "Diagnostic") -> None:
    from rich.text import Text

    palette = get_render_style().palette
    mark = Text("✗", palette.error) if diagnostic.fix else Text("✓", palette.success)
    prefix = Text.assemble(mark, f" {diagnostic.subject:<10}")
    for paragraph, style in ((diagnostic.text, ""), (diagnostic.fix, palette.warning)):
        for line in textwrap.wrap(
            sanitize_text(paragraph), max(20, get_stdout().width - len(prefix))
        ):
            get_stdout().print(Text.assemble(prefix, (line, style)))
            prefix = Text(" " * len(prefix))
