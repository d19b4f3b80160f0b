"""`forklab bench`: hipblaslt-bench's flags in, and its columns out. Everything else goes to stderr."""

from __future__ import annotations

import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import forklab
from forklab.bench import flags, reading
from forklab.bench.problem import Problem, problem_of
from forklab.cli import COMMANDS
from forklab.cli.common import note
from forklab.errors import BenchError, ForklabError


def main(arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        print(_help())
        return 0
    if "--version" in arguments:
        print(f"forklab {forklab.__version__}")
        return 0
    if arguments and (not flags.is_flag(arguments[0]) or " " in arguments[0].partition("=")[0]):
        listing = reading.read(" ".join(arguments), {})  # a whole pasted command, perhaps in quotes
        listing.problems = [replace(each, count=None, place="") for each in listing.problems]
    else:
        listing = _listing(flags.read_words(arguments))
    for each in listing.notes:
        note(f"note: {each}")
    for refusal in listing.refusals:
        note(f"{refusal.place}: refused: {refusal.reason}")
    passed = [_run(problem) for problem in listing.problems]
    return 0 if all(passed) and not listing.refusals else 1


def _listing(settings: flags.Settings) -> reading.Listing:
    files = {name: settings.pop(name) for name in flags.FILE_FLAGS if name in settings}
    if not files:
        return reading.Listing([problem_of(settings, {})])
    if len(files) > 1:
        raise BenchError("give --log or --yaml, not both")
    ((kind, name),) = files.items()
    if name == "-":
        return reading.read(
            reading.text_of(sys.stdin.buffer, name), settings, is_yaml=kind == "yaml", folder=Path()
        )
    return reading.read_file(Path(name), settings, is_yaml=kind == "yaml")


def _run(problem: Problem) -> bool:
    """Whether it ran, and every solution was right."""
    from forklab.bench.columns import text_of
    from forklab.bench.runner import Result, results_of

    place = f"{problem.place}: " if problem.place else ""

    def show(result: Result) -> None:
        print(text_of(result.row, result.index), flush=True)
        if problem.options.print_kernel_info:
            print(f"    --Solution index: {result.index}\n    --Solution name:  {result.pins}")
            print(f"    --kernel name:    {', '.join(each.name for each in result.plan.kernels)}", flush=True)

    best, count, passed = None, 0, True
    try:
        for result in results_of(problem, lambda text: note(f"{place}note: {text}")):
            show(result)
            count, measured = count + 1, result.measurement
            if not measured.ok:
                passed = False
                note(f"{place}solution {result.index}: {measured.status}: {measured.reason}")
            elif best is None or measured.rank < best.measurement.rank:
                best = result
    except ForklabError as error:
        passed = False
        note(f"{place}refused: {error}")
    if best and count > 1:
        print("Winner: ")
        show(best)
    return passed


def _help() -> str:
    rows = [(f"--{name} FILE", text) for name, text in flags.FILE_FLAGS.items()]
    for each in flags.FIELDS.values():
        aliases = [
            name
            for name in each.metadata["aliases"]
            if name.startswith("size") or (len(name) == 1 and name.islower())
        ]
        spelled = ", ".join(("-" if len(name) == 1 else "--") + name for name in (each.name, *aliases))
        default = each.default[0] if isinstance(each.default, tuple) and each.default else each.default
        rows.append((spelled, each.metadata["help"] + (f" (default: {default})" if default else "")))
    rows += [(f"--{name}", why) for name, (_, why) in flags.NOTED.items()]
    lines = [
        "usage: forklab bench [FLAG [VALUE]]...",
        "",
        f"{COMMANDS['bench']}; matrices are column-major",
        "",
    ]
    lines += [textwrap.fill(f"  {flag:<32}{text}", 110, subsequent_indent=" " * 34) for flag, text in rows]
    lines += [
        "",
        "FORKLAB_BENCH_FREQ, FORKLAB_BENCH_FREQ_ALL and FORKLAB_BENCH_PERF add clock and efficiency columns.",
    ]
    return "\n".join(lines)
