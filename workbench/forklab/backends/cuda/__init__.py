"""NVIDIA GPUs: NVRTC builds, nvdisasm disassembles and the driver API runs. None needs PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec

from forklab.backends.cuda.toolchain import build, compiler, disassemble
from forklab.backends.device import Device
from forklab.backends.gpu import lower

__all__ = ["build", "compiler", "devices", "disassemble", "lower"]


def devices() -> Sequence[Device]:
    if not (find_spec("cuda") and find_spec("cuda.bindings")):
        return ()
    from forklab.backends.cuda.device import find_devices

    return find_devices()
