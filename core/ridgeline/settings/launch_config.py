"""An editable launch configuration, and its export as a command line or a preset."""

import functools
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tomli_w

from ridgeline.errors import InputError
from ridgeline.settings.base import BASE_KIND_KEY, get_module_name
from ridgeline.settings.fields import SettingField, get_fields
from ridgeline.settings.keys import FlatSettings, format_value, to_flat_settings
from ridgeline.settings.presets import PRESET_FILE_NAME, PresetRegistry
from ridgeline.settings.schema import get_basic_preset
from ridgeline.settings.sweeps import RunSpec, expand_runs, parse_seeds


@dataclass(frozen=True)
class LaunchConfig:
    registry: PresetRegistry
    presets: tuple[str, ...]
    changes: FlatSettings = field(default_factory=dict)
    """Overrides for `expand_runs`: settings, `seeds` and `sweep.KEY`."""
    trust_modules: bool = False
    """True if the user selected this configuration; False if it is only being previewed."""

    @functools.cached_property
    def run_specs(self) -> list[RunSpec]:
        """Raises `InputError` if the presets or overrides are invalid."""
        return expand_runs(
            self.registry, self.presets, self.changes, trust_modules=self.trust_modules
        )

    @functools.cached_property
    def values(self) -> dict[str, list[Any]]:
        """The distinct values of each setting across the runs."""
        unique_values: dict[str, dict[str, Any]] = {}
        for flat in self._flat_runs:
            for key, value in flat.items():
                unique_values.setdefault(key, {})[repr(value)] = value
        return {key: list(values.values()) for key, values in unique_values.items()}

    @functools.cached_property
    def fields(self) -> dict[str, SettingField]:
        """The union of the runs' fields."""
        kinds = {(flat["env.kind"], flat["agent.kind"]): flat for flat in self._flat_runs}
        schemas = self.registry.user_agent_schemas
        fields: dict[str, SettingField] = {}
        for (_, agent), flat in kinds.items():
            user_fields = schemas.get_schema(agent).fields if get_module_name(agent) else ()
            fields |= get_fields(flat, user_fields)
        return fields

    def is_overridden(self, key: str) -> bool:
        return any(override_key in self.changes for override_key in _get_override_keys(key))

    def without_override(self, key: str) -> "LaunchConfig":
        """Drop the override of `key`, and for a `kind` key all overrides in its table."""
        dropped = _get_override_keys(key)
        if key.endswith(".kind") and self.is_overridden(key):
            dropped += _get_table_override_keys(self.changes, key)
        return replace(self, changes={k: v for k, v in self.changes.items() if k not in dropped})

    def with_value(self, key: str, value: Any) -> "LaunchConfig":
        """Override `key`. For `seed`, `value` is anything that `--seeds` accepts."""
        return self._with_override(key, "seeds" if key == "seed" else key, value)

    def with_sweep(self, key: str, values: list[Any]) -> "LaunchConfig":
        return self._with_override(key, "seeds" if key == "seed" else f"sweep.{key}", values)

    def _with_override(self, key: str, override_key: str, value: Any) -> "LaunchConfig":
        dropped = _get_override_keys(key)
        if key.endswith(".kind") and [value] != self.values.get(key):
            dropped += _get_table_override_keys(self.changes, key)
        kept = {k: v for k, v in self.changes.items() if k not in dropped}
        return replace(self, changes=kept | {override_key: value})

    @functools.cached_property
    def _flat_runs(self) -> list[FlatSettings]:
        return [to_flat_settings(run.settings) for run in self.run_specs]


def clone_launch_config(
    registry: PresetRegistry, presets: Sequence[str], settings: FlatSettings
) -> LaunchConfig:
    """Return the configuration of exactly one run with `settings`.

    It extends `presets`, and so joins their study, or if they are unavailable the preset named
    after the agent. The modules that `settings` name must already be trusted.
    """
    agent = str(settings.get("agent.kind"))
    try:
        return _pin_settings(LaunchConfig(registry, tuple(presets)), settings)
    except InputError:
        if get_module_name(agent) and BASE_KIND_KEY not in settings:
            raise
        return _pin_settings(LaunchConfig(registry, (get_basic_preset(settings),)), settings)


