"""Random hipblaslt-bench problems, with answers worked out on flat column-major memory by NumPy alone."""

import random

import ml_dtypes
import numpy as np

import forklab as fl
from forklab.backends.arrays import Layout

TYPES = {
    "f16_r": np.float16,
    "bf16_r": ml_dtypes.bfloat16,
    "f32_r": np.float32,
    "f64_r": np.float64,
    "i8_r": np.int8,
    "i32_r": np.int32,
    "f8_r": ml_dtypes.float8_e4m3fn,
    "bf8_r": ml_dtypes.float8_e5m2,
    "f8_fnuz_r": ml_dtypes.float8_e4m3fnuz,
    "bf8_fnuz_r": ml_dtypes.float8_e5m2fnuz,
    "f32_c": np.complex64,
    "f64_c": np.complex128,
}
# A, B, D and the compute type.
MIXES = [
    *((kind, kind, kind, "f32_r") for kind in ("f16_r", "bf16_r", "f32_r", "f32_c", "f8_r")),
    ("f64_r", "f64_r", "f64_r", "f64_r"),
    ("f64_c", "f64_c", "f64_c", "f64_r"),
    ("f16_r", "f16_r", "f32_r", "f32_r"),
    ("f16_r", "bf16_r", "f32_r", "f32_r"),
    ("f8_r", "bf8_r", "bf16_r", "f32_r"),
    ("f8_r", "f16_r", "f16_r", "f32_f16_r"),
    ("f32_r", "f32_r", "f32_r", "f32_bf16_r"),
    ("i8_r", "i8_r", "i32_r", "i32_r"),
    ("i8_r", "i8_r", "i8_r", "f32_r"),
    ("i32_r", "i32_r", "i32_r", "i32_r"),
]
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "swish": lambda x: x / (1 + np.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "clamp": lambda x: np.maximum(-1.3, np.minimum(x, 2.7)),
}


def rounded(values, kind):
    dtype = np.dtype(TYPES[kind])
    if kind[0] == "i":
        return np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    if dtype.itemsize == 1:
        values = np.clip(values, -float(ml_dtypes.finfo(dtype).max), float(ml_dtypes.finfo(dtype).max))
    return values.astype(dtype).astype(complex if kind.endswith("_c") else float)


