"""hipblaslt-bench's flags: one table serves command lines, YAML keys and `--help`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from forklab.errors import BenchError

Settings = dict[str, Any]  # the flags that were given, by their names in `Options`
Reader = Callable[[str], Any]
Numbers = tuple[int, ...]

MOST_GROUPS = 32
_TRUTH = {
    "1": True,
    "true": True,
    "on": True,
    "yes": True,
    "0": False,
    "false": False,
    "off": False,
    "no": False,
}
_TYPES = ("f16_r", "bf16_r", "f32_r", "f64_r", "i32_r", "i8_r", "f32_c", "f64_c", "f8_r", "bf8_r")
_TYPE_ALIASES = {"h": "f16_r", "s": "f32_r", "d": "f64_r", "f8_ocp_r": "f8_r", "bf8_ocp_r": "bf8_r"}
_UNSET_TYPES = ("default", "invalid", "hipblaslt_datatype_invalid", "non-supported type")
_COMPUTE_TYPES = ("f32_r", "xf32_r", "f64_r", "i32_r", "f32_f16_r", "f32_bf16_r")
_INITIALIZATIONS = ("hpl", "rand_int", "trig_float", "special", "zero", "norm_dist", "uniform_01")


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise ValueError("write true or false")
    return _TRUTH[text.lower()]


def _whole(least: int = 0, most: int = 2**62) -> Reader:
    def read(text: str) -> int:
        if not re.fullmatch(r"[-+]?[0-9]{1,19}", text) or not least <= int(text) <= most:
            raise ValueError(f"write a whole number from {least}" + f" to {most}" * (most < 2**62))
        return int(text)

    return read


def _count(text: str) -> int:
    return int(_TRUTH[text.lower()] if text.lower() in _TRUTH else _whole(0, MOST_GROUPS)(text))


def _real(least: float = -math.inf, most: float = math.inf, *, finite: bool = True) -> Reader:
    def read(text: str) -> float:
        value = float(text.lower().replace(".inf", "inf"))
        if not least <= value <= most or (finite and math.isinf(value)):
            raise ValueError(f"write a finite number from {least:g} to {most:g}")
        return value

    return read


def _word(
    words: Sequence[str], aliases: Mapping[str, str] | None = None, *, numbered: bool = False
) -> Reader:
    known = {each.lower(): each for each in words} | dict(aliases or {})
    known |= {str(number): each for number, each in enumerate(words) if numbered}

    def read(text: str) -> str:
        if text.lower() not in known:
            raise ValueError(f"write one of {', '.join(words)}")
        return known[text.lower()]

    return read


def _type(text: str) -> str:
    if re.fullmatch(r"b?f[46]_r", text.lower()):
        raise ValueError("6- and 4-bit floats are not supported")
    words = (*_TYPES, "f8_fnuz_r", "bf8_fnuz_r")
    return str(_word(words, _TYPE_ALIASES | dict.fromkeys(_UNSET_TYPES, ""))(text))


def _compute_type(text: str) -> str:
    plain = text.lower().removeprefix("c_").replace("_fast", "").replace("_pedantic", "")
    return str(_word(_COMPUTE_TYPES, {"s": "f32_r", "x": "xf32_r"})(plain))


def _scaling(text: str) -> int:
    if text.lower() not in (*_TRUTH, "2"):
        raise ValueError("write 0 (none), 1 (scalar) or 2 (vector); block scales are not supported")
    return _count(text)


def _flag(default: Any, read: Reader, help: str, *aliases: str) -> Any:
    return field(default=default, metadata={"read": read, "help": help, "aliases": aliases})


def _switch(help: str, *aliases: str) -> Any:
    return _flag(False, _truth, help, *aliases)


def _sizes(help: str, *aliases: str, default: Numbers = ()) -> Any:
    return _flag(default, _whole(), help, *aliases)


def _adaptive(read: Reader, help: str) -> Any:
    return _flag(None, read, help)


@dataclass(frozen=True)
class Options:
    """A flag whose default is a tuple may be repeated. The names are the original's, capitals and all."""

    # ruff: noqa: N815, RUF009
    m: Numbers = _sizes("rows of D; each size is repeated for --grouped_gemm", "sizem", "M", default=(128,))
    n: Numbers = _sizes("columns of D", "sizen", "N", default=(128,))
    k: Numbers = _sizes("length of the sum", "sizek", "K", default=(128,))
    lda: Numbers = _sizes("leading dimension of A; one that is too small is raised")
    ldb: Numbers = _sizes("leading dimension of B")
    ldc: Numbers = _sizes("leading dimension of C")
    ldd: Numbers = _sizes("leading dimension of D")
    lde: Numbers = _sizes("leading dimension of E")
    stride_a: Numbers = _sizes("elements from one A of the batch to the next")
    stride_b: Numbers = _sizes("the same for B")
    stride_c: Numbers = _sizes("the same for C")
    stride_d: Numbers = _sizes("the same for D")
    stride_e: Numbers = _sizes("the same for E")
    any_stride: bool = _switch("do not raise strides that are too small")
    batch_count: int = _flag(1, _whole(), "matrices in the batch", "batch")
    grouped_gemm: int = _flag(0, _count, "run one product for each of the repeated sizes")
    transA: str = _flag("N", _word("NTC", {"*": "N"}), "N, T (transpose) or C (conjugate transpose)")
    transB: str = _flag("N", _word("NTC", {"*": "N"}), "the same for B")
    alpha: float = _flag(1.0, _real(), "the factor of A B")
    alphai: float = _flag(0.0, _real(), "its imaginary part")
    beta: float = _flag(0.0, _real(), "the factor of C")
    betai: float = _flag(0.0, _real(), "its imaginary part")
    c_equal_d: bool = _switch("D overwrites C")

    precision: str = _flag("f16_r", _type, f"type of A, B, C and D: {', '.join(_TYPES)}", "r")
    a_type: str = _flag("", _type, "type of A")
    b_type: str = _flag("", _type, "type of B")
    c_type: str = _flag("", _type, "type of C")
    d_type: str = _flag("", _type, "type of D, which is C's too")
    compute_type: str = _flag("f32_r", _compute_type, ", ".join(_COMPUTE_TYPES))
    compute_input_typeA: str = _flag("", _type, "round A to this type first; f8_fnuz_r and bf8_fnuz_r too")
    compute_input_typeB: str = _flag("", _type, "the same for B")
    scale_type: str = _flag("", _type, "round alpha and beta to this type")
    initialization: str = _flag("hpl", _word(_INITIALIZATIONS), ", ".join(_INITIALIZATIONS))

    activation_type: str = _flag(
        "none",
        _word(("none", "relu", "gelu", "swish", "clamp", "sigmoid")),
        "relu, gelu, swish, clamp or sigmoid",
    )
    activation_arg1: float = _flag(0.0, _real(finite=False), "clamp's lower bound")
    activation_arg2: float = _flag(math.inf, _real(finite=False), "clamp's upper bound")
    bias_vector: bool = _switch("add a bias of length m; with --gradient, output its gradient")
    bias_type: str = _flag("", _type, "type of the bias (default: D's)")
    bias_source: str = _flag("d", _word("abd"), "a, b or d: the matrix that the bias gradient sums")
    scaleA: int = _flag(0, _scaling, "scale A by nothing (0), a scalar (1) or a vector of length m (2)")
    scaleB: int = _flag(0, _scaling, "the same for B, with a vector of length n")
    scaleC: bool = _switch("scale C by a scalar")
    scaleD: bool = _switch("scale D by a scalar")
    scaleE: bool = _switch("scale the E output by a scalar")
    scaleAlpha_vector: bool = _switch("scale each row of A B")
    amaxScaleA: bool = _switch("scale A by its largest magnitude")
    amaxScaleB: bool = _switch("the same for B")
    amaxD: bool = _switch("output the largest magnitude of D, before its scale")
    use_e: bool = _switch("output E, the activation's input; with --gradient, read it")
    aux_type: str = _flag("", _type, "type of E (default: D's)")
    gradient: bool = _switch("multiply by the activation's derivative at E")

    verify: bool = _switch("add the error columns; results are always verified", "v", "norm_check")
    iters: int = _flag(10, _whole(), "timed calls", "i")
    cold_iters: int = _flag(2, _whole(), "untimed calls before them", "j")
    adaptive: bool = _switch("time samples until they settle; not with --iters or --cold_iters")
    adaptive_warmup_time: float | None = _adaptive(_real(0), "ms of warm-up (default: 50)")
    adaptive_sample_time: float | None = _adaptive(_real(0), "ms in one sample (default: 1)")
    adaptive_measure_time: float | None = _adaptive(_real(0), "least ms to measure (default: 500)")
    adaptive_max_measure_time: float | None = _adaptive(_real(0), "most ms; 0 is no limit (default: 2000)")
    adaptive_min_iters: int | None = _adaptive(_whole(), "least timed calls (default: 10)")
    adaptive_max_iters: int | None = _adaptive(_whole(), "most timed calls; 0 is no limit (default: 0)")
    adaptive_noise_threshold: float | None = _adaptive(
        _real(0), "relative standard error that counts as converged; 0 runs to the limit (default: 0.01)"
    )
    adaptive_stability_threshold: float | None = _adaptive(
        _real(0), "variation of rel_iqr that counts as stable; 0 is off (default: 0.05)"
    )
    adaptive_stability_window: int | None = _adaptive(_whole(), "readings of rel_iqr tested (default: 32)")
    adaptive_stability_interval: int | None = _adaptive(_whole(), "samples to a reading (default: 16)")
    rotating: int = _flag(0, _whole(), "MiB of copies of the data that calls rotate through")
    flush: bool = _switch("flush the instruction cache before each call")
    use_gpu_timer: bool = _switch("time by device events, not by the host's clock")
    device: int = _flag(0, _whole(), "which of the target's devices")

    algo_method: str = _flag(
        "heuristic",
        _word(("heuristic", "all", "index"), numbered=True),
        "heuristic or index (our pick), or all (the fork tree, best first)",
    )
    requested_solution: int = _flag(1, _whole(-1), "leaves to time; -1 is all", "requested_solution_num")
    skip_slow_solution_ratio: float = _flag(
        0.0, _real(0, 1), "skip a leaf whose warm-up time, times this, is above the best one's"
    )
    splitk: Numbers = _flag((), _whole(0, 255), "blocks that share a sum (REDUCE)", "gsu_vector")
    wgm: Numbers = _flag((), _whole(0, 255), "tiles along n that are visited together (RASTER)", "wgm_vector")
    sm_count_target: int = _flag(0, _whole(), "pick kernels and size persistent grids for this many units")
    streamk_tile_scheduling: str = _flag(
        "auto", _word(("off", "on", "auto"), numbered=True), "off, on or auto (RASTER=streamk)"
    )
    workspace: int = _flag(0, _whole(), "most bytes of workspace; 0 is no limit", "user_allocated_workspace")
    print_kernel_info: bool = _switch("print each kernel's knobs")
    function: str = _flag("matmul", _word(("matmul",)), "matmul", "f")
    function_filter: str = _flag("", str, "run only functions whose name holds this text")
    log_function_name: bool = _switch("start each row with the function's name")

    target: str = _flag("", str, "such as sm_90, gfx942 or cpu (default: the best device here)")
    pins: tuple[str, ...] = _flag((), str, "knobs to fix, as K=V,...")
    max_solutions: int = _flag(32, _whole(), "most leaves that 'all' times; 0 is the whole tree")


