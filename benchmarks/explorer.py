"""Times the Explorer's Python side: opening it, and a click on an unbuilt leaf until its plot is ready.

python benchmarks/explorer.py [WORKLOAD ...]
"""

import os
import statistics
import sys
import tempfile
import time

from forklab.report.figures import duration
from forklab_widgets import Explorer

CLICKS = 6
READING_SECONDS = 0.4  # between clicks


def click_seconds(explorer: Explorer, seed: int) -> float | None:
    """None if the leaf was measured before, or has no time to plot."""
    row = explorer.view.top.reveal(explorer.view.root.random_leaf(seed).pins)
    explorer.select(row.parent)  # as if the user had opened the way to it
    explorer.settle()
    time.sleep(READING_SECONDS)
    if row.among(explorer.measurements):
        return None
    started = time.perf_counter()
    explorer.tree.act("click", row.name)
    while explorer.measurement is None and explorer.is_busy:
        time.sleep(0.005)
    while explorer.measurement and explorer.measurement.samples:
        if f"takes {duration(explorer.measurement.rank)}" in explorer.panel.html:
            return time.perf_counter() - started
        time.sleep(0.005)
    return None


def main(names: list[str]) -> None:
    for name in names:
        started = time.perf_counter()
        explorer = Explorer(name)
        opened = time.perf_counter() - started
        explorer.warm_up().join()  # a browser starts this as soon as it shows the Explorer
        ready = time.perf_counter() - started
        clicks = [seconds for seed in range(CLICKS) if (seconds := click_seconds(explorer, seed))]
        print(f"{name} on {explorer.target}: opens in {1e3 * opened:.0f} ms, warm after {ready:.1f} s")
        every = " ".join(f"{each:.2f}" for each in clicks)
        print(f"  click to plot: median {statistics.median(clicks):.2f} s, of {every}", flush=True)
        explorer.wait().close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["FORKLAB_HOME"] = home  # nothing is built or measured yet
        main(sys.argv[1:] or ["gemm.1024x1024x1024", "rmsnorm_linear.32x4096x1024"])
