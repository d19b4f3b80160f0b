"""How long a kernel takes from its graph to its binary: with nothing cached, and from the caches.

Each time is taken in a new process, after a tiny kernel has paid for the imports and loaded the compiler.
The cost model picks, so no golden shortens the search. Graphs of several regions are left out.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import forklab as fl


def main() -> None:
    from forklab.lab import shipped_folder
    from forklab.report.perturb import perturb
    from forklab.report.spec import read_spec

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", default=["suite", "unseen"], help="whose workloads to compile")
    parser.add_argument("--target", default="sm_90")
    parser.add_argument("--perturb", type=int, metavar="SEED", help="change each size at random")
    options = parser.parse_args()
    specs = [read_spec(shipped_folder() / "reports" / f"{each}.toml") for each in options.reports]
    names = [row.name for spec in specs for row in spec.rows]
    rows = []
    for name in names if options.perturb is None else [perturb(each, options.perturb) for each in names]:
        if len(next(fl.forks(fl.workload(name), options.target).partitions()).schedules) == 1:
            with tempfile.TemporaryDirectory() as home:
                (start, cold), (_, cached) = (in_new_process(name, options.target, home) for _ in range(2))
            rows.append((start, cold, cached))
            print(f"{name:48} {cold:5.2f} s cold {1e3 * cached:5.1f} ms cached", flush=True)
    for label, seconds in zip(("start of a process", "cold", "cached"), zip(*rows, strict=True), strict=True):
        print(f"{label}: median {statistics.median(seconds):.3f} s, most {max(seconds):.3f} s")


def in_new_process(name: str, target: str, home: str) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(timed, name, target, home).result()


def timed(name: str, target: str, home: str) -> tuple[float, float]:
    """The seconds of the tiny kernel, and of the workload."""
    os.environ["FORKLAB_HOME"] = home
    start = time.perf_counter()
    fl.compile(fl.Graph(-fl.tensor("x", (8,), "f32")), target).build()
    from forklab.engines.selection import UNMEASURED_ORDER

    graph = fl.workload(name)
    ready = time.perf_counter()
    fl.compile(graph, target, policies=UNMEASURED_ORDER).build()
    return ready - start, time.perf_counter() - ready


if __name__ == "__main__":
    main()