_API_ONLY = "only selects a hipBLASLt API"
# Accepted, and noted wherever they are given: (reader, why they change nothing here).
NOTED: dict[str, tuple[Reader, str]] = {
    "api_method": (_word(("c", "mix", "cpp"), numbered=True), _API_ONLY),
    "use_user_args": (_truth, _API_ONLY),
    "batch_mode": (_whole(), _API_ONLY),
    "pointer_mode": (_whole(), _API_ONLY),
    "HMM": (_truth, "only selects HIP's managed memory; device memory is used"),
    "solution_index": (_whole(-1), "is another library's; our pick runs, and --pins selects another"),
    "swizzleA": (_truth, "only selects a hipBLASLt storage order; A stays column-major"),
    "swizzleB": (_truth, "only selects a hipBLASLt storage order; B stays column-major"),
}
FILE_FLAGS = {
    "log": "run each distinct problem of pasted commands or of a mask-32 log; - is standard input",
    "yaml": "the same for a list of problems, a Tests: file or a mask-64 log",
}

FIELDS = {each.name: each for each in fields(Options)}
READERS: dict[str, Reader] = {name: each.metadata["read"] for name, each in FIELDS.items()}
READERS |= {name: read for name, (read, _) in NOTED.items()} | dict.fromkeys(FILE_FLAGS, str)
NAMES = {name: name for name in READERS} | {"swizzle_a": "swizzleA", "swizzle_b": "swizzleB", "data": "yaml"}
NAMES |= {alias: name for name, each in FIELDS.items() for alias in each.metadata["aliases"]}


