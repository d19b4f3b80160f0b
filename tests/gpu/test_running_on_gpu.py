"""Calling and measuring plans on a real device."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import forklab as fl
from forklab import backends
from forklab.backends.code import Launch
from forklab.backends.executor import Executor
from forklab.graph import to_json
from forklab.measure import QUICK, Meter, oracle, peers_for
from forklab.measure.meter import Job
from forklab.measure.rig import Entry, Rig

torch = pytest.importorskip("torch")


def on_device(graph):
    return [torch.randn(each.shape, device="cuda").bfloat16() / 8 for each in graph.inputs]


def assert_right(graph, arguments, result):
    (expected,) = fl.reference(graph, arguments)
    got = result.double().cpu().numpy() if torch.is_tensor(result) else result.astype(float)
    np.testing.assert_allclose(got, expected, atol=0.03 * expected.std(), rtol=0.02)


@pytest.fixture(scope="module")
def plan():
    return fl.compile(fl.workload("rmsnorm_linear.128x256x512"), pins={"FUSE": "", "global.deterministic": 1})


def test_numpy_and_torch_arrays_come_back_as_their_own_kind(plan):
    arrays = fl.random_inputs(plan.graph)
    assert_right(plan.graph, arrays, plan(*arrays))
    for _ in range(3):  # new addresses each time
        tensors = on_device(plan.graph)
        tensors[0] = tensors[0].T.contiguous().T
        result = plan(*tensors)
        assert result.is_cuda
        assert_right(plan.graph, tensors, result)
    with pytest.raises(fl.DeviceError, match="is on cpu"):
        plan(tensors[0], tensors[1].cpu(), tensors[2])


def test_threads_streams_and_graph_capture_share_a_plan(plan):
    cases = [(on_device(plan.graph), stream, []) for stream in (None, None, torch.cuda.Stream())]
    torch.cuda.synchronize()

    def call(tensors, stream, results):
        with torch.cuda.stream(stream):
            results += [plan(*tensors) for _ in range(200)]

    threads = [threading.Thread(target=call, args=case) for case in cases]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    torch.cuda.synchronize()
    for tensors, _, results in cases:
        assert len(results) == 200 and all(torch.equal(each, results[0]) for each in results)
        assert_right(plan.graph, tensors, results[0])
    recording = torch.cuda.CUDAGraph()
    with torch.cuda.graph(recording):
        result = plan(*tensors)
    tensors[0].normal_()
    recording.replay()
    assert_right(plan.graph, tensors, result)


def test_plans_and_peers_are_timed_cold(plan, monkeypatch):
    monkeypatch.setattr(oracle, "_LARGE", 0)  # the reference is computed on the device
    peers = peers_for(plan.graph, plan.target, compiled=False)
    rows = fl.compare([plan, plan], peers, QUICK, device=Meter(isolated=False))
    print(*rows, rows[0].clocks, rows[0].error, sep="\n")
    assert all(each.samples for each in rows), rows
    assert rows[0].rotated_bytes >= 4 * plan.target.l2_bytes


def with_body(plan, body):
    """A step that does only this to the plan's output."""
    step = plan.executor.steps[-1]
    output = next(buffer for _, buffer in step.buffers if buffer.role == "output")
    text = f'extern "C" __global__ void broken(volatile short* out) {{ {body} }}'
    source = replace(step.source, name="broken", text=text, arguments=(output,), launch=Launch(1))
    return replace(step, source=source, binary=backends.build(source, plan.target))


def entry(plan, *steps):
    return Entry("k", Executor(plan.graph, plan.target, steps, plan.executor.results))


@pytest.mark.skipif(backends.default_target().backend == "hip", reason="the broken kernels are CUDA")
def test_wrong_faulting_and_hanging_kernels_cost_one_row_each(plan):
    steps = plan.executor.steps
    spoiled = entry(plan, *steps, with_body(plan, "out[777] = 0x4300;"))
    (row,) = Rig(plan.graph, backends.find_device(plan.target)).measure([spoiled], QUICK)
    assert row.status == "wrong" and "1 of 32768" in row.reason and "[3, 9]" in row.reason
    bodies = ("", "out[1ll << 44] = 1;", "while (out[0] != 12345) {}")
    entries = [*(entry(plan, with_body(plan, body)) for body in bodies), entry(plan, *steps)]
    with Meter() as meter:
        rows = meter.run(Job(to_json(plan.graph), plan.target, entries, None, timeout=4))
    assert [each.status for each in rows] == ["wrong", "faulted", "timeout", "verified"], rows
