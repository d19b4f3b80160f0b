"""How far each element may be from the float64 reference: c * eps * (|reference| + its row's RMS)."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from forklab import dtypes
from forklab.graph import ANCHORS, VIEWS, Tensor
from forklab.graph.data import numpy_dtype
from forklab.graph.float64 import value_range
from forklab.graph.graph import topological_order

# The c of each family. Rounding errors are independent, so a graph's c is the root of the sum of the squares
# of its anchors', with one pointwise share for all its pointwise nodes.
C = {
    "matmul": 2,
    "linear": 2,
    "conv2d": 2,
    "norm": 3,
    "softmax": 4,
    "reduce": 3,
    "attention": 4,
    "pointwise": 4,
}
PEER = "peer"  # in place of a gate: eager PyTorch rounds after every operation, and may sum in 16 bits
_EPS_UNDER_GATE = {"TF32": 2.0**-10, "APPROXIMATE": 2.0**-10}
_C_FACTOR_UNDER_GATE = {"WINOGRAD16": 4, PEER: 4}
_FP8_SUM_EPS = 2.0**-13  # fp8 matrix instructions keep fewer bits than f32 between promotions
SHORTEST_ROW = 32


def relative_tolerance(output: Tensor, gates: Collection[str] = ()) -> float:
    """c * eps for one output. It is 0 where only integers lead to it."""
    computed = [
        each for each in topological_order([output]) if each.op not in {*VIEWS, "input", "constant", "concat"}
    ]
    rounded = [each for each in computed if each.dtype.is_float]
    if not rounded:
        return 0.0
    anchors = [each for each in rounded if each.op in ANCHORS]
    shares = [C[each.op] for each in anchors] + [C["pointwise"]] * (len(anchors) < len(rounded))
    c = math.hypot(*shares) * math.prod(_C_FACTOR_UNDER_GATE.get(gate, 1) for gate in gates)
    eps = max(*(each.dtype.eps for each in rounded), *(_EPS_UNDER_GATE.get(gate, 0.0) for gate in gates), 0.0)
    return c * (eps + max((_sum_eps(each, gates) for each in anchors), default=0.0))


def _sum_eps(anchor: Tensor, gates: Collection[str]) -> float:
    """What the anchor's longest sum loses in its accumulator."""
    first = anchor.inputs[0]
    eps = dtypes.arithmetic_type(anchor.dtype).eps
    if anchor.op in ("norm", "softmax", "reduce"):
        return eps * math.sqrt(math.prod(first.shape[axis] for axis in anchor.attrs["axes"]))
    if anchor.op == "conv2d":
        length = math.prod(anchor.inputs[1].shape[1:])
    else:
        length = first.shape[-1] + (anchor.inputs[1].shape[2] if anchor.op == "attention" else 0)
    if "F16_ACCUMULATE" in gates:
        return dtypes.f16.eps * math.sqrt(length / 16)
    if first.dtype.bits >= 32:
        return eps * math.sqrt(length)
    # Matrix instructions truncate, once in 16 steps, so their errors add up instead of cancelling.
    return eps * max(math.sqrt(length), length / 16) + (_FP8_SUM_EPS * 8 if first.dtype.bits == 8 else 0.0)


def absolute_tolerance(output: Tensor, relative: float) -> float:
    """The step of the output's type next to zero, which no relative bound covers."""
    if not relative:
        return 0.0
    if output.dtype.is_float:
        return float(np.ones(1, f"u{output.dtype.bits // 8}").view(numpy_dtype(output.dtype))[0])
    return float(output.dtype != dtypes.boolean)


def storage_order(tensor: Tensor) -> tuple[int, ...]:
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -tensor.strides[axis]))


def expected_and_scale(output: Tensor, reference: Any, xp: Any) -> tuple[Any, Any]:
    """The reference and |reference| + row RMS, flat and in storage order. `xp` is NumPy or torch.

    A row is the innermost stored dimension, joined with the next while it is too short for its RMS to mean
    anything. A row that a ReLU has all but emptied counts as a sixteenth of the whole tensor's RMS.
    """
    order = storage_order(output)
    length = 1
    for axis in reversed(order):
        length *= output.shape[axis] if length < SHORTEST_ROW else 1
    rows = xp.moveaxis(reference, order, tuple(range(output.ndim))).reshape(-1, length)
    if output.dtype.is_float and output.dtype.bits in (16, 32):  # these overflow, where 8-bit types saturate
        largest = value_range(output.dtype)[1] * (1 + output.dtype.eps / 4)
        rows = xp.where(rows > largest, math.inf, xp.where(rows < -largest, -math.inf, rows))
    scale = xp.nan_to_num(abs(rows), nan=0.0, posinf=0.0)
    squares = (scale * scale).mean(-1)
    scale += xp.sqrt(squares.clip(float(squares.mean()) / 16**2))[:, None]
    return rows.reshape(-1), scale.reshape(-1)
