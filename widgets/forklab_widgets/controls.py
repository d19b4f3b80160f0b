"""The Explorer's stock ipywidgets: the toolbar, the pins and the status line."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import ipywidgets
from markupsafe import Markup

from forklab import targets
from forklab.engines import Fork
from forklab.errors import PinError
from forklab.graph import suite
from forklab.knobs.knob import Knob, Written, family
from forklab.knobs.pins import distance, is_global, qualify
from forklab.report.markup import tag
from forklab_widgets.jobs import Status
from forklab_widgets.panel import Panel, attempt, button
from forklab_widgets.redraw import Redraw
from forklab_widgets.results import origin
from forklab_widgets.session import Session

_EVERYDAY = ("FUSE", "WORK", "TILE", "REDUCE", "STAGE", "RASTER")
_DESCENTS = 10  # from which a box gets its suggestions


class Kit:
    """Makes widgets that share one layout, since each is a message, and closes all that it made."""

    def __init__(self) -> None:
        self._layout = ipywidgets.Layout()
        self._made: list[Any] = [self._layout]

    def make(self, kind: type, *classes: str, **traits: Any) -> Any:
        widget = kind(layout=self._layout, _dom_classes=classes, **traits)
        self._made += [widget, *([widget.style] if widget.has_trait("style") else [])]
        return widget

    def keep(self, widget: Any) -> Any:
        self._made.append(widget)
        return widget

    def box(self, name: str, *children: Any) -> Any:
        return self.make(ipywidgets.Box, name, children=children)

    def close(self) -> None:
        while self._made:
            self._made.pop().close()


class _Controls:
    """A row of widgets that follows some of the session's traits."""

    def __init__(self, session: Session, kit: Kit, *watches: str) -> None:
        self.session, self._kit, self._watches = session, kit, watches
        session.observe(self.refresh, watches)

    def refresh(self, _change: object = None) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self.session.unobserve(self.refresh, self._watches)

    def _button(self, text: str, tooltip: str, action: Callable[[], object], *classes: str) -> Any:
        made = self._kit.make(ipywidgets.Button, *classes, description=text, tooltip=tooltip)
        made.on_click(lambda _: attempt(self.session, action))
        return made


class StopButton(Panel):
    """Not a stock button, whose click would wait for a running cell to end."""

    watches = ("status",)
    pause = 0.05

    def draw(self) -> Markup:
        is_idle = self.session.status.progress is None
        return button(
            "Stop", "stop", title="Stop, and keep what was measured", disabled="" if is_idle else None
        )


class Toolbar(_Controls):
    def __init__(self, session: Session, kit: Kit) -> None:
        super().__init__(session, kit, "view", "selection", "status")
        named = {"description": "Workload", "options": tuple(suite()), "continuous_update": False}
        self.workload = kit.make(ipywidgets.Combobox, "fl-workload", **named)
        self.target = kit.make(
            ipywidgets.Dropdown, "fl-target", description="Target", options=list(targets.TARGETS)
        )
        self.measure = self._button("Measure", "Verify and time the selection", session.measure, "fl-primary")
        self.tune = self._button("Tune", "Search all that the pins allow, for 10 s", session.tune)
        self.stop = kit.keep(StopButton(session))
        self.box = kit.box("fl-toolbar", self.workload, self.target, self.measure, self.tune, self.stop)
        self._view: object = None
        self.refresh()
        self.workload.observe(self._switch, "value")
        self.target.observe(self._switch, "value")

    def refresh(self, _change: object = None) -> None:
        session = self.session
        if self._view is not session.view:
            self._view = None  # what follows is not the user's doing
            self.workload.value, self.target.value = session.graph.name or "your graph", session.target.name
            self._view = session.view
        is_running = session.status.progress is not None
        self.measure.description = "Measure leaf" if session.is_leaf else "Measure branch"
        self.measure.disabled = self.tune.disabled = is_running or not session.can_measure

    def _switch(self, change: dict[str, Any]) -> None:
        if self._view is None or not change["new"].strip():
            return
        what = {"graph" if change["owner"] is self.workload else "target": change["new"].strip()}

        def switch() -> None:
            try:
                self.session.switch(**what)
            except PinError as error:
                self.session.switch(**what, pins={})
                self.session.status = Status(f"The pins were cleared, since {error}. Undo goes back.")

        if attempt(self.session, switch) and self.session.can_measure:
            self.session.warm_up()


