"""The text of `plan.explain()`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from forklab.knobs.pins import format_pins, label

if TYPE_CHECKING:
    from forklab.engines.plan import Plan
    from forklab.engines.selection import Decision


def explain(plan: Plan) -> str:
    count = len(plan.kernels)
    lines = [f"{count} kernel{'s' * (count != 1)} for {plan.target}"]
    if plan.gates:
        lines.append(f"Precision is traded by {', '.join(plan.gates)}")
    if plan.space.globals:
        lines.append(f"The whole plan is under {format_pins(plan.space.globals)}")
    for pin, names in plan.partition.bindings.items():
        if names and not pin.kernel and pin.value != "":
            lines.append(f"{pin} binds {_listed(names)}")
    for decision in plan.decisions:
        lines += ["", _listed(decision.schedules.names), *(f"  {line}" for line in _kernel(plan, decision))]
    return "\n".join(lines)


def _kernel(plan: Plan, decision: Decision) -> list[str]:
    schedules, leaf = decision.schedules, decision.leaf
    name = schedules.names[0]
    pinned = {
        pin.key: f"pinned in {pin.source}" for pin, names in plan.partition.bindings.items() if name in names
    }
    others = next(each for each in plan.partition.pieces if each.name == name).fuse_values
    forked = schedules.narrowed({"ENGINE": leaf["ENGINE"]}).root.options[0].keys
    deciders = decision.deciders | {"FUSE": "see below"} | pinned
    shown = [
        key
        for key, value in leaf.items()
        if value != "" or key in forked or (key == "FUSE" and len(others) > 1)
    ]
    width = max(len(label(key, leaf[key])) for key in shown)
    lines = [f"{label(key, leaf[key]):{width}}  {deciders.get(key, 'the first offered')}" for key in shown]
    lines += dict.fromkeys(note for each in schedules.names for note in plan.fusion_notes.get(each, ()))
    lines += dict.fromkeys(decision.notes)
    lines += [f"The engine {engine} declined: {reason}" for engine, reason in schedules.declined.items()]
    unexplored = [
        label("FUSE", value) for value in others if value != schedules.fuse and "FUSE" not in pinned
    ]
    if (count := schedules.root.estimated_leaves()) > 1:
        unexplored.insert(0, f"about {count - 1:,} other leaves")
    return lines + [f"Not taken, and unexplored unless measured: {', '.join(unexplored)}"] * bool(unexplored)


def _listed(names: list[str] | tuple[str, ...]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
