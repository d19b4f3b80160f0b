"""A problem as a graph. Column-major D = A B is row-major D' = B' A', so every tensor here is a transpose."""

from __future__ import annotations

import math

import numpy as np

from forklab import dtypes
from forklab import graph as ops
from forklab.bench.flags import Options
from forklab.bench.problem import DTYPES, EPILOGUE, changed, is_complex, matrix
from forklab.dtypes import DType, arithmetic_type
from forklab.errors import BenchError, ShapeError
from forklab.graph import Graph, Tensor
from forklab.graph.data import numpy_dtype

_ROUNDED_BY_COMPUTE_TYPE = {"f32_f16_r": "f16_r", "f32_bf16_r": "bf16_r"}
_LARGEST_FNUZ = {"f8_fnuz_r": 240.0, "bf8_fnuz_r": 57344.0}
_GELU = math.sqrt(2 / math.pi), 0.044715


def graph_of(options: Options) -> Graph:
    """Tensors are named as in the original (A, D, bias, scaleA), with `.group` where there are groups."""
    groups = [_Group(options, group) for group in range(len(options.m))]
    outputs = [
        each for group in groups for each in (group.complex() if is_complex(options) else group.real())
    ]
    sizes = "+".join(f"m{m}n{n}k{k}" for m, n, k in zip(options.m, options.n, options.k, strict=True))
    return Graph(*outputs, name=f"{options.transA}{options.transB}.{options.a_type}.{sizes}")


