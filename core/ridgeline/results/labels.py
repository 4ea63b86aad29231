"""Labelling runs by the settings in which they differ. `ls` imports this: no slow imports."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from ridgeline.common.numbers import shorten_floats
from ridgeline.runs.identity import SOURCE_KEY
from ridgeline.runs.run import Run
from ridgeline.settings.keys import format_value, is_execution_setting

PRESET_KEY = "preset"
"""Pseudo-key for the preset chosen by `sweep.preset`, or else the study, and its settings."""
STUDY_KEY = "study"
"""Pseudo-key for the presets named at launch, and their settings."""
MAX_LABEL_KEYS = 3
"""Labels with more keys than this are shortened."""

_KIND_KEYS = ("env.kind", "agent.kind")
_VALUE_ONLY_KEYS = (STUDY_KEY, PRESET_KEY, *_KIND_KEYS, "env.game", "env.id")


def make_run_labels(runs: Sequence[Run]) -> dict[str, str]:
    """Map each run id to what distinguishes it in its study, except the seed: `pitch=-30` or ''."""
    studies: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        studies[run.study].append(run)
    labels: dict[str, str] = {}
    for members in studies.values():
        keys = find_varying_keys(members)
        names, values = shorten_keys(keys), [get_run_values(run, keys) for run in members]
        common_values, rounded_floats = find_common_values(values), round_label_floats(values)
        for run, run_values in zip(members, values, strict=True):
            labels[run.id] = format_label(run_values, names, common_values, rounded_floats)
    return labels


def find_varying_keys(runs: Sequence[Run]) -> list[str]:
    """Return the keys that distinguish the experiments among `runs`.

    Runs that agree on these keys agree on all but the seed and the execution settings. Keys implied
    by a swept preset or a `kind` are omitted. Keys implied by the study are omitted if there would
    be more than `MAX_LABEL_KEYS`.
    """
    runs = [run for run in runs if not run.read_error]
    parent_keys = (
        (PRESET_KEY, *_KIND_KEYS) if any(run.metadata.variant for run in runs) else _KIND_KEYS
    )
    keys = _find_varying_keys(runs, parent_keys)
    if len(keys) > MAX_LABEL_KEYS:
        return min(keys, _find_varying_keys(runs, (STUDY_KEY, *parent_keys)), key=len)
    return keys


def get_run_values(run: Run, keys: Iterable[str]) -> dict[str, Any]:
    """Return the run's value for each of `keys` that it defines."""
    return {key: value for key in keys if (value := _get_run_value(run, key)) is not None}


def find_common_values(experiments: Sequence[Mapping[str, Any]]) -> frozenset[tuple[str, str]]:
    """Return the (key, value repr) pairs that most experiments share, if labels would be long.

    Manual tuning changes one setting at a time, and a label needs only that setting.
    """
    distinct = {repr(values): values for values in experiments}.values()
    if all(len(values) <= MAX_LABEL_KEYS for values in distinct):
        return frozenset()
    pairs = Counter((key, repr(value)) for values in distinct for key, value in values.items())
    common = (pair for pair, count in pairs.items() if 2 * count > len(distinct))
    return frozenset(pair for pair in common if all(pair[0] in values for values in distinct))


def round_label_floats(experiments: Sequence[Mapping[str, Any]]) -> dict[float, float]:
    """Map each float in `experiments` to a rounded value that keeps their labels distinct."""
    return shorten_floats(v for values in experiments for v in values.values() if type(v) is float)


def format_label_value(value: Any, rounded_floats: Mapping[float, float]) -> str:
    return format_value(rounded_floats.get(value, value) if type(value) is float else value)


def format_label(
    values: Mapping[str, Any],
    names: Mapping[str, str],
    common_values: Container[tuple[str, str]],
    rounded_floats: Mapping[float, float],
) -> str:
    """Format a label such as `twm-bc Alien lr=0.001`, omitting `common_values`.

    `names` is the result of `shorten_keys`, and `rounded_floats` of `round_label_floats`.
    """
    words = (
        ("" if key in _VALUE_ONLY_KEYS else f"{names[key]}=")
        + format_label_value(value, rounded_floats)
        for key, value in values.items()
        if (key, repr(value)) not in common_values
    )
    return " ".join(dict.fromkeys(words))  # the study and the preset may be equal


def shorten_keys(keys: Sequence[str]) -> dict[str, str]:
    """Map each key to its short name (`pitch` for `env.pitch`), or to itself if ambiguous."""
    suffixes = [
        key.split(".", 1)[-1] if key.startswith(("env.", "agent.")) else key for key in keys
    ]
    return {
        key: suffix if suffixes.count(suffix) == 1 else key
        for key, suffix in zip(keys, suffixes, strict=True)
    }


def diff_settings(settings: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Map each key in which `settings` differ to its formatted values; '' where it is unset."""
    keys = dict.fromkeys(key for values in settings for key in values)
    return {
        key: [format_value(values[key]) if key in values else "" for values in settings]
        for key in keys
        if any(values.get(key) != settings[0].get(key) for values in settings)
    }


def _find_varying_keys(runs: Sequence[Run], parent_keys: Sequence[str]) -> list[str]:
    """Return the `parent_keys` that vary, then the keys that vary where those are equal."""
    keys, partitions = [], [list(runs)]
    for parent_key in parent_keys:
        subsets: dict[tuple[int, str], list[Run]] = defaultdict(list)
        for index, members in enumerate(partitions):
            for run in members:
                subsets[index, str(_get_run_value(run, parent_key))].append(run)
        if len(subsets) > len(partitions):
            keys.append(parent_key)
        partitions = list(subsets.values())
    differing: dict[str, None] = {}
    for first, *others in partitions:
        baseline = first.identity
        for identity in (run.identity for run in others):
            differing |= {
                key: None for key, value in identity.items() if baseline.get(key) != value
            }
            differing |= dict.fromkeys(sorted(baseline.keys() - identity.keys()))
    keys += [
        key
        for key in differing
        if key not in ("seed", SOURCE_KEY) and not is_execution_setting(key)
    ]
    # Different modules imply different hashes. Show the hash only if the same modules were edited.
    sources = {(run.user_modules, run.identity.get(SOURCE_KEY)) for run in runs}
    keys += [SOURCE_KEY] * (len(sources) > len({modules for modules, _ in sources}))
    return keys


def _get_run_value(run: Run, key: str) -> Any:
    if key == PRESET_KEY:
        return run.metadata.variant or run.study or None
    return (run.study or None) if key == STUDY_KEY else run.identity.get(key)
