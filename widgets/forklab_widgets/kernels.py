"""The panels that show what the selected leaf builds."""

from __future__ import annotations

import re

from markupsafe import Markup

from forklab.backends.code import Binary
from forklab.engines import Kernel, Plan
from forklab.errors import CompileError, GraphError
from forklab.knobs.pins import label
from forklab.report import figures, recordings
from forklab.report.bounds import Occupancy
from forklab.report.figures import duration
from forklab.report.markup import chips, difference, joined, listing, note, picture, table, tag
from forklab_widgets import experiments
from forklab_widgets.panel import Panel, button, dropdown, segments

_LEVEL_NAMES = {
    "graph": "Graph",
    "tile": "Tile IR",
    "scheduled": "Scheduled",
    "source": "Source",
    "asm": "Assembly",
}


class _KernelPanel(Panel):
    """Shows one kernel of the plan at a time: at first, the one with the most arithmetic."""

    kernel_name = ""

    def kernel_of(self, plan: Plan) -> Kernel:
        if not plan.kernels:
            raise GraphError("this graph only relabels its inputs, so it needs no kernel")
        named = (each for each in plan.kernels if each.name == self.kernel_name)
        return next(named, None) or max(plan.kernels, key=lambda each: each.piece.region.graph.flops)

    def chooser(self, plan: Plan) -> Markup | None:
        if len(plan.kernels) < 2:
            return None
        return dropdown("kernel", (each.name for each in plan.kernels), self.kernel_of(plan).name, "Kernel")

    def on_kernel(self, name: str) -> None:
        self.kernel_name = name


class Code(_KernelPanel):
    """Each level from graph to assembly, alone or against a held leaf."""

    watches = ("selection", "revision", "reference")
    level = "tile"

    def draw(self) -> Markup:
        plan, reference = self.session.plan, self.session.reference
        kernel = self.kernel_of(plan)
        levels = dict(_LEVEL_NAMES)
        if plan.target.backend == "cpu":  # it branches off at tile level
            del levels["scheduled"]
        level = self.level if self.level in levels else "tile"
        bar = tag(
            "div.fl-bar",
            segments("level", levels, level),
            self.chooser(plan),
            tag("span.fl-spacer"),
            button(
                "Diff",
                "diff",
                pressed=reference is not None,
                title="Hold this leaf, and show others against it",
            ),
        )
        language = kernel.source.language if level == "source" else level
        try:
            text, origin = recordings.text_of(kernel, level)
            if reference is None:
                body = _folded(text, language)
            else:
                before, _ = recordings.text_of(self.kernel_of(reference), level)
                body = joined([_changes(reference, plan), difference(before, text, language)])
        except CompileError as error:
            body, origin = tag("p.fl-empty", f"No assembly of this leaf is recorded. {error}"), ""
        return joined([bar, resources(kernel), note(origin) if origin else None, body])

    def on_level(self, level: str) -> None:
        self.level = level

    def on_diff(self, _: str) -> None:
        self.session.reference = None if self.session.reference else self.session.plan


def _folded(text: str, language: str) -> Markup:
    """The kernel comes first; the helpers or directives above it open on a click."""
    start = re.search(r'^(extern "C"|\.text\.)', text, re.MULTILINE)
    if not start:
        return listing(text, language)
    preamble, kernel = text[: start.start()], text[start.start() :]
    summary = tag("summary.fl-note", f"{len(preamble.splitlines())} lines before the kernel")
    return joined([tag("details", summary, listing(preamble, language)), listing(kernel, language)])


def _changes(before: Plan, after: Plan) -> Markup:
    old, new = before.knobs, after.knobs
    keys = [key for key in {**old, **new} if old.get(key, "") != new.get(key, "")]
    if not keys and before.target == after.target and before.graph.key == after.graph.key:
        return note("This leaf is held. Select another, or change a pin, to see the difference.")
    sides = (
        tag(
            f"{kind}.fl-line",
            f"{sign} {plan.target} ",
            " ".join(label(key, plan.knobs[key]) for key in keys if key in plan.knobs),
        )
        for kind, sign, plan in (("del", "-", before), ("ins", "+", after))
    )
    return tag("pre.fl-code", sides)


