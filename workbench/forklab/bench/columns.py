"""A result in the original's columns. None is a value that nothing measured, and prints as nothing."""

from __future__ import annotations

import math
import statistics
from dataclasses import replace
from typing import Any

from forklab import env
from forklab.bench.problem import Problem, element_bytes
from forklab.bench.rig import Errors, Outcome
from forklab.bench.solutions import Solution, products
from forklab.engines import Plan
from forklab.knobs.schedule import Reduce
from forklab.measure import Measurement
from forklab.targets import Target
from forklab.tile.statements import Dot, flatten

Row = dict[str, Any]

_DESCRIPTION = (
    "transA transB grouped_gemm batch_count m n k alpha lda stride_a beta ldb stride_b ldc stride_c "
    "ldd stride_d a_type b_type c_type d_type compute_type scaleA scaleB scaleC scaleD amaxD "
    "swizzle_a swizzle_b activation_type bias_vector bias_type aux_type rotating_buffer flush use_gpu_timer"
)
_TILING = "tiles_per_cu tile0_gran tile1_gran cu_gran wave_gran total_gran mem_read_bytes mem_write_bytes"
_DIES = 8  # the original has columns for each die's clock; we read one clock, so it fills the first
# Of one multiprocessor: its SIMDs, and its operations in a cycle on f32 and, by matrix instructions, on f16.
_UNITS = {
    "sm_80": (4, 128, 2048),
    "sm_89": (4, 256, 512),
    "sm_90": (4, 256, 4096),
    "gfx90a": (4, 128, 1024),
    "gfx942": (4, 256, 2048),
    "gfx950": (4, 256, 4096),
    "gfx1100": (2, 256, 512),
    "gfx1201": (2, 256, 1024),
}


def row_of(problem: Problem, solution: Solution, result: Measurement, chip: Target) -> Row:
    """`chip` is the whole device, whatever part of it the plan was picked for."""
    options, us = problem.options, result.median_us
    row: Row = {"function": options.function} if options.log_function_name else {}
    known = vars(options) | {"swizzle_a": 0, "swizzle_b": 0, "rotating_buffer": options.rotating}
    row |= {name: _plain(known[name]) for name in _DESCRIPTION.split()}
    row |= {name: value for name, value in (("splitK", solution.splitk), ("wgm", solution.wgm)) if value}
    if env.bench_shows("PERF"):
        row |= {"num_cu": chip.units} | _tiling(problem, solution.plan, chip)
    if any(map(env.bench_shows, ("FREQ", "FREQ_ALL", "PERF"))):
        row |= _clocks(result)
    if env.bench_shows("PERF"):
        operands = [each.region.anchors[0].inputs[0].dtype for each in products(solution.plan.schedules)]
        row["efficiency"] = None
        if us and operands and result.clocks and chip.name in _UNITS:
            mhz = statistics.fmean(core for core, _ in result.clocks)
            peak_per_us = _at_clock(chip, mhz).peak_flops(operands[0]) / 1e6
            row["efficiency"] = 100 * problem.flops / us / peak_per_us
    row |= rates(problem, us)
    if options.adaptive:
        row |= {
            "batch": result.batch,
            "samples": len(result.samples),
            "hot_iters": result.batch * len(result.samples),
        }
        row |= {name: getattr(result, name) for name in ("mean_us", "min_us", "cv", "rel_iqr", "status")}
    if options.verify:
        row |= _errors(problem, result.errors if isinstance(result, Outcome) else None)
    return row if problem.count is None else row | {"call_count": problem.count}


def rates(problem: Problem, us: float | None) -> Row:
    """The original's GB is 2**30 bytes."""
    return {
        "hipblaslt-Gflops": us and problem.flops / us / 1e3,
        "hipblaslt-GB/s": us and problem.bytes / 2**30 / us * 1e6,
        "us": us,
    }


def _at_clock(chip: Target, mhz: float) -> Target:
    _, plain, matrix = (each * chip.units * mhz * 1e6 for each in _UNITS[chip.name])
    return replace(chip, plain_flops=plain, matrix_flops=matrix)


def text_of(row: Row, index: int) -> str:
    """The original's two lines, with its six digits."""
    cells = (
        "" if each is None else f"{each:g}" if isinstance(each, float) else str(each) for each in row.values()
    )
    return f"[{index}]:{','.join(row)}\n    {','.join(cells)}"


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return value[0] if len(value) == 1 else f"({','.join(map(str, value))})"
    return int(value) if isinstance(value, bool) else value


def _errors(problem: Problem, errors: Errors | None) -> Row:
    names = ("CPU-Gflops", "CPU-us", "norm_error", "atol", "rtol")
    if errors is None:
        return dict.fromkeys(names)
    speed = (problem.flops / errors.reference_us / 1e3, errors.reference_us)
    return dict(zip(names, (*speed, errors.norm, *(errors.tolerances or ("failed", "failed"))), strict=True))


def _clocks(result: Measurement) -> Row:
    core = _mean_and_median([mhz for mhz, _ in result.clocks])
    memory = _mean_and_median([mhz for _, mhz in result.clocks])
    row: Row = {"lowest_avg_freq": core[0], "lowest_median_freq": core[1]}
    if env.bench_shows("FREQ_ALL"):
        kinds = zip(("avg", "median"), core, strict=True)
        row = {f"{kind}_freq{die}": None if die else mhz for kind, mhz in kinds for die in range(_DIES)}
    return row | {"avg_MCLK": memory[0], "median_MCLK": memory[1]}


def _mean_and_median(readings: list[int]) -> tuple[int | None, int | None]:
    if not readings:
        return None, None
    return round(statistics.fmean(readings)), round(statistics.median(readings))


def _tiling(problem: Problem, plan: Plan, chip: Target) -> Row:
    """How evenly the tiles cover D and the chip, and the bytes that they ask for: counted, not measured."""
    options = problem.options
    found = [
        (each, dot)
        for each in plan.kernels
        if each.program
        for dot in flatten(each.program.body)
        if isinstance(dot, Dot)
    ]
    if not found or len(options.m) > 1:
        return dict.fromkeys(_TILING.split())
    (kernel, dot), (m,), (n,), (k,) = found[0], options.m, options.n, options.k
    sizes = {axis.name: axis.size for axis in dot.variable.axes}
    # Our kernel's rows are D's columns, and a complex element is two of its columns.
    down, across = m * (2 if options.d_type.endswith("_c") else 1) / sizes["n"], n / sizes["m"]
    splits = Reduce.parse(str(kernel.knobs["REDUCE"])).blocks
    per_unit = options.batch_count * math.ceil(down) * math.ceil(across) * splits / chip.units
    shares = [each / math.ceil(each) for each in (down, across, per_unit)]
    waves = kernel.source.launch.threads / chip.lanes / _UNITS.get(chip.name, (1,))[0]
    shares.append(min(1.0, math.floor(per_unit + 1) * waves))
    written = m * n * element_bytes(options.d_type)
    read = m * k * element_bytes(options.a_type) * math.ceil(across)
    read += n * k * element_bytes(options.b_type) * math.ceil(down)
    if options.beta or options.betai:
        read += written  # C is as large as D
    traffic = (options.batch_count * read, options.batch_count * written)
    return dict(zip(_TILING.split(), (per_unit, *shares, math.prod(shares), *traffic), strict=True))
