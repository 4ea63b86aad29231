"""Selecting runs by id, prefix, glob, study or `KEY=VALUE`."""

import fnmatch
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from ridgeline.common.numbers import MIN_SHORTENED_DIGITS, SpellingError
from ridgeline.errors import InputError, suggest_closest
from ridgeline.runs.run import Run, is_run_directory, list_runs, read_run
from ridgeline.settings.coercion import coerce_like
from ridgeline.settings.keys import format_value, parse_items, parse_value
from ridgeline.settings.suggestions import suggest_key


def select_runs(runs: Sequence[Run], selectors: Sequence[str]) -> list[Run]:
    """The runs that match any name (all, if there is none), filtered by each `KEY=VALUE`.

    Values given for the same key are alternatives. A name that matches nothing is an error.
    """
    named_ids: set[str] = set()
    filters: dict[str, list[str]] = {}
    ids = {run.id for run in runs}
    for selector in selectors:
        key, equals, value = selector.partition("=")
        if selector in ids:
            named_ids.add(selector)
        elif equals and key and all(run.study != selector for run in runs):
            filters.setdefault(key.strip().lower(), []).append(value.strip())
        else:
            named_ids |= {run.id for run in _match_name(runs, selector)}
    selected = [run for run in runs if run.id in named_ids] if named_ids else list(runs)
    for key, values in filters.items():
        key = _expand_key(runs, key)
        matching_ids = {run.id for text in values for run in _match_value(runs, key, text)}
        selected = [run for run in selected if run.id in matching_ids]
    return selected


def find_runs(root: Path, selectors: Sequence[str]) -> list[Run]:
    """`select_runs` on the runs in `root`. Selectors that match nothing are an error."""
    if selectors and all(_is_id(root, name) for name in selectors):
        return [read_run(root / name) for name in dict.fromkeys(selectors)]
    runs = list_runs(root)
    if selectors and not runs:
        raise InputError(f"There are no runs in {root}. Start one, or pass --runs.")
    selected = select_runs(runs, selectors)
    if selectors and not selected:
        raise InputError(f"No run matches {' '.join(selectors)}. `ridgeline ls` lists them.")
    return selected


def find_run(root: Path, selector: str) -> Run:
    run, *others = find_runs(root, [selector])
    if others:
        raise _make_ambiguity_error(selector, [run, *others])
    return run


def list_selector_values(runs: Sequence[Run], key: str) -> list[str]:
    """The values for which `key=VALUE` matches any of `runs`."""
    full_key = _expand_key(runs, key.lower())
    values = (_get_value(run, full_key) for run in runs)
    return list(dict.fromkeys(format_value(value) for value in values if value not in (None, "")))


def _is_id(root: Path, name: str) -> bool:
    return (
        bool(name)
        and "/" not in name
        and not name.startswith(".")
        and is_run_directory(root / name)
    )


def _match_name(runs: Sequence[Run], name: str) -> list[Run]:
    lower = name.lower()
    if study_runs := [run for run in runs if name and run.study.lower() == lower]:
        return study_runs
    if stacked_study_runs := [
        run for run in runs if name and run.study.lower().startswith(f"{lower}+")
    ]:
        return stacked_study_runs
    if "/" in name:
        path = Path(name).resolve()
        matches = [
            run for run in runs if run.id == path.name and run.directory.path.resolve() == path
        ]
    elif any(character in name for character in "*?["):
        matches = [run for run in runs if fnmatch.fnmatchcase(run.id.lower(), lower)]
    else:
        matches = [run for run in runs if name and run.id.lower().startswith(lower)]
        if len(matches) > 1:
            raise _make_ambiguity_error(name, matches)
    if not matches:
        known = [*dict.fromkeys(run.study for run in runs if run.study), *(run.id for run in runs)]
        raise InputError(f"No run or study matches {name!r}. {suggest_closest(name, known)}")
    return matches


def _make_ambiguity_error(selector: str, runs: Sequence[Run]) -> InputError:
    ids = ", ".join(run.id for run in runs[:4]) + (", ..." if runs[4:] else "")
    return InputError(f"{selector!r} fits {len(runs)} runs ({ids}). Give more of one id.")


def _expand_key(runs: Sequence[Run], key: str) -> str:
    """`key`, or the one setting that ends in it: `env.pitch` for `pitch`."""
    known = dict.fromkeys(["state", "study", "preset", *(k for run in runs for k in run.flat)])
    if key in known or not runs:
        return key
    matching_keys = [name for name in known if name.endswith(f".{key}")]
    if len(matching_keys) > 1:
        raise InputError(f"No single setting is called {key!r}. Use {' or '.join(matching_keys)}.")
    if not matching_keys:
        agents = {str(run.flat.get("agent.kind")): run.flat for run in runs}
        hints = filter(None, (suggest_key(key, known, values) for values in agents.values()))
        hint = next(hints, "`ridgeline show RUN` lists the settings of a run.")
        raise InputError(f"No setting is called {key!r}. {hint}")
    return matching_keys[0]


def _match_value(runs: Sequence[Run], key: str, text: str) -> list[Run]:
    """The runs whose `key` equals `text`; if none does, the one value that a label rounds to it."""
    values = [(run, value) for run in runs if (value := _get_value(run, key)) is not None]
    distinct = {repr(value): value for _, value in values}
    matching = {name for name, value in distinct.items() if _is_equal(value, key, text)}
    if not matching and isinstance(number := parse_value(text), float):
        digits = len(Decimal(repr(number)).normalize().as_tuple().digits)
        floats = {name: value for name, value in distinct.items() if isinstance(value, float)}
        precision = max(digits, MIN_SHORTENED_DIGITS)
        matching = {name for name, v in floats.items() if float(f"{v:.{precision}g}") == number}
        matching = matching if len(matching) == 1 else set()
    return [run for run, value in values if repr(value) in matching]


def _is_equal(value: Any, key: str, text: str) -> bool:
    if format_value(value).lower() == text.lower():
        return True
    fixes = []
    try:
        return bool(coerce_like(parse_value(text), value) == value)
    except SpellingError as error:
        fixes.append(str(error))
    except ValueError:
        pass
    if not isinstance(value, list | str) and len(items := parse_items(text.strip("[]"))) > 1:
        alternatives = " ".join(f"{key}={format_value(item)}" for item in items)
        fixes.append(f"For several values, repeat the key: {alternatives}.")
    if fixes:
        raise InputError(f"Cannot parse {key}={text}. {' '.join(fixes)}")
    return False


def _get_value(run: Run, key: str) -> Any:
    attributes = {"state": run.state, "study": run.study, "preset": run.metadata.variant}
    return attributes.get(key, run.flat.get(key))
