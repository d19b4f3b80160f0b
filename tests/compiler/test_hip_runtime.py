"""The HIP runtime path, through the real hip-python, on a double of the library that emulates kernels."""

import os
import subprocess
import sys
from pathlib import Path

import hip_double
import pytest

pytestmark = pytest.mark.needs("clang-22", "clang++-22", "ld.lld-22")


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python on a machine that seems to have AMD cards. hip-python loads its library once a process."""
    root = tmp_path_factory.mktemp("rocm")
    hip_double.build_library(root)
    environment = os.environ | {"ROCM_PATH": str(root), "PYTHONPATH": str(Path(hip_double.__file__).parent)}
    environment["CUDA_VISIBLE_DEVICES"] = ""

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


SCRIPT = """
import gc, sys, threading
from dataclasses import replace
from types import SimpleNamespace
import numpy as np, pytest
import forklab as fl
from forklab import backends
from forklab.backends.device import Reading
from forklab.operators import Context
from hip_double import RUNTIME

device = backends.devices()[0]
assert repr(device) == "hip:1 (AMD Double, gfx90a)", "the card with no target is left out"
assert (device.uuid, device.memory_bytes) == ("GPU-0123456789abcdef@0000:01:00.0", 2**30)
assert Context("MLSS_GFXAUTOFIND", "MHA").target.name == "gfx90a"

clocks = {"GFX": {"clk": 1700}, "MEM": {"clk": 1600}}
sys.modules["amdsmi"] = SimpleNamespace(
    amdsmi_init=lambda: None,
    amdsmi_get_processor_handle_from_bdf={"0000:01:00.0": clocks}.__getitem__,
    amdsmi_get_clock_info=dict.__getitem__,
    amdsmi_get_gpu_process_list=lambda card: [{"pid": 7}],
    AmdSmiClkType={"GFX": "GFX", "MEM": "MEM"},
    AmdSmiException=OSError,
)
assert (device.reading(), device.processes()) == (Reading(1700, 1600), [7])
clocks["MEM"]["clk"] = "N/A"
assert device.reading() is None

graph = fl.workload("gemm.f16.33x40x300")
plan = fl.compile(graph, pins="REDUCE=g2a")
x, w = fl.random_inputs(graph)
results = []
thread = threading.Thread(target=lambda: results.append(plan(x, w)))  # a new thread starts on card 0
thread.start()
thread.join()
for result in (results[0], plan(x, w)):
    np.testing.assert_allclose(result, x.astype(float) @ w.astype(float).T, atol=5e-3)
assert RUNTIME.device == 0, "the caller's own device is given back"

memory = device.allocate(1000)
address = memory.address
del memory
gc.collect()
with pytest.raises(fl.DeviceError, match="hipMalloc failed: hipErrorOutOfMemory"):
    device.allocate(2**31)
assert address not in RUNTIME.memory

kernel = plan.kernels[0]
with pytest.raises(fl.DeviceError, match="2\\\\^32 threads"):
    device.load(replace(kernel.source, launch=replace(kernel.source.launch, blocks=2**26)), kernel.binary)
small = device.allocate(16)
loaded = device.load(kernel.source, kernel.binary)
with device:
    loaded.launch((small.address,) * len(kernel.source.arguments), device.stream)
with pytest.raises(fl.DeviceError, match="hipErrorIllegalAddress"):
    device.synchronize()
"""


def test_a_plan_runs_on_the_card_and_failures_are_named(python):
    python("-c", SCRIPT)


def test_a_plan_is_verified_and_timed_in_a_worker(python):
    script = """
import forklab as fl
result = fl.measure(fl.compile(fl.workload("softmax.3x100")), fl.Timing(iters=2, cold_iters=1, rotating=4096))
print(result.ok, result.device, result.median_us, result.reason)
"""
    assert python("-c", script).strip() == "True AMD Double 1000.0"


def test_the_devices_command_lists_the_card(python):
    assert "AMD Double" in python("-m", "forklab", "devices")
