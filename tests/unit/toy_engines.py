"""Two small engines with known trees, so that tests of the mechanism do not move with the real kernels."""

import importlib.metadata

import pytest

import forklab as fl
from forklab.backends.code import Launch, Source
from forklab.engines import registry
from forklab.knobs import builtin
from forklab.knobs.pins import format_pins
from forklab.knobs.schedule import Reduce, Stage, Tile, Work
from forklab.tile import Buffer

CONTRACTIONS = ("linear", "matmul", "conv2d", "attention")


class Toy(fl.Engine):
    """Its source is only its knobs. `built` lists the regions that it was asked for."""

    offered = None

    def __init__(self):
        self.built = []

    def offers(self, region, target, key, chosen):
        return self.offered[key.partition("@")[0]]

    def build(self, region, target, chosen):
        self.built.append(region)
        text = format_pins(chosen)
        split = Reduce.parse(chosen["REDUCE"])
        size = (split.blocks if split.combine == "k" else 1) * region.graph.outputs[0].size
        scratch = (Buffer("sums", "scratch", 0, fl.dtypes.f32, size),) if split.combine in ("a", "k") else ()
        names = [f"{region.name}__partial"] * (split.combine == "k") + [region.name]
        return [Source(name, "cuda", text, scratch, Launch(1)) for name in names]


class Tiles(Toy):
    name = "tiles"
    knobs = (builtin.WORK, builtin.TILE, builtin.REDUCE, builtin.STAGE, builtin.TF32)

    def __init__(self):
        super().__init__()
        self.offered = {
            "WORK": ["w2x2", "w4x2"],
            "TILE": ["f2x4", "f2x8", "f8x8"],
            "REDUCE": ["", "g2k", "g2a"],
            "STAGE": ["d1/smem", "d2/smem-async"],
        }

    def caps(self, region, target):
        return 1.0 if region.anchors and region.anchors[-1].op in CONTRACTIONS else "it is no contraction"

    def forks(self, region, target):
        tiles = ["TILE@dd", "TILE@pj"] if region.anchors[-1].op == "attention" else ["TILE"]
        return ["WORK", *tiles, "REDUCE", "STAGE"]

    def prefers(self, region, target):
        return region.graph.outputs[0].shape[0] <= 64

    def check(self, region, target, chosen):
        work, tile = Work.parse(chosen.get("WORK", "")), Tile.parse(chosen.get("TILE", ""))
        stage = Stage.parse(chosen.get("STAGE", ""))
        if work.unit == "t":
            raise fl.ScheduleError("tiles needs warps")
        if work.threads(32) > 1024:
            raise fl.ScheduleError("a block has at most 1024 threads")
        if stage.transport not in ("", *target.transports):
            raise fl.ScheduleError(f"{target} has no {stage.transport}")
        if work.rows * tile.rows * stage.depth > 31:
            raise fl.ScheduleError("the stages do not fit in shared memory")

    def estimate(self, region, target, chosen):
        tile = Tile.parse(chosen.get("TILE") or chosen["TILE@dd"])
        parallel = Stage.parse(chosen["STAGE"]).depth * Reduce.parse(chosen["REDUCE"]).blocks
        return 100 / tile.columns / parallel + Work.parse(chosen["WORK"]).rows


class Rows(Toy):
    name = "rows"
    knobs = (builtin.WORK, builtin.REDUCE)

    def __init__(self):
        super().__init__()
        self.offered = {"WORK": ["t128", "t256"], "REDUCE": ["coop", "coop/r4"]}

    def caps(self, region, target):
        return "it is a contraction" if any(each.op in CONTRACTIONS for each in region.anchors) else 1.0

    def check(self, region, target, chosen):
        if Work.parse(chosen.get("WORK", "")).unit == "w":
            raise fl.ScheduleError("rows needs threads")
        if Reduce.parse(chosen.get("REDUCE", "")).blocks > 1:
            raise fl.ScheduleError("rows keeps a sum in one block")


@pytest.fixture
def plugins(monkeypatch):
    """Whatever a test registers is gone after it."""
    monkeypatch.setattr(registry, "_registered", {})
    registry._discovered.cache_clear()
    yield
    registry._discovered.cache_clear()


@pytest.fixture
def toys(plugins, monkeypatch):
    """Only the two toy engines and the three basic policies."""
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [])
    return fl.register(Tiles()), fl.register(Rows())


def linear(rows=32):
    return fl.Graph(fl.linear(fl.tensor("x", (rows, 64), "f16"), fl.tensor("w", (48, 64), "f16")))


def norm_linear(rows=32):
    x, gain = fl.tensor("x", (rows, 64), "f16"), fl.tensor("g", (64,), "f16")
    return fl.Graph(fl.linear(fl.rms_norm(x, gain), fl.tensor("w", (48, 64), "f16")))


def attention():
    return fl.Graph(fl.scaled_dot_product_attention(*(fl.tensor(n, (1, 2, 16, 32), "f16") for n in "qkv")))


def model(layers, rows=8):
    x = fl.tensor("x", (rows, 64), "f16")
    for layer in range(layers):
        hidden = fl.rms_norm(x, fl.tensor(f"g{layer}", (64,), "f16"))
        gate, up = (fl.linear(hidden, fl.tensor(f"{name}{layer}", (96, 64), "f16")) for name in "ab")
        x = x + fl.linear(fl.silu(gate) * up, fl.tensor(f"down{layer}", (64, 96), "f16"))
    return fl.Graph(x)