class Case:
    def __init__(self, seed):
        self.draw, self.numbers = random.Random(seed), np.random.default_rng(seed)
        draw = self.draw
        a, b, d, compute = MIXES[seed % len(MIXES)]
        flags = self.flags = {"a_type": a, "b_type": b, "c_type": d, "d_type": d, "compute_type": compute}
        flags |= {"transA": draw.choice("NTC"), "transB": draw.choice("NTC")}
        flags |= {"batch_count": draw.choice([1, 1, 3]), "any_stride": draw.random() < 0.3}
        flags |= {
            "alpha": draw.choice([1, -2, 3 if compute == "i32_r" else 0.5]),
            "beta": draw.choice([0, 1, -2]),
        }
        flags |= {"c_equal_d": draw.random() < 0.3, "grouped_gemm": draw.random() < 0.15}
        if d.endswith("_c"):
            flags |= {"alphai": draw.choice([0, 0.25]), "betai": draw.choice([0, -1.5])}
        else:
            self._choose_epilogue()
        if a == "f32_r" == compute:
            flags[f"compute_input_type{draw.choice('AB')}"] = draw.choice(
                [kind for kind in TYPES if kind.startswith(("f8", "bf", "f32_r"))]
            )
        self.memory, self.answers, self.sizes = {}, [], {}
        for group in range(2 if flags["grouped_gemm"] else 1):
            with np.errstate(over="ignore"):
                self._solve(f".{group}" if flags["grouped_gemm"] else "")

    def _choose_epilogue(self):
        flags, draw = self.flags, self.draw
        switches = (
            "bias_vector use_e gradient scaleC scaleD scaleE scaleAlpha_vector amaxScaleA amaxScaleB amaxD"
        )
        flags |= {name: draw.random() < 0.25 for name in switches.split()}
        flags |= {"scaleA": draw.choice([0, 0, 1, 2]), "scaleB": draw.choice([0, 0, 1, 2])}
        flags |= {"activation_type": draw.choice(["none", *ACTIVATIONS]), "bias_source": draw.choice("abd")}
        flags |= {"activation_arg1": -1.3, "activation_arg2": 2.7}
        flags |= {name: draw.choice([flags["d_type"], "f32_r"]) for name in ("bias_type", "aux_type")}
        flags["use_e"] |= flags["gradient"] and flags["activation_type"] != "none"
        flags["bias_vector"] |= flags["gradient"] and draw.random() < 0.5

    @property
    def command(self):
        words = [f"--{name} {value}" for name, value in self.flags.items()]
        return " ".join(
            words + [f"--{name} {each}" for name, values in self.sizes.items() for each in values]
        )

    def _random(self, name, count, kind):
        values = self.numbers.standard_normal(count) * (2 if kind[0] == "i" else 1)
        if kind.endswith("_c"):
            values = values + 1j * self.numbers.standard_normal(count)
        values = rounded(values, kind)
        self.memory[name] = values.astype(TYPES[kind])
        return values

    def _places(self, name, rows, columns):
        """The offset of each (batch, row, column), by the rules for leading dimensions and strides."""
        ld = self.draw.choice([0, rows, rows + 3, 2 * rows])
        real_ld = max(ld, rows)
        stride = self.draw.choice([real_ld * columns, real_ld * columns + 5] + [0] * (name in "ab"))
        self.sizes.setdefault(f"ld{name}", []).append(ld)
        self.sizes.setdefault(f"stride_{name}", []).append(stride)
        stride = stride if self.flags["any_stride"] else max(stride, real_ld * columns)
        batch, row, column = np.ogrid[: self.flags["batch_count"], :rows, :columns]
        return row + column * real_ld + batch * stride

    def _operand(self, letter, rows, columns, suffix):
        transpose = self.flags[f"trans{letter}"]
        places = self._places(letter.lower(), *((rows, columns) if transpose == "N" else (columns, rows)))
        stored = self._random(letter + suffix, places.max() + 1, self.flags[f"{letter.lower()}_type"])[places]
        return {"N": stored, "T": stored.swapaxes(1, 2), "C": stored.swapaxes(1, 2).conj()}[transpose]

    def _solve(self, suffix):
        flag = self.flags.get
        m, n, k = (self.draw.choice([1, 5, 16, 37]) for _ in range(3))
        for name, size in zip("mnk", (m, n, k), strict=True):
            self.sizes.setdefault(name, []).append(size)
        wide = "f64_r" if flag("compute_type") == "f64_r" else "f32_r"

        def scale(name, count=1):
            return self._random(name + suffix, count, wide) if flag(name) else np.ones(1)

        def computed(operand, letter):
            kind = {"f32_f16_r": "f16_r", "f32_bf16_r": "bf16_r"}.get(flag("compute_type"))
            kind = flag(f"compute_input_type{letter}", kind)
            return rounded(operand, kind) if kind else operand

        def factor(operand, letter, length):
            is_vector, largest = flag(f"scale{letter}") == 2, flag(f"amaxScale{letter}")
            given = (
                scale(f"scale{letter}", length if is_vector else 1)
                if is_vector or not largest
                else np.ones(1)
            )
            return given * (abs(operand).max() if largest else 1)

        a, b = self._operand("A", m, k, suffix), self._operand("B", k, n, suffix)
        at_c, at_d, at_e = (self._places(name, m, n) for name in "cde")
        c = self._random("C" + suffix, at_c.max() + 1, flag("c_type"))[at_c]
        alpha, beta = (
            flag(name) + (1j * flag(name + "i") if flag(name + "i") else 0) for name in ("alpha", "beta")
        )
        product = computed(a, "A") @ computed(b, "B") * factor(a, "A", m)[:, None] * factor(b, "B", n)
        result = alpha * scale("scaleAlpha_vector", m)[:, None] * product + beta * scale("scaleC") * c
        activation, others = ACTIVATIONS[flag("activation_type", "none")], []
        if flag("gradient"):
            if flag("activation_type") != "none":
                e = self._random("E" + suffix, at_e.max() + 1, flag("aux_type"))[at_e]
                slope = (activation(e + 1e-6) - activation(e - 1e-6)) / 2e-6
                result = result * np.where((e == 0) & (flag("activation_type") == "relu"), 0, slope)
            if flag("bias_vector"):
                sums = {"a": a[-1].sum(1), "b": b[-1].sum(0), "d": result[-1].sum(1)}[flag("bias_source")]
                others.append((sums, np.arange(len(sums)), flag("bias_type")))
        else:
            if flag("bias_vector"):
                result = result + self._random("bias" + suffix, m, flag("bias_type"))[:, None]
            if flag("use_e"):
                others.append((result * scale("scaleE"), at_e, flag("aux_type")))
            result = activation(result)
        if flag("amaxD"):
            others.append((abs(result).max(keepdims=True).ravel(), np.arange(1), wide))
        self.answers += [
            (result * scale("scaleD"), at_c if flag("c_equal_d") else at_d, flag("d_type")),
            *others,
        ]

    def check(self, compute):
        """`compute(graph, arrays)` gives the outputs. Only memory passes between it and the answers."""
        (graph,) = fl.bench.graphs(self.command)
        arrays = [Layout.of(each).view(self.memory[each.name].view(np.uint8)) for each in graph.inputs]
        results = compute(graph, arrays)
        for output, result, (answer, places, kind) in zip(graph.outputs, results, self.answers, strict=True):
            memory = np.zeros(places.max() + 1, TYPES[kind])
            Layout.of(output).view(memory.view(np.uint8))[...] = result
            expected = rounded(answer, kind)
            size = max(abs(answer).max(), 1)
            # A sum that falls beside a tie may round the other way.
            step = 1 if kind[0] == "i" else float(ml_dtypes.finfo(TYPES[kind]).eps) * abs(expected)
            gaps = abs(memory[places].astype(expected.dtype) - expected)
            assert (gaps <= step + 2e-5 * size).all(), self.command
            assert kind[0] != "i" or (gaps > 0).mean() < 0.1, self.command
