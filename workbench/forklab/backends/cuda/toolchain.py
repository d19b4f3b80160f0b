"""CUDA source to a cubin, and a cubin to SASS. No GPU is needed."""

from __future__ import annotations

import importlib
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from forklab.backends.code import Binary, Source
from forklab.errors import CompileError
from forklab.targets import Target

# We cache binaries ourselves. NVRTC's own cache would start the driver in every process that builds.
OPTIONS = ("--std=c++17", "--ptxas-options=-v", "--no-cache")
_INSTALL = "install forklab's `cuda` extra"


@cache
def _nvrtc() -> Any:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # loads the library
    except (ImportError, RuntimeError) as error:
        raise CompileError(f"NVRTC is needed to build for NVIDIA GPUs: {_INSTALL} ({error})") from error
    return nvrtc


def compiler(target: Target) -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"NVRTC {major}.{minor} {' '.join(OPTIONS)}"


def build(source: Source, target: Target) -> Binary:
    nvrtc = _nvrtc()
    options = [option.encode() for option in (f"--gpu-architecture={target.arch}", *OPTIONS)]
    options += [b"--relocatable-device-code=true"] * source.relocatable
    _, program = nvrtc.nvrtcCreateProgram(source.text.encode(), f"{source.name}.cu".encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(f"NVRTC rejected {source.name} ({status.name}):\n{text}")
        image = _read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    registers = [int(count) for count in re.findall(r"Used (\d+) registers", text)]
    spills = [int(count) for count in re.findall(r"(\d+) bytes spill stores", text)]
    return Binary(image, max(registers, default=None), max(spills, default=None), text)


def _read(get_size: Any, get_content: Any, program: Any) -> bytes:
    content = bytearray(get_size(program)[1])
    get_content(program, content)
    return bytes(content)


def disassemble(binary: Binary, target: Target) -> str:
    _nvrtc()
    tool = importlib.import_module("cuda.pathfinder").find_nvidia_binary_utility("nvdisasm")
    if tool is None:
        raise CompileError(f"nvdisasm is needed to show SASS: {_INSTALL}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(binary.image)
        result = subprocess.run([tool, "--print-code", path], capture_output=True, text=True, check=False)
    if result.returncode:
        raise CompileError(f"nvdisasm failed: {result.stderr.strip()}")
    return result.stdout
