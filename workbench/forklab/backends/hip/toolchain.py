"""HIP source to a code object, and a code object to assembly. No GPU is needed."""

from __future__ import annotations

import os
import shutil
import struct
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from forklab.backends.code import Binary, Source
from forklab.errors import CompileError
from forklab.targets import Target

OPTIONS = (
    "-O3",
    "-std=c++17",
    "-munsafe-fp-atomics",  # unsafe only on host memory, and ours add into device memory
    "-fno-unroll-loops",  # but for those that ask: an unrolled sum holds all its turns' operands, and spills
)
_HIPRTC = (sys.executable, "-P", str(Path(__file__).with_name("rtc.py")))
# The source needs no header, and parsing hipRTC's own would take most of a build's time.
_HIPRTC_OPTIONS = ("--hiprtc-no-builtin-header",)
_CLANG_OPTIONS = ("-xhip", "--offload-device-only", "--no-gpu-bundle-output", "-nogpulib", "-nogpuinc")
# hipRTC crashes on a chip that is newer than itself, so it is never asked.
_FIRST_HIP_VERSION = {"gfx1201": (6, 3), "gfx950": (7, 0)}
_LLVM_VERSIONS = range(30, 19, -1)
_NOTE_SECTION, _METADATA_NOTE = 7, 32


def split_version(version: int) -> tuple[int, int, int]:
    return version // 10_000_000, version // 100_000 % 100, version % 100_000


@cache
def _hiprtc_version() -> tuple[int, int, int]:
    """All zeros with no ROCm or no hip-python."""
    result = subprocess.run(_HIPRTC, capture_output=True, check=False)
    return split_version(0 if result.returncode else int(result.stdout.split()[-1]))


def _llvm_tool(name: str) -> str | None:
    in_rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "llvm", "bin", name)
    candidates = (*(f"{name}-{version}" for version in _LLVM_VERSIONS), str(in_rocm), name)
    return next(filter(None, map(shutil.which, candidates)), None)


@cache
def _toolchain(arch: str) -> tuple[str, tuple[str, ...]]:
    """The compiler's name and version, and a command that builds standard input to standard output."""
    needed = _FIRST_HIP_VERSION.get(arch, (6, 0))
    if _hiprtc_version() >= needed:
        return "hipRTC {}.{}.{}".format(*_hiprtc_version()), (*_HIPRTC, *_HIPRTC_OPTIONS)
    if clang := _llvm_tool("clang"):
        version = _run([clang, "--version"], b"", f"{clang} does not run").stdout.decode().splitlines()[0]
        return version, (clang, *_CLANG_OPTIONS, "-c", "-", "-o", "-")
    raise CompileError(
        f"to build for {arch}, install ROCm {needed[0]}.{needed[1]} or later (and set ROCM_PATH unless it is "
        "in /opt/rocm), or clang and lld 20 or later (on Debian: apt install clang-22 lld-22 llvm-22)"
    )


def _run(command: Sequence[str], given: bytes, failure: str) -> subprocess.CompletedProcess[bytes]:
    result = subprocess.run(command, input=given, capture_output=True, check=False)
    if result.returncode:
        raise CompileError(
            f"{failure} (status {result.returncode}):\n{result.stderr.decode(errors='replace')}"
        )
    return result


def compiler(target: Target) -> str:
    return " ".join((_toolchain(target.arch)[0], *OPTIONS))


def build(source: Source, target: Target) -> Binary:
    """A code object; or, for a relocatable source, LLVM bitcode, which is what HIP's linker takes."""
    name, command = _toolchain(target.arch)
    options = (f"--offload-arch={target.arch}", *OPTIONS, *(["-fgpu-rdc"] if source.relocatable else []))
    result = _run([*command, *options], source.text.encode(), f"{name} rejected {source.name}")
    log = result.stderr.decode(errors="replace")
    if source.relocatable:
        return Binary(result.stdout, log=log)
    kernels = {each[".name"]: each for each in metadata(result.stdout)["amdhsa.kernels"]}
    if source.name not in kernels:
        raise CompileError(f'the source has no extern "C" kernel named {source.name}; it has {list(kernels)}')
    kernel = kernels[source.name]
    # Scratch memory holds spilled vector registers, and any array that did not fit in registers.
    return Binary(result.stdout, kernel[".vgpr_count"], kernel[".private_segment_fixed_size"], log)


def metadata(image: bytes) -> Any:
    """What the compiler recorded about the kernels: the MessagePack note of a 64-bit ELF file."""
    import msgpack

    table, entry_bytes, count = struct.unpack_from("<Q10xHH", image, 0x28)
    for entry in range(table, table + entry_bytes * count, entry_bytes):
        kind, offset, size = struct.unpack_from("<4xI16xQQ", image, entry)
        end = offset + size
        while kind == _NOTE_SECTION and offset < end:
            name_bytes, content_bytes, note = struct.unpack_from("<III", image, offset)
            content = offset + 12 + -(-name_bytes // 4) * 4
            if note == _METADATA_NOTE:
                return msgpack.unpackb(image[content : content + content_bytes])
            offset = content + -(-content_bytes // 4) * 4
    raise CompileError("the code object has no metadata")


def disassemble(binary: Binary, target: Target) -> str:
    tool = _llvm_tool("llvm-objdump")
    if tool is None:
        raise CompileError("llvm-objdump 20 or later is needed to show AMD assembly: install ROCm or LLVM")
    command = [tool, "--disassemble", f"--mcpu={target.arch}", "-"]
    listing = _run(command, binary.image, f"{tool} cannot read {target.arch} code").stdout.decode()
    # Each line ends with its address and encoding, and the last instruction is followed by padding.
    lines = [line.partition("//")[0].rstrip() for line in listing.partition(".text:")[2].splitlines()]
    while lines and lines[-1].strip() in ("s_nop 0", "s_code_end", "...", ""):
        lines.pop()
    return "\n".join(lines).strip() + "\n"
