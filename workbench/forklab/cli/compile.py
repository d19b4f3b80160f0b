"""`forklab compile`"""

from pathlib import Path

import forklab as fl
from forklab.cli.common import add_graph_arguments, graph_of, note, parser_for, pins_of


def main(arguments: list[str]) -> int:
    parser = parser_for("compile")
    add_graph_arguments(parser)
    parser.add_argument(
        "--ir",
        choices=("graph", "tile", "scheduled", "source", "asm"),
        help="print the plan at this level; only asm needs a toolchain",
    )
    parser.add_argument("--explain", action="store_true", help="say what decided each fork")
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="write source, binaries and metadata there"
    )
    parser.add_argument("--relocatable", action="store_true", help="with --output: binaries for a linker")
    parser.add_argument("--save-graph", type=Path, metavar="FILE", help="write the graph as JSON")
    options = parser.parse_args(arguments)
    if options.relocatable and not options.output:
        parser.error("--relocatable needs --output")

    graph = graph_of(options)
    if options.save_graph:
        fl.save_graph(graph, options.save_graph)
    plan = fl.compile(graph, options.target, pins_of(options))
    if options.ir:
        note(repr(plan))
        print(plan.ir(options.ir))
    if options.explain:
        print(plan.explain())
    if not (options.ir or options.explain):
        print(plan)
    if options.output:
        from forklab.export import export

        for path in export(plan, options.output, relocatable=options.relocatable):
            print(f"wrote {path}")
    return 0
