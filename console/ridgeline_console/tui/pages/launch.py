"""The Launch page: stack presets, override or sweep settings, and preview the resulting runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from rich.cells import cell_len
from textual.app import ComposeResult
from textual.binding import BindingType

from ridgeline.common.paths import get_runs_directory
from ridgeline.errors import InputError
from ridgeline.runs.run import Run
from ridgeline.settings.keys import (
    FlatSettings,
    format_value,
    is_execution_setting,
    parse_items,
    parse_value,
    to_flat_settings,
)
from ridgeline.settings.launch_config import (
    LaunchConfig,
    clone_launch_config,
    format_command_line,
    format_seeds,
    save_preset,
    validate_preset_name,
)
from ridgeline.settings.presets import PRESET_FILE_NAME, PresetRegistry
from ridgeline.settings.suggestions import find_standard_key, suggest_key
from ridgeline_console.rendering.segments import Line, highlight_line, make_line, wrap_text
from ridgeline_console.rendering.text import format_count, pad_text, sanitize_text, truncate_text
from ridgeline_console.tui.base_app import BaseConsoleApp
from ridgeline_console.tui.bindings import bind_key
from ridgeline_console.tui.pages.base import Page, create_row
from ridgeline_console.tui.render_thread import PaneContent, RenderContext, indent_lines
from ridgeline_console.tui.widgets.pane import AsyncPane, Pane

if TYPE_CHECKING:
    from ridgeline.scheduler.run_control import OperationResult

_VALUE_WIDTH = 24
_ACTION_LABELS = {"continue": "will resume", "skip": "already finished", "leave": "already active"}


class LaunchRequest(NamedTuple):
    """The arguments of `ridgeline run`."""

    root: Path
    draft: LaunchConfig
    again: bool = False
    slurm: bool = False

    @property
    def command(self) -> str:
        options = ["--again"] * self.again + ["--slurm"] * self.slurm
        if self.root != get_runs_directory():
            options += ["--runs", str(self.root)]
        return format_command_line(self.draft, *options)


def submit_launch(app: BaseConsoleApp, request: LaunchRequest) -> None:
    """Launch like `ridgeline run --detach`, then move the cursor to the first run."""

    def launch_runs() -> "OperationResult":
        from ridgeline.scheduler.submission import launch_runs

        return launch_runs(
            request.root, request.draft.run_specs, again=request.again, slurm=request.slurm
        )

    def show_outcome(outcome: "OperationResult") -> None:
        if app.page_name == "runs":
            app.run_list.marked_ids = set()
            app.run_list.reveal_run(outcome.runs[0])
            app.redraw()
        if outcome.notes:
            app.show_notification("\n".join(outcome.notes), severity="warning")

    app.show_notification(f"Launching {' + '.join(request.draft.presets)}")
    app.run_in_background(launch_runs, show_outcome)


class LaunchForm:
    """The state of the page, and the parsing of its input."""

    def __init__(
        self,
        registry: PresetRegistry,
        preset_stack: tuple[str, ...] = (),
        overrides: FlatSettings | None = None,
    ) -> None:
        self.presets = sorted(registry.list_presets(), key=lambda preset: preset.is_built_in)
        names = [preset.name for preset in self.presets]
        self.preset_stack = stack = tuple(name for name in preset_stack if name in names)
        """The selected presets. While it is empty, the draft uses the preset under the cursor and
        does not trust the modules that this preset names."""
        self.draft = LaunchConfig(registry, stack or (names[0],), overrides or {}, bool(stack))
        self.preset_index, self.setting_index = names.index(self.draft.presets[-1]), 0
        self.is_in_settings = False
        self.again = self.slurm = False

    @classmethod
    def from_run(cls, registry: PresetRegistry, run: Run) -> "LaunchForm":
        """Raises `InputError` if the settings of `run` cannot be launched."""
        # A sweep over presets would name the clone after its first variant, not the run's own.
        presets = [run.metadata.variant] if run.metadata.variant else run.metadata.presets
        draft = clone_launch_config(registry, presets, to_flat_settings(run.parse_settings()))
        form = cls(registry, draft.presets, draft.changes)
        form.is_in_settings = True
        return form

    @property
    def help_text(self) -> str:
        """The description of the preset or setting under the cursor."""
        if not self.is_in_settings:
            return self.presets[self.preset_index].description
        if self.error or not self.cursor_key:
            return ""
        field = self.draft.fields[self.cursor_key]
        default = _format_value(field.default)
        return f"{field.help} Accepts {field.type_description}; the default is {default}.".lstrip()

    @property
    def error(self) -> str:
        """The reason why the draft cannot be launched, or an empty string."""
        try:
            return "" if self.draft.run_specs else "These presets define no runs."
        except InputError as error:
            return _format_error(error)

    @property
    def setting_keys(self) -> list[str]:
        """While the draft is invalid, only the overridden keys, so that the user can reset them."""
        if self.error:
            keys = (key.removeprefix("sweep.") for key in self.draft.changes)
            return ["seed" if key == "seeds" else key for key in keys]
        return sorted(
            self.draft.fields, key=lambda key: is_execution_setting(key) or key == "start_from"
        )

    @property
    def cursor_key(self) -> str | None:
        keys = self.setting_keys
        return keys[min(self.setting_index, len(keys) - 1)] if keys else None

    def move_cursor(self, offset: int) -> None:
        if self.is_in_settings:
            last_index = len(self.setting_keys) - 1
            self.setting_index = max(0, min(self.setting_index + offset, last_index))
        else:
            self.preset_index = max(0, min(self.preset_index + offset, len(self.presets) - 1))
            self._update_draft_presets()

    def find_setting(self, query: str) -> str:
        """Move the cursor to the first setting whose key, or else whose help, contains `query`.

        A standard name such as `ent_coef` finds the equivalent setting.
        """
        keys = self.setting_keys
        help_texts = [] if self.error else [self.draft.fields[key].help.lower() for key in keys]
        values = {} if self.error else {key: values[0] for key, values in self.draft.values.items()}
        if (standard_key := find_standard_key(query, values)) in keys:
            query = str(standard_key)
        for index, text in [*enumerate(keys), *enumerate(help_texts)]:
            if query.lower() in text:
                self.setting_index, self.is_in_settings = index, True
                return keys[index]
        raise InputError(f"There is no such setting. {suggest_key(query, keys, values)}".rstrip())

    def toggle_preset(self) -> None:
        name = self.presets[self.preset_index].name
        others = tuple(other for other in self.preset_stack if other != name)
        self.preset_stack = others if name in self.preset_stack else (*others, name)
        self._update_draft_presets()

    def select_preset(self) -> None:
        """Add the preset under the cursor to the stack, unless it is already there."""
        if self.presets[self.preset_index].name not in self.preset_stack:
            self.toggle_preset()

    def format_setting(self, key: str) -> str:
        """The value or the swept values of `key`, in input syntax."""
        if self.error:
            return ""
        values = self.draft.values[key]
        if key == "seed":
            return format_seeds(values)
        return _format_value(values[0]) if len(values) == 1 else self.format_sweep(key)

    def format_sweep(self, key: str) -> str:
        values = self.draft.values[key]
        if any(isinstance(value, list) or "," in str(value) for value in values):
            return format_value(values)
        return ", ".join(map(_format_value, values))

    def is_swept(self, key: str) -> bool:
        return not self.error and len(self.draft.values[key]) > 1

    def parse_override(self, key: str, text: str, is_sweep: bool) -> LaunchConfig:
        """Return the draft with `key` set to `text`. Raises `InputError` if it is invalid."""
        if key == "seed":
            draft = self.draft.with_value(key, text.strip("[]"))
        elif is_sweep:
            draft = self.draft.with_sweep(key, _parse_sweep(text))
        else:
            draft = self.draft.with_value(key, parse_value(text))
        draft = replace(draft, trust_modules=True)  # typed input is trusted like `--set`
        try:
            return draft if draft.run_specs else self.draft
        except InputError as error:
            raise InputError(_format_error(error)) from None

    def _update_draft_presets(self) -> None:
        presets = self.preset_stack or (self.presets[self.preset_index].name,)
        is_trusted = bool(self.preset_stack)
        if (presets, is_trusted) != (self.draft.presets, self.draft.trust_modules):
            self.draft = replace(self.draft, presets=presets, trust_modules=is_trusted)


def _format_value(value: Any) -> str:
    return f"{value:_}" if isinstance(value, int) and value >= 10_000 else format_value(value)


def _parse_sweep(text: str) -> list[Any]:
    """Parse a TOML array, with or without brackets, or else comma-separated bare words."""
    values = parse_value(text)
    return values if isinstance(values, list) else parse_items(text)


def _format_error(error: InputError) -> str:
    """Remove the reference to `--set`, which the form does not have."""
    return str(error).removeprefix("--set: ")


class LaunchPage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("g", "launch_runs", "launch", "Start the runs", show=True),
        bind_key("space", "toggle_preset", "stack", "Stack or unstack the preset", show=True),
        bind_key("enter", "select_preset", "settings", "Select the preset and edit it", show=True),
        bind_key("enter", "edit_setting", "edit", "Change the setting", show=True),
        bind_key("s", "sweep_setting", "sweep", "Sweep the setting over several values", show=True),
        bind_key("x,backspace,delete", "reset_setting", "undo", "Reset the setting", show=True),
        bind_key("slash", "find_setting", "find", "Find a setting", show=True),
        bind_key("S,ctrl+s", "save_preset", "save", "Save the form as a preset", show=True),
        bind_key(
            "tab,shift+tab,left,right,h,l", "switch_pane", "pane", "Presets or settings", True
        ),
        bind_key("a", "toggle_again", "again", "Also repeat finished runs"),
        bind_key("u", "toggle_slurm", "slurm", "Submit to Slurm"),
        bind_key("y", "copy_command", "copy", "Copy the command to the terminal's clipboard"),
        bind_key("down,j", "move_cursor(1)", "down", "Next row"),
        bind_key("up,k", "move_cursor(-1)", "up", "Previous row"),
        bind_key("pagedown,ctrl+d", "move_cursor(10)", "page down", "Ten rows down"),
        bind_key("pageup,ctrl+u", "move_cursor(-10)", "page up", "Ten rows up"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._form: LaunchForm | None = None
        self._load_error = ""
        self._preset_pane, self._setting_pane = Pane("presets"), Pane("settings")
        self._summary_pane = AsyncPane("summary")

    @property
    def form(self) -> LaunchForm:
        assert self._form  # without a form, `check_action` disables every action
        return self._form

    @property
    def _launch_request(self) -> LaunchRequest:
        form = self.form
        return LaunchRequest(self.console_app.root, form.draft, form.again, form.slurm)

    def compose(self) -> ComposeResult:
        yield create_row(self._preset_pane, self._setting_pane)
        yield self._summary_pane

    def activate(self) -> None:
        """Reload the preset files, and keep the user's preset stack and overrides."""
        run, self.console_app.run_to_clone = self.console_app.run_to_clone, None
        state = (self._form.preset_stack, self._form.draft.changes) if self._form else ()
        try:
            registry = PresetRegistry()
            self._form = LaunchForm.from_run(registry, run) if run else LaunchForm(registry, *state)
        except InputError as error:
            self._form, self._load_error = None, str(error)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if not self._form:
            return False
        if action in ("toggle_preset", "select_preset"):
            return not self._form.is_in_settings
        needs_setting = action in ("edit_setting", "sweep_setting", "reset_setting")
        return self._form.is_in_settings or not needs_setting

    def redraw(self) -> None:
        form, preset_pane, setting_pane = self._form, self._preset_pane, self._setting_pane
        preset_pane.display = self._summary_pane.display = form is not None
        if not form:
            width = setting_pane.inner_size.width - 2
            lines = indent_lines(
                wrap_text(sanitize_text(self._load_error), width, self.palette.error)
            )
            setting_pane.set_content(PaneContent([make_line(), *lines], "cannot launch"))
            return
        preset_pane.is_selected = not form.is_in_settings
        setting_pane.is_selected = form.is_in_settings
        self._draw_presets(form)
        self._draw_settings(form)
        self._summary_pane.request_render(
            _render_summary, (), self._launch_request, form.help_text, form.error
        )

    def _draw_presets(self, form: LaunchForm) -> None:
        palette, width, lines = self.palette, self._preset_pane.inner_size.width, []
        name_width = min(
            max(cell_len(sanitize_text(preset.name)) for preset in form.presets), width - 4
        )
        for preset in form.presets:
            is_stacked = preset.name in form.preset_stack
            position = form.preset_stack.index(preset.name) + 1 if is_stacked else ""
            name = f"{position:<2}{pad_text(sanitize_text(preset.name), name_width)}"
            description = ""
            if width - name_width > 24:
                description = truncate_text(
                    sanitize_text(preset.description), width - name_width - 6
                )
            style = f"bold {palette.accent}" if is_stacked else ""
            lines.append(make_line((name, style), (f"  {description}", palette.muted)))
        _draw_list(self._preset_pane, "presets", lines, form.preset_index)

    def _draw_settings(self, form: LaunchForm) -> None:
        palette, width = self.palette, self._setting_pane.inner_size.width
        keys, lines = form.setting_keys, []
        key_width = min(max(map(len, keys), default=0), width * 3 // 5)
        help_width = width - key_width - _VALUE_WIDTH - 6
        for key in keys:
            is_changed, is_swept = form.draft.is_overridden(key), form.is_swept(key)
            style = palette.warning if is_changed else palette.accent if is_swept else ""
            name = pad_text("seeds" if key == "seed" else key, key_width)
            value = "sweep " * (is_swept and key != "seed") + sanitize_text(
                form.format_setting(key)
            )
            marker, name_style = ("*", "") if is_changed else (" ", palette.muted)
            row = make_line((marker, style), (name, name_style), "  ")
            if help_width >= 24 and not form.error:
                row += make_line((value.ljust(_VALUE_WIDTH) + " ", style))
                row += make_line(
                    (truncate_text(form.draft.fields[key].help, help_width), palette.muted)
                )
            else:
                row += make_line((truncate_text(value, width - key_width - 4), style))
            lines.append(row)
        title = f"settings of {' + '.join(form.draft.presets)}"
        cursor_index = keys.index(form.cursor_key) if form.cursor_key else 0
        _draw_list(self._setting_pane, title, lines, cursor_index)

    def on_pane_clicked(self, message: Pane.Clicked) -> None:
        if (form := self._form) and message.pane is not self._summary_pane:
            form.is_in_settings = message.pane is self._setting_pane
            cursor_index = form.setting_index if form.is_in_settings else form.preset_index
            self.action_move_cursor(message.row_index - cursor_index)
            if message.is_double_click:
                self.app.simulate_key("enter" if form.is_in_settings else "space")

    def action_move_cursor(self, offset: int) -> None:
        self.form.move_cursor(offset)
        self.redraw_screen()

    def action_toggle_preset(self) -> None:
        self.form.toggle_preset()
        self.redraw_screen()

    def action_select_preset(self) -> None:
        self.form.select_preset()
        self.action_switch_pane()

    def action_switch_pane(self) -> None:
        self.form.is_in_settings = not self.form.is_in_settings
        self.redraw_screen()

    async def action_edit_setting(self) -> None:
        form = self.form
        if not (key := form.cursor_key) or form.error:
            return
        options = [*map(format_value, form.draft.fields[key].choices)]
        if not options or form.is_swept(key):
            await self._prompt_for_value(key, is_sweep=form.is_swept(key))
            return

        def apply_option(index: int) -> None:
            try:
                form.draft = form.parse_override(key, options[index], is_sweep=False)
            except InputError as error:
                self.console_app.show_notification(str(error), severity="error")

        await self.show_menu(key, options, apply_option, options.index(form.format_setting(key)))

    async def action_sweep_setting(self) -> None:
        if (key := self.form.cursor_key) and not self.form.error:
            await self._prompt_for_value(key, is_sweep=True)

    async def action_find_setting(self) -> None:
        def find_setting(query: str) -> str:
            key = self.form.find_setting(query)
            self.redraw_screen()
            return key

        await self.show_prompt("Find a setting", "", "Part of its key or help text.", find_setting)

    def action_reset_setting(self) -> None:
        if key := self.form.cursor_key:
            self.form.draft = self.form.draft.without_override(key)
            self.redraw_screen()

    def action_toggle_again(self) -> None:
        self.form.again = not self.form.again
        self.redraw_screen()

    def action_toggle_slurm(self) -> None:
        self.form.slurm = not self.form.slurm
        self.redraw_screen()

    def action_copy_command(self) -> None:
        self.app.copy_to_clipboard(self._launch_request.command)

    async def action_launch_runs(self) -> None:
        form = self.form
        if not form.preset_stack:
            form.select_preset()
        if form.error:
            self.console_app.show_notification(form.error, "Nothing was launched", "error")
            self.redraw_screen()
        else:
            submit_launch(self.console_app, self._launch_request)
            self._form = LaunchForm(
                form.draft.registry
            )  # the next launch starts from an empty form
            await self.console_app.show_page("runs")

    async def action_save_preset(self) -> None:
        app, draft = self.console_app, self.form.draft

        def validate_name(name: str) -> str:
            validate_preset_name(name, draft.registry)
            return f"ridgeline run {name}"

        def load_preset(name: str) -> None:
            self._form = LaunchForm(PresetRegistry(), (name,))
            app.show_notification(f"Saved [{name}] in {PRESET_FILE_NAME}")
            self.redraw_screen()

        def submit_save(name: str) -> None:
            app.run_in_background(lambda: save_preset(draft, name), lambda _: load_preset(name))

        help_text = (
            f"The preset is appended to ./{PRESET_FILE_NAME}; the rest of the file is unchanged."
        )
        await self.show_prompt("Save as preset", "", help_text, validate_name, submit_save)

    async def _prompt_for_value(self, key: str, is_sweep: bool) -> None:
        form, field = self.form, self.form.draft.fields[key]

        def validate_value(text: str) -> str:
            return _format_run_count(len(form.parse_override(key, text, is_sweep).run_specs))

        def apply_value(text: str) -> None:
            form.draft = form.parse_override(key, text, is_sweep)

        title, initial_text, help_text = key, form.format_setting(key), form.help_text
        if key == "seed":
            title, help_text = "seeds", "One run per seed: 0-4, or 1,3,5."
        elif is_sweep:
            title, initial_text = f"sweep {key}", form.format_sweep(key)
            help_text = f"{field.help} Comma-separated values, each {field.type_description}."
        await self.show_prompt(title, initial_text, help_text, validate_value, apply_value)


def _draw_list(pane: Pane, title: str, rows: list[Line], cursor_index: int) -> None:
    arrow = make_line(("▸", pane.palette.accent if pane.is_selected else pane.palette.faint))
    rows = [
        (arrow if index == cursor_index else make_line(" ")) + row for index, row in enumerate(rows)
    ]
    if pane.is_selected and rows:
        width = pane.inner_size.width
        rows[cursor_index] = highlight_line(rows[cursor_index], width, pane.render_style)
    pane.set_content(PaneContent(rows, title, cursor_row=cursor_index))


def _render_summary(
    context: RenderContext, _: Sequence[Run], request: LaunchRequest, help_text: str, error: str
) -> PaneContent:
    palette, width = context.palette, context.width - 2
    title, notes = "nothing can start", [error]
    if not error:
        # Each activation of the page creates a new registry, which invalidates this cache entry.
        cache_key = request.draft.registry, request.command
        try:
            title, notes = context.get_cached(cache_key, lambda: _describe_plan(request))
        except InputError as plan_error:
            notes = [error := str(plan_error)]
    lines = wrap_text(f"$ {sanitize_text(request.command)}", width, palette.accent)
    lines += wrap_text(sanitize_text(help_text), width, palette.muted)
    for note in notes:
        lines += wrap_text(sanitize_text(note), width, palette.error if error else palette.warning)
    return PaneContent(indent_lines(lines), title)


def _describe_plan(request: LaunchRequest) -> tuple[str, list[str]]:
    """The title and the notes of a dry run of `request`."""
    from ridgeline.scheduler.submission import preview_launch

    plan = preview_launch(
        request.root, request.draft.run_specs, again=request.again, slurm=request.slurm
    )
    action_counts = Counter[str](intent.action for intent in plan.decisions)
    steps = sum(item.spec.settings.steps for item in plan.decisions if item.action == "start")
    title = f"{_format_run_count(action_counts['start'])} will start"
    if steps:
        title += f" ({format_count(steps)} steps in total)"
    for action, label in _ACTION_LABELS.items():
        if action_counts[action]:
            title += f", {action_counts[action]:,} {label}"
    return title, [note.replace("Pass --again", "Press a") for note in plan.notes]


def _format_run_count(run_count: int) -> str:
    return f"{run_count:,} run{'s' * (run_count != 1)}"
