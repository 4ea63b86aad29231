"""The application and its main screen: page navigation, help and the command palette."""

import asyncio
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import ClassVar, cast

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.command import DiscoveryHit, Hit, Hits, Provider
from textual.content import Content
from textual.screen import Screen

from ridgeline.runs.run import Run
from ridgeline_console.rendering.text import sanitize_text
from ridgeline_console.tui.base_app import BaseConsoleApp
from ridgeline_console.tui.bindings import bind_key, get_key_labels
from ridgeline_console.tui.dialogs import Dialog, HelpDialog
from ridgeline_console.tui.pages.base import Page
from ridgeline_console.tui.pages.compare import ComparePage
from ridgeline_console.tui.pages.falls import FallsPage
from ridgeline_console.tui.pages.results import ResultsPage
from ridgeline_console.tui.pages.run import RunPage
from ridgeline_console.tui.pages.runs import RunsPage
from ridgeline_console.tui.widgets.bars import TABS, Footer, Header

Command = tuple[str, Callable[[], object]]
"""The label and the callback of an entry in the command palette."""

_REPAINT_DELAY_SECONDS = 0.05
_PRELOAD_DELAY_SECONDS = 0.5
_MAX_RUN_HITS = 20
_LEADING_HINT_COUNT = 5
"""The number of page bindings that precede the navigation binding in the footer."""
_HELP = bind_key("question_mark,f1", "show_help", "help", "List the keys", show=True)
_NEXT_TAB = bind_key("tab", "cycle_tab(1)", "next tab", "Next tab", show=True)
_BACK = bind_key("escape", "go_back", "back", "Go back to the runs", show=True)


def _create_page(name: str) -> Page:
    """Launch and Watch are imported on first use, because their imports would delay startup."""
    if name == "launch":
        from ridgeline_console.tui.pages.launch import LaunchPage

        return LaunchPage()
    if name == "watch":
        from ridgeline_console.tui.pages.watch import WatchPage

        return WatchPage()
    page_types: dict[str, type[Page]] = {
        "runs": RunsPage,
        "run": RunPage,
        "compare": ComparePage,
        "falls": FallsPage,
        "results": ResultsPage,
    }
    return page_types[name]()