class _Group:
    """One product. Its first output is D; E, the bias gradient and amax follow, where there are any."""

    def __init__(self, options: Options, group: int) -> None:
        self.options, self.group = options, group
        self.m, self.n = options.m[group], options.n[group]
        self.batch = () if options.batch_count == 1 else (options.batch_count,)
        self.wide = dtypes.f64 if options.compute_type == "f64_r" else dtypes.f32

    def real(self) -> list[Tensor]:
        options = self.options
        a, b = self._operands()
        result = self._scaled_product(a, b)
        if options.beta:
            c = self._read("c", options.c_type)
            if options.c_equal_d and changed(options, "use_e", "gradient", "amaxD"):
                c = _set_aside(c)  # the other outputs need it too
            c = c.to(result.dtype if result.dtype.is_float else arithmetic_type(DTYPES[options.c_type]))
            result = result + self._times(self._scaled(c, "scaleC"), options.beta)
        others = []
        if options.gradient:
            if options.activation_type != "none":
                result = result * self._derivative(self._read("e", options.aux_type).to(self.wide))
            if options.bias_vector:
                others.append(self._bias_gradient({"a": a.T, "b": b.T, "d": result}[options.bias_source]))
        else:
            if options.bias_vector:
                bias = self._input("bias", (self.m,), DTYPES[options.bias_type])
                result = result + bias.to(
                    result.dtype if result.dtype.is_float else arithmetic_type(bias.dtype)
                )
            if options.use_e:
                others.append(self._written("e", self._scaled(result, "scaleE"), options.aux_type))
            result = self._activated(result)
        if options.amaxD:
            others.append(self._largest_magnitude(result))
        return [self._written("d", self._scaled(result, "scaleD"), options.d_type), *others]

    def complex(self) -> list[Tensor]:
        """One real product: B's pairs lie along the sum, and each element of A becomes a 2 x 2 block."""
        options, m, n, k = self.options, self.m, self.n, self.options.k[self.group]
        a, b = (each.to(self.wide) for each in self._operands())
        real, imaginary = a[..., :1], -a[..., 1:] if options.transA == "C" else a[..., 1:]
        real, imaginary = self._turned(real, imaginary, options.alpha, options.alphai)
        crossed = (imaginary, -real) if options.transB == "C" else (-imaginary, real)
        rows = [ops.cat(pair, -1)[..., None, :, :] for pair in zip((real, imaginary), crossed, strict=True)]
        blocks = ops.cat(rows, -3).reshape(*self.batch, 2 * m, 2 * k)
        result = self._product(b.reshape(*self.batch, n, 2 * k), blocks, self.wide)
        if options.beta or options.betai:
            c = self._read("c", options.c_type).to(self.wide)
            if options.betai:
                c = ops.cat(self._turned(c[..., :1], c[..., 1:], options.beta, options.betai), -1)
                c = _set_aside(c) if options.c_equal_d else c  # each part of D needs both parts of C
            result = result + self._times(c.reshape(result.shape), 1.0 if options.betai else options.beta)
        return [self._written("d", result, options.d_type)]

    def _turned(self, real: Tensor, imaginary: Tensor, by_real: float, by_imaginary: float) -> list[Tensor]:
        parts = [self._times(real, by_real), self._times(imaginary, by_real)]
        if not by_imaginary:
            return parts
        return [parts[0] - self._times(imaginary, by_imaginary), parts[1] + self._times(real, by_imaginary)]

    def _input(
        self, name: str, shape: tuple[int, ...], dtype: DType, strides: list[int] | None = None
    ) -> Tensor:
        suffix = f".{self.group}" if self.options.grouped_gemm else ""
        return ops.tensor(name + suffix, shape, dtype, strides=strides)

    def _read(self, name: str, kind: str, *, flipped: bool = False) -> Tensor:
        """A stored matrix as [batch,] columns, rows[, 2], or with those two sides the other way round."""
        stored, parts = matrix(self.options, name, self.group), 2 if kind.endswith("_c") else 1
        sides = [(stored.columns, stored.ld * parts), (stored.rows, parts)][:: -1 if flipped else 1]
        sides = [(count, stored.stride * parts) for count in self.batch] + sides + [(2, 1)] * (parts == 2)
        return self._input(
            name.upper(), tuple(size for size, _ in sides), DTYPES[kind], [step for _, step in sides]
        )

    def _written(self, name: str, value: Tensor, kind: str) -> Tensor:
        stored, parts = matrix(self.options, name, self.group), 2 if kind.endswith("_c") else 1
        strides = [stored.stride * parts] * len(self.batch) + [stored.ld * parts, 1]
        try:
            return _converted(value, DTYPES[kind]).with_strides(strides)
        except ShapeError:
            raise BenchError(
                f"with stride_{name} {stored.stride}, the batch's results overwrite each other"
            ) from None

    def _operands(self) -> tuple[Tensor, Tensor]:
        """A as (m, k) and B as (n, k)."""
        options = self.options
        a = self._read("a", options.a_type, flipped=options.transA == "N")
        return a, self._read("b", options.b_type, flipped=options.transB != "N")

    def _product(self, b: Tensor, a: Tensor, dtype: DType) -> Tensor:
        return ops.matmul(b, a.T, out_dtype=dtype) if self.batch else ops.linear(b, a, out_dtype=dtype)

    def _scaled_product(self, a: Tensor, b: Tensor) -> Tensor:
        options = self.options
        by_compute_type = _ROUNDED_BY_COMPUTE_TYPE.get(options.compute_type, "")
        left = _rounded(b, options.compute_input_typeB or by_compute_type)
        right = _rounded(a, options.compute_input_typeA or by_compute_type)
        common = dtypes.f64 if self.wide == dtypes.f64 else _holding_both(left.dtype, right.dtype)
        # A bare product is the same graph as `fl.linear`'s, so what was tuned for one serves the other.
        is_bare = common == DTYPES[options.d_type] and common.bits == 16 and _is_bare(options)
        result = self._product(
            left.to(common), right.to(common), common if is_bare else arithmetic_type(common)
        )
        if options.compute_type != "i32_r" and not _is_bare(options):
            result = result.to(self.wide)
        for letter, operand, shape in (("A", a, (self.m,)), ("B", b, (self.n, 1))):
            if getattr(options, f"amaxScale{letter}"):
                result = result * self._largest_magnitude(operand)
            is_vector = getattr(options, f"scale{letter}") == 2
            if is_vector or not getattr(options, f"amaxScale{letter}"):
                result = self._scaled(result, f"scale{letter}", shape if is_vector else (1,))
        return self._times(self._scaled(result, "scaleAlpha_vector", (self.m,)), options.alpha)

    def _scaled(self, value: Tensor, flag: str, shape: tuple[int, ...] = (1,)) -> Tensor:
        return value * self._input(flag, shape, self.wide) if getattr(self.options, flag) else value

    def _times(self, value: Tensor, scalar: float) -> Tensor:
        kind = DTYPES.get(self.options.scale_type, self.wide)
        if kind.is_float:
            with np.errstate(over="ignore"):
                scalar = float(np.array(scalar).astype(numpy_dtype(kind)))
        return value if scalar == 1 else value * (int(scalar) if scalar.is_integer() else scalar)

    def _largest_magnitude(self, value: Tensor) -> Tensor:
        """Row by row first, which gives every block something to do."""
        if not value.size:
            return ops.full((1,), 0, self.wide)
        return ops.amax(ops.amax(abs(value.to(self.wide)), -1)).reshape(1)

    def _bias_gradient(self, source: Tensor) -> Tensor:
        """As in the original, a batch leaves its last matrix's."""
        last = source[-1:] if self.batch else source
        return _converted(ops.sum(last.to(self.wide), range(last.ndim - 1)), DTYPES[self.options.bias_type])

    def _activated(self, x: Tensor) -> Tensor:
        options = self.options
        match options.activation_type:
            case "none":
                return x
            case "gelu":
                return ops.gelu(x, "tanh")
            case "clamp":
                return ops.maximum(ops.minimum(x, options.activation_arg2), options.activation_arg1)
        return ops.pointwise({"swish": "silu"}.get(options.activation_type, options.activation_type), x)

    def _derivative(self, x: Tensor) -> Tensor:
        options = self.options
        match options.activation_type:
            case "relu":
                return (x > 0).to(self.wide)
            case "clamp":
                return ((x > options.activation_arg1) & (x < options.activation_arg2)).to(self.wide)
            case "sigmoid":
                return ops.sigmoid(x) * ops.sigmoid(-x)
            case "swish":
                return ops.sigmoid(x) * (1 + x * ops.sigmoid(-x))
        factor, cubic = 2 * _GELU[0], _GELU[1]  # gelu(x) is x * sigmoid(inner)
        inner, slope = factor * x * (1 + cubic * x * x), factor * (1 + 3 * cubic * x * x)
        return ops.sigmoid(inner) * (1 + x * slope * ops.sigmoid(-inner))


