"""Groups of runs that differ only in seed, and the caveats on comparing groups."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ridgeline.errors import InputError
from ridgeline.results.labels import (
    find_common_values,
    find_varying_keys,
    format_label,
    get_run_values,
    round_label_floats,
    shorten_keys,
)
from ridgeline.results.redaction import redact_values
from ridgeline.runs.records import Evaluation
from ridgeline.runs.run import Run
from ridgeline.settings.keys import is_execution_setting
from ridgeline.settings.schema import get_agent_settings_type

DATASET_KEY = "data"
"""Pseudo-key that numbers the datasets if equal requests resolved to different ones."""

_DATASET_KEY_PREFIXES = (
    "env.",
    *(f"agent.cloning.{name}" for name in ("dataset", "teacher", "frames")),
    *(f"agent.observation.{name}" for name in ("size", "grey")),
)
"""Prefixes of the keys that determine a run's demonstration dataset."""


@dataclass(frozen=True, eq=False)
class RunGroup:
    """Runs with the same identity (`runs.identity`) and the same dataset."""

    label: str
    """Non-empty, and unique among the groups of one `group_runs` call."""
    name: str
    """The fallback label if no setting distinguishes the group: its study."""
    values: dict[str, Any]
    """The values of the keys that vary between groups."""
    common_values: frozenset[tuple[str, str]]
    """The result of `find_common_values` for all groups; `label` omits these."""
    rounded_floats: dict[float, float]
    """The result of `round_label_floats` for all groups."""
    runs: tuple[Run, ...]
    """One run per seed, sorted by seed: the newest finished run, or else the newest."""
    duplicate_runs: tuple[Run, ...]
    """The other runs with those seeds, which are excluded from statistics."""
    code_hashes: frozenset[str]
    """Hashes of the code that trained `runs`."""
    dataset_hash: str
    """Hash of the demonstrations, if any were used."""

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The group's identity. Like `values` and `label`, it is redacted: tables are shared."""
        return redact_values(self.runs[0].identity)

    @functools.cached_property
    def results(self) -> list[tuple[Run, Evaluation]]:
        return [(run, result) for run in self.runs if (result := get_final_result(run))]

    @property
    def missing_counts(self) -> dict[str, int]:
        """The number of seeds without a result, by state."""
        states = [run.state for run in self.runs if not get_final_result(run)]
        return Counter("untested" if state == "finished" else state for state in states)

    @property
    def seed_count_text(self) -> str:
        """`n=3`, or `n=3/5, 2 failed`."""
        if not self.missing_counts:
            return f"n={len(self.runs)}"
        states = (f"{count} {state}" for state, count in self.missing_counts.items())
        return ", ".join([f"n={len(self.results)}/{len(self.runs)}", *states])


def get_final_result(run: Run) -> Evaluation | None:
    """Return the run's final evaluation, or None unless the run is finished."""
    return run.result if run.state == "finished" else None


def group_runs(runs: Sequence[Run]) -> list[RunGroup]:
    """Group the readable `runs`, in order of first appearance."""
    keys = find_varying_keys(runs)
    names = shorten_keys([*keys, DATASET_KEY])
    runs_by_values: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        if not run.read_error:
            runs_by_values[repr(get_run_values(run, keys))].append(run)
    studies = dict.fromkeys(run.metadata.variant or run.study for run in runs if run.study)
    name = ", ".join(list(studies)[:2]) + (", ..." if len(studies) > 2 else "") or "runs"
    all_values = [redact_values(get_run_values(run, keys)) for run, *_ in runs_by_values.values()]
    common_values, rounded_floats = find_common_values(all_values), round_label_floats(all_values)
    groups = []
    provenance = {id(run): _read_provenance(run) for run in runs if not run.read_error}
    experiments = [_split_by_dataset(members, provenance) for members in runs_by_values.values()]
    for by_dataset, numbers in zip(experiments, _number_datasets(experiments), strict=True):
        for dataset, members in by_dataset.items():
            values = redact_values(get_run_values(members[0], keys))
            if dataset in numbers:
                values[DATASET_KEY] = numbers[dataset]
            seed_runs, duplicates = _deduplicate_seeds(members)
            code_hashes = frozenset().union(*(provenance[id(run)].code_hashes for run in seed_runs))
            label = format_label(values, names, common_values, rounded_floats) or name
            groups.append(
                RunGroup(
                    label,
                    name,
                    values,
                    common_values,
                    rounded_floats,
                    seed_runs,
                    duplicates,
                    code_hashes,
                    dataset,
                )
            )
    return groups


def group_runs_by_label(runs: Sequence[Run], *, merge_seeds: bool) -> dict[str, tuple[Run, ...]]:
    """Map the label of each chart series or fall map to its runs: a group's seeds, or one run."""
    groups = group_runs(runs)
    if merge_seeds:
        return {group.label: group.runs for group in groups}
    runs_by_label: dict[str, tuple[Run, ...]] = {}
    for group in groups:
        for run in group.runs:
            seed = f" seed {run.seed}" if len(group.runs) > 1 else ""
            runs_by_label[group.label + seed] = (run,)
        runs_by_label |= {f"{group.label} {run.id}": (run,) for run in group.duplicate_runs}
    return runs_by_label


def get_varying_group_keys(groups: Sequence[RunGroup]) -> list[str]:
    """Return the keys that vary between `groups`."""
    longest_first = sorted((group.values for group in groups), key=len, reverse=True)
    return list(dict.fromkeys(key for values in longest_first for key in values))


