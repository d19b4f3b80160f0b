"""The `forklab` command. Each subcommand is a module with a `main`, imported only when it is asked for."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

import forklab
from forklab.errors import ForklabError

COMMANDS = {
    "lab": "open the workbench and its course in JupyterLab",
    "devices": "list the devices here, and the targets that can be compiled for",
    "knobs": "print the knobs, or what is offered for a graph",
    "compile": "pick a plan for a graph and print or export it; needs no GPU",
    "run": "verify a graph's plan on a device, and time it beside its peers",
    "tune": "search for a graph's fastest plan, and remember it",
    "goldens": "export, import or replay files of the best knobs",
    "bench": "run matmul problems written for hipblaslt-bench",
    "report": "measure a spec into HTML, CSV and a data file, or rerun one",
    "compare": "judge one report against another, and plot trends",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for an error or a failed check, 2 for a misuse, 130 for an interrupt."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        prog="forklab",
        description=forklab.__doc__,
        epilog="\n".join(["commands:", *(f"  {name:9}{summary}" for name, summary in COMMANDS.items())]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"forklab {forklab.__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="each has its own --help")
    command = parser.parse_args(words[:1] or ["--help"]).command
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            status: int = importlib.import_module(f"forklab.cli.{command}").main(words[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ForklabError, OSError, MemoryError) as error:
        print(f"forklab {command}: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"forklab {command}: interrupted", file=sys.stderr)
        return 130
    return status
