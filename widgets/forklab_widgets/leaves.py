"""The panels about leaves as such: the selected one, a table of those measured, and ways to take one away."""

from __future__ import annotations

import re
from typing import Any

from markupsafe import Markup

from forklab.measure import Measurement
from forklab.report.figures import duration
from forklab.report.figures.times import short_keys, varied_knobs
from forklab.report.markup import chips, joined, listing, note, tag
from forklab.report.recordings import provenance
from forklab_widgets.jobs import Status
from forklab_widgets.panel import Panel, button, segments
from forklab_widgets.plots import nothing_measured

PAGE = 50
_MOST_KNOBS = 16  # a model's plan has hundreds


class Selected(Panel):
    """Which leaf the other panels show, and why that one."""

    def draw(self) -> Markup:
        session = self.session
        plan, measured = session.plan, session.measurement
        why = "Leaf" if session.is_leaf else "Fastest below" if measured else "Untimed pick"
        count = len(plan.partition.pieces)
        main = max(plan.decisions, key=lambda each: each.schedules.region.graph.flops, default=None)
        knobs = {key: value for key, value in main.leaf.items() if key != "ENGINE"} if main else {}
        others = (
            tag("span.fl-faint", f"({main.schedules.names[0]}, 1 of {count})") if main and count > 1 else None
        )
        return tag("div.fl-selected", tag("b", why), " ", chips(knobs), others)


class Leaves(Panel):
    """Every measured leaf, failures included. A click on a heading sorts, and one on a time selects."""

    order, is_descending, page = "time", False, 0

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._shown: dict[str, Measurement] = {}
        super().__init__(*arguments, **options)

    def draw(self) -> Markup:
        leaves, chosen = self.session.measurements, self.session.measurement
        if not leaves:
            return nothing_measured(self.session)
        keys = varied_knobs(leaves)[:_MOST_KNOBS]
        names = {"time": "time", "status": "status"} | short_keys(keys)
        leaves.sort(key=self._sort_key, reverse=self.is_descending)
        start = min(self.page, (len(leaves) - 1) // PAGE) * PAGE
        self._shown = {f"{id(each):x}": each for each in leaves[start : start + PAGE]}
        direction = "descending" if self.is_descending else "ascending"
        heads = (
            tag("th", button(name, "sort", key), aria_sort=direction if key == self.order else None)
            for key, name in names.items()
        )
        rows = (_row(name, each, keys, each is chosen) for name, each in self._shown.items())
        footer = tag(
            "div.fl-bar",
            button("Previous", "page", start // PAGE - 1) if start else None,
            button("Next", "page", start // PAGE + 1) if start + PAGE < len(leaves) else None,
            tag(
                "span.fl-note",
                f"{start + 1} to {start + len(self._shown)} of {len(leaves)}. {provenance(leaves)}",
            ),
        )
        return joined(
            [tag("table.fl-table.fl-leaves", tag("thead", tag("tr", heads)), tag("tbody", rows)), footer]
        )

    def _sort_key(self, leaf: Measurement) -> Any:
        if self.order == "time":
            return leaf.rank
        text = leaf.status if self.order == "status" else str(leaf.pins.get(self.order, ""))
        return re.sub(r"\d+", lambda digits: digits[0].zfill(12), text)  # d4 before d12

    def on_sort(self, key: str) -> None:
        self.order, self.is_descending, self.page = key, key == self.order and not self.is_descending, 0

    def on_page(self, page: str) -> None:
        self.page = int(page)

    def on_select(self, name: str) -> None:
        if name in self._shown:
            self.session.select(self._shown[name])


def _row(name: str, leaf: Measurement, keys: list[str], is_selected: bool) -> Markup:
    cells = [
        tag("td", button(duration(leaf.rank) if leaf.samples else "none", "select", name)),
        tag("td.fl-faint" if leaf.ok else "td.fl-bad", leaf.status),
        *(tag("td.fl-mono", leaf.pins.get(key, "")) for key in keys),
    ]
    row = tag("tr", cells, aria_selected=str(is_selected).lower(), data_action="select", data_value=name)
    reason = tag("tr", tag("td"), tag("td.fl-reason", leaf.reason[:300], colspan=len(keys) + 1))
    return joined([row, reason if leaf.reason else None])


class Share(Panel):
    """The selected leaf or the pins, as text to copy; and buttons that keep the leaf."""

    scope = "leaf"

    def draw(self) -> Markup:
        bar = tag(
            "div.fl-bar",
            segments("scope", {"leaf": "This leaf", "pins": "Only the pins"}, self.scope),
            tag("span.fl-spacer"),
            button("Save golden", "golden", title="Later compiles of this graph will pick this leaf"),
            button("Add to report", "report", title="Append this leaf to report.toml"),
        )
        titles = {
            "environment": "FORKLAB_KNOBS",
            "command": "Command",
            "profiler": "Profiler",
            "python": "Python",
        }
        texts = self.session.snippets(leaf=self.scope == "leaf")
        sections = (
            tag(
                "section.fl-snippet",
                tag("div.fl-bar", tag("h4", title), tag("span.fl-spacer"), _copy_button(title, texts[kind])),
                listing(texts[kind], "python" if kind == "python" else "bash"),
            )
            for kind, title in titles.items()
            if kind in texts
        )
        return joined(
            [bar, sections, note("In Python: explorer.pins, explorer.plan, explorer.measurements.")]
        )

    def on_scope(self, scope: str) -> None:
        self.scope = scope

    def on_golden(self, _: str) -> None:
        self._say(f"Saved a golden in {self.session.save_golden()}.")

    def on_report(self, _: str) -> None:
        self._say(
            f"Added {self.session.add_to_report()} to report.toml. Run it with: forklab report report.toml"
        )

    def _say(self, text: str) -> None:
        self.session.status = Status(text, self.session.status.progress)


def _copy_button(title: str, text: str) -> Markup:
    return tag("button", "Copy", data_copy=text, data_key=f"copy:{title}", aria_label=f"Copy {title}")
