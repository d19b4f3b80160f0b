"""The CPU backend: tile programs as Python that numba compiles. See docs/cpu.md."""

from __future__ import annotations

import hashlib
from functools import cache
from importlib import metadata, resources

import llvmlite.binding as llvm

from forklab.backends.code import Binary, Source
from forklab.backends.cpu.device import CpuDevice
from forklab.backends.cpu.host import host
from forklab.backends.cpu.source import lower
from forklab.targets import Target

__all__ = ["build", "compiler", "devices", "disassemble", "lower"]


@cache
def _toolchain() -> str:
    """A kernel's source only names its intrinsics, so the code behind them is part of the compiler."""
    names = ("arithmetic", "dialect", "elements", "memory", "toolchain", "vectors")
    intrinsics = b"".join((resources.files(__name__) / f"{name}.py").read_bytes() for name in names)
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("numba", "llvmlite"))
    return f"{versions}, intrinsics {hashlib.sha256(intrinsics).hexdigest()[:12]}"


def compiler(target: Target) -> str:
    features = hashlib.sha256(",".join(host().features).encode()).hexdigest()[:12]
    return f"{_toolchain()}, {host().triple} {host().model} with features {features}"


def build(source: Source, target: Target) -> Binary:
    """llvmlite has no disassembler, so the binary's log keeps the LLVM module that it was made from."""
    from forklab.backends.cpu.toolchain import optimised  # imports numba, which a cached kernel never needs

    module = optimised(source)
    text = str(module)
    return Binary(host().machine().emit_object(module), log=text)


def disassemble(binary: Binary, target: Target) -> str:
    return str(host().machine().emit_assembly(llvm.parse_assembly(binary.log)))


def devices() -> list[CpuDevice]:
    return [CpuDevice()]
