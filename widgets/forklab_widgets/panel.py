"""What every panel is: HTML drawn in Python from a session, and actions that come back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import anywidget
import comm
import traitlets
from markupsafe import Markup

from forklab.errors import ForklabError
from forklab.graph import Graph
from forklab.report import displays, markup
from forklab.report.markup import tag
from forklab_widgets.jobs import failure
from forklab_widgets.redraw import Redraw
from forklab_widgets.session import Session
from forklab_widgets.shown import Shown

STATIC = Path(__file__).with_name("static")
CSS = (STATIC / "explorer.css").read_text(encoding="utf-8")
_panels: WeakValueDictionary[str, Panel] = WeakValueDictionary()


def _stop(_comm: object, message: dict[str, Any]) -> None:
    """Stop comes by a comm of its own, which gets through while a cell is running."""
    if panel := _panels.get(message["content"]["data"]["address"]):
        panel.act("stop")


comm.get_comm_manager().register_target("forklab.stop", _stop)


def session_of(subject: Any, *arguments: Any, **options: Any) -> tuple[Session, bool]:
    """The session of a session or a widget, or a new one for a graph; and whether it is new."""
    if isinstance(found := getattr(subject, "session", subject), Session):
        if arguments or options:
            raise ForklabError("a shared session has its own target and pins: use its switch()")
        return found, False
    return Session(subject, *arguments, **options), True


def attempt(session: Session, action: Callable[[], object]) -> bool:
    """For what a user does with the mouse: where a script would get an exception, the status line says it."""
    try:
        action()
    except Exception as error:
        session.status = failure(error, session.status.progress)
        return False
    return True


class Panel(Shown, anywidget.AnyWidget):
    """Give it an Explorer, another panel or a session to follow, or a graph with a target and pins."""

    _esm = (STATIC / "panel.js").read_text(encoding="utf-8")
    _css = markup.CSS + CSS
    html = traitlets.Unicode().tag(sync=True)
    is_drawing = traitlets.Bool().tag(sync=True)
    address = traitlets.Unicode().tag(sync=True)  # by which a Stop names it

    watches: ClassVar[tuple[str, ...]] = ("selection", "revision")
    pause: ClassVar = 0.3  # seconds between redraws

    def __init__(self, subject: Session | Graph | str | Any, *arguments: Any, **options: Any) -> None:
        self._owns_session = self._is_active = False
        self.session, self._owns_session = session_of(subject, *arguments, **options)
        super().__init__()
        self.address = self.model_id
        _panels[self.address] = self
        self.redraw = Redraw(self._update, self.pause)
        self.on_msg(self._receive)
        self.set_active(True)

    def draw(self) -> Markup:
        raise NotImplementedError

    def content(self) -> Markup:
        """As it would be drawn now. A leaf that cannot be built says why, in place of the panel."""
        try:
            return self.draw()
        except ForklabError as error:
            return tag("p.fl-bad", error)

    def drawn(self) -> Markup:
        """What it shows once it has caught up with the session."""
        self.redraw.wait()
        return Markup(self.html)

    def act(self, action: str, value: str = "") -> None:
        """What a click or a key does: the method `on_<action>`."""
        getattr(self, f"on_{action}")(value)
        self.redraw.request()

    def on_shown(self, _: str) -> None:
        """A browser has put the panel on a page."""

    def on_stop(self, _: str) -> None:
        self.session.stop()

    def set_active(self, is_active: bool) -> None:
        """A panel behind another tab draws nothing."""
        if is_active != self._is_active:
            (self.session.observe if is_active else self.session.unobserve)(self.redraw.request, self.watches)
        self._is_active = is_active
        if is_active:
            self.redraw.request()

    def close(self) -> None:
        if getattr(self, "comm", None) is not None:
            self.set_active(False)
            self.on_msg(self._receive, remove=True)
            self.layout.close()
        super().close()
        if self._owns_session:
            self.session.close()

    def _update(self) -> None:
        if not self._is_active:
            return
        self.is_drawing = True
        try:
            self.html = str(self.content())
        except Exception as error:  # the last leaf's picture must not pass for this one's
            self.html = str(tag("p.fl-bad", failure(error).text))
            raise
        finally:
            self.is_drawing = False

    def _receive(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        attempt(self.session, lambda: self.act(message["action"], str(message.get("value", ""))))

    def snapshot(self) -> str:
        return f"<style>{CSS}</style>{displays.framed(self.drawn())}"


def button(
    label: object, action: str, value: object = "", *, pressed: bool | None = None, **more: object
) -> Markup:
    state = None if pressed is None else str(pressed).lower()
    key = f"{action}:{value}"
    return tag(
        "button", label, data_action=action, data_value=value, data_key=key, aria_pressed=state, **more
    )


def segments(action: str, labels: Mapping[str, str], chosen: str) -> Markup:
    """A row of buttons of which one is pressed. `labels` has each one's text by its value."""
    buttons = (button(text, action, value, pressed=value == chosen) for value, text in labels.items())
    return tag("span.fl-segments", buttons)


def dropdown(action: str, values: Iterable[str], chosen: str, label: str) -> Markup:
    options = (tag("option", each, selected="" if each == chosen else None) for each in values)
    return tag("select", options, data_action=action, data_key=action, aria_label=label)
