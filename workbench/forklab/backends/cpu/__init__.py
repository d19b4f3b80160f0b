"""The CPU backend: tile programs as Python that numba compiles. See docs/cpu.md.

Its parts are imported as they are needed: work on a GPU loads no LLVM, and a cached kernel loads no numba.
"""

from __future__ import annotations

import hashlib
from functools import cache
from importlib import metadata, resources

from forklab.backends.code import Binary, Source
from forklab.backends.cpu.host import host
from forklab.backends.device import Device
from forklab.targets import Target
from forklab.tile import Program


def lower(program: Program, target: Target) -> Source:
    from forklab.backends.cpu.source import write_source

    return write_source(program)


def compiler(target: Target) -> str:
    features = hashlib.sha256(",".join(host().features).encode()).hexdigest()[:12]
    return f"{_toolchain()}, {host().triple} {host().model} with features {features}"


@cache
def _toolchain() -> str:
    """A kernel's source only names its intrinsics, so the code behind them is part of the compiler."""
    names = ("arithmetic", "dialect", "elements", "host", "memory", "toolchain", "vectors")
    intrinsics = b"".join((resources.files(__name__) / f"{name}.py").read_bytes() for name in names)
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("numba", "llvmlite"))
    return f"{versions}, intrinsics {hashlib.sha256(intrinsics).hexdigest()[:12]}"


def build(source: Source, target: Target) -> Binary:
    """llvmlite has no disassembler, so the binary's log keeps the LLVM module that it was made from."""
    from forklab.backends.cpu.toolchain import optimised

    module = optimised(source)
    text = str(module)
    return Binary(host().machine().emit_object(module), log=text)


def disassemble(binary: Binary, target: Target) -> str:
    import llvmlite.binding as llvm

    return str(host().machine().emit_assembly(llvm.parse_assembly(binary.log)))


def devices() -> list[Device]:
    from forklab.backends.cpu.device import CpuDevice

    return [CpuDevice()]
