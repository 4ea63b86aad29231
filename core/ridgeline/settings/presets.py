"""Preset files: the built-in one, the working directory's, and the one that `--file` names."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import tomli

from ridgeline.common.numbers import normalize_text
from ridgeline.common.paths import get_bundled_path
from ridgeline.errors import InputError, suggest_closest
from ridgeline.settings.fields import UserAgentSchemaCache
from ridgeline.settings.implied_values import flatten_stored_settings
from ridgeline.settings.keys import NestedSettings, normalize_key, parse_toml, parse_value

PRESET_FILE_NAME = "experiments.toml"
MAX_FILE_BYTES = 4 * 2**20
MAX_NESTING = 16
MAX_REPAIRED_LINES = 200

_ASSIGNMENT = re.compile(r"([^=#]+=)([^#]+)(#.*)?")
_NUMBER_LIKE = re.compile(r"[+-]?\.?[0-9][0-9,.'_ eE+-]*[kKmMBG]?")


@dataclass(frozen=True)
class Preset:
    """A top-level table of a preset file."""

    name: str
    origin: str
    """The file and table, for error messages."""
    description: str
    extends: tuple[str, ...]
    values: NestedSettings
    """Settings, `seeds` and `sweep`."""
    is_built_in: bool = False


class PresetRegistry:
    """The available presets, by case-insensitive name. A user's replaces a built-in one."""

    def __init__(self, file: Path | None = None) -> None:
        self._presets: dict[str, Preset] = {}
        self.run_settings: Preset | None = None
        """The content of `file`, if it is a run's `settings.toml` and not a preset file."""
        self.user_agent_schemas = UserAgentSchemaCache()
        self._empty_file: Path | None = None
        bundled_path = get_bundled_path(PRESET_FILE_NAME)
        self._add_presets(bundled_path, read_toml(bundled_path), is_built_in=True)
        local_path = Path(PRESET_FILE_NAME)
        if local_path.exists() and not local_path.samefile(bundled_path):
            self._add_presets(local_path, read_toml(local_path))
        if file:
            tables = read_toml(file)
            self._empty_file = None if tables else file
            if "agent" in tables and "steps" in tables:
                values = flatten_stored_settings(tables)
                self.run_settings = Preset(file.absolute().parent.name, str(file), "", (), values)
            else:
                self._add_presets(file, tables)

    def list_presets(self) -> list[Preset]:
        return list(self._presets.values())

    def get_preset(self, name: str, referenced_from: str = "") -> Preset:
        if preset := self._presets.get(name.lower()):
            return preset
        hint = suggest_closest(name, (preset.name for preset in self.list_presets()))
        if self._empty_file:
            hint = f"{self._empty_file} is empty: add a table [{name}]."
        prefix = f"{referenced_from}: there" if referenced_from else "There"
        raise InputError(f"{prefix} is no preset {name!r}. {hint}")

    def get_preset_stack(self, names: Sequence[str]) -> list[Preset]:
        """Return `run_settings`, if any, followed by the presets in `names`."""
        return [*filter(None, [self.run_settings]), *map(self.get_preset, names)]

    def _add_presets(self, path: Path, tables: NestedSettings, is_built_in: bool = False) -> None:
        for name, table in tables.items():
            if not isinstance(table, dict):
                raise InputError(
                    f"{path}: {name!r} is outside any preset. "
                    "Put it under a table header such as [my-preset]."
                )
            origin = f"{'built-in' if is_built_in else f'{path}:'} [{name}]"
            values = {normalize_key(key): value for key, value in table.items()}
            description, extends = values.pop("about", ""), values.pop("extends", [])
            if not isinstance(description, str):
                raise InputError(f"{origin}: about must be a quoted string.")
            parent_names = parse_preset_names(extends, f"{origin}: extends")
            self._presets[name.lower()] = Preset(
                name, origin, description, parent_names, values, is_built_in
            )


def parse_preset_names(value: Any, location: str) -> tuple[str, ...]:
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f'{location} must list presets by name, such as ["a3c"].')
    return tuple(names)


def read_toml(path: Path) -> NestedSettings:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB. Split it.")
        tree = _parse_preset_text(path.read_text(encoding="utf-8-sig"))
        _check_nesting_depth(tree, MAX_NESTING)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} nests deeper than {MAX_NESTING} levels. Flatten it.") from None
    except tomli.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}. {_suggest_toml_fix(error)}") from None
    return tree


def _suggest_toml_fix(error: tomli.TOMLDecodeError) -> str:
    line = error.doc.split("\n")[error.lineno - 1].strip()[:80]
    character = error.doc[error.pos : error.pos + 1]
    if line.startswith("```"):
        return f"Remove the Markdown code fence: {line}"
    if error.msg == "Invalid value" and character.isalpha():
        return f"Put the text in double quotes: {line}"
    if not character.isascii():
        name = unicodedata.name(character, "non-ASCII character").lower()
        return f"Replace the {name} with its ASCII form: {line}"
    return f"Correct this line: {line}"


def _parse_preset_text(text: str) -> NestedSettings:
    """Parse TOML in which numbers and booleans may be spelled as for `--set`: `.9`, `2M`, `True`.

    Only lines that the parser rejects are rewritten, so valid TOML keeps its meaning.
    """
    lines = text.split("\n")
    for _ in range(MAX_REPAIRED_LINES):
        try:
            return parse_toml("\n".join(lines))
        except tomli.TOMLDecodeError as error:
            match = _ASSIGNMENT.fullmatch(lines[error.lineno - 1])
            if not match or not _is_numeric(value := parse_value(match[2].strip())):
                raise
            repaired = f"{match[1]} {msgspec.json.encode(value).decode()}"
            try:
                parse_toml(match[0].rstrip())
            except tomli.TOMLDecodeError:
                lines[error.lineno - 1] = repaired
            else:  # the value is valid, so the error has another cause, such as a duplicate key
                raise
    return parse_toml("\n".join(lines))


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_numeric, value))
    return isinstance(value, int | float) or bool(
        _NUMBER_LIKE.fullmatch(normalize_text(str(value)))
    )


def _check_nesting_depth(value: Any, max_depth: int) -> None:
    if max_depth < 0:
        raise RecursionError
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting_depth(item, max_depth - 1)
