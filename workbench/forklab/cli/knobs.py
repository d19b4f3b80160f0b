"""`forklab knobs`"""

import textwrap

import forklab as fl
from forklab.cli.common import add_graph_arguments, graph_of, parser_for, pins_of


def main(arguments: list[str]) -> int:
    parser = parser_for("knobs")
    add_graph_arguments(parser, required=False)
    options = parser.parse_args(arguments)
    if options.graph is not None or options.code is not None:
        _print_offers(fl.compile(graph_of(options), options.target, pins_of(options)))
    elif options.target or options.pins:
        parser.error("--target and --pins need a GRAPH")
    else:
        _print_schema()
    return 0


def _print_schema() -> None:
    from forklab.engines import registry

    for knob in registry.knobs():
        traits = [knob.type.__name__, f"default {knob.default!r}"]
        traits += ["precision gate"] * knob.gate + ["deprecated"] * knob.deprecated
        print(f"{knob.name} ({', '.join(traits)})")
        _print_wrapped(knob.description)
        _print_wrapped(f"values: {knob.constraint}")
        if knob.steps:
            _print_wrapped(f"steps: {', '.join(f'{knob.name}@{step}' for step in knob.steps)}")


def _print_offers(plan: fl.Plan) -> None:
    for decision in plan.decisions:
        schedules = decision.schedules
        print(f"{', '.join(schedules.names)} on {plan.target} (* is the pick)")
        for engine, score in schedules.engines:
            _print_wrapped(f"engine {engine.name} scores {score:g}")
        for name, reason in schedules.declined.items():
            _print_wrapped(f"engine {name} declines: {reason}")
        for key, picked in decision.leaf.items():
            values = dict.fromkeys([*schedules.offered(key), picked])
            if list(values) != [""]:
                words = [(str(each) or "''") + "*" * (each == picked) for each in values]
                _print_wrapped(f"{key}: {' '.join(words)}")


def _print_wrapped(text: str) -> None:
    print(textwrap.fill(text, 100, initial_indent="    ", subsequent_indent=" " * 8, break_on_hyphens=False))
