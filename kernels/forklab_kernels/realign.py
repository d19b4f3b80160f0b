"""PAD: copies of operands in workspace, with the summed side contiguous and every row aligned."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from forklab.engines import Region
from forklab.graph import Tensor
from forklab.tile import Array, Buffer, Load, Program, Value, ceil_div
from forklab.tile.access import LINE_BITS, VECTOR_BITS
from forklab_kernels.formulas import Formulas, Indices, element
from forklab_kernels.rowwise.matrix import Matrix
from forklab_kernels.rowwise.program import pointwise
from forklab_kernels.schedule import Schedule, at_least


def aligned_copies(formulas: Formulas, operands: Mapping[Tensor, int]) -> dict[Tensor, Array]:
    """Workspace for each operand that needs it, given the dimension that should be contiguous."""
    copies: dict[Tensor, Array] = {}
    for tensor, inner in operands.items():
        unit, array = VECTOR_BITS // tensor.dtype.bits, formulas.array(tensor)
        if array and _is_aligned(array, inner):
            continue
        # The copy engine is quickest on rows that start a line of the cache, but short ones would swell.
        line = LINE_BITS // tensor.dtype.bits
        unit = line if tensor.shape[inner] > 8 * line else unit
        strides, step = [1] * tensor.ndim, ceil_div(tensor.shape[inner], unit) * unit
        for dim in reversed(range(tensor.ndim)):
            if dim != inner:
                strides[dim], step = step, step * tensor.shape[dim]
        buffer = Buffer(f"aligned{len(copies)}", "scratch", 0, tensor.dtype, step)
        copies[tensor] = Array(buffer, tensor.shape, tuple(strides))
    return copies


def _row_step(array: Array, inner: int) -> int:
    """Rows along dimension `inner` start multiples of this apart; 0 if there is only one."""
    return math.gcd(
        *(each for dim, each in enumerate(array.strides) if dim != inner and array.shape[dim] > 1)
    )


def _is_aligned(array: Array, inner: int) -> bool:
    step_bits = math.gcd(array.offset, _row_step(array, inner)) * array.dtype.bits
    return array.strides[inner] == 1 and math.gcd(array.buffer.alignment * 8, step_bits) % VECTOR_BITS == 0


def copy_programs(region: Region, copies: Mapping[Tensor, Array], main: Schedule) -> list[Program]:
    return [_copy(Formulas(region), tensor, array, main) for tensor, array in copies.items()]


def _copy(formulas: Formulas, tensor: Tensor, array: Array, main: Schedule) -> Program:
    """It writes the padding too, so that every vector of the copy is whole."""
    inner, unit = array.strides.index(1), VECTOR_BITS // tensor.dtype.bits
    shape = tuple(
        ceil_div(size, unit) * unit if dim == inner else size for dim, size in enumerate(array.shape)
    )
    matrix = Matrix(shape, tuple(dim for dim in range(len(shape)) if dim != inner), (inner,))

    def results(indices: Indices, mask: Indices) -> list[tuple[Load, Value]]:
        return [(element(replace(array, shape=shape), indices, mask), formulas.at(tensor, indices))]

    source = formulas.array(tensor)
    if source is not None and source.strides[inner] != 1:
        knobs = {"WORK": "t32x8", "TILE": f"f2x{unit}", "STORE": "smem"}
    else:
        # A lane takes only what one load can bring, so that a warp's load touches few lines of the cache.
        run = max(math.gcd(unit, _row_step(source, inner) if source else 0), unit // 8)
        across = min(at_least(shape[inner] // run), 256)
        knobs = {"WORK": f"t{256 // across}x{across}", "TILE": f"f{2 * unit // run}x{run}"}
    schedule = Schedule.of(main.target, knobs | {"PDL": main.chosen.get("PDL", "")})
    return pointwise(f"{formulas.region.name}__{array.buffer.name}", matrix, results, schedule)