class _Provenance(NamedTuple):
    code_hashes: frozenset[str]
    dataset: str


def _read_provenance(run: Run) -> _Provenance:
    try:
        attempts = run.directory.read_attempts()
    except OSError:
        attempts = []
    if run.result and run.state == "finished":  # later attempts belong to an extension
        attempts = [a for a in attempts if a.step < run.result.step or a.time <= run.result.time]
    datasets = dict.fromkeys(attempt.dataset_hash for attempt in attempts if attempt.dataset_hash)
    return _Provenance(frozenset(attempt.code_hash for attempt in attempts), "+".join(datasets))


def _split_by_dataset(
    runs: Sequence[Run], provenance: dict[int, _Provenance]
) -> dict[str, list[Run]]:
    """Split `runs` by dataset hash. A run that has not opened its dataset joins the newest one."""
    newest = next(filter(None, (provenance[id(run)].dataset for run in reversed(runs))), "")
    parts: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        parts[provenance[id(run)].dataset or ("" if get_final_result(run) else newest)].append(run)
    return parts


def _number_datasets(experiments: Sequence[dict[str, list[Run]]]) -> list[dict[str, int]]:
    """Number each experiment's datasets; empty if every request resolved to a single dataset.

    Numbering starts at 1 for each request, which keeps a method's games in one table row.
    """
    numbers_by_request: dict[str, dict[str, int]] = defaultdict(dict)
    numbers = []
    for by_dataset in experiments:
        datasets = [dataset for dataset in by_dataset if dataset]
        request_numbers = (
            numbers_by_request[_get_dataset_request_key(by_dataset[datasets[0]][0])]
            if datasets
            else {}
        )
        for dataset in datasets:
            request_numbers.setdefault(dataset, len(request_numbers) + 1)
        numbers.append(request_numbers)
    is_ambiguous = any(len(request_numbers) > 1 for request_numbers in numbers) or any(
        len(e) > 1 for e in experiments
    )
    return numbers if is_ambiguous else [{} for _ in experiments]


def _get_dataset_request_key(run: Run) -> str:
    keys = (
        key
        for key in run.flat
        if key.startswith(_DATASET_KEY_PREFIXES) and not is_execution_setting(key)
    )
    return repr([(key, run.flat[key]) for key in sorted(keys)])


def _deduplicate_seeds(runs: Sequence[Run]) -> tuple[tuple[Run, ...], tuple[Run, ...]]:
    """Return the preferred run of each seed, and the duplicates."""
    ranked = sorted(
        runs, key=lambda run: (run.seed, bool(get_final_result(run)), run.metadata.created)
    )
    by_seed = {run.seed: run for run in ranked}
    return tuple(by_seed.values()), tuple(run for run in runs if by_seed[run.seed] is not run)


DEMONSTRATIONS_CAVEAT = "demonstrations"
SMALLER_MODEL_CAVEAT = "smaller model"
OWN_DESIGN_CAVEAT = "own design"
BUDGET_CAVEAT = "budget"
CODE_CAVEAT = "code"

_CAVEAT_FOOTNOTES = {
    DEMONSTRATIONS_CAVEAT: "Used demonstrations, so it is not an Atari 100K entry.",
    SMALLER_MODEL_CAVEAT: "A smaller model than the published one.",
    OWN_DESIGN_CAVEAT: "Our own design, lean, and not the published TWM.",
    BUDGET_CAVEAT: "Budget of steps other than the benchmark's 100,000.",
    CODE_CAVEAT: "Code differs between its seeds, or from that of the other groups.",
}

BENCHMARK_STEPS = 100_000


def find_caveats(groups: Sequence[RunGroup]) -> dict[RunGroup, list[str]]:
    code_counts = Counter(code for group in groups for code in sorted(group.code_hashes))
    most_common_code = {code for code, _ in code_counts.most_common(1)}
    caveats = {}
    for group in groups:
        is_atari = group.settings.get("env.kind") == "atari"
        applies = {
            DEMONSTRATIONS_CAVEAT: group.dataset_hash
            or group.settings.get("agent.cloning.enabled"),
            SMALLER_MODEL_CAVEAT: _has_smaller_model(group),
            OWN_DESIGN_CAVEAT: group.settings.get("agent.lean.enabled"),
            BUDGET_CAVEAT: is_atari and group.runs[0].steps not in (0, BENCHMARK_STEPS),
            CODE_CAVEAT: not group.code_hashes <= most_common_code,
        }
        caveats[group] = [caveat for caveat, holds in applies.items() if holds]
    return caveats


def append_caveat_marks(name: str, caveats: Iterable[str]) -> str:
    """Append the caveats' initials to `name`: `twm-bc [d,s]`."""
    letters = ",".join(dict.fromkeys(caveat[0] for caveat in caveats))
    return f"{name} [{letters}]" if letters else name


def format_caveat_footnotes(caveats: Iterable[str]) -> list[str]:
    caveats = set(caveats)
    return [
        f"[{caveat[0]}] {text}" for caveat, text in _CAVEAT_FOOTNOTES.items() if caveat in caveats
    ]


def _has_smaller_model(group: RunGroup) -> bool:
    if not get_agent_settings_type(group.runs[0].flat).has_published_size:
        return False  # parsing the settings costs a millisecond a group
    try:
        agent = group.runs[0].parse_settings().agent
    except InputError:  # settings of another release, which this schema cannot parse
        return False
    return agent.is_smaller_than_published
