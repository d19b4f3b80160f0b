"""Runs generated CUDA and HIP source on the host, lane by lane.

Nothing here reads the generator's tables: the lane layouts, and their sources, are in runtime/*_matrix.cpp.
The emulator is as unkind as a GPU is allowed to be. Shared memory and registers start as NaN, warps drift
apart, asynchronous work takes effect late, and every access is checked. It does not model the ordering of
global memory between blocks, which run one cluster after another, nor anything that the device compiler does.
"""

import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from forklab.backends.arrays import Layout
from forklab.backends.code import TensorMap
from forklab.graph import random_inputs, reference
from forklab.measure import tolerance

from . import build
from .ptx import EmulationError, require

__all__ = ["EmulationError", "error_of", "run", "run_plan"]


def run(source, target, arrays, *, reverse=False, eager=False):
    """Runs one kernel in place on `arrays`, a dense array for each buffer's name.

    A buffer with no array gets a new one in `arrays`, of bytes: zeros if its role is "zeroed", else poison.
    `reverse` runs the last block, warp and lane first. `eager` makes asynchronous work take effect at once.
    """
    launch = source.launch
    _check_launch(launch, target)
    buffers = {_buffer_of(each).name: _buffer_of(each) for each in source.arguments}
    flags = (launch.dependent, reverse, eager)
    job = [launch.blocks, launch.threads, launch.shared_bytes, launch.cluster, target.lanes, *map(int, flags)]
    for buffer in buffers.values():
        job += ["buffer", buffer.name, buffer.role, buffer.bytes, buffer.alignment]
    for argument in source.arguments:
        position = list(buffers).index(_buffer_of(argument).name)
        job += _describe_map(argument, position) if isinstance(argument, TensorMap) else ["pointer", position]

    library = build.kernel(source, target)
    with tempfile.TemporaryDirectory() as folder:
        memories = [_memory_of(buffer, arrays) for buffer in buffers.values()]
        for position, (buffer, memory) in enumerate(zip(buffers.values(), memories, strict=True)):
            Path(folder, str(position)).write_bytes(bytes(buffer.alignment) + memory.tobytes())
        words = " ".join(map(str, job))
        done = subprocess.run(
            [build.runtime(), library], input=words, cwd=folder, capture_output=True, text=True, check=False
        )
        if done.returncode:
            report = build.with_source_lines(done.stderr, library, source) or f"status {done.returncode}"
            raise EmulationError(f"{source.name}: {report}")
        for position, (buffer, memory) in enumerate(zip(buffers.values(), memories, strict=True)):
            if buffer.role not in ("input", "produced"):
                memory[:] = np.fromfile(Path(folder, str(position)), np.uint8, offset=buffer.alignment)


def run_plan(plan, *arrays, rewrite=None, **options):
    """The plan's outputs, as a list. `rewrite` edits each kernel's text; `options` are those of `run`."""
    stored, scratch = {}, {}
    for tensor, array in zip(plan.graph.inputs, plan.graph.arguments(arrays), strict=True):
        layout = Layout.of(tensor)
        stored[tensor] = layout.storage(layout.conform(array))
    for kernel in plan.kernels:
        piece, source = kernel.piece, kernel.source
        for tensor in piece.writes:
            stored.setdefault(tensor, np.full(Layout.of(tensor).bytes, 0xFF, np.uint8))
        named = scratch.setdefault(piece.name, {})
        for buffer in map(_buffer_of, source.arguments):
            if buffer.role not in ("scratch", "zeroed"):
                named[buffer.name] = stored[
                    (piece.writes if buffer.role == "output" else piece.reads)[buffer.slot]
                ]
        run(replace(source, text=rewrite(source.text)) if rewrite else source, plan.target, named, **options)
    for kernel in plan.kernels:
        for buffer in map(_buffer_of, kernel.source.arguments):
            is_dirty = buffer.role == "zeroed" and scratch[kernel.piece.name][buffer.name].any()
            require(not is_dirty, f"{kernel.name} does not leave {buffer.name} zero")
    results = zip(plan.graph.outputs, plan.space.partitioner.results, strict=True)
    return [Layout.of(output).view(stored[result]) for output, result in results]


