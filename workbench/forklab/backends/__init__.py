"""From a tile program to source, a binary and a launch, on CUDA, HIP or the CPU."""

from __future__ import annotations

import importlib
import json
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Protocol, cast

from forklab import targets
from forklab.backends.code import Binary, Source
from forklab.backends.device import Device
from forklab.cache import on_disk
from forklab.errors import DeviceError
from forklab.targets import Target

if TYPE_CHECKING:
    from forklab.tile import Program

BACKENDS = ("cuda", "hip", "cpu")  # in order of preference
CACHE_VERSION = 1
_NEEDS = {
    "cuda": "Running on NVIDIA needs a driver for CUDA 13 and forklab's `cuda` extra",
    "hip": "Running on AMD needs ROCm 6 or later, in /opt/rocm or $ROCM_PATH. "
    "FORKLAB_LOG_LEVEL=info says why no device was found",
}


class Backend(Protocol):
    """What each of the packages `cuda`, `hip` and `cpu` exports. Importing one loads no toolchain."""

    def lower(self, program: Program, target: Target) -> Source: ...

    def compiler(self, target: Target) -> str:
        """The toolchain, its version and its options: all but the source that decides a binary."""

    def build(self, source: Source, target: Target) -> Binary: ...

    def disassemble(self, binary: Binary, target: Target) -> str: ...

    def devices(self) -> Sequence[Device]:
        """The devices present: none, and no error, without a driver."""


def _backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"forklab.backends.{name}"))


def lower(program: Program, target: Target) -> Source:
    """The program as source text. This needs no toolchain."""
    return _backend(target.backend).lower(program, target)


def compiler(target: Target) -> str:
    """The toolchain that builds for the target, with its version and options."""
    return _backend(target.backend).compiler(target)


def identity(target: Target) -> str:
    """All of the machine that a kernel's offers and source can depend on. This needs no GPU toolchain."""
    return repr(vars(target)) + (compiler(target) if target.backend == "cpu" else "")


def build(source: Source, target: Target) -> Binary:
    """The compiled kernel, from the disk cache if this compiler has built this text for this chip before."""
    key = [CACHE_VERSION, compiler(target), target.arch, source.name, source.text, source.relocatable]

    def compiled() -> bytes:
        fields = dict(vars(_backend(target.backend).build(source, target)))
        image: bytes = fields.pop("image")
        return json.dumps(fields).encode() + b"\n" + image

    header, _, image = on_disk("binaries", key, compiled).partition(b"\n")
    return Binary(image, **json.loads(header))


def disassemble(binary: Binary, target: Target) -> str:
    return _backend(target.backend).disassemble(binary, target)


@cache
def _devices_of(backend: str) -> tuple[Device, ...]:
    return tuple(_backend(backend).devices())


def devices() -> list[Device]:
    """Every device present, GPUs first."""
    return [each for backend in BACKENDS for each in _devices_of(backend)]


def default_target() -> Target:
    """The target of the best device present."""
    return next(found[0].target for backend in BACKENDS if (found := _devices_of(backend)))


def target_or_default(wanted: str | Target | None) -> Target:
    return default_target() if wanted is None else targets.target(wanted)


def devices_for(target: Target) -> list[Device]:
    """The devices that can run what is built for the target."""
    return [each for each in _devices_of(target.backend) if each.runs(target)]


def find_device(target: Target, wanted: Device | int | str | None = None) -> Device:
    """The device with this index or label ("cuda:1"), or else the first that runs the target."""
    able = devices_for(target)
    for each in able:
        if wanted in (None, each, each.index, str(each.index), each.label, target.backend):
            return each
    which = "no device here" if wanted is None else f"no device {wanted!r} that"
    advice = "" if _devices_of(target.backend) else f". {_NEEDS[target.backend]}"
    raise DeviceError(
        f"{which} runs {target.name}; the devices are {', '.join(map(repr, devices()))}{advice}"
    )
