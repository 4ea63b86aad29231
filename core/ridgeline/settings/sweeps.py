"""Merging presets and overrides, and expanding their sweeps into run specifications."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tomli_w

from ridgeline.common.numbers import normalize_text
from ridgeline.common.user_code import require_trust, trust_module
from ridgeline.errors import InputError
from ridgeline.settings.base import (
    BASE_KIND_KEY,
    USER_CODE_KEYS,
    find_referenced_modules,
    get_module_name,
)
from ridgeline.settings.fields import UserAgentSchema, get_fields
from ridgeline.settings.keys import (
    FlatSettings,
    flatten_settings,
    format_value,
    nest_settings,
    normalize_key,
    parse_items,
    parse_value,
    to_flat_settings,
)
from ridgeline.settings.presets import Preset, PresetRegistry, parse_preset_names
from ridgeline.settings.schema import Settings
from ridgeline.settings.validation import (
    SourcedValue,
    apply_env_overrides,
    attach_origin,
    merge_overrides,
    validate_settings,
)

MAX_RUNS = 10_000
MAX_EXTENDS_DEPTH = 50
MAX_LAYERS = 50_000


@dataclass(frozen=True)
class _Sweep:
    values: Sequence[Any]


@dataclass(frozen=True)
class SweepBranch:
    """Merged values, including unexpanded sweeps. Each swept preset or kind is one branch."""

    entries: dict[str, SourcedValue] = field(default_factory=dict)
    variant: str = ""

    def get_values(self, key: str) -> Sequence[Any]:
        """Return the values of `key`: none if it is unset, several if it is swept."""
        if key not in self.entries:
            return []
        value = self.entries[key].value
        return value.values if isinstance(value, _Sweep) else [value]

    def expand_combinations(self) -> Iterator[dict[str, SourcedValue]]:
        """Yield the entries of each run."""
        return _expand_combinations(self.entries, _get_sweep_axes(self.entries))


def merge_presets(
    registry: PresetRegistry, presets: Sequence[Preset], changes: FlatSettings
) -> list[SweepBranch]:
    """Merge `presets` from left to right, and then `changes`."""
    override_preset = Preset("", "--set", "", (), changes)
    merger, branches = _PresetMerger(registry, override_preset), [SweepBranch()]
    for preset in [*presets, override_preset]:
        branches = merger.apply_preset(branches, preset)
    branches = [replace(branch, entries=apply_env_overrides(branch.entries)) for branch in branches]
    _check_run_count(
        sum(math.prod(map(len, _get_sweep_axes(branch.entries).values())) for branch in branches)
    )
    return branches


def parse_seeds(value: Any, origin: str = "--seeds") -> list[Any]:
    """Parse seeds from a list, a number, or text such as `0-4` or `1,3,10-12`."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    seeds: list[int] = []
    for part in normalize_text(value).strip("[]()").split(","):
        # `000` is a digit group, as in `1,000`, and not seed 0.
        match = re.fullmatch(r"\s*(?!0[0-9]{2}\b)([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", part)
        seed_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not seed_range:
            raise InputError(
                f"{origin}: cannot parse seeds {value!r}. Write them like 0-4 or 1,3,5."
            )
        _check_run_count(len(seeds) + len(seed_range))
        seeds += seed_range
    return seeds


