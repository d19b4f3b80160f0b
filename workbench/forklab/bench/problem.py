"""A problem: flags that have been checked against each other, with what was left out filled in."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from forklab import dtypes
from forklab.bench.flags import FIELDS, FILE_FLAGS, MOST_GROUPS, NOTED, Options, Settings
from forklab.errors import BenchError

if TYPE_CHECKING:
    from forklab.graph import Graph

# A complex type is pairs of its real one.
DTYPES = {
    **{
        f"{each.name}_r": each
        for each in (dtypes.f16, dtypes.bf16, dtypes.f32, dtypes.f64, dtypes.i8, dtypes.i32)
    },
    "f8_r": dtypes.f8e4m3,
    "bf8_r": dtypes.f8e5m2,
    "f32_c": dtypes.f32,
    "f64_c": dtypes.f64,
}
_SIZES = ("m", "n", "k", *(f"{kind}{name}" for kind in ("ld", "stride_") for name in "abcde"))
_MATRIX_TYPES = ("a_type", "b_type", "c_type", "d_type")
_ACTIVATION_FLOPS = {"none": 0, "relu": 1, "clamp": 2, "sigmoid": 4, "swish": 5, "gelu": 9}
_SCALES = ("scaleA", "scaleB", "scaleC", "scaleD", "scaleE", "scaleAlpha_vector", "amaxScaleA", "amaxScaleB")
EPILOGUE = ("activation_type", "bias_vector", "use_e", "gradient", "amaxD", *_SCALES)


class Matrix(NamedTuple):
    """As it is stored: (i, j) of batch b is at i + j * ld + b * stride."""

    rows: int
    columns: int
    ld: int
    stride: int


@dataclass(frozen=True)
class Problem:
    """Problems are equal when they would run alike. Each of the options' sizes has one value a group."""

    options: Options
    count: int | None = field(default=None, compare=False)  # its calls, if it came from a file
    place: str = field(default="", compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)  # what was given and has no effect

    @cached_property
    def graph(self) -> Graph:
        """The problem in row-major terms, for `fl.compile`, `fl.tune` or the Explorer."""
        from forklab.bench.row_major import graph_of

        return graph_of(self.options)

    @property
    def flops(self) -> int:
        """As the original counts them."""
        options = self.options
        per_step, activation = 8 if is_complex(options) else 2, _ACTIVATION_FLOPS[options.activation_type]
        sizes = zip(options.m, options.n, options.k, strict=True)
        return options.batch_count * sum(m * n * (per_step * k + activation) for m, n, k in sizes)

    @property
    def bytes(self) -> int:
        """As the original counts them: what A, B, C, D, E, the bias and the vectors of scales occupy."""
        options, total = self.options, 0
        types = {"a": options.a_type, "b": options.b_type, "d": options.d_type}
        types |= {"c": options.c_type} if options.beta or options.betai else {}
        types |= {"e": options.aux_type} if options.use_e else {}
        for group, (m, n) in enumerate(zip(options.m, options.n, strict=True)):
            for name, kind in types.items():
                stored = matrix(options, name, group)
                elements = stored.ld * stored.columns + stored.stride * (options.batch_count - 1)
                total += element_bytes(kind) * max(elements, 0)
            if options.bias_vector:
                total += element_bytes(options.bias_type) * (n if options.bias_source == "b" else m)
            scales = (0, 1, m)[options.scaleA] + (0, 1, n)[options.scaleB] + m * options.scaleAlpha_vector
            total += scales * (8 if options.compute_type == "f64_r" else 4)
        return total

    @property
    def in_pytorch(self) -> str:
        """The same product on row-major tensors, in which every matrix is the transpose of its namesake."""
        options, lines = self.options, []
        batch = f"{options.batch_count}, " * (options.batch_count != 1)
        for group in range(len(options.m)):
            sides = []
            for name, kind, transpose in (
                ("b", options.b_type, options.transB),
                ("a", options.a_type, options.transA),
            ):
                stored, view = matrix(options, name, group), {"N": "", "T": ".mT", "C": ".mH"}[transpose]
                spelled = (
                    DTYPES[kind].long_name if kind.endswith("_r") else f"complex{8 * element_bytes(kind)}"
                )
                sides.append(f"{name.upper()}[{batch}{stored.columns}, {stored.rows}; {spelled}]{view}")
            lines.append(f"D[{batch}{options.n[group]}, {options.m[group]}] = {' @ '.join(sides)}")
        return ", ".join(lines)

    def __repr__(self) -> str:
        return f"<Problem {self.in_pytorch}{f', {self.count} calls' if self.count else ''}>"


