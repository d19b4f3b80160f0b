"""Seeded random graphs, with awkward sizes, strides and alignments, and the check of a result."""

import math
import random

import numpy as np

import forklab as fl
from forklab import dtypes
from forklab.graph import layout

FP8 = (dtypes.f8e4m3, dtypes.f8e5m2)
SIZES = (1, 2, 3, 7, 8, 13, 16, 31, 32, 48, 67)


class GraphMaker:
    """Each step applies one operation to the current tensor, and declares its other operands."""

    def __init__(self, seed, dtype_names=("f32", "f32", "bf16", "f16", "f64"), sizes=SIZES):
        self.draw = random.Random(seed)
        self.dtype = dtypes.dtype(self.draw.choice(dtype_names))
        self.sizes = sizes

    def graph(self, steps=None, first=None):
        anchors = [self.linear, self.matmul, self.gated, self.quantised, self.attention, self.conv]
        anchors += [self.norm, self.softmax, self.reduce]
        others = [
            self.unary,
            self.binary,
            self.select,
            self.cast,
            self.view,
            self.view,
            self.concat,
            self.rejoin,
            self.rejoin,
        ]
        shape = [self.size() for _ in range(self.draw.choice((1, 2, 2, 2, 3, 3, 4)))]
        while math.prod(shape) > 20 * max(self.sizes) ** 1.5:
            shape[self.draw.randrange(len(shape))] = self.draw.choice((1, 2, 3))
        self.chain = chain = [self.input(shape)]
        for step in range(steps or self.draw.randint(1, 5)):
            operation = self.draw.choice(anchors if self.draw.random() < 0.45 else others)
            chain.append((getattr(self, first) if first and not step else operation)(chain[-1]))
            if chain[-1].size > 200 * max(self.sizes) ** 1.5:
                break
        return fl.Graph(chain[-1], *self.draw.choices(chain, k=self.draw.choice((0, 0, 0, 1, 2))))

    def size(self):
        return self.draw.choice(self.sizes)

    def input(self, shape, dtype=None):
        """Row-major half of the time. Otherwise transposed, padded, stepped, broadcast or misaligned."""
        dtype = dtypes.dtype(dtype or self.dtype)
        kind = self.draw.choice(
            ["dense"] * 5 + ["transposed", "padded", "stepped", "broadcast", "misaligned"]
        )
        order = self.draw.sample(range(1, len(shape) + 1), len(shape)) if kind == "transposed" else None
        padded = (*shape[:-1], shape[-1] + self.draw.choice((1, 8))) if kind == "padded" and shape else shape
        strides = [
            stride * (1 + (kind == "stepped")) for stride in layout.dense_strides(tuple(padded), order)
        ]
        if kind == "broadcast" and len(shape) > 1:
            strides[0] = 0
        alignment = dtype.bytes_for(1) if kind == "misaligned" else 16
        return fl.tensor("t", shape, dtype, strides=strides, alignment=alignment)

    def maybe(self, shape):
        return self.input(shape) if self.draw.random() < 0.5 else None

    def broadcastable(self, shape):
        kept = shape[self.draw.randint(0, len(shape)) * (self.draw.random() < 0.5) :]
        return tuple(size if self.draw.random() < 0.7 else 1 for size in kept)

    def axes(self, x):
        if self.draw.random() < 0.5:
            return -1
        return self.draw.sample(range(x.ndim), self.draw.randint(1, x.ndim))

    def with_rank(self, x, rank):
        extra = max(x.ndim - rank, 0) + 1
        return x.reshape((1,) * (rank - x.ndim) + (math.prod(x.shape[:extra]), *x.shape[extra:]))

    def unary(self, x):
        functions = [
            fl.relu,
            fl.silu,
            fl.gelu,
            fl.tanh,
            fl.sigmoid,
            fl.erf,
            fl.sin,
            fl.cos,
            abs,
            fl.leaky_relu,
        ]
        functions += [lambda x: fl.gelu(x, "tanh"), lambda x: 1 - x / 3, lambda x: fl.clamp(x, -0.5, 0.75)]
        functions += [lambda x: fl.exp(-abs(x)), lambda x: fl.log(x * x + 2), lambda x: fl.rsqrt(x * x + 1)]
        functions += [lambda x: fl.sqrt(abs(x) + 1), lambda x: (abs(x) + 1) ** 0.3]
        return self.draw.choice(functions)(x)

    def binary(self, x):
        other = self.input(self.broadcastable(x.shape))
        fn = self.draw.choice(("add", "sub", "mul", "div", "maximum", "minimum"))
        return fl.pointwise(fn, *((x, other) if fn == "div" else self.draw.sample((x, other), 2)))

    def rejoin(self, x):
        """A second use of an earlier tensor, as in a residual connection, so that the graph is no chain."""
        earlier = self.draw.choice(self.chain)
        if earlier.size == x.size and self.draw.random() < 0.8:
            turned = earlier.T if earlier.ndim > 1 and self.draw.random() < 0.3 else earlier
            return x + turned.reshape(x.shape)
        return x - fl.mean(x, self.axes(x), keepdim=True) * 0.5

    def select(self, x):
        """Conditions come from inputs, because a rounding error would flip one that is computed."""
        shape = self.broadcastable(x.shape)
        condition = self.input(shape, "bool")
        if self.draw.random() < 0.5:
            condition = ~condition | (self.input(shape) > 0.25)
        return fl.where(condition, x, self.draw.choice((-2.0, self.input(shape))))

    def cast(self, x):
        if self.draw.random() < 0.5:
            narrow = self.draw.choice(("i8", "u8", "f8e4m3", "f8e5m2", "i32"))
            return x + self.input(x.shape, "f32").to(narrow).to(self.dtype)
        return (x.to("f32" if self.dtype != dtypes.f32 else "f64") * 0.5).to(self.dtype)

    def view(self, x):
        axis = self.draw.randrange(x.ndim)
        size = x.shape[axis]
        match self.draw.choice(("permute", "slice", "merge", "split", "expand", "contiguous")):
            case "permute":
                return x.permute(self.draw.sample(range(x.ndim), x.ndim))
            case "slice":
                part = slice(self.draw.randint(0, size // 2), None, self.draw.choice((1, 1, 2, 3)))
                return x[(slice(None),) * axis + (part,)]
            case "merge":
                return x.reshape(*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
            case "split":
                part = self.draw.choice([each for each in range(1, size + 1) if size % each == 0] or [1])
                return x.reshape(*x.shape[:axis], size // part, part, *x.shape[axis + 1 :])
            case "expand":
                return x.unsqueeze(axis).expand(*x.shape[:axis], 3, *x.shape[axis:])
        return x.contiguous()

    def concat(self, x):
        if x.shape[-1] % 2 == 0 and self.draw.random() < 0.4:
            return fl.rotary_embedding(x, self.input(x.shape[-2:]), self.input(x.shape[-2:]))
        axis = self.draw.randrange(x.ndim)
        other = self.input((*x.shape[:axis], self.draw.choice(self.sizes[:6]), *x.shape[axis + 1 :]))
        return fl.cat([*self.draw.sample([x, other, -other], self.draw.randint(2, 3)), x], axis)

    def linear(self, x):
        columns = self.size()
        return fl.linear(x, self.input((columns, x.shape[-1])), self.maybe((columns,)))

    def matmul(self, x):
        return x @ self.input((*self.broadcastable(x.shape[:-2]), x.shape[-1], self.size()))

    def gated(self, x):
        shape = (self.size(), x.shape[-1])
        x = fl.rms_norm(x, self.maybe(x.shape[-1:])) if self.draw.random() < 0.5 else x
        return fl.silu(fl.linear(x, self.input(shape))) * fl.linear(x, self.input(shape))

    def quantised(self, x):
        columns, depth = self.size(), x.shape[-1]
        if depth % 2 == 0 and self.draw.random() < 0.7:
            groups = self.draw.choice([each for each in (1, 2, 4) if depth % each == 0])
            zeros = self.draw.choice((8, self.input((columns, groups), "u8")))
            weight = fl.tensor("w", (columns, depth), "u4")
            return fl.linear(x, fl.dequantize(weight, self.input((columns, groups)), zeros))
        narrow, inner = self.draw.choice(("i8", "f8e4m3", "f8e5m2")), self.size()
        operands = self.input((*x.shape[:-1], inner), narrow), self.input((depth, inner), narrow)
        scale = (1e-4 if narrow == "i8" else 1) / math.sqrt(max(inner, 1))
        return x + fl.scaled_linear(*operands, scale, self.input((depth,), "f32"), out_dtype=self.dtype)

    def attention(self, x):
        query = self.with_rank(x, 4)
        query = query[..., :256]
        batch, heads, length, size = query.shape
        key_heads = self.draw.choice([each for each in range(1, heads + 1) if heads % each == 0] or [0])
        keys = self.size()
        key = self.input((batch, key_heads, keys, size))
        value = self.input((batch, key_heads, keys, self.draw.choice((size, size, size, self.size()))))
        mask_type = self.draw.choice((None, None, "bool", self.dtype))
        mask = mask_type and self.input(self.broadcastable((batch, heads, length, keys)), mask_type)
        scale = self.draw.choice((None, None, 0.1, -0.2))
        causal = self.draw.random() < 0.4
        return fl.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale)

    def conv(self, x):
        image = self.with_rank(x, 4)
        image = image.permute(0, 3, 1, 2) if self.draw.random() < 0.6 else image
        channels = image.shape[1]
        groups = self.draw.choice((1, 1, 1, channels or 1, 2 if channels % 2 == 0 else 1))
        filters = groups * (self.size() if groups <= 2 else self.draw.choice((1, 1, 2)))
        taps = self.draw.choice(((1, 1), (3, 3), (3, 3), (2, 3), (5, 1)))
        stride, dilation = self.draw.choice((1, 1, 2, (1, 2))), self.draw.choice((1, 1, 2))
        padding = []
        for size, count in zip(image.shape[2:], taps, strict=True):
            reach = (count - 1) * dilation
            before = self.draw.choice((0, reach // 2, reach // 2, reach))
            padding += [before, max(self.draw.choice((before, before, 0)), reach + 1 - size - before)]
        weight = self.input((filters, *taps, channels // groups)).permute(0, 3, 1, 2)
        return fl.conv2d(image, weight, self.maybe((filters,)), stride, padding, dilation, groups)

    def norm(self, x):
        """A large eps keeps short rows, whose variance can be near zero, well conditioned."""
        weight, bias = (self.maybe(self.broadcastable(x.shape)) for _ in range(2))
        if self.draw.random() < 0.5:
            return fl.rms_norm(x, weight, 0.1, dim=self.axes(x))
        return fl.layer_norm(x, weight, bias, 0.1, dim=self.axes(x))

    def softmax(self, x):
        return fl.softmax(x, self.axes(x))

    def reduce(self, x):
        function = self.draw.choice((fl.sum, fl.mean, fl.amax, fl.amin) if x.size else (fl.sum, fl.mean))
        result = function(x, self.axes(x), keepdim=self.draw.random() < 0.5)
        return result if result.ndim else result[None]


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def as_float64(array):
    return (
        array.detach().cpu().double().numpy() if hasattr(array, "detach") else np.asarray(array, np.float64)
    )


def assert_close(graph, results, arrays, units=16):
    """Within `units` roundings, at the graph's coarsest wide type, of each output's largest value."""
    eps = max(each.dtype.eps for each in graph.nodes if each.dtype.bits > 8 and each.op != "constant")
    if any(each.op == "linear" and each.inputs[0].dtype in FP8 for each in graph.nodes):
        eps = max(eps, 2**-13)  # fp8 matrix instructions keep fewer bits than f32 as they sum
    for result, expected in zip(as_tuple(results), fl.reference(graph, arrays), strict=True):
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
        np.testing.assert_allclose(
            as_float64(result), expected, rtol=0, atol=units * eps * largest, strict=True
        )
