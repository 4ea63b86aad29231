"""Shell completion. It imports no user module, and returns nothing on any error."""

import contextlib
import functools
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from ridgeline.common.paths import get_runs_directory
from ridgeline.errors import RidgelineError

if TYPE_CHECKING:
    from ridgeline.settings.presets import PresetRegistry


_SHELL_SAFE_WORD = re.compile(r"[\w.,:=+@/-]+")
"""Bash inserts a candidate unquoted, and a run directory's name is arbitrary text."""

_Completer = Callable[[typer.Context, str], Iterable[str]]


def _make_completer(list_candidates: _Completer) -> _Completer:
    @functools.wraps(list_candidates)
    def complete(context: typer.Context, incomplete: str) -> list[str]:
        with contextlib.suppress(RidgelineError, OSError):
            return list(
                filter(
                    _SHELL_SAFE_WORD.fullmatch, dict.fromkeys(list_candidates(context, incomplete))
                )
            )
        return []

    return complete


@_make_completer
def complete_presets(context: typer.Context, incomplete: str) -> Iterable[str]:
    return (preset.name for preset in _load_preset_registry(context).list_presets())


@_make_completer
def complete_run_ids(context: typer.Context, incomplete: str) -> Iterable[str]:
    from ridgeline.runs.run import list_run_paths

    return sorted(path.name for path in list_run_paths(_get_runs_directory(context)))


@_make_completer
def complete_selectors(context: typer.Context, incomplete: str) -> Iterator[str]:
    from ridgeline.runs.directory import RunDirectory
    from ridgeline.runs.run import list_run_paths, list_runs
    from ridgeline.runs.selectors import list_selector_values

    key, equals, _ = incomplete.partition("=")
    if equals:
        yield from (
            f"{key}={value}"
            for value in list_selector_values(list_runs(_get_runs_directory(context)), key)
        )
        return
    for path in sorted(list_run_paths(_get_runs_directory(context))):
        yield path.name
        with contextlib.suppress(RidgelineError, OSError, ValueError):
            yield "+".join(RunDirectory(path).read_metadata().presets)


@_make_completer
def complete_overrides(context: typer.Context, incomplete: str) -> Iterator[str]:
    """Complete keys until one is unique, and then its values."""
    from ridgeline.settings.keys import format_value

    typed_key, equals, _ = incomplete.partition("=")
    settings = _list_settable_values(context)
    if typed_key.startswith("sweep."):
        settings = {f"sweep.{key}": [] for key in settings}
    keys = [key for key in settings if (key == typed_key if equals else key.startswith(typed_key))]
    if len(keys) != 1:
        yield from (f"{key}=" for key in keys)
        return
    values = [format_value(value) for value in settings[keys[0]]]
    # The shell appends a space after a unique candidate, so add a second one to prevent that.
    values = [*filter(_SHELL_SAFE_WORD.fullmatch, values)] or ["..."] * (not equals)
    yield from (f"{keys[0]}={value}" for value in values + [""] * (len(values) == 1))


def _list_settable_values(context: typer.Context) -> dict[str, list[Any]]:
    """Map each key that this command may set to its choices, or else its current value."""
    from ridgeline.runs.selectors import find_runs
    from ridgeline.settings.fields import get_fields
    from ridgeline.settings.keys import can_change_on_eval, can_change_on_resume

    # A line that ends in `--set` does not parse fully, which leaves its arguments in `args`.
    arguments = (
        context.params.get(name) for name in ("presets", "selectors", "selector", "teacher")
    )
    words = next(filter(None, arguments), context.args)
    words = [words] if isinstance(words, str) else list(words)
    may_change = {
        "resume": can_change_on_resume,
        "eval": can_change_on_eval,
        "record": lambda key: key.startswith("env."),
    }.get(context.command.name or "")
    if context.command.name in ("resume", "eval"):
        flat_settings = [run.flat for run in find_runs(_get_runs_directory(context), words)]
    else:
        flat_settings = list(_resolve_presets(context, [] if may_change else words))
    settings: dict[str, list[Any]] = {}
    for flat in flat_settings:
        settings |= {key: [value] for key, value in flat.items()}
        fields = get_fields(flat)
        settings |= {key: list(field.choices) for key, field in fields.items() if field.choices}
    return {key: settings[key] for key in filter(may_change, settings)}


def _resolve_presets(context: typer.Context, names: list[str]) -> Iterator[dict[str, Any]]:
    """Resolve the presets typed so far. A user-defined agent's keys come from its stored runs."""
    from ridgeline.runs.run import list_runs
    from ridgeline.settings.base import get_module_name
    from ridgeline.settings.fields import fill_defaults
    from ridgeline.settings.sweeps import merge_presets, parse_overrides

    registry, overrides = (
        _load_preset_registry(context),
        parse_overrides(context.params.get("changes") or []),
    )
    for branch in merge_presets(registry, registry.get_preset_stack(names), overrides):
        flat = fill_defaults({key: branch.get_values(key)[0] for key in branch.entries})
        for run in (
            list_runs(_get_runs_directory(context)) if get_module_name(flat["agent.kind"]) else ()
        ):
            if run.flat.get("agent.kind") == flat["agent.kind"]:
                flat = {k: v for k, v in run.flat.items() if k.startswith("agent.")} | flat
        yield flat


def _load_preset_registry(context: typer.Context) -> "PresetRegistry":
    from ridgeline.settings.presets import PresetRegistry

    return PresetRegistry(_get_path_option(context, "file"))


def _get_runs_directory(context: typer.Context) -> Path:
    return get_runs_directory(_get_path_option(context, "runs"))


def _get_path_option(context: typer.Context, option: str) -> Path | None:
    return Path(text).expanduser() if (text := context.params.get(option)) else None


_WORD_BREAK = re.compile(r"\n([=:]+)(?:\n|\Z)")
"""Where bash splits a word in COMP_WORDS, which has one word per line."""


def is_bash_completion_request() -> bool:
    return os.environ.get("_RIDGELINE_COMPLETE") == "complete_bash"


def complete_for_bash(app: Callable[[], None]) -> None:
    """Pass whole words to `app`, and trim its candidates to the suffix that bash will replace."""
    fragments = os.environ["COMP_WORDS"].split("\n")[: int(os.environ["COMP_CWORD"]) + 1]
    words = _WORD_BREAK.sub(r"\1", "\n".join(fragments)).split("\n")
    os.environ |= {"COMP_WORDS": "\n".join(words), "COMP_CWORD": str(len(words) - 1)}
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        app()
    value = re.sub(r"^--[^=]*=", "", words[-1])  # Typer's candidates omit `--set=`
    fixed_prefix = re.sub(r"[^=:]*\Z", "", value)
    for candidate in output.getvalue().splitlines():
        print(candidate.removeprefix(fixed_prefix))
