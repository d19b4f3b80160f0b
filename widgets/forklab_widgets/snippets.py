"""A graph, a target and some pins, as text that gives the same state elsewhere."""

from __future__ import annotations

import shlex
from pathlib import Path

from forklab import env
from forklab.engines import Plan
from forklab.errors import ForklabError
from forklab.graph import Graph, save_graph, workload
from forklab.knobs import Choices, KnobValue
from forklab.knobs.pins import format_pins, qualify
from forklab.targets import Target


def is_workload(graph: Graph) -> bool:
    """Whether its name alone rebuilds it."""
    try:
        return workload(graph.name).key == graph.key
    except ForklabError:
        return False


def graph_file(graph: Graph) -> Path:
    """A graph with no workload name is saved, so that a command can name it."""
    path = env.home() / "graphs" / f"{graph.key}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        save_graph(graph, path)
    return path


def exact_pins(plan: Plan) -> Choices:
    """The fewest pins that leave no choice: each kernel's forks, and whatever else is in use."""
    pins: dict[str, KnobValue] = {}
    for kernel in plan.kernels:
        forked = {"FUSE", *kernel.engine.forks(kernel.piece.region, plan.target)}
        name = kernel.piece.name if len(plan.partition.pieces) > 1 else ""
        pins |= {
            qualify(name, key): value for key, value in kernel.knobs.items() if value != "" or key in forked
        }
    return pins | plan.space.globals


def snippets(graph: Graph, target: Target, pins: Choices) -> dict[str, str]:
    """By kind: "python", "environment", "command" and, for a GPU, "profiler"."""
    name = graph.name if is_workload(graph) else str(graph_file(graph))
    loader = "workload" if is_workload(graph) else "load_graph"
    settings = "".join(f"    {key!r}: {value!r},\n" for key, value in pins.items())
    python = (
        f"import forklab as fl\n\ngraph = fl.{loader}({name!r})\n"
        + (f"pins = {{\n{settings}}}\n" if pins else "pins = {}\n")
        + f"plan = fl.compile(graph, target={target.name!r}, pins=pins)"
    )
    text = format_pins(pins).replace("=''", "=")  # the same to the parser, and no quotes inside the shell's
    run = shlex.join(["forklab", "run", name, "--target", target.name, *(["--pins", text] if text else [])])
    found = {
        "python": python,
        "environment": f"export FORKLAB_KNOBS={shlex.quote(text)}",
        "command": f"{run} --bench",
    }
    profilers = {
        "cuda": "ncu --set full --kernel-name regex:^k_ --force-overwrite --export profile",
        "hip": "rocprofv3 --kernel-trace --stats --",
    }
    if target.backend in profilers:
        found["profiler"] = f"{profilers[target.backend]} {run} --in-process"
    return found
