"""How fast and how well the tuner works, and what measuring and calling cost the host.

Every search starts from an empty FORKLAB_HOME, so it has no store and no cached binary, and it reads no
goldens. With the defaults this takes about six minutes; `--long 35` brings it under three.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import forklab as fl
from forklab import backends
from forklab.backends.arrays import to_torch_tensor
from forklab.engines.selection import UNMEASURED_ORDER
from forklab.measure import QUICK, Meter

SHAPES = ("gemm.1536x2560x1792", "gemm.48x5120x2560", "attention.b2h20kv20q1280k1280d64.causal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help="workloads that nothing was fitted to")
    parser.add_argument("--short", type=float, default=10, help="seconds of the search under test")
    parser.add_argument("--long", type=float, default=120, help="seconds of the search that it is held to")
    parser.add_argument("--rate-on", default="gemm.1024x1024x1024")
    parser.add_argument("--calls", nargs="*", default=["gemm.512x512x512", "softmax.8x4096"])
    options = parser.parse_args()
    print(f"{backends.devices()[0]}, {fl.target('cpu').units} cores", flush=True)
    with tempfile.TemporaryDirectory() as scratch:

        def empty_home() -> None:
            os.environ["FORKLAB_HOME"] = tempfile.mkdtemp(dir=scratch)

        def cold_search(graph: fl.Graph, seconds: float, seed: int) -> fl.Study:
            empty_home()
            with Meter() as meter:  # a new worker, whose start is part of the budget
                return fl.tune(
                    graph, seconds=seconds, devices=[meter], seed=seed, resume=False, progress=False
                )

        empty_home()
        latencies(fl.workload(options.rate_on))
        study = cold_search(fl.workload(options.rate_on), options.short, seed=0)
        timed = [each for each in study.measurements if each.samples]
        on_tensor_cores = sum("WORK=w" in each.name for each in timed) / study.search_seconds
        print(f"{options.rate_on}: {study.rate:.1f} binaries a second, {on_tensor_cores:.1f} on tensor cores")
        print(study, flush=True)
        gaps = []
        for name in options.shapes:
            graph = fl.workload(name)
            short, long = cold_search(graph, options.short, seed=0), cold_search(graph, options.long, seed=1)
            with Meter() as meter:
                rows = fl.compare(
                    [fl.compile(graph, policies=UNMEASURED_ORDER), short.best, long.best], (), device=meter
                )
            untuned_us, short_us, long_us = (each.rank for each in rows)
            gaps.append(untuned_us / min(short_us, long_us))
            print(
                f"{name}: {short.seconds:.1f} s ({len(short.measurements)} tried) gave {short_us:.2f} us, "
                f"{long.seconds:.0f} s ({len(long.measurements)} tried) gave {long_us:.2f} us: "
                f"{short_us / long_us - 1:+.1%}; untuned {untuned_us:.2f} us, {gaps[-1]:.2f}x",
                flush=True,
            )
        if gaps:
            print(f"untuned over tuned: {statistics.geometric_mean(gaps):.2f}x, worst {max(gaps):.2f}x")
        for name in options.calls:
            host_cost(fl.workload(name))


def seconds_of(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def latencies(graph: fl.Graph) -> None:
    with Meter() as meter:
        first = seconds_of(lambda: fl.measure(fl.compile(graph), QUICK, device=meter))

        def click(seed: int) -> float:
            leaf = fl.forks(graph).random_leaf(seed)
            return seconds_of(lambda: fl.measure(leaf.compile(), device=meter))

        typical = statistics.median(map(click, range(3)))
    print(f"first measurement: {first:.2f} s; then an unbuilt leaf to its samples: {typical:.2f} s")


def host_cost(graph: fl.Graph) -> None:
    """Bursts short enough never to fill the launch queue, so that the device's speed is not in them."""
    place = "cpu" if backends.default_target().backend == "cpu" else "cuda"
    tensors = [to_torch_tensor(each).to(place) for each in fl.random_inputs(graph)]
    costs: dict[Any, list[float]] = {fl.compile(graph): [], fl.to_torch(graph): []}
    for _ in range(30):
        for function, samples in costs.items():
            start = time.perf_counter()
            for _ in range(100):
                function(*tensors)
            samples.append(1e4 * (time.perf_counter() - start))
            function(*tensors)[0].cpu()  # waits for the device
    ours, eager = map(statistics.median, costs.values())
    print(f"{graph.name}: a call costs the host {ours:.1f} us; eager PyTorch, {eager:.1f} us")


if __name__ == "__main__":
    main()