def is_flag(word: str) -> bool:
    return bool(re.match(r"--?(?!inf)[A-Za-z]", word))


def name_of(word: str) -> str | None:
    """The flag that a word such as `--lda=8` names, if it is a known one."""
    return NAMES.get(word.lstrip("-").partition("=")[0]) if is_flag(word) else None


def stands_alone(name: str) -> bool:
    return READERS[name] in (_truth, _count, _scaling)


def read_setting(key: str, texts: Sequence[str]) -> tuple[str, Any]:
    """The flag that `key` names, and its value."""
    if key not in NAMES:
        nearest = get_close_matches(key[:50], NAMES, 1)
        raise BenchError(
            f"{key[:50]!r} is not a supported flag" + "".join(f"; try {each}" for each in nearest)
        )
    name = NAMES[key]
    is_repeatable = name in FIELDS and isinstance(FIELDS[name].default, tuple)
    most = MOST_GROUPS if is_repeatable else 1
    if not 1 <= len(texts) <= most:
        raise BenchError(
            f"{key} takes {'one value' if most == 1 else f'1 to {most} values'}, not {len(texts)}"
        )
    values = []
    for text in texts:
        try:
            values.append(READERS[name](text))
        except ValueError as error:
            raise BenchError(f"{key} cannot be {text[:50]!r}: {str(error)[:200]}") from None
    return name, tuple(values) if is_repeatable else values[0]


def read_words(words: Sequence[str]) -> Settings:
    """Reads `-m 16 --transA=T -v`. Of a flag given twice the last counts, unless it is repeatable."""
    groups: list[list[str]] = []
    for word in words:
        if is_flag(word):
            groups.append(word.lstrip("-").split("=", 1))
        elif groups:
            groups[-1].append(word)
        else:
            raise BenchError(f"expected a flag, not {word[:50]!r}")
    settings: Settings = {}
    for key, *texts in groups:
        implied = ["1"] if key in NAMES and stands_alone(NAMES[key]) else []
        name, value = read_setting(key, texts or implied)
        settings[name] = settings.get(name, ()) + value if isinstance(value, tuple) else value
    return settings
