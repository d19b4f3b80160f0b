"""The text of `plan.explain()`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from forklab.knobs.pins import format_pins, label

if TYPE_CHECKING:
    from forklab.engines.plan import Plan
    from forklab.engines.selection import Decision


class Text(str):
    """Lines that a notebook shows as they are, without `print`."""

    def __repr__(self) -> str:
        return str(self)


def explain(plan: Plan) -> Text:
    lines = [repr(plan).partition("\n")[0]]
    if plan.space.globals:
        lines.append(f"The whole plan is under {format_pins(plan.space.globals)}")
    for pin, names in plan.partition.bindings.items():
        if names and not pin.kernel and pin.value != "":
            lines.append(f"{pin} binds {_listed(names)}")
    for decision in plan.decisions:
        lines += ["", _listed(decision.schedules.names), *(f"  {line}" for line in _kernel(plan, decision))]
    return Text("\n".join(lines))


def _kernel(plan: Plan, decision: Decision) -> list[str]:
    schedules, leaf = decision.schedules, decision.leaf
    name = schedules.names[0]
    bindings = plan.partition.bindings.items()
    pinned = {pin.key: f"pinned in {pin.source}" for pin, names in bindings if name in names}
    fusions = next(each for each in plan.partition.pieces if each.name == name).fuse_values
    decider, fusion_notes = plan.fusion_reasons.get(name, ("the branch", []))
    deciders = decision.deciders | {"FUSE": decider} | pinned
    forked = schedules.keys(str(leaf["ENGINE"]))
    shown = [key for key in leaf if leaf[key] != "" or key in forked or (key == "FUSE" and len(fusions) > 1)]
    width = max(len(label(key, leaf[key])) for key in shown)
    lines = [f"{label(key, leaf[key]):{width}}  {deciders.get(key, 'the first offered')}" for key in shown]
    lines += dict.fromkeys([*fusion_notes, *decision.notes])

    declining: dict[str, list[str]] = defaultdict(list)
    for engine, reason in schedules.declined.items():
        declining[reason].append(engine)
    lines += [f"Not for {', '.join(engines)}: {reason}" for reason, engines in declining.items()]
    others = [] if "FUSE" in pinned else [label("FUSE", each) for each in fusions if each != schedules.fuse]
    if (count := schedules.root.size) > 1:
        others.insert(0, f"about {count - 1:,} other leaves")
    return lines + [f"Unexplored by this compile: {', '.join(others)}"] * bool(others)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
