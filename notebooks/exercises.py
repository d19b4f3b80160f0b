"""The lessons' predictions and exercises. Each exercise is checked against the compiler or a live run."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from forklab.engines import Plan, compile
from forklab.errors import ForklabError, PinError
from forklab.graph import workload
from forklab.knobs.schedule import Reduce, Stage
from forklab.measure import Timing, measure
from forklab.report import displays
from forklab.report.data import Report
from forklab.report.markup import tag
from forklab.report.placement import ownership

_HOPPER_TILE = "WORK=w8x1+p4,REDUCE=,RASTER=,CLUSTER=,STORE=,SWAP=,PAD="


@dataclass(frozen=True, repr=False)
class Feedback:
    content: Markup
    passed: bool | None = None  # None: there was nothing to judge

    def _repr_html_(self) -> str:
        return displays.framed(self.content)

    def __repr__(self) -> str:
        return Markup(self.content.replace(Markup("<td>"), " ")).striptags()


def _feedback(passed: bool | None, text: str) -> Feedback:
    lead = {True: tag("b.fl-good", "Right. "), False: tag("b.fl-bad", "Not quite. "), None: None}[passed]
    return Feedback(tag("p", lead, text), passed)


def judge(guess: object, measured: float | str | None) -> Feedback:
    """Set a prediction, a number or a label, against what was measured."""
    if measured is None:
        return _feedback(None, "There is no measurement to set your prediction against.")
    found = f"Measured: {measured:.2f}." if isinstance(measured, float) else f"Measured: {measured!r}."
    if guess is None:
        return _feedback(None, f"You made no prediction. {found}")
    if isinstance(measured, float) and isinstance(guess, numbers.Real):
        near = min(max(max(measured, 1 / measured) ** 0.5, 1.1), 2)  # a large ratio is harder to guess
        return _feedback(measured / near <= float(guess) <= measured * near, f"You said {guess}. {found}")
    return _feedback(guess == measured, f"You said {guess!r}. {found}")


def check(name: str, answer: Any) -> Feedback:
    if answer is None:
        return _feedback(None, "Replace None with your answer, and run the cell again.")
    try:
        complaint = EXERCISES[name](answer)
    except (ForklabError, TypeError, ValueError) as error:
        complaint = str(error)
    return _feedback(not complaint, complaint)


def _plan(name: str, pins: Any) -> Plan:
    return compile(workload(name), "sm_90", pins, environment=False)


def _number(answer: float, wanted: float, hint: str) -> str:
    if math.isclose(answer, wanted, rel_tol=0.01):
        return ""
    return f"That is too {'high' if answer > wanted else 'low'}. {hint}"


def _split_norm(pins: Any) -> str:
    count = len(_plan("rmsnorm_linear.32x4096x1024", pins).partition.pieces)
    return "" if count == 2 else "The norm is still inside the matmul. Which fork is marked structural?"


def _block_tile(pins: Any) -> str:
    plan = _plan("gemm.2048x2048x2048", pins)
    program = plan.kernels[0].program
    held = ownership(program, plan.target) if program else None
    if not (program and held and held.instruction):
        return "This leaf uses no tensor cores: WORK needs a grid of warps."
    shape, warps = held.threads.shape, program.threads // plan.target.lanes
    return "" if (shape, warps) == ((64, 256), 4) else f"{warps} warps compute {shape[0]} x {shape[1]}."


def _reuse(answer: float) -> str:
    step = workload("gemm.128x128x1")
    loaded = sum(each.dtype.bytes_for(each.size) for each in step.inputs)
    return _number(answer, step.flops / loaded, "A multiply-add is two operations, and bf16 is two bytes.")


def _deepest_ring(depth: int) -> str:
    def plan(stages: int) -> Plan:
        stage = Stage(stages, "smem-tma")
        return _plan("gemm.4096x4096x4096", f"{_HOPPER_TILE},TILE=wgmma/f1x16/k4,STAGE={stage}")

    plan(depth)
    try:
        plan(depth + 1)
    except PinError:
        return ""
    return "That fits, but so does a deeper ring."


def _second_wave(columns: int) -> str:
    plan = _plan(f"gemm.4096x{columns}x4096", f"{_HOPPER_TILE},TILE=wgmma/f1x32/k4,STAGE=d4/smem-tma")
    blocks = plan.kernels[0].source.launch.blocks
    if blocks <= plan.target.units:
        return f"Its {blocks} blocks still fit on {plan.target.units} multiprocessors."
    fewer = _plan(f"gemm.4096x{columns - 1}x4096", plan.pins).kernels[0].source.launch.blocks
    return "" if fewer <= plan.target.units else f"One column fewer takes {fewer} blocks, which is over too."


def _fused_bytes(answer: float) -> str:
    plan = _plan("rmsnorm_linear.512x4096x1024", "FUSE=")
    saved = sum(each.region.graph.bytes for each in plan.kernels) - plan.graph.bytes
    return _number(answer, saved, "The normalised rows are written once and read once.")


def _one_launch(pins: Any) -> str:
    plan = _plan("gemm.64x64x16384", pins)
    if all(pin.key != "REDUCE" for pin in plan.space.pins):
        return "Pin REDUCE yourself."
    reduce = Reduce.parse(str(plan.knobs["REDUCE"]))
    if reduce.blocks == 1:
        return "No two blocks share a sum here."
    return {"a": "That adds with atomics.", "k": "That takes a second launch."}.get(reduce.combine, "")


def _robust(summary: Callable[[list[float]], float]) -> str:
    samples = [100.0 + position % 7 for position in range(50)]
    usual = summary(samples)
    if not math.isclose(summary([*samples, 1e4]), usual, rel_tol=0.02):
        return "One interrupted sample moves it by more than 2%."
    if not math.isclose(summary([*samples, 10.0]), usual, rel_tol=0.02):
        return "One impossibly lucky sample moves it by more than 2%."
    doubled = summary([2 * each for each in samples])
    return "" if math.isclose(doubled, 2 * usual) and usual else "It must double when every sample does."


def _warm_settings(timing: Timing) -> str:
    if not isinstance(timing, Timing):
        return "Give an fl.Timing."
    found = measure(compile(workload("gemm.f32.128x128x128"), "cpu", environment=False), timing)
    if timing.mode != "warm":
        return f"That run was {timing.mode}."
    if (len(found.samples), found.batch) == (1, 1000):
        return ""
    return f"That took {len(found.samples)} samples of {found.batch} calls."


def _score_bytes(answer: float) -> str:
    query, key, _ = workload("attention.b1h16kv8q2048k2048d128.causal").inputs
    scores = math.prod(query.shape[:3]) * key.shape[2]
    return _number(answer, query.dtype.bytes_for(scores), "Each query head has a matrix of queries by keys.")


def _fill_the_chip(pins: Any) -> str:
    blocks = _plan("attention.b1h32kv8q1k8192d128", pins).kernels[0].source.launch.blocks
    return "" if 120 <= blocks <= 132 else f"That launches {blocks} blocks."


def _two_leaves(report: Report) -> str:
    if not isinstance(report, Report):
        return "Give what fl.report returns."
    timed = [row for row in report.rows if row.outcome and row.median_us]
    leaves = {str(row.outcome.pins) for row in timed if row.outcome}
    if len({row.load_graph().key for row in timed}) != 1:
        return "All the rows should be verified, and of one graph."
    return "" if len(leaves) > 1 else "The report has only one leaf."


# Each gives a complaint, or '' for a right answer.
EXERCISES: dict[str, Callable[[Any], str]] = {
    "split norm": _split_norm,
    "block tile": _block_tile,
    "reuse": _reuse,
    "deepest ring": _deepest_ring,
    "second wave": _second_wave,
    "fused bytes": _fused_bytes,
    "one launch": _one_launch,
    "robust": _robust,
    "warm settings": _warm_settings,
    "score bytes": _score_bytes,
    "fill the chip": _fill_the_chip,
    "two leaves": _two_leaves,
}
