"""The Explorer: the panels and the controls, on one screen."""

from __future__ import annotations

from typing import Any

import ipywidgets

from forklab.errors import ForklabError
from forklab.graph import Graph
from forklab.report import displays
from forklab.report.markup import chips, tag
from forklab_widgets.controls import Kit, PinBar, StatusLine, Toolbar
from forklab_widgets.kernels import Code, Kernels, Tiles
from forklab_widgets.leaves import Leaves, Selected, Share
from forklab_widgets.panel import CSS, Panel, session_of
from forklab_widgets.plots import Analysis, Distributions, Sweeps
from forklab_widgets.redraw import Redraw
from forklab_widgets.session import Session
from forklab_widgets.shown import Shown
from forklab_widgets.tree import ForkTree

TABS: dict[str, type[Panel]] = {
    "Times": Distributions,
    "Analysis": Analysis,
    "Code": Code,
    "Tiles": Tiles,
    "Kernels": Kernels,
    "Leaves": Leaves,
    "Sweep": Sweeps,
    "Share": Share,
}


class Explorer(Shown, ipywidgets.Box):  # type: ignore[misc]
    """`Explorer(graph or workload name, target=None, pins=None, peers=None, timing=...)`.

    All that its `Session` has can be read and called on it: `.pins`, `.plan`, `.measure().wait()`.
    """

    def __init__(
        self, graph: Graph | str | Session, *arguments: Any, tab: str = "Times", **options: Any
    ) -> None:
        if tab not in TABS:
            raise ForklabError(f"unknown tab {tab!r}; the tabs are {', '.join(TABS)}")
        session, self._owns_session = session_of(graph, *arguments, **options)
        kit = Kit()
        self.session, self._kit = session, kit
        self.toolbar = Toolbar(session, kit)
        self.pin_bar = PinBar(session, kit)
        self.status_line = StatusLine(session, kit)
        self.tree, self.selected = ForkTree(session), Selected(session)
        self.panels: dict[str, Panel] = {}
        self.tabs = kit.make(ipywidgets.ToggleButtons, "fl-tabs", options=list(TABS), value=tab)
        self._page = kit.box("fl-page")
        body = kit.box("fl-body", self.tree, kit.box("fl-detail", self.selected, self.tabs, self._page))
        rows = [self.toolbar.box, self.pin_bar.box, body, self.status_line.box]
        super().__init__(rows, _dom_classes=("forklab", "fl-explorer"))
        self._recopy = Redraw(self._update_copies, 2.0)
        self.tree.on_msg(self._wake)
        self._turn_page()
        self.tabs.observe(self._turn_page, "value")
        session.observe(self._recopy.request, ("selection", "status"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "session" not in vars(self):
            raise AttributeError(name)
        return getattr(self.session, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("graph", "target", "pins"):
            self.session.switch(**{name: value})
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for name in vars(Session) if not name.startswith("_"))]

    @property
    def panel(self) -> Panel:
        """The one behind the open tab."""
        return self.panels[self.tabs.value]

    def settle(self) -> None:
        """Wait for the job, and for the screen to show its result."""
        self.session.wait()
        for panel in (self.tree, self.selected, self.panel):
            panel.redraw.wait()

    def close(self) -> None:
        if getattr(self, "comm", None) is not None:
            self.session.unobserve(self._recopy.request, ("selection", "status"))
            self._copies = ()
            for controls in (self.toolbar, self.pin_bar, self.status_line):
                controls.close()
            for panel in (self.tree, self.selected, *self.panels.values()):
                panel.close()
            self._kit.close()
            self.layout.close()
            if self._owns_session:
                self.session.close()
        super().close()

    def _turn_page(self, _change: object = None) -> None:
        if self.tabs.value not in self.panels:
            self.panels[self.tabs.value] = TABS[self.tabs.value](self.session)
        for panel in self.panels.values():
            panel.set_active(panel is self.panel)
        self._page.children = [self.panel]
        self._recopy.request()

    def _wake(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        """Work that only a person at a browser gains from starts when one is there."""
        if message["action"] == "shown" and not self.pin_bar.is_on_a_page:
            self.pin_bar.is_on_a_page = True
            self.pin_bar.suggest.request()
            if self.session.can_measure:
                self.session.warm_up()

    def snapshot(self) -> str:
        title = tag("div.fl-title", tag("b", self.session.title), " ", chips(self.session.pins))
        detail = tag("div.fl-detail", self.selected.drawn(), tag("div.fl-page", self.panel.drawn()))
        body = tag("div.fl-body", tag("div", self.tree.drawn()), detail)
        screen = tag("div.fl-explorer.fl-copy", title, body)
        return f"<style>{CSS}</style>{displays.framed(screen)}"

    def _update_copies(self) -> None:
        if self.pin_bar.is_on_a_page and not self.session.is_busy:
            self.update_copies()
