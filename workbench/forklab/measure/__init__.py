"""Verify, then time: plans and their peers, through one timer and on the same data. See docs/measuring.md."""

from forklab.measure.api import compare, measure, measure_kernels, sweep, verify
from forklab.measure.contestants import PEERS, peers_for
from forklab.measure.meter import Meter, StoppedError
from forklab.measure.result import Measurement
from forklab.measure.timing import QUICK, Timing

__all__ = [
    "PEERS",
    "QUICK",
    "Measurement",
    "Meter",
    "StoppedError",
    "Timing",
    "compare",
    "measure",
    "measure_kernels",
    "peers_for",
    "sweep",
    "verify",
]
