"""Calling plans: the kinds of array, their layouts, and the workspace."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import forklab as fl
from forklab.backends.arrays import Layout, to_torch_tensor
from forklab.backends.workspace import Workspace
from forklab.measure import Meter, measure_kernels
from forklab.tile import Buffer


@pytest.fixture(scope="module")
def plan():
    """Two kernels; a bound input; and outputs that are transposed, a view of another, and an input."""
    x, gain = fl.tensor("x", (6, 8), "bf16"), fl.tensor("gain", (8,), "bf16")
    y = fl.softmax(fl.rms_norm(x, gain), -1)
    bound = {gain: fl.random_inputs(fl.Graph(gain))[0]}
    return fl.compile(fl.Graph(y.T, y, y.reshape(48), x.reshape(3, 16), bound=bound), "cpu")


def assert_right(plan, x, results):
    for result, expected in zip(results, fl.reference(plan.graph, [x]), strict=True):
        got = result.detach().double().numpy() if torch.is_tensor(result) else result.astype(float)
        np.testing.assert_allclose(got, expected, rtol=0.05, atol=0.01)


def test_numpy_arrays_of_any_layout_give_numpy_arrays(plan):
    x = fl.random_inputs(plan.graph)[0]
    shifted = np.concatenate([x.ravel()[:1], x.ravel()])[1:].reshape(6, 8)
    for given in (x, np.asfortranarray(x), x[::-1], shifted, np.broadcast_to(x[0], (6, 8))):
        results = plan(given)
        assert all(isinstance(each, np.ndarray) and each.dtype == x.dtype for each in results)
        assert_right(plan, given, results)
    assert np.shares_memory(plan(x)[3], x)  # so it was not copied


def test_torch_tensors_of_any_layout_give_tensors_with_pytorchs_strides(plan):
    x = torch.randn(6, 8).bfloat16()
    shifted = torch.randn(49).bfloat16()[1:].view(6, 8)
    for given in (x, x.T.contiguous().T, shifted, x[:1].expand(6, 8), torch.nn.Parameter(x)):
        results = plan(given)
        assert [each.stride() for each in results] == [(1, 8), (8, 1), (1,), (16, 1)]
        assert_right(plan, given, results)
    assert plan(x)[3].data_ptr() == x.data_ptr()


def test_a_view_that_keeps_its_sign_out_of_memory_is_read_as_pytorch_reads_it(plan):
    x, (gain,) = fl.random_inputs(plan.graph)[0], plan.graph.bound.values()
    plan(to_torch_tensor(x), to_torch_tensor(gain))  # so that the next call takes the short way
    negated = torch._neg_view(to_torch_tensor(x))
    assert_right(plan, -x, plan(negated, to_torch_tensor(gain)))
    assert_right(plan, x, plan(x, torch._neg_view(to_torch_tensor(-gain))))


@pytest.mark.parametrize("convert", [np.asarray, to_torch_tensor])
def test_wrong_arguments_are_named(plan, convert):
    x, gain = fl.random_inputs(plan.graph)
    with pytest.raises(fl.ShapeError, match=r"x must have shape \(6, 8\), not \(5, 8\)"):
        plan(convert(x[:5]))
    with pytest.raises(fl.DTypeError, match="gain must be bfloat16"):
        plan(convert(x), convert(gain.astype(np.float16)))
    with pytest.raises(fl.GraphError, match="not list"):
        plan(convert(x), [1.0] * 8)
    with pytest.raises(fl.GraphError, match="takes 1 array"):
        plan()


def test_tensors_on_another_device_and_unequal_broadcast_rows_are_refused(plan):
    with pytest.raises(fl.DeviceError, match="cannot take tensors on meta"):
        plan(torch.empty(6, 8, dtype=torch.bfloat16, device="meta"))
    broadcast = fl.compile(fl.Graph(fl.tensor("x", (2, 4), "f32", strides=(0, 1)) + 1), "cpu")
    for module in (np, torch):
        assert (broadcast(module.ones((2, 4), dtype=module.float32)) == 2).all()
        with pytest.raises(fl.ShapeError, match="share memory"):
            broadcast(module.eye(2, 4, dtype=module.float32))


def test_a_sparse_tensor_is_refused_on_the_quick_path_too():
    plan = fl.compile(fl.Graph(fl.tensor("x", (4, 4), "f32") + 1), "cpu")
    plan(torch.eye(4))
    with pytest.raises(fl.GraphError, match="x must be a dense tensor"):
        plan(torch.eye(4).to_sparse())


def test_an_output_that_the_host_cannot_hold_is_an_error():
    with pytest.raises(fl.DeviceError, match="no room"):
        Layout.of(fl.tensor("x", (2**24, 2**24), "f32")).empty()


def test_threads_share_a_plan(plan):
    cases = [fl.random_inputs(plan.graph, seed)[0] for seed in range(4)] * 200
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: plan(x)[1].tobytes(), cases))
    assert results == [plan(x)[1].tobytes() for x in cases[:4]] * 200


def test_such_a_plan_is_measured_whole_by_kernel_and_beside_its_peers(plan):
    meter, timing = Meter(isolated=False), fl.Timing(iters=2, rotating=4096)
    rows = [*fl.compare(plan, None, timing, device=meter), *measure_kernels(plan, timing, device=meter)]
    names = ["forklab", "numpy", "eager", *(each.name for each in plan.kernels)]
    assert [(each.name, each.status) for each in rows] == [(name, "-") for name in names]


def test_workspace_buffers_share_bytes_only_when_never_live_together(seed):
    draw = random.Random(seed)
    roles = ["scratch"] * 60 + ["zeroed"] * 3
    buffers = [Buffer("b", role, 0, fl.dtypes.u8, draw.randint(1, 5000)) for role in roles]
    lives = [(first := draw.randrange(40), first + draw.randrange(4)) for _ in buffers]
    space = Workspace(
        sorted((step, key, buffers[key]) for key, life in enumerate(lives) for step in set(life))
    )
    spans = [(space.offsets[key], space.offsets[key] + each.bytes) for key, each in enumerate(buffers)]
    for a, b in itertools.combinations(range(len(buffers)), 2):
        if roles[b] == "zeroed" or (lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]):
            assert spans[a][1] <= spans[b][0] or spans[b][1] <= spans[a][0]
    assert max(end for _, end in spans[60:]) <= space.zeroed_bytes
    assert max(end for _, end in spans) <= space.bytes < sum(each.bytes for each in buffers) / 2