def resources(kernel: Kernel) -> Markup:
    """Registers, shared memory, spills and occupancy."""
    launch, target = kernel.source.launch, kernel.code.target
    if target.backend == "cpu":
        return _facts({"blocks": launch.blocks, "cores": target.units})
    binary: Binary | None
    try:
        binary, origin = kernel.binary, ""
    except CompileError:  # the Assembly level says why
        found = recordings.shipped().assembly_of(kernel)
        binary, origin = (found[1], ", recorded") if found else (None, ": not built")
    occupancy = Occupancy.of(launch, binary, target)
    spilled = binary.spilled_bytes if binary else None
    limit = f"{occupancy.blocks} blocks fit on a multiprocessor, limited by {occupancy.limit}"
    return _facts(
        {
            "blocks x threads": f"{launch.blocks} x {launch.threads}",
            f"registers{origin}": binary.registers if binary and binary.registers else "?",
            "shared": f"{launch.shared_bytes / 1024:.3g} KiB",
            "spills": tag("span.fl-bad", f"{spilled} B") if spilled else "none" if spilled == 0 else "?",
            "occupancy": tag("span", f"{occupancy.share:.0%}, by {occupancy.limit.split()[0]}", title=limit),
            "waves": f"{occupancy.waves:.2f}",
        }
    )


def _facts(facts: dict[str, object]) -> Markup:
    return tag(
        "div.fl-facts",
        (tag("div", tag("b", value), " ", tag("span.fl-faint", name)) for name, value in facts.items()),
    )


class Tiles(_KernelPanel):
    """How the tile maps onto blocks, warps and fragments, and the launch order."""

    def draw(self) -> Markup:
        plan = self.session.plan
        kernel = self.kernel_of(plan)
        if kernel.program is None:
            drawing = note(
                f"The engine {kernel.engine.name} writes its own source, so there is no tile to draw."
            )
        else:
            drawing = picture(figures.mapping(kernel.program, plan.target))
        chooser = self.chooser(plan)
        return joined([tag("div.fl-bar", chooser) if chooser else None, resources(kernel), drawing])


class Kernels(Panel):
    """Each kernel of the plan, with its time alone and its share."""

    def draw(self) -> Markup:
        session, plan = self.session, self.session.plan
        found = [session.results.find(each) for each in experiments.parts_of(plan) or [plan]]
        times = [each.median_us if each else None for each in found]
        total = sum(
            (time or 0) * len(each.schedules.names) for each, time in zip(plan.decisions, times, strict=False)
        )
        rows = []
        for decision, time in zip(plan.decisions, times, strict=False):
            names = decision.schedules.names
            launches = len(decision.schedules.build(decision.leaf))
            counts = [
                f" x {len(names)}" if len(names) > 1 else "",
                f", {launches} launches" if launches > 1 else "",
            ]
            share = time * len(names) / total if time and all(times) else None
            rows.append(
                (
                    [
                        button(names[0], "open", names[0], title="Open its forks"),
                        tag("span.fl-faint", counts),
                    ],
                    tag("span.fl-nowrap", duration(time))
                    if time
                    else tag("span.fl-faint.fl-nowrap", "no time"),
                    tag("span.fl-nowrap", tag("meter", value=f"{share:.3f}"), f" {share:.0%}")
                    if share
                    else "",
                    chips(decision.leaf),
                )
            )
        measure = button("Time each kernel", "measure") if session.can_measure and not all(times) else None
        cache = session.timing.mode
        caveat = f"Each is timed alone, from a {cache} cache, so the parts need not add up to the whole. "
        origin = recordings.provenance([each for each in found if each])
        return joined(
            [
                table(["kernel", "time", "share", "knobs"], rows),
                note(caveat if len(rows) > 1 else None, origin),
                measure,
            ]
        )

    def on_open(self, name: str) -> None:
        if len(self.session.plan.partition.pieces) > 1:
            self.session.open_kernel(name)
        else:
            self.session.select(self.session.plan)

    def on_measure(self, _: str) -> None:
        self.session.measure_plan()