def _pin_settings(config: LaunchConfig, settings: FlatSettings) -> LaunchConfig:
    # `kind` keys first, because they determine which other settings exist.
    for keys in ([key for key in settings if key.endswith(".kind")], list(settings)):
        values = config.values
        differing = {key: settings[key] for key in keys if values.get(key) != [settings[key]]}
        config = replace(config, changes=config.changes | differing)
    if len(config.run_specs) != 1:
        raise InputError("These presets cannot make a single run. Launch from another preset.")
    return config


def _get_override_keys(key: str) -> tuple[str, ...]:
    return (key, f"sweep.{key}", "seeds") if key == "seed" else (key, f"sweep.{key}")


def _get_table_override_keys(changes: FlatSettings, kind_key: str) -> tuple[str, ...]:
    table = kind_key.removesuffix("kind")
    return tuple(key for key in changes if key.removeprefix("sweep.").startswith(table))


def format_command_line(config: LaunchConfig, *options: str) -> str:
    """Return the shell command that launches `config`."""
    arguments = ["ridgeline", "run", *config.presets]
    for key, value in config.changes.items():
        if key == "seeds":
            arguments += ["--seeds", format_seeds(parse_seeds(value))]
        else:
            arguments += ["--set", f"{key}={format_value(value)}"]
    return shlex.join([*arguments, *options])


def format_seeds(seeds: list[int]) -> str:
    """Format `seeds` for `--seeds`: `0-4` or `1,3,5`."""
    if len(seeds) > 1 and seeds == list(range(seeds[0], seeds[0] + len(seeds))):
        return f"{seeds[0]}-{seeds[-1]}"
    return ",".join(map(str, seeds))


def validate_preset_name(name: str, registry: PresetRegistry) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}", name):
        raise InputError("Name the preset with up to 64 letters, digits, - and _.")
    if any(preset.name.lower() == name.lower() for preset in registry.list_presets()):
        raise InputError(f"There is already a preset {name!r}. Choose another name.")


def save_preset(config: LaunchConfig, name: str, file: Path | None = None) -> Path:
    """Append `config` to `file`, by default `./experiments.toml`, and return the path.

    The existing content is preserved byte for byte.
    """
    path = (file or Path(PRESET_FILE_NAME)).resolve()
    registry = PresetRegistry(path if path.exists() else None)  # the file may have been edited
    if registry.run_settings:
        raise InputError(f"{path} holds a run's settings, not presets. Save to another file.")
    validate_preset_name(name, registry)
    count = len(config.run_specs)
    description = f"{' + '.join(config.presets)}, {count} {'run' if count == 1 else 'runs'}"
    values = {"about": description, "extends": list(config.presets)} | config.changes
    lines = [f"[{name}]", *(_format_assignment(key, value) for key, value in values.items()), ""]
    try:
        with path.open("a+b") as stream:  # appending keeps the file's owner, mode and links
            stream.seek(0)
            content = stream.read()
            newline = "\r\n" if b"\r\n" in content else "\n"
            separator = newline * (0 if not content else 1 if content.endswith(b"\n") else 2)
            stream.write((separator + newline.join(lines)).encode())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check its permissions.") from None
    return path


def _format_assignment(key: str, value: Any) -> str:
    if key == "seeds":
        value = parse_seeds(value)
    elif key.startswith("sweep."):
        key = f'sweep."{key.removeprefix("sweep.")}"'
    return f"{key} = {_format_toml_value(value)}"


def _format_toml_value(value: Any) -> str:
    """Format `value` on one line; tomli-w writes one line per list item."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_toml_value, value))}]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").rstrip("\n")