class MainScreen(Screen[None], inherit_bindings=False):
    """The header, the current page and the footer."""

    AUTO_FOCUS = None
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (120, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (36, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("n", "show_page('launch')", "new", "Launch new runs"),
        bind_key("1", "show_page('runs')", "runs", "Runs"),
        bind_key("c,2", "show_page('compare')", "compare", "Compare curves", show=True),
        bind_key("f,3", "show_page('falls')", "falls", "Falls on the course", show=True),
        bind_key("t,4", "show_page('results')", "results", "Table of results", show=True),
        bind_key("w,5", "show_page('watch')", "watch", "Watch the agent play", show=True),
        _NEXT_TAB,
        bind_key("shift+tab", "cycle_tab(-1)", "previous", "Previous tab"),
        _BACK,
        bind_key(
            "colon,ctrl+p", "app.command_palette", "commands", "Search commands and runs", show=True
        ),
        bind_key("T", "app.switch_theme", "theme", "Switch between dark and light"),
        bind_key("ctrl+l", "app.repaint_terminal", "repaint", "Repaint the terminal"),
        bind_key("ctrl+z", "app.suspend_process", "suspend", "Suspend to the shell"),
        _HELP,
        bind_key("q,ctrl+c", "app.quit", "quit", "Quit; the runs continue", show=True),
    ]

    def __init__(self, console_app: BaseConsoleApp) -> None:
        super().__init__()
        self.console_app = console_app
        self._header, self._footer = Header(), Footer(self._get_footer_bindings)
        self._pages: dict[str, Page] = {}

    @property
    def page(self) -> Page:
        return self._get_page(self.console_app.page_name)

    def compose(self) -> ComposeResult:
        yield from (self._header, self.page, self._footer)

    def on_mount(self) -> None:
        self._activate_page()

    def on_resize(self) -> None:
        self.redraw()

    def redraw(self) -> None:
        if self.page.is_mounted:
            self._header.redraw()
            self.page.redraw()
            self._footer.redraw()

    async def mount_page(self, name: str) -> Page:
        """Mount the page `name`, hidden, unless it is already mounted."""
        if not (page := self._get_page(name)).is_attached:
            page.display = False
            await self.mount(page, before=self._footer)
        return page

    async def open_run(self, run: Run) -> None:
        self.console_app.run_list.reveal_run(run)
        await self.action_show_page("run")
        self.redraw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Runs binds `escape` itself, and Launch binds `tab`."""
        return {"go_back": "runs", "cycle_tab": "launch"}.get(action) != self.console_app.page_name

    async def action_show_page(self, name: str) -> None:
        if name == self.console_app.page_name:
            return
        previous_page = self.page
        previous_page.deactivate()
        with self.app.batch_update():
            page = await self.mount_page(name)
            previous_page.display, page.display, self.console_app.page_name = False, True, name
            self._activate_page()

    async def action_go_back(self) -> None:
        await self.action_show_page("runs")

    async def action_cycle_tab(self, offset: int) -> None:
        await self.action_show_page(TABS[(TABS.index(self.page.TAB) + offset) % len(TABS)])

    async def action_show_help(self) -> None:
        sections = {
            "On this page": _get_enabled_bindings(self.page),
            "Everywhere": _get_enabled_bindings(self),
        }
        await self.app.push_screen(HelpDialog(sections))

    def _get_page(self, name: str) -> Page:
        if name not in self._pages:
            self._pages[name] = _create_page(name)
        return self._pages[name]

    def _activate_page(self) -> None:
        self._header.active_tab = self.page.TAB
        self.set_focus(self.page, scroll_visible=False)
        self.page.activate()
        self.redraw()

    def _get_footer_bindings(self) -> list[Binding]:
        page, page_name = self.page, self.console_app.page_name
        page_bindings = list(filter(page.should_show_hint, _get_enabled_bindings(page)))
        page_bindings.insert(_LEADING_HINT_COUNT, _NEXT_TAB if page_name == "runs" else _BACK)
        excluded = (_NEXT_TAB.description, _BACK.description, _HELP.description, page_name)
        global_bindings = (
            binding
            for binding in _get_enabled_bindings(self)
            if binding.show and binding.description not in excluded
        )
        return [*page_bindings, *global_bindings, _HELP]


def _get_enabled_bindings(owner: MainScreen | Page) -> list[Binding]:
    bindings = cast("list[Binding]", owner.BINDINGS)
    return [
        binding for binding in bindings if owner.check_action(binding.action.partition("(")[0], ())
    ]


class CommandProvider(Provider):
    """Offers every enabled binding, and a command to open each run."""

    async def discover(self) -> Hits:
        for label, callback in self._iter_binding_commands():
            yield DiscoveryHit(Content(label), callback, label)

    async def search(self, query: str) -> Hits:
        matcher = self.matcher(query)
        for label, callback in [*self._iter_binding_commands(), *self._find_run_commands(query)]:
            if score := matcher.match(label):
                yield Hit(score, Content(label), callback, label)

    @property
    def _main_screen(self) -> MainScreen:
        return cast(MainScreen, self.screen)

    def _iter_binding_commands(self) -> Iterator[Command]:
        for owner in (self._main_screen.page, self._main_screen):
            for binding in _get_enabled_bindings(owner):
                callback = functools.partial(self.app.run_action, binding.action, owner)
                yield f"{binding.tooltip}  ({get_key_labels(binding)[0]})", callback

    def _find_run_commands(self, query: str) -> list[Command]:
        run_list, words = self._main_screen.console_app.run_list, query.lower().split()
        commands: list[Command] = []
        for run in reversed(run_list.listing.runs):
            label = sanitize_text(f"Open {run.id}  {run_list.format_name(run)}")
            if all(word in label.lower() for word in words):
                commands.append((label, functools.partial(self._main_screen.open_run, run)))
        return commands[:_MAX_RUN_HITS]


class ConsoleApp(BaseConsoleApp, inherit_bindings=False):
    TITLE = "ridgeline"
    CSS_PATH = "console.tcss"
    COMMANDS = {CommandProvider}  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = []

    @functools.cached_property
    def _main_screen(self) -> MainScreen:
        return MainScreen(self)

    def get_default_screen(self) -> MainScreen:
        return self._main_screen

    def redraw(self) -> None:
        self._main_screen.redraw()

    async def show_page(self, name: str) -> None:
        await self._main_screen.action_show_page(name)

    def on_load(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.exit)
        # If the render thread died unreported, the console would keep showing stale content.
        threading.excepthook = lambda arguments: self.call_later(_reraise, arguments.exc_value)

    def on_ready(self) -> None:
        self.set_timer(
            _PRELOAD_DELAY_SECONDS, lambda: self.render_thread.submit(self, self._preload)
        )

    def _preload(self) -> None:
        """Prepare for the first page switches. Runs on the render thread, after pending charts."""
        import ridgeline_console.rendering.tables  # noqa: F401

        self.call_later(self._main_screen.mount_page, "run")  # the slowest page to mount

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key):
            self.render_thread.record_key_press()
            if isinstance(self.screen, Dialog) and await self.screen.intercept_key(event):
                return
        elif isinstance(event, events.Resize) and self._main_screen.size:
            # Frames for the previous size may still be in transit and overwrite any cell.
            self.set_timer(_REPAINT_DELAY_SECONDS, self.action_repaint_terminal)
        await super().on_event(event)

    def action_repaint_terminal(self) -> None:
        if self.terminal_driver:
            self.terminal_driver.screen_buffer.invalidate()
        self.refresh()


def _reraise(error: BaseException) -> None:
    raise error
