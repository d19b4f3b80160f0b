"""A plan as files that any program can launch: each kernel's source and binary, and `plan.json`."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from forklab import __version__, backends
from forklab.backends.arrays import Layout
from forklab.backends.code import Launch, TensorMap
from forklab.backends.executor import Executor
from forklab.engines import Plan
from forklab.errors import CompileError
from forklab.graph import Tensor
from forklab.tile import Buffer

FORMAT_VERSION = 1
# The endings of a source, a binary and a relocatable binary.
_SUFFIXES = {"cuda": ("cu", "cubin", "o"), "hip": ("hip", "hsaco", "bc")}


@dataclass(frozen=True)
class Argument:
    """One parameter of a kernel: a pointer, or a tensor map that the launcher encodes from `tensor_map`."""

    name: str
    bytes: int  # of the parameter itself
    memory: str  # "input", "output" or "workspace"
    index: int  # among the plan's inputs or outputs
    offset: int  # bytes into that memory
    tensor_map: dict[str, Any] | None = None


@dataclass(frozen=True)
class KernelBinary:
    """One launch of a plan, with all that it takes to make it. An unknown count is None."""

    name: str
    entry: str
    launch: Launch
    arguments: tuple[Argument, ...]
    registers: int | None
    spilled_bytes: int | None
    relocatable: bool
    source: str = field(repr=False)
    image: bytes = field(repr=False)

    def __str__(self) -> str:
        launch, kind = self.launch, "relocatable" if self.relocatable else "loadable"
        clusters = f" in clusters of {launch.cluster}" if launch.cluster > 1 else ""
        lines = [
            f"{self.name}: {len(self.image)} bytes, {kind}, entry {self.entry}",
            f"  {launch.blocks} blocks of {launch.threads} threads{clusters}",
            f"  {self.registers} registers, {launch.shared_bytes} bytes shared, {self.spilled_bytes} spilled",
        ]
        for each in self.arguments:
            place = (
                f"workspace + {each.offset}" if each.memory == "workspace" else f"{each.memory} {each.index}"
            )
            lines.append(f"  {each.name}: {'tensor map of' if each.tensor_map else 'pointer to'} {place}")
        return "\n".join(lines)


def kernel_binaries(plan: Plan, *, relocatable: bool = False) -> list[KernelBinary]:
    """The plan's launches, in order. A relocatable binary has the counts of the loadable one."""
    if plan.target.backend not in _SUFFIXES:
        raise CompileError("a CPU plan runs only inside forklab; name a GPU target, such as sm_90 or gfx942")
    executor = plan.executor
    names = [kernel.name for kernel in plan.kernels if kernel.source.launch.blocks]
    binaries: list[KernelBinary] = []
    for name, step, places in zip(names, executor.steps, executor.places, strict=True):
        source, binary = step.source, step.binary
        linkable = backends.build(replace(source, relocatable=True), plan.target) if relocatable else binary
        binaries.append(
            KernelBinary(
                name,
                source.name,
                replace(source.launch, dependent=source.launch.dependent and bool(binaries)),
                tuple(_argument(*pair, executor) for pair in zip(source.arguments, places, strict=True)),
                binary.registers,
                binary.spilled_bytes,
                relocatable,
                source.text,
                linkable.image,
            )
        )
    return binaries


def export(plan: Plan, directory: str | os.PathLike[str], *, relocatable: bool = False) -> list[Path]:
    """Writes the plan into `directory`, and returns the files' paths. No device is needed."""
    files: dict[str, bytes] = {}
    kernels = []
    for binary in kernel_binaries(plan, relocatable=relocatable):
        source, loadable, linkable = (f"{binary.name}.{each}" for each in _SUFFIXES[plan.target.backend])
        image = linkable if relocatable else loadable
        files |= {source: binary.source.encode(), image: binary.image}
        kernels.append(asdict(binary) | {"source": source, "image": image})

    graph, executor = plan.graph, plan.executor
    document = {
        "format": "forklab-export",
        "version": FORMAT_VERSION,
        "forklab": __version__,
        "graph": graph.name,
        "target": plan.target.name,
        "arch": plan.target.arch,
        "compiler": backends.compiler(plan.target),
        "inputs": [_tensor(each) for each in graph.inputs],
        "outputs": [
            _tensor(each) | {"home": _place(home, executor)}
            for each, home in zip(graph.outputs, executor.homes, strict=True)
        ],
        "workspace": {"bytes": executor.workspace.bytes, "zeroed_bytes": executor.workspace.zeroed_bytes},
        "kernels": kernels,
        "pins": plan.pins,
    }
    files["plan.json"] = (json.dumps(document, indent=2) + "\n").encode()
    folder = Path(directory).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise CompileError(f"cannot write the plan into the directory {folder}: {error.strerror}") from None
    return [folder / name for name in files]


def _tensor(tensor: Tensor) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "dtype": tensor.dtype.name,
        "shape": tensor.shape,
        "strides": tensor.strides,
        "alignment": tensor.alignment,
        "bytes": Layout.of(tensor).bytes,
    }


def _place(position: int, executor: Executor) -> dict[str, Any]:
    """Where an entry of the executor's table of addresses points."""
    inputs, outputs = len(executor.inputs), len(executor.outputs)
    if position < inputs:
        return {"memory": "input", "index": position, "offset": 0}
    if position < inputs + outputs:
        return {"memory": "output", "index": position - inputs, "offset": 0}
    offsets = list(executor.workspace.offsets.values())
    return {"memory": "workspace", "index": 0, "offset": offsets[position - inputs - outputs]}


def _argument(argument: Buffer | TensorMap, position: int, executor: Executor) -> Argument:
    pointer = Argument(argument.name, 8, **_place(position, executor))
    if isinstance(argument, Buffer):
        return pointer
    layout = {name: getattr(argument, name) for name in ("shape", "byte_strides", "box", "swizzle_bytes")}
    layout["element_bytes"] = argument.dtype.bytes_for(1)
    return replace(pointer, bytes=128, offset=pointer.offset + argument.byte_offset, tensor_map=layout)