class _PresetMerger:
    """Merges presets into branches, rejecting cycles and exponential expansion."""

    def __init__(self, registry: PresetRegistry, changes: Preset) -> None:
        self._registry, self._override_preset = registry, changes
        self._override_sweep = _parse_layer(changes).get("preset")
        self._layer_count = 0

    def apply_preset(
        self, branches: list[SweepBranch], preset: Preset, ancestors: tuple[Preset, ...] = ()
    ) -> list[SweepBranch]:
        self._layer_count += len(branches)
        if preset in ancestors:
            chain = " -> ".join(p.name for p in (*ancestors[ancestors.index(preset) :], preset))
            raise InputError(f"{preset.origin}: extends forms a cycle: {chain}. Remove one link.")
        if len(ancestors) > MAX_EXTENDS_DEPTH or self._layer_count > MAX_LAYERS:
            raise InputError(
                f"{preset.origin}: presets extend one another over {MAX_EXTENDS_DEPTH} deep or "
                f"{MAX_LAYERS:,} times in all. Merge some of them."
            )
        ancestors = (*ancestors, preset)
        for name in preset.extends:
            branches = self.apply_preset(
                branches, self._registry.get_preset(name, preset.origin), ancestors
            )
        layer = _parse_layer(preset)
        if preset_sweep := self._get_preset_sweep(preset, layer.pop("preset", None)):
            if not isinstance(preset_sweep.value, _Sweep):
                raise InputError(f"{preset_sweep.origin}: preset is not a setting. Use extends.")
            names = parse_preset_names(
                preset_sweep.value.values, f"{preset_sweep.origin}: sweep.preset"
            )
            branches = [
                SweepBranch(branch.entries, branch.variant or name)
                for name in names
                for branch in self.apply_preset(
                    branches, self._registry.get_preset(name, preset_sweep.origin), ancestors
                )
            ]
        return [
            SweepBranch(merge_overrides(branch.entries, choice), branch.variant)
            for branch in branches
            for choice in _expand_combinations(layer, _get_sweep_axes(layer, key_suffix=".kind"))
        ]

    def _get_preset_sweep(self, preset: Preset, sweep: SourcedValue | None) -> SourcedValue | None:
        """A `sweep.preset` in the overrides replaces the first one in the presets."""
        if sweep and (override := self._override_sweep):
            self._override_sweep = None
            return override
        return None if preset is self._override_preset else sweep


def _parse_layer(preset: Preset) -> dict[str, SourcedValue]:
    """Return the entries of `preset`, with `seeds` and `sweep.KEY` as sweeps of their keys."""
    layer, sweeps = attach_origin(preset.origin, preset.values), {}
    for key in [key for key in layer if key == "seeds" or key.startswith("sweep.")]:
        values = layer.pop(key).value
        if key in ("seeds", "sweep.seeds"):
            key, values = "seeds", parse_seeds(values, preset.origin)
        elif isinstance(values, str):
            values = parse_value(values)
        if not isinstance(values, list) or not values:
            items = parse_items(values) if isinstance(values, str) else [values] if values else []
            example = ",".join(map(format_value, items or [0, 1]))[:200]
            raise InputError(f"{preset.origin}: {key} needs a list in brackets: [{example}].")
        target = "seed" if key == "seeds" else key.removeprefix("sweep.")
        sweeps[target] = SourcedValue(_Sweep(values), preset.origin)
    return layer | sweeps


def _get_sweep_axes(
    entries: Mapping[str, SourcedValue], key_suffix: str = ""
) -> dict[str, Sequence[Any]]:
    """Return the swept values by key. `seed` is last, so that a group's seeds are adjacent."""
    return {
        key: entry.value.values
        for key, entry in sorted(entries.items(), key=lambda item: item[0] == "seed")
        if isinstance(entry.value, _Sweep) and key.endswith(key_suffix)
    }


def _expand_combinations(
    entries: dict[str, SourcedValue], axes: Mapping[str, Sequence[Any]]
) -> Iterator[dict[str, SourcedValue]]:
    _check_run_count(math.prod(map(len, axes.values())))
    for values in itertools.product(*axes.values()):
        pairs = zip(axes, values, strict=True)
        yield entries | {key: entries[key]._replace(value=value) for key, value in pairs}


def _check_run_count(run_count: int) -> None:
    if run_count > MAX_RUNS:
        raise InputError(
            f"This would make {run_count:,} runs, and the limit is {MAX_RUNS:,}. "
            "Sweep fewer values or seeds."
        )


@dataclass(frozen=True)
class RunSpec:
    """The specification of a run that has not been created."""

    settings: Settings
    presets: tuple[str, ...]
    """The presets that the launch named."""
    variant: str = ""
    """The preset that `sweep.preset` selected."""


def expand_runs(
    registry: PresetRegistry,
    names: Sequence[str],
    changes: FlatSettings | None = None,
    *,
    trust_modules: bool = False,
) -> list[RunSpec]:
    """Merge the presets `names` and the overrides `changes`, and return the distinct runs.

    `changes` may contain settings, `seeds` and `sweep.KEY`. `trust_modules` means that the user
    selected these presets and overrides, so the modules that they name become trusted.
    """
    presets = registry.get_preset_stack(names)
    if not presets:
        raise InputError("Name a preset, such as `demo`. `ridgeline presets` lists them.")
    branches = merge_presets(registry, presets, changes or {})
    _check_module_trust(branches, trust_modules, registry.run_settings)
    preset_names = tuple(preset.name for preset in presets)
    runs: dict[Settings, RunSpec] = {}
    for branch in branches:
        user_kind = next(filter(get_module_name, branch.get_values("agent.kind")), None)
        user_schema = registry.user_agent_schemas.get_schema(user_kind) if user_kind else None
        resolved = _resolve_inheritance(branch, user_schema, registry, trust_modules)
        for entries in resolved.expand_combinations():
            settings = validate_settings(entries, user_schema)
            runs.setdefault(settings, RunSpec(settings, preset_names, branch.variant))
    return list(runs.values())


