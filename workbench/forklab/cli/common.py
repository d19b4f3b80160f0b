"""The arguments and the printing that several commands share."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import forklab as fl
from forklab.cli import COMMANDS

if TYPE_CHECKING:
    from forklab.measure import Measurement

_MODEL_OPTIONS = ("layer", "tokens", "cache", "dtype")


def parser_for(command: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"forklab {command}", description=COMMANDS[command], allow_abbrev=False)


def add_graph_arguments(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    source = parser.add_mutually_exclusive_group(required=required)
    source.add_argument(
        "graph",
        nargs="?",
        metavar="GRAPH",
        help="a workload (gemm.f16.512x512x512), a graph's JSON file, or with --layer a model",
    )
    source.add_argument("--code", help="PyTorch code, which is run, that ends in the expression to compile")
    parser.add_argument("--target", help="such as sm_90, gfx942 or cpu (default: the best device here)")
    parser.add_argument(
        "--pins", action="append", default=[], metavar="K=V,...", help="knobs to fix; may be repeated"
    )
    model = parser.add_argument_group("when GRAPH is a Hugging Face name, a config.json or its folder")
    model.add_argument("--layer", type=int, metavar="N", help="the decoder layer")
    model.add_argument("--tokens", type=int, metavar="N", help="new tokens (default: 512)")
    model.add_argument("--cache", type=int, metavar="N", help="tokens already cached (default: 0)")
    model.add_argument("--dtype", help="(default: the model's)")


def graph_of(options: argparse.Namespace) -> fl.Graph:
    model = {name: getattr(options, name) for name in _MODEL_OPTIONS if getattr(options, name) is not None}
    if model and (options.layer is None or options.code is not None):
        raise fl.GraphError(f"--{next(iter(model))} describes a model's layer: give MODEL --layer N")
    if options.code is not None:
        return fl.from_code(options.code)
    if model:
        return fl.from_model(options.graph, **model)
    path = Path(options.graph)
    if path.name == "config.json" or (len(path.parts) > 1 and path.suffix != ".json" and not path.is_file()):
        raise fl.GraphError(f"{path} is no graph file; if it is a model, choose one layer with --layer N")
    return fl.load_graph(path) if path.suffix == ".json" or path.is_file() else fl.workload(options.graph)


def pins_of(options: argparse.Namespace) -> str:
    return ",".join(options.pins)


def add_peers_argument(parser: argparse._ActionsContainer, default: str) -> None:
    parser.add_argument(
        "--peers",
        type=lambda text: [] if text == "none" else [name.strip() for name in text.split(",")],
        metavar="A,B,...",
        help=f"such as eager,fused,compile,max-autotune,numpy, or none (default: {default})",
    )


def note(text: str) -> None:
    """Progress and remarks go to stderr, so that stdout holds only results."""
    print(text, file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers get two decimals and line up on the right. None is left blank."""
    rows = list(rows)
    is_numeric = [any(isinstance(row[column], float) for row in rows) for column in range(len(header))]
    lines = [list(header), *([_text(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, is_numeric, strict=True)
        padded = (cell.rjust(width) if right else cell.ljust(width) for cell, width, right in cells)
        print("  ".join(padded).rstrip())


def print_measurements(results: Sequence[Measurement]) -> None:
    """Ours comes first, and each of the others is set against it."""
    ours = results[0].median_us
    print_table(
        ("", "median us", "min us", "time / ours", "status"),
        (
            (
                each.name,
                each.median_us,
                each.min_us,
                each.median_us / ours if each.median_us and ours else None,
                "; ".join(filter(None, (each.status, each.reason.partition("\n")[0], *each.flags))),
            )
            for each in results
        ),
    )


def _text(cell: object) -> str:
    return "" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else str(cell)
