"""AMD GPUs: hipRTC or clang builds, llvm-objdump disassembles, and the HIP runtime runs."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec

from forklab.backends.device import Device
from forklab.backends.gpu import lower
from forklab.backends.hip.toolchain import build, compiler, disassemble

__all__ = ["build", "compiler", "devices", "disassemble", "lower"]


def devices() -> Sequence[Device]:
    if not (find_spec("rocm") and find_spec("rocm.bindings")):
        return ()
    from forklab.backends.hip.device import find_devices

    return find_devices()
