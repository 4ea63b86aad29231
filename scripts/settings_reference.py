"""Print docs/settings.md from the settings' declarations."""

from collections.abc import Iterable

from ridgeline.settings.fields import SettingField, get_fields, iterate_fields
from ridgeline.settings.keys import format_value
from ridgeline.settings.schema import Settings

HEADER = """# Settings

Set any of these in a [preset](presets.md) or with `--set KEY=VALUE`. `make docs` writes this page
from the declarations in `core/ridgeline/settings/` and each agent's `settings.py`.
"""
KINDS = {table: get_fields({})[f"{table}.kind"].choices for table in ("env", "agent")}


def format_section(title: str, fields: Iterable[SettingField]) -> str:
    lines = [f"\n## {title}\n", "| Key | Default | Accepts | Meaning |", "|---|---|---|---|"]
    for field in fields:
        cells = (f"`{field.key}`", format_defaults(field), field.type_description, field.help)
        if isinstance(field.default, dict):
            cells = (f"`{field.key}.NAME`", "", "any value", field.help)
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def format_defaults(field: SettingField) -> str:
    env_defaults = (
        f"; {env}: `{format_value(value)}`" for env, value in field.defaults_by_env.items()
    )
    return f"`{format_value(field.default)}`" + "".join(env_defaults)


def format_page() -> str:
    def is_kind_specific(field: SettingField) -> bool:
        return field.key.partition(".")[0] in KINDS and not field.key.endswith(".kind")

    text = HEADER + format_section(
        "Every run", (f for f in get_fields({}).values() if not is_kind_specific(f))
    )
    for table, kinds in KINDS.items():
        for kind in kinds:
            fields = iterate_fields(Settings(), "", {f"{table}.kind": kind})
            kind_fields = (f for f in fields if is_kind_specific(f) and f.key.startswith(table))
            text += format_section(f'`{table}.kind = "{kind}"`', kind_fields)
    return text


if __name__ == "__main__":
    print(format_page(), end="")