def error_of(plan, seed=0, **options):
    """The largest share of its tolerance that an element uses on random inputs. Below 1 is right."""
    arrays = random_inputs(plan.graph, seed)
    outputs = run_plan(plan, *arrays, **options)
    worst = 0.0
    for tensor, got, exact in zip(plan.graph.outputs, outputs, reference(plan.graph, arrays), strict=True):
        relative = tolerance.relative_tolerance(tensor, plan.gates)
        expected, scale = tolerance.expected_and_scale(tensor, exact, np)
        with np.errstate(all="ignore"):
            got = got.astype(np.float64).transpose(tolerance.storage_order(tensor)).reshape(-1)
            shares = abs(got - expected) / (relative * scale + tolerance.absolute_tolerance(tensor, relative))
        shares[(got == expected) | (np.isnan(got) & np.isnan(expected))] = 0
        worst = max(worst, np.nan_to_num(shares, nan=np.inf).max(initial=0))
    return worst


def _buffer_of(argument):
    return argument.buffer if isinstance(argument, TensorMap) else argument


def _memory_of(buffer, arrays):
    if buffer.name not in arrays:
        require(buffer.role not in ("input", "produced"), f"no array for the input {buffer.name}")
        arrays[buffer.name] = np.full(buffer.bytes, 0 if buffer.role == "zeroed" else 0xFF, np.uint8)
    array = arrays[buffer.name]
    in_memory_order = array.transpose(np.argsort(array.strides)[::-1]) if array.ndim else array
    require(in_memory_order.flags.c_contiguous, f"the array for {buffer.name} is not dense")
    require(array.nbytes >= buffer.bytes, f"{buffer.name} needs {buffer.bytes} bytes, not {array.nbytes}")
    return in_memory_order.reshape(-1).view(np.uint8)[: buffer.bytes]


def _check_launch(launch, target):
    require(1 <= launch.threads <= 1024, f"a block cannot have {launch.threads} threads")
    require(0 <= launch.blocks < 2**31, f"a grid cannot have {launch.blocks} blocks")
    require(
        launch.shared_bytes <= target.shared_bytes,
        f"{launch.shared_bytes} bytes of shared memory is too much",
    )
    require(
        launch.cluster <= 16 and launch.blocks % launch.cluster == 0, "the clusters do not divide the grid"
    )


def _describe_map(tensor_map, position):
    """The job's words for a tensor map, if cuTensorMapEncodeTiled would take it."""
    width = tensor_map.dtype.bytes_for(1)
    shape, strides, box = tensor_map.shape, tensor_map.byte_strides, tensor_map.box
    swizzle = tensor_map.swizzle_bytes
    rules = {
        "the rank is 1 to 5": 1 <= len(shape) == len(box) == len(strides) + 1 <= 5,
        "the address is a multiple of 16": tensor_map.buffer.alignment % 16
        == tensor_map.byte_offset % 16
        == 0,
        "sizes are 1 to 2^32": all(1 <= each <= 2**32 for each in shape),
        "strides are multiples of 16, below 2^40": all(
            0 <= each < 2**40 and each % 16 == 0 for each in strides
        ),
        "the box's sizes are 1 to 256": all(1 <= each <= 256 for each in box),
        "the box's rows are multiples of 16 bytes": box[0] * width % 16 == 0,
        "the box's rows fit the swizzle": swizzle == 0
        or (swizzle in (32, 64, 128) and box[0] * width <= swizzle),
    }
    for rule, holds in rules.items():
        require(holds, f"the tensor map {tensor_map.name} breaks the rule that {rule}")
    axes = [word for axis in zip(shape, (width, *strides), box, strict=True) for word in axis]
    return ["map", position, tensor_map.byte_offset, len(shape), width, swizzle, *axes]
