"""The knobs that forklab itself declares. Any engine may list these among its own."""

from __future__ import annotations

from typing import Any

from forklab.errors import KnobError
from forklab.knobs.knob import Knob
from forklab.knobs.schedule import Cluster, Raster, Reduce, Stage, Tile, Work

FUSIONS = ("map", "norm", "gate")


def _fusions(text: str) -> str:
    words = text.split("/") if text else []
    if not set(words) <= set(FUSIONS):
        raise KnobError(f"{text!r} is not a FUSE value: write any of {', '.join(FUSIONS)}, joined by '/'")
    return "/".join(word for word in FUSIONS if word in words)


def _split_sum(text: str) -> str:
    return {"a": "atomics", "k": "second kernel"}.get(Reduce.parse(text).combine, "")


def _schedule(name: str, record: Any, description: str, **more: Any) -> Knob:
    return Knob(name, "", description, grammar=record.parse, syntax=record.SYNTAX, **more)


def _switch(name: str, description: str, **more: Any) -> Knob:
    return Knob(name, "", description, values=("", "on"), **more)


FUSE = Knob(
    "FUSE",
    "",
    "what a kernel takes in from the kernels before it",
    grammar=_fusions,
    syntax="any of map (pointwise prologue), norm and gate (two linears at once), joined by '/'",
    structure=str,
)
ENGINE = Knob("ENGINE", "", "which engine builds a kernel", syntax="an engine's name", structure=str)

WORK = _schedule("WORK", Work, "how many workers a block runs, and in what grid")
TILE = _schedule("TILE", Tile, "what one worker computes, and with which instruction", steps=("dd", "pj"))
REDUCE = _schedule("REDUCE", Reduce, "how the summed axis is divided; '' is serial", structure=_split_sum)
STAGE = _schedule("STAGE", Stage, "how inputs reach fast memory; '' is direct loads")
RASTER = _schedule("RASTER", Raster, "the order in which tiles are visited; '' is plain order")
CLUSTER = _schedule("CLUSTER", Cluster, "blocks that share their loads by multicast")
STORE = Knob("STORE", "", "how results leave; '' is straight from registers", values=("", "smem", "tma"))
SWAP = Knob("SWAP", "", "swap the operands, so that few rows fill an instruction", values=("", "ab"))
PDL = _switch("PDL", "start before the previous kernel ends (programmatic dependent launch)")
PINGPONG = _switch("PINGPONG", "groups of warps take turns at the tensor cores")
PREFETCH = Knob(
    "PREFETCH",
    "",
    "which inputs to ask into the L2 cache as the kernel starts",
    values=("", "epilogue", "all"),
)
PAD = _switch("PAD", "realign operands with extra kernels first", structure=str)

TF32 = _switch("TF32", "round f32 operands to TF32 for the tensor cores", gate=True)
F16_ACCUMULATE = _switch("F16_ACCUMULATE", "sum f16 products in f16", gate=True)
APPROXIMATE = _switch("APPROXIMATE", "use coarse hardware approximations, such as tanh", gate=True)
WINOGRAD16 = _switch("WINOGRAD16", "allow Winograd convolution on 16-bit data", gate=True)

DETERMINISTIC = Knob("global.deterministic", 0, "1: no atomics, so reruns are bit-equal", values=(0, 1))
BENCHMARKING = Knob("global.benchmarking", 0, "1: tune each kernel on first use", values=(0, 1))
WORKSPACE_SIZE_LIMIT = Knob(
    "global.workspace_size_limit", 2**63 - 1, "most bytes of scratch and intermediates in a plan", minimum=0
)

SCHEDULE_KNOBS = (WORK, TILE, REDUCE, STAGE, RASTER, CLUSTER, STORE, SWAP, PINGPONG, PREFETCH, PDL, PAD)
GATES = (TF32, F16_ACCUMULATE, APPROXIMATE, WINOGRAD16)
KERNEL_KNOBS = (FUSE, ENGINE, *SCHEDULE_KNOBS, *GATES)  # every leaf answers all of these
GLOBAL_KNOBS = (DETERMINISTIC, BENCHMARKING, WORKSPACE_SIZE_LIMIT)
BUILTIN = {knob.name: knob for knob in (*KERNEL_KNOBS, *GLOBAL_KNOBS)}