class Refusal(NamedTuple):
    """A line that cannot run."""

    place: str
    reason: str


def is_complex(options: Options) -> bool:
    return options.a_type.endswith("_c")


def element_bytes(kind: str) -> int:
    return DTYPES[kind].bytes_for(2 if kind.endswith("_c") else 1)


def matrix(options: Options, name: str, group: int) -> Matrix:
    ld, stride = (getattr(options, f"{kind}{name}")[group] for kind in ("ld", "stride_"))
    return Matrix(*_stored_shape(options, name, group), ld, stride)


def _stored_shape(options: Options, name: str, group: int) -> tuple[int, int]:
    m, n, k = options.m[group], options.n[group], options.k[group]
    if name == "a":
        return (m, k) if options.transA == "N" else (k, m)
    if name == "b":
        return (k, n) if options.transB == "N" else (n, k)
    return m, n


def problem_of(settings: Settings, overrides: Settings, count: int | None = None, place: str = "") -> Problem:
    """`overrides` win, and where they choose a way of timing, the other way's flags go."""
    if overrides.get("adaptive"):
        settings = {name: value for name, value in settings.items() if name not in ("iters", "cold_iters")}
    elif overrides.keys() & {"iters", "cold_iters"}:
        settings = {name: value for name, value in settings.items() if not name.startswith("adaptive")}
    if "precision" in overrides:
        settings = {name: value for name, value in settings.items() if name not in _MATRIX_TYPES}
    settings = settings | overrides
    if nested := sorted(settings.keys() & FILE_FLAGS):
        raise BenchError(f"--{nested[0]} names a file, which only forklab's own command line may do")
    _check_timing(settings)
    given = Options(**{name: value for name, value in settings.items() if name in FIELDS})
    notes = [f"{name} {why}" for name, (_, why) in NOTED.items() if settings.get(name, 0) not in (0, -1)]
    options = _with_sizes(_with_types(given, notes), notes)
    notes += _without_effect(options)
    _check_epilogue(options)
    if not options.gradient:
        options = replace(options, bias_source="d")
    return Problem(options, count, place, tuple(notes))


def _check_timing(settings: Settings) -> None:
    for name in settings:
        if name in ("iters", "cold_iters") and settings.get("adaptive"):
            raise BenchError(f"--{name} cannot go with --adaptive, which decides the counts itself")
        if name.startswith("adaptive_") and not settings.get("adaptive"):
            raise BenchError(f"--{name} requires --adaptive")


def _with_types(given: Options, notes: list[str]) -> Options:
    types: Settings = {name: getattr(given, name) or given.precision or "f16_r" for name in _MATRIX_TYPES}
    types |= {name: getattr(given, name) or types["d_type"] for name in ("bias_type", "aux_type")}
    for name, kind in types.items():
        types[name] = kind.replace("_fnuz", "")
        if kind != types[name]:
            notes.append(f"{kind} is stored as {types[name]}, the OCP form of it")
    a, b, c, d, bias, aux = types.values()
    if c != d:
        raise BenchError(f"c_type ({c}) and d_type ({d}) must be the same")
    used = {"a_type": a, "b_type": b, "d_type": d}
    used |= {name: getattr(given, name) for name in ("compute_input_typeA", "compute_input_typeB")}
    used |= {"bias_type": bias if given.bias_vector else "", "aux_type": aux if given.use_e else ""}
    if any(each.endswith("_c") for each in used.values()) and not a == b == d == d[:3] + "_c":
        named = ", ".join(f"{name} is {kind}" for name, kind in used.items() if kind)
        raise BenchError(f"complex types do not mix with others: {named}")
    is_whole = not (DTYPES[a].is_float or DTYPES[b].is_float)
    compute = given.compute_type
    if compute == "i32_r" and not (is_whole and given.alpha.is_integer() and given.beta.is_integer()):
        raise BenchError("compute_type i32_r needs integer A and B, and a whole alpha and beta")
    if given.scale_type == "i32_r" and not (given.alpha.is_integer() and given.beta.is_integer()):
        raise BenchError("scale_type i32_r needs a whole alpha and beta")
    if given.scale_type.startswith(("f8", "bf8", "i8")):
        raise BenchError(f"scale_type {given.scale_type} is not supported")
    if dtypes.f64 in (DTYPES[a], DTYPES[b]) and compute != "f64_r":
        notes.append(f"64-bit operands are computed in f64_r, not {compute}")
        compute = "f64_r"
    return replace(given, compute_type=compute, precision=d, **types)