class PinBar(_Controls):
    """A box for each knob of the schema. Empty is not pinned, and '' is pinned to unused."""

    def __init__(self, session: Session, kit: Kit) -> None:
        super().__init__(session, kit, "view")
        self.boxes: dict[str, Any] = {}
        self.more = kit.make(ipywidgets.ToggleButton, description="More", tooltip="Show every knob")
        self.undo = self._button("Undo", "Back to the last pins, workload or target", session.undo)
        self.clear = self._button("Clear", "Remove every pin", lambda: session.switch(pins={}))
        self.pin = self._button("Pin path", "Pin each choice down to the selected row", session.pin_selection)
        self._fields = kit.box("fl-fields")
        self.box = kit.box(
            "fl-pins", self._fields, kit.box("fl-pin-actions", self.more, self.pin, self.undo, self.clear)
        )
        self.suggest = Redraw(self._suggest, 0)
        self._offered: dict[str, dict[Any, None]] = defaultdict(dict)
        self._subject: object = None
        self._is_refreshing = self.is_on_a_page = False
        self.refresh()
        self.more.observe(self.refresh, "value")

    def refresh(self, _change: object = None) -> None:
        session, pins = self.session, self.session.pins
        schema = session.view.root.space.catalog.knobs
        has_attention = any(each.op == "attention" for each in session.graph.nodes)
        keys = [
            key
            for knob in schema.values()
            for key in (knob.name, *(f"{knob.name}@{step}" for step in knob.steps if has_attention))
            if self.more.value or knob.name in _EVERYDAY
        ]
        # Variables such as FORKLAB_STAGE pin too, and only a pin here can override them.
        given = {qualify(pin.kernel, pin.key): pin for pin in session.view.root.space.pins}
        shown = dict.fromkeys([*keys, *given])
        self._is_refreshing = True
        for key in shown:
            box = self.boxes.get(key) or self._new_box(key)
            box.value = "" if key not in pins else str(pins[key]) or "''"
            box._dom_classes = ("fl-pin", "fl-pinned") if key in given else ("fl-pin",)
            if key in given:
                box.placeholder = f"{given[key].value} from {given[key].source}"
            else:
                box.placeholder = "off" if self._knob(key).gate else "any"
        self._is_refreshing = False
        self._fields.children = [self.boxes[key] for key in shown]
        self.undo.disabled, self.clear.disabled = not session.can_undo, not pins
        if self.is_on_a_page:
            self.suggest.request()

    def _knob(self, key: str) -> Knob:
        return self.session.view.root.space.catalog.knobs[family(key.rpartition(":")[2])]

    def _new_box(self, key: str) -> Any:
        knob = self._knob(key)
        traits = {
            "description": key,
            "tooltip": f"{knob.description}: {knob.constraint}",
            "continuous_update": False,
        }
        box = self.boxes[key] = self._kit.make(ipywidgets.Combobox, **traits)
        box.observe(lambda change: self._pin(key, change["new"].strip()), "value")
        return box

    def _pin(self, key: str, text: str) -> None:
        """A box also takes whole pins, as `k_linear:STAGE=d3/smem-async`."""
        if self._is_refreshing:
            return
        pins = text if "=" in text else {key: Written(text.strip("'\"")) if text else None}
        if attempt(self.session, lambda: self.session.pin(pins)):
            self.refresh()
            if self.session.status.is_error:
                self.session.status = Status("", self.session.status.progress)
        else:
            self.boxes[key].add_class("fl-refused")

    def _suggest(self) -> None:
        """A pinned knob keeps the values seen before it was pinned, so that it can be moved."""
        root, pins = self.session.view.root, self.session.pins
        if self._subject != (root.graph, root.target):
            self._subject, self._offered = (root.graph, root.target), defaultdict(dict)
        for key, values in offered_values(root).items():
            self._offered[key] = self._offered[key] | values if key in pins else values
        for key, box in list(self.boxes.items()):
            bare, knob = key.rpartition(":")[2], self._knob(key)
            found = knob.values or (knob.offered() if is_global(key) else self._offered[bare])
            box.options = tuple(
                str(each) or "''" for each in sorted(found, key=lambda each: distance(each, ""))
            )


def offered_values(root: Fork) -> dict[str, dict[Any, None]]:
    """The values met on a few random ways down. Walking the whole tree would take seconds."""
    found: dict[str, dict[Any, None]] = defaultdict(dict)
    draw = random.Random(0)
    for _ in range(_DESCENTS):
        node = root.random_leaf(draw)
        while node.parent:
            node = node.parent
            found[node.next_key or ""] |= dict.fromkeys(
                each.value for each in node.options if each.key != "ENGINE" or not each.reason
            )
    return found


class StatusLine(_Controls):
    def __init__(self, session: Session, kit: Kit) -> None:
        super().__init__(session, kit, "view", "status")
        self.progress = kit.make(ipywidgets.FloatProgress, "fl-progress", min=0, max=1)
        self.text = kit.make(ipywidgets.HTML, "fl-message")
        self.box = kit.box("fl-status", self.progress, self.text)
        self._redraw = Redraw(self._draw, 0.1)
        self._draw()

    def refresh(self, _change: object = None) -> None:
        self._redraw.request()

    def _draw(self) -> None:
        status = self.session.status
        self.progress.value = status.progress or 0
        self.progress._dom_classes = (
            ("fl-progress", "fl-idle") if status.progress is None else ("fl-progress",)
        )
        message = tag("span.fl-bad" if status.is_error else "span", status.text[:600], role="status")
        self.text.value = str(
            message + tag("span.fl-origin", origin(self.session.graph, self.session.target))
        )