def parse_overrides(assignments: Iterable[str]) -> FlatSettings:
    """Parse the `KEY=VALUE` arguments of `--set` into values by dotted key."""
    changes: FlatSettings = {}
    for text in assignments:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {text!r} is not KEY=VALUE. Write it like env.pitch=-30.")
        values = flatten_settings({key.strip().replace('"', ""): parse_value(value.strip())})
        changes |= {normalize_key(name): item for name, item in values.items()}
    return changes


def _resolve_inheritance(
    branch: SweepBranch,
    user_schema: UserAgentSchema | None,
    registry: PresetRegistry,
    trust_modules: bool,
) -> SweepBranch:
    """Keep a replaced agent's values if both agents are, or derive from, the same built-in one."""
    if not any(entry.replaced_kind for entry in branch.entries.values()):
        return branch
    (kind,) = branch.get_values("agent.kind")
    base_kind = user_schema.base_kind if user_schema else str(kind).lower()
    fields = get_fields(
        {"agent.kind": kind, BASE_KIND_KEY: base_kind}, user_schema.fields if user_schema else ()
    )

    def is_kept(key: str, replaced: SourcedValue) -> bool:
        if not get_module_name(replaced.value):
            return str(replaced.value).lower() == base_kind
        # Settings that only the replaced class declares are dropped.
        return bool(base_kind) and key in fields and find_base_kind(replaced) == base_kind

    def find_base_kind(replaced: SourcedValue) -> str:
        if (stored := registry.run_settings) and replaced.origin == stored.origin:
            return str(stored.values.get(BASE_KIND_KEY, ""))
        _check_module_trust(
            [SweepBranch({"agent.kind": replaced})], trust_modules, registry.run_settings
        )
        return registry.user_agent_schemas.get_schema(replaced.value).base_kind

    entries = {
        key: entry
        for key, entry in branch.entries.items()
        if not entry.replaced_kind or is_kept(key, entry.replaced_kind)
    }
    return replace(branch, entries=entries)


def _check_module_trust(
    branches: Sequence[SweepBranch], trust_modules: bool, stored: Preset | None
) -> None:
    """Trust or check each referenced module. A run's `stored` settings never grant trust."""
    references = dict.fromkeys(
        (module, branch.entries[key].origin)
        for branch in branches
        for key in USER_CODE_KEYS
        for value in branch.get_values(key)
        for module in find_referenced_modules({key: value})
    )
    for module, origin in references:
        is_user_choice = trust_modules and not (stored and origin == stored.origin)
        try:
            (trust_module if is_user_choice else require_trust)(module)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None


def trust_referenced_modules(values: Mapping[str, Any]) -> None:
    """Trust the modules in settings that the user has just typed."""
    for module in find_referenced_modules(values):
        trust_module(module)


def format_resolved_settings(runs: Sequence[RunSpec]) -> str:
    """Format the shared settings as TOML, with a comment for each setting that varies."""
    flat_runs = [to_flat_settings(run.settings) for run in runs]
    shared, comments = {}, [f"# {len(runs)} runs"] if runs[1:] else []
    if variants := dict.fromkeys(run.variant for run in runs if run.variant):
        comments.append(f"# preset: {', '.join(map(ascii, variants))}")
    for key in dict.fromkeys(key for flat in flat_runs for key in flat):
        values = dict.fromkeys(
            format_value(flat[key]) if key in flat else "-" for flat in flat_runs
        )
        if len(values) == 1:
            shared[key] = flat_runs[0][key]
        else:
            labels = (value if value.isprintable() else ascii(value) for value in values)
            comments.append(f"# {key}: {' | '.join(labels)}")
    return "".join(f"{comment}\n" for comment in comments) + tomli_w.dumps(nest_settings(shared))
