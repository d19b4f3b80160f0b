"""Statistics of rows, and the operations that are made of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from forklab.dtypes import DType, arithmetic_type
from forklab.graph import Tensor
from forklab.tile import Axis, Constant, Index, Kernel, Read, Value, apply, combined, less, where
from forklab.tile.language import IDENTITIES
from forklab_kernels.formulas import LOG2_E

Sample = Callable[[Index], Value]  # a tile of rows at some columns


@dataclass(frozen=True)
class Rows:
    """A block's pass over turns `start` to `stop` of its rows. A cluster of `blocks` covers them."""

    kernel: Kernel
    row: Axis
    column: Axis
    length: int
    start: Index | int
    stop: Index | int
    dtype: DType
    blocks: int = 1
    is_padded: bool = False  # whether samples past the end are already -inf for a softmax, or 0 for a norm

    def columns(self) -> Iterator[Index]:
        for turn in self.kernel.loop("turn", self.start, self.stop):
            yield turn * self.column.size + self.column

    def fold(self, name: str, sample: Sample, function: str = "add", *, masked: bool = True) -> Read:
        dtype = arithmetic_type(self.dtype)
        result = self.kernel.accumulator(name, (self.row,), dtype, function)
        for columns in self.columns():
            value = sample(columns)
            if masked:
                value = where(less(columns, self.length), value, Constant(IDENTITIES[function], dtype))
            self.kernel.fold(result, value, self.column, function)
        if self.blocks == 1:
            return result
        parts = self.kernel.share(f"{name}_parts", result)
        return self.kernel.hold(f"{name}_whole", combined(function, parts), (self.row,))

    def normaliser(self, norm: Tensor, sample: Sample) -> Callable[[Value], Value]:
        """Before the weight and bias. The variance is taken about the mean, so a large mean does no harm."""
        mean, masked = None, not self.is_padded
        if norm.attrs["kind"] == "layer":
            mean = self.kernel.hold("mean", self.fold("total", sample, masked=masked) / float(self.length))
            masked = True

        def centred(value: Value) -> Value:
            return value if mean is None else value - mean

        squares = self.fold("squares", lambda columns: square(centred(sample(columns))), masked=masked)
        scale = self.kernel.hold("scale", inverse_rms(squares, self.length, norm))
        return lambda value: centred(value) * scale

    def softmax(self, sample: Sample) -> Callable[[Value], Value]:
        peak = self.fold("peak", sample, "max", masked=not self.is_padded)

        def weight(value: Value) -> Value:
            return apply("exp2", (value - peak) * LOG2_E)

        total = self.fold("total", lambda columns: weight(sample(columns)), masked=not self.is_padded)
        scale = self.kernel.hold("scale", 1 / total)
        return lambda value: weight(value) * scale


def square(value: Value) -> Value:
    return value * value


def inverse_rms(squares: Value, length: int, norm: Tensor) -> Value:
    return apply("rsqrt", squares * (1 / max(length, 1)) + float(norm.attrs["eps"]))


def affine(norm: Tensor, value: Value, operand: Callable[[Tensor], Value]) -> Value:
    if norm.attrs["has_weight"]:
        value = value * operand(norm.inputs[1])
    return value + operand(norm.inputs[-1]) if norm.attrs["has_bias"] else value