def _is_bare(options: Options) -> bool:
    return options.alpha == 1 and not changed(options, "beta", *EPILOGUE)


def _set_aside(value: Tensor) -> Tensor:
    """A copy, made before D overwrites C: a sum, even of one term, is a kernel of its own."""
    exact = arithmetic_type(value.dtype) if value.dtype.is_float else dtypes.f64
    return ops.sum(value.to(exact)[..., None], -1)


def _holding_both(first: DType, second: DType) -> DType:
    """The narrowest type in which values of both are exact, as far as f32 goes."""
    wider = max(first, second, key=lambda each: each.bits)
    if first == second or not (first.is_float or second.is_float):
        return wider
    if min(first.bits, second.bits) == 8 and wider.bits <= 16:
        return wider if wider.bits == 16 else dtypes.f16
    return dtypes.f64 if wider == dtypes.f64 else dtypes.f32


def _rounded(operand: Tensor, kind: str) -> Tensor:
    if kind in _LARGEST_FNUZ:
        # A fnuz type has the digits of its OCP form, and reaches one power of two further down.
        ocp, x = DTYPES[kind.replace("_fnuz", "")], operand.to(dtypes.f32)
        large = ops.clamp(x, -_LARGEST_FNUZ[kind], _LARGEST_FNUZ[kind]).to(ocp)
        return ops.where(abs(x) < 1, (x * 2).to(ocp) * 0.5, large).to(dtypes.f16)
    return _converted(operand, DTYPES[kind]) if kind else operand


def _converted(value: Tensor, dtype: DType) -> Tensor:
    """Saturating, and to the nearest even, where a plain cast to an integer cuts toward zero."""
    if value.dtype.is_float and not dtype.is_float:
        nearest = ops.floor(value + 0.5)
        value = ops.where(ops.eq(nearest - value, 0.5), 2 * ops.floor(nearest / 2), nearest)
    return value.to(dtype)