def _with_sizes(options: Options, notes: list[str]) -> Options:
    lists = {name: getattr(options, name) for name in _SIZES}
    longest = max(lists, key=lambda name: len(lists[name]))
    groups = max(len(lists[longest]), options.grouped_gemm)
    if groups > (MOST_GROUPS if options.grouped_gemm else 1):
        raise BenchError(
            f"{longest} has {groups} values: several need --grouped_gemm, which takes {MOST_GROUPS}"
        )
    for name, values in lists.items():
        if 1 < len(values) < groups:
            raise BenchError(f"{name} has {len(values)} values for {groups} groups: give one, or one each")
        lists[name] = values if len(values) == groups else values * groups
    options = replace(options, **lists, grouped_gemm=groups if options.grouped_gemm else 0)
    for name in "abcde":
        lds, strides = [], []
        for group in range(groups):
            rows, columns = _stored_shape(options, name, group)
            ld, stride = (
                each[group] if each else None for each in (lists[f"ld{name}"], lists[f"stride_{name}"])
            )
            lds.append(max(ld or 0, rows))
            tight = lds[-1] * columns
            strides.append(tight if stride is None else stride if options.any_stride else max(stride, tight))
            if ld and ld < rows:
                notes.append(f"ld{name} is raised from {ld} to {rows}")
            if stride and stride != strides[-1]:
                notes.append(f"stride_{name} is raised from {stride} to {tight}; --any_stride keeps it")
        lists |= {f"ld{name}": tuple(lds), f"stride_{name}": tuple(strides)}
    if options.c_equal_d:
        differs = lists["ldd"] != lists["ldc"] or lists["stride_d"] != lists["stride_c"]
        if differs and (options.ldd or options.stride_d):
            notes.append("under c_equal_d, D takes C's leading dimension and stride")
        lists |= {"ldd": lists["ldc"], "stride_d": lists["stride_c"]}
    return replace(options, **lists)


def changed(options: Options, *names: str) -> list[str]:
    """Those of the flags that are not at their defaults."""
    return [name for name in names if getattr(options, name) != FIELDS[name].default]


def _check_epilogue(options: Options) -> None:
    if is_complex(options):
        if refused := changed(options, *EPILOGUE, "compute_input_typeA", "compute_input_typeB"):
            raise BenchError(f"{refused[0]} is not supported with complex types")
        if options.compute_type in ("f32_f16_r", "f32_bf16_r"):
            raise BenchError(f"compute_type {options.compute_type} is not supported with complex types")
    elif imaginary := changed(options, "alphai", "betai"):
        raise BenchError(f"{imaginary[0]} needs complex types")
    if options.gradient and options.activation_type != "none" and not options.use_e:
        raise BenchError(f"the gradient of {options.activation_type} needs --use_e")
    if options.requested_solution == 0:
        raise BenchError("requested_solution cannot be 0: write a count, or -1 for all")


def _without_effect(options: Options) -> Iterator[str]:
    """Flags that the rest of the problem gives nothing to do."""
    has_derivative = options.activation_type != "none"
    needs = {
        "bias_source": (options.gradient and options.bias_vector, "--gradient and --bias_vector"),
        "scaleC": (options.beta, "a beta"),
        "scaleE": (options.use_e and not options.gradient, "an E output"),
        "gradient": (has_derivative or options.bias_vector, "an activation or --bias_vector"),
        "use_e": (has_derivative or not options.gradient, "an activation, under --gradient"),
        "requested_solution": (options.algo_method == "heuristic", "--algo_method heuristic"),
    }
    # Logs write zeros for an activation that takes no arguments.
    for name in ("activation_arg1", "activation_arg2"):
        needs[name] = (options.activation_type == "clamp" or not getattr(options, name), "clamp")
    for name in changed(options, *needs):
        if not needs[name][0]:
            yield f"{name} has no effect without {needs[name][1]}"
    if not options.iters:
        yield "iters is 0, so one call is timed; -i or --adaptive gives a steadier time"
