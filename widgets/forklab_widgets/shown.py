"""How a widget goes into a notebook, so that every export still has its content."""

from __future__ import annotations

from typing import Any

from IPython.display import display


class Shown:
    """Displays the live view, then a static copy that hides itself wherever the live view is on the page.

    One bundle would not do: an export with saved widget state picks the live view, which needs a network.
    """

    _copies: tuple[Any, ...] = ()

    def snapshot(self) -> str:
        """HTML that needs no script, kernel or network."""
        raise NotImplementedError

    def update_copies(self) -> None:
        """So that the saved notebook holds what is on screen."""
        copy = self._copy() if self._copies else None
        for handle in self._copies:
            handle.update(copy, raw=True)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self._live() | {"text/html": self.snapshot()}

    def _ipython_display_(self: Any) -> None:
        self.add_class(f"fl-{id(self):x}")
        display(self._live(), raw=True)  # type: ignore[no-untyped-call]
        self._copies += (display(self._copy(), raw=True, display_id=True),)  # type: ignore[no-untyped-call]

    def _live(self: Any) -> dict[str, Any]:
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        return {"text/plain": repr(self), "application/vnd.jupyter.widget-view+json": view}

    def _copy(self) -> dict[str, str]:
        name = f"fl-{id(self):x}"
        hidden = f"<style>body:has(.{name}) .{name}-copy {{ display: none; }}</style>"
        return {"text/html": f'{hidden}<div class="{name}-copy">{self.snapshot()}</div>'}

    def __repr__(self: Any) -> str:
        return f"{type(self).__name__}({self.session.title})"
