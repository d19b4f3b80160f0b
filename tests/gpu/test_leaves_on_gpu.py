"""Leaves of every family on the GPU, on ragged shapes, against float64.

They run in this process, so `compute-sanitizer python -m pytest` on this file checks them too.
"""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import forklab as fl
from forklab import backends
from forklab.measure import Meter

# Between them these are offered every transport, split, order and store that there is.
WORKLOADS = (
    "gemm_bias_gelu.333x280x1096",
    "gemm.f16.1700x2440x72",  # many tiles, and a sum shorter than the deeper pipelines
    "gemm.131x67x523",
    "gemm.f32.133x70x276",
    "gemm.f64.67x40x200",
    "rmsnorm_linear.3x203x1096",
    "rmsnorm_linear.f16.37x136x264",
    "gemm.u4.5x80x1152",
    "attention.b1h4kv2q150k333d80.causal",
    "attention.b5h10kv5q333k333d64.causal",  # enough heads to be taken in bands
    "attention.f16.b35h2kv2q200k77d64",
    "attention.b1h6kv2q1k4203d128",
    "conv_bias_relu.n2c72hw11k40r3d2g1",
    "conv_bias_relu.n5c72hw13k40r3d1g1",
    "conv_bias_relu.n2c24hw15k24r5d1g24",
    "softmax.5x40011",
    "softmax.f16.7x9000",
    "mvn.n2c3hw19",
)
# Tile shapes are many, and the other products are offered much the same ones as these.
WITH_EVERY_TILE = ("gemm_bias_gelu", "gemm.f32", "rmsnorm_linear.3x", "attention", "softmax", "mvn")


def covering_plans(graph, seed):
    """Random leaves of the graph's last kernel, enough that each offered value of each knob is in one."""
    draw, covered = random.Random(seed), set()
    for fork in fl.forks(graph).partitions():
        schedules = fork.schedules[-1]
        skipped = ("FUSE",) if graph.name.startswith(WITH_EVERY_TILE) else ("FUSE", "TILE")
        for key in [each for each in schedules.random_leaf(draw) if each not in skipped]:
            for value in schedules.offered(key):
                if (key, value) not in covered:
                    leaf = schedules.random_leaf(draw, {key: value})
                    covered |= leaf.items()
                    yield fl.compile(graph, pins=fork.pins | schedules.qualified(leaf))


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_offered_value_is_right(name, seed):
    plans = list(covering_plans(fl.workload(name), seed))
    assert len(plans) > 3
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda plan: plan.build(), plans))
    results = fl.compare(plans, (), None, device=Meter(isolated=False), seed=seed)
    print(f"{name}: {len(plans)} leaves")
    assert [(each.name, each.reason) for each in results if not each.ok] == []


@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("gemm_bias_gelu.3000x2600x328", "STORE=tma,CLUSTER=c2x1"),
        ("gemm.2100x5001x200", "STORE=smem"),
        ("rmsnorm_linear.f16.2500x2100x264", "FUSE=norm"),
        ("conv_bias_relu.n21c72hw41k136r3d1g1", "conv.HALO=on"),
    ],
)
def test_teams_over_several_rounds(name, pins):
    if not backends.default_target().has_copy_engine:
        pytest.skip("this card has no producer warps")
    result = fl.verify(fl.compile(fl.workload(name), pins=f"PINGPONG=on,{pins}"))
    assert result.ok, result.reason


@pytest.mark.parametrize("pins", ["REDUCE=g4a", "REDUCE=coop/g4k", "REDUCE=g4c", "RASTER=streamk"])
def test_a_split_sum_gives_the_same_result_100_times(pins, seed):
    graph = fl.workload("gemm.f32.37x72x4100")
    if pins.endswith("c") and fl.compile(graph).target.largest_cluster == 1:
        pytest.skip("this card has no clusters")
    plan, arrays = fl.compile(graph, pins=pins), fl.random_inputs(graph, seed)
    (exact,) = fl.reference(graph, arrays)
    for _ in range(100):
        np.testing.assert_allclose(plan(*arrays), exact, atol=2e-5)


@pytest.mark.parametrize(("rows", "depth"), [(65537, 32768), (1, 10_000_019), (10_000_019, 8)])
def test_the_far_end_of_a_large_product_is_right(rows, depth):
    x = torch.zeros(rows, depth, dtype=torch.bfloat16, device="cuda")
    x[-1, -3:] = torch.tensor([1, 2, 4])
    weight = torch.ones(8, depth, dtype=torch.bfloat16, device="cuda")
    result = fl.compile(fl.workload(f"gemm.{rows}x8x{depth}"))(x, weight)
    assert (result[-1].tolist(), result.float().sum().item()) == ([7] * 8, 56)
