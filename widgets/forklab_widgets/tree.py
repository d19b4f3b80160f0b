"""The fork tree as a panel. Only the rows around the selection travel to the browser."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from forklab.measure import Measurement
from forklab.report.displays import rough, structural_badge
from forklab.report.figures import duration
from forklab.report.figures.times import word
from forklab.report.markup import joined, tag
from forklab_widgets.outline import Row
from forklab_widgets.panel import Panel
from forklab_widgets.redraw import Redraw

MOST_ROWS = 120
_DEEPEST_INDENT = 11
_KEYS = "Enter measure · P pin · C diff · U undo · Esc stop"


class ForkTree(Panel):
    """Each branch with its best time and how much of it is measured."""

    watches = ("selection", "revision", "status")
    pause = 0.02

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._shown: dict[str, Row] = {}
        self._counter = Redraw(self._count_one, 0.02)
        self._is_on_a_page = False
        super().__init__(*arguments, **options)

    def draw(self) -> Markup:
        cursor = self.session.selection.row
        rows = list(self.session.view.top.visible(self.session.measurements))
        at = next((position for position, (row, _) in enumerate(rows) if row is cursor), 0)
        # The window moves by whole halves, so that the rows do not slide under the pointer.
        half = MOST_ROWS // 2
        start = max(at - half // 2, 0) // half * half if len(rows) > MOST_ROWS else 0
        window = rows[start : start + MOST_ROWS]
        self._shown = {row.name: row for row, _ in window}
        if self._is_on_a_page:
            self._counter.request()
        best = next((each.rank for each in rows[0][1] if each.samples), None)
        items = [
            self._gap(start, "above", rows[max(start - 1, 0)][0]),
            *(self._row(row, below, row is cursor, best) for row, below in window),
            self._gap(
                len(rows) - start - len(window), "below", rows[min(start + MOST_ROWS, len(rows) - 1)][0]
            ),
        ]
        heads = tag(
            "div.fl-row.fl-heads",
            tag("span.fl-label", "Forks"),
            tag("span.fl-count", "measured"),
            tag("span.fl-time", "best"),
        )
        roles = {"role": "tree", "aria_label": f"Forks. {_KEYS}", "aria_activedescendant": cursor.name}
        return tag(
            "div.fl-forks",
            heads,
            tag("div.fl-tree", items, tabindex=0, data_key="tree", **roles),
            tag("div.fl-keys", _KEYS),
        )

    def _gap(self, count: int, side: str, nearest: Row) -> Markup | None:
        if not count:
            return None
        self._shown[nearest.name] = nearest
        return tag(
            "div.fl-row.fl-faint", f"{count} rows {side}", data_action="select", data_value=nearest.name
        )

    def _row(self, row: Row, below: Sequence[Measurement], is_selected: bool, best: float | None) -> Markup:
        arrow = (
            tag("span.fl-arrow", data_action="toggle", data_value=row.name)
            if row.can_open
            else tag("span.fl-dot")
        )
        return tag(
            "div.fl-row" if row.is_legal else "div.fl-row.fl-faint",
            arrow,
            tag("span.fl-label", _label(row), title=row.fork.reason or _path(row) if row.fork else None),
            [_explored(row, below), _best(row, below, best)] if row.is_legal else None,
            id=row.name,
            role="treeitem",
            style=f"padding-left: {4 + 11 * min(row.depth, _DEEPEST_INDENT)}px",
            aria_level=row.depth + 1,
            aria_selected=str(is_selected).lower(),
            aria_expanded=str(row.is_open).lower() if row.can_open else None,
            data_action="click",
            data_value=row.name,
        )

    def _count_one(self) -> None:
        """Counting is slow, so it comes after the rows, one at a time, and never during a job."""
        branches = (row for row in self._shown.values() if row.is_legal and not row.node.is_leaf)
        row = next((each for each in branches if each.estimate is None), None)
        if row and self._is_active and not self.session.is_busy:
            row.count_leaves()
            self.redraw.request()

    def on_shown(self, _: str) -> None:
        self._is_on_a_page = True

    def on_select(self, name: str) -> None:
        if name in self._shown:
            self.session.select(self._shown[name])

    def on_click(self, name: str) -> None:
        """A click opens a branch, and measures a leaf that has no result yet."""
        self.on_select(name)
        session = self.session
        if not (session.selection.row.is_legal and session.is_leaf):
            self._open(session.selection.row)
        elif session.measurement is None and session.can_measure and not session.is_busy:
            session.measure()

    def on_toggle(self, name: str) -> None:
        row = self._shown.get(name, self.session.selection.row)
        if row.is_open:
            row.is_open = False
            self.session.select(row)
        else:
            self._open(row)

    def on_open(self, _: str) -> None:
        row = self.session.selection.row
        if row.is_open:
            self._move(1)
        else:
            self._open(row)

    def on_close(self, _: str) -> None:
        row = self.session.selection.row
        if row.is_open:
            row.is_open = False
        elif row.parent:
            self.session.select(row.parent)

    def _open(self, row: Row) -> None:
        if row.kind == "more" and row.parent:
            row.parent.pages += 1
            self.session.select(row.parent.row_of(row.members[0]))
        row.is_open = row.can_open

    def _move(self, step: int) -> None:
        rows = [row for row, _ in self.session.view.top.visible()]
        at = rows.index(self.session.selection.row) if self.session.selection.row in rows else 0
        self.session.select(rows[min(max(at + step, 0), len(rows) - 1)])

    def on_down(self, _: str) -> None:
        self._move(1)

    def on_up(self, _: str) -> None:
        self._move(-1)

    def on_first(self, _: str) -> None:
        self._move(-(2**31))

    def on_last(self, _: str) -> None:
        self._move(2**31)

    def on_measure(self, _: str) -> None:
        row = self.session.selection.row
        if row.is_legal:
            self.session.measure()
        else:
            self._open(row)

    def on_pin(self, _: str) -> None:
        self.session.pin_selection()

    def on_compare(self, _: str) -> None:
        self.session.compare()

    def on_undo(self, _: str) -> None:
        self.session.undo()


def _path(row: Row) -> str:
    return " ".join(f"{each.kernel}:{each.label}" for each in row.chain if each.key)


def _label(row: Row) -> Markup:
    if row.fork is None:
        return joined([f"{len(row.members)} {row.kind}"])
    if row.fork.reason:
        return joined([tag("s", row.fork.label), tag("span.fl-reason", row.fork.reason)])
    if row.parent is None:
        return joined(["all leaves"])
    is_new_kernel = row.parent.fork is not None and row.parent.fork.kernel not in ("", row.fork.kernel)
    forced = " ".join(
        word(str(each.key), each.value) for each in row.chain[1:] if each.value != "" and each.key != "ENGINE"
    )
    key, _, value = row.fork.label.partition("=")
    return joined(
        [
            tag("span.fl-faint", f"{row.fork.kernel}:" if is_new_kernel else "", key, "="),
            value,
            " ",
            structural_badge(row.fork),
            tag("span.fl-faint", " ", forced),
        ]
    )


def _explored(row: Row, below: Sequence[Measurement]) -> Markup:
    if row.node.is_leaf:
        return tag("span.fl-count")
    total = "" if row.leaf_count is None else f" / ~{rough(max(row.leaf_count, len(below)))}"
    measured = len(below) if below or total else ""
    return tag("span.fl-count", measured, total, title="leaves measured, of about how many")


def _best(row: Row, below: Sequence[Measurement], best: float | None) -> Markup:
    if below and below[0].samples:
        return tag(
            "span.fl-time.fl-best" if below[0].rank == best else "span.fl-time", duration(below[0].rank)
        )
    if below and row.node.is_leaf:
        return tag("span.fl-time.fl-bad", below[0].status, title=below[0].reason)
    return tag("span.fl-time")
