"""`python -m forklab_notebooks.record [FILE]`: record the course again, on an H100.

It runs each lesson's cells that are tagged "record", so the lessons are the only list of what is recorded.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from forklab import backends, targets
from forklab.lab import shipped_folder
from forklab.report import recordings

from . import course


def record_lessons() -> recordings.Recordings:
    course.recorder = recorder = recordings.Recordings()
    for lesson in sorted(shipped_folder().glob("*.ipynb")):
        started, before, names = time.monotonic(), len(recorder.takes), {"__name__": "__main__"}
        for cell in json.loads(lesson.read_text(encoding="utf-8"))["cells"]:
            if "record" in cell["metadata"].get("tags", ()):
                exec("".join(cell["source"]), names)
        print(
            f"{lesson.name}: {len(recorder.takes) - before} times in {time.monotonic() - started:.0f} s",
            flush=True,
        )
    with ThreadPoolExecutor() as pool:
        list(pool.map(recorder.add_assembly, recorder.kernels.values()))
    return recorder


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m forklab_notebooks.record", description="Record the course again."
    )
    parser.add_argument(
        "file", nargs="?", type=Path, default=recordings.shipped_path(), help="(default: the installed one)"
    )
    options = parser.parse_args()
    if not backends.devices_for(targets.target("sm_90")):
        print("The course is recorded on sm_90, and no device here runs it.", file=sys.stderr)
        return 1
    # An empty home, so that no earlier measurement on this machine steers what the lessons pick.
    with tempfile.TemporaryDirectory() as home:
        os.environ["FORKLAB_HOME"] = home
        recorded = record_lessons()
    recorded.save(options.file)
    failures = [each.measurement for each in recorded.takes if not each.measurement.ok]
    print(
        *failures,
        f"{len(recorded.takes)} times and {len(recorded.assembly)} listings are in {options.file}",
        sep="\n",
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
