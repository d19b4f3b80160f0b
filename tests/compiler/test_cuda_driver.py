"""NVRTC for real, and the real driver bindings against a library that records what reaches it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import forklab as fl
from forklab import backends, dtypes
from forklab.backends.code import Launch, Source
from forklab.measure import probes

SM_90 = fl.target("sm_90")


def source_of(body, name="k"):
    return Source(name, "cuda", f'extern "C" __global__ void {name}(float* x) {{ {body} }}', (), Launch(1))


def test_a_binary_has_its_counts_and_its_sass():
    binary = backends.build(source_of("x[threadIdx.x] *= x[1];"), SM_90)
    assert binary.registers > 0 and binary.spilled_bytes == 0
    assert "FMUL" in backends.disassemble(binary, SM_90)


def test_a_rejected_kernel_raises_with_the_log():
    with pytest.raises(fl.CompileError, match='"nothing" is undefined'):
        backends.build(source_of("x[0] = nothing;"), SM_90)


def test_the_cache_is_used_keyed_by_text_and_chip_and_survives_damage(fresh_home, monkeypatch):
    source = source_of("x[0] = 1;")
    first = backends.build(source, SM_90)
    (path,) = (fresh_home / "binaries").iterdir()
    with monkeypatch.context() as patch:
        patch.setattr("forklab.backends.cuda.build", None)
        assert backends.build(source, SM_90) == first
    path.write_bytes(path.read_bytes()[:-10])
    assert backends.build(source, SM_90).image == first.image
    assert backends.build(source, fl.target("sm_80")).image != first.image
    assert backends.build(source_of("x[0] = 2;"), SM_90).image != first.image


def test_the_probes_build():
    assert backends.build(probes.compare_source(dtypes.bf16, SM_90), SM_90).image
    assert "LDG.E.128" in backends.disassemble(backends.build(probes.evict_source(SM_90), SM_90), SM_90)


SCRIPT = """
import gc, json, threading
import numpy as np
import forklab as fl
from forklab import backends, dtypes
from forklab.backends.code import Launch, Source, TensorMap
from forklab.backends.executor import Executor, Step
from forklab.measure.rig import Entry, Rig
from forklab.tile import Buffer

device = backends.devices()[0]
x, y = Buffer("x", "input", 0, dtypes.bf16, 8 * 64), Buffer("y", "output", 0, dtypes.bf16, 8 * 64)
tensor_map = TensorMap("x_map", x, dtypes.bf16, 16, (64, 8), (128,), (32, 4), 64)
text = 'extern "C" __global__ void mapped() {}'
source = Source("mapped", "cuda", text, (tensor_map, y), Launch(6, 128, 100000, 2, True))
binary = backends.build(source, device.target)
kernel = device.load(source, binary)

def launch():
    with device:
        kernel.launch((1024, 2048), 0)
        kernel.launch((4096, 8192), 55)
thread = threading.Thread(target=launch)
thread.start()
thread.join()

tensor = fl.tensor("x", (8, 64), "bf16")
graph = fl.Graph(tensor * 1)
executor = Executor(graph, device.target, [Step(source, binary, "k", (0,), (1,))], [1])
(array,) = fl.random_inputs(graph)
assert (executor(np.asfortranarray(array)) == array).all()
gc.collect()
(row,) = Rig(graph, device).measure([Entry("a", executor)], fl.Timing(iters=2, cold_iters=1, rotating=4096))
print(json.dumps([repr(device), device.uuid, device.driver, device.bytes_per_second, row.samples]))
"""


def printed_under_the_recorder(script, tmp_path, f64_ratio=2):
    recorder = Path(__file__).with_name("recording_driver.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-w", recorder, "-o", tmp_path / "libcuda.so.1"], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "F64_RATIO": str(f64_ratio)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.needs("gcc")
@pytest.mark.parametrize("ratio", [2, 64])
def test_a_card_with_slow_f64_does_not_multiply_f32_in_it(ratio, tmp_path):
    script = "import forklab as fl; print(fl.compile(fl.workload('gemm.f32.1920x2048x2048')).ir('source'))"
    assert any("mma_f64" in line for line in printed_under_the_recorder(script, tmp_path, ratio)) == (
        ratio == 2
    )


@pytest.mark.needs("gcc")
def test_launches_reach_the_driver_as_meant(tmp_path):
    first, second, called, *measured, facts = map(json.loads, printed_under_the_recorder(SCRIPT, tmp_path))
    cluster, dependent = [4, 2, 1, 1], [6, 1, 0, 0]
    assert first["launch"] == [6, 1, 1, 128, 1, 1, 100000, 100000]
    assert (first["stream"], first["pointer"], first["attributes"]) == (0, 2048, [cluster, dependent])
    assert first["map"] == [1024 + 16, 1, 2, 64, 8, 128, 32, 4, 2, 1]
    assert (second["stream"], second["pointer"]) == (55, 8192)
    assert second["map"] == [4096 + 16, *first["map"][1:]]  # pointed elsewhere, and not encoded again
    assert called["attributes"] == [cluster]  # a call's first kernel never starts early
    assert len({each["pointer"] for each in measured[-3:]}) == 3  # timed calls rotate
    uuid = "GPU-00000000-0000-0000-0000-0000000000ab"
    assert facts == ["cuda:0 (Recording H100, sm_90)", uuid, "CUDA 13.0", 3.35232e12, [1000.0]]
