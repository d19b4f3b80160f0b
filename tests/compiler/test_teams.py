"""PINGPONG for products: two teams of warps take a block's tiles by turns."""

from dataclasses import replace

import pytest
from emulator import EmulationError, error_of

import forklab as fl
from forklab import backends, dtypes
from forklab.tile import Array, Buffer, Kernel, load

pytestmark = pytest.mark.needs("clang++-22", "addr2line")

SMALL_CHIP = replace(fl.target("sm_90"), units=2)  # so that a small product gives each block many tiles
TEAMS = "PINGPONG=on,WORK=w8x1+p4,TILE=wgmma/f1x4/k4"


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("gemm_bias_gelu.200x136x264", "STORE=tma,CLUSTER=c2x1"),
        ("gemm.170x90x40", "STORE=smem,CLUSTER=''"),  # one turn a tile, and a last round that is not full
        ("gemm.60x24x200", "STAGE=d2/smem-async"),  # the second team has no tile
        ("rmsnorm_linear.f16.200x72x200", "FUSE=norm,SWAP=ab"),  # the dots read scratch
        ("conv_bias_relu.n3c72hw9k40r3d1g1", "conv.HALO=on"),
    ],
)
def test_teams_give_the_right_result(name, pins, reverse):
    plan = fl.compile(fl.workload(name), SMALL_CHIP, f"{TEAMS},{pins}")
    assert "2 teams of 128 threads" in plan.ir("tile")
    assert error_of(plan, reverse=reverse, eager=reverse) < 1


def test_teams_that_do_not_meet_fail():
    plan = fl.compile(fl.workload("gemm.200x136x264"), SMALL_CHIP, f"{TEAMS},STAGE=d3/smem-tma,CLUSTER=''")
    try:
        error = error_of(plan, rewrite=lambda text: text.replace("consumer_barrier(256);", ""), reverse=True)
    except EmulationError as report:
        assert "host compiler" not in str(report)  # noqa: PT017
    else:
        assert error > 1


@pytest.mark.parametrize(
    ("pin", "rule"),
    [("WORK=w4x1+p1", "two teams"), ("REDUCE=g2c", "whole sums"), ("RASTER=gm4", "persistent")],
)
def test_what_teams_cannot_do_is_refused(pin, rule):
    with pytest.raises(fl.PinError, match=rule):
        fl.compile(fl.workload("gemm.4096x4096x512"), "sm_90", f"PINGPONG=on,{pin}")


def test_work_outside_a_team_is_refused():
    x = Array(Buffer("x", "output", 0, dtypes.f32, 128), (128,), (1,))
    kernel = Kernel("stray", 128, producers=4, teams=2)
    place = load(x, kernel.axis("n", 128))
    kernel.store(place, place * 2.0)
    with pytest.raises(fl.ScheduleError, match="belongs to one of them"):
        backends.lower(kernel.finish(), fl.target("sm_90"))
