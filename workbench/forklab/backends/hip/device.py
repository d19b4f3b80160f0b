"""An AMD GPU, through hip-python."""

from __future__ import annotations

import threading
from typing import Any, Self

from rocm.bindings import hip

from forklab import logs
from forklab.backends.code import Binary, Source
from forklab.backends.device import Reading
from forklab.backends.driver import ArgumentBlock, DriverDevice
from forklab.backends.hip import sensors
from forklab.backends.hip.toolchain import split_version
from forklab.errors import DeviceError
from forklab.targets import TARGETS

log = logs.logger(__name__)

# Where HIP's name is not CUDA's, or is that of a call with other parameters.
_HIP_NAMES = {
    "CtxSynchronize": "DeviceSynchronize",
    "EventCreate": "EventCreateWithFlags",
    "GraphInstantiate": "GraphInstantiateWithFlags",
    "MemAlloc": "Malloc",
    "MemFree": "Free",
    "StreamCreate": "StreamCreateWithFlags",
}
_MOST_THREADS = 2**32 - 1  # in a grid


def _checked(name: str, *arguments: Any) -> Any:
    status, *results = getattr(hip, f"hip{name}")(*arguments)
    if status:
        hip.hipGetLastError()  # or PyTorch would find it there, and take it for its own
        raise DeviceError(f"hip{name} failed: {status.name}")
    return results[0] if results else None


def find_devices() -> list[HipDevice]:
    try:
        count = _checked("GetDeviceCount")
    except (RuntimeError, DeviceError) as error:  # no ROCm, or no card
        log.info("no AMD device: %s", error)
        return []
    found = []
    for index in range(count):
        try:
            found.append(HipDevice(index))
        except DeviceError as error:
            log.warning("hip:%d is left out: %s", index, error)
    return found


class HipDevice(DriverDevice):
    relaxed_capture = hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed

    def __init__(self, index: int) -> None:
        super().__init__()
        properties = _checked("GetDeviceProperties", index)
        arch = properties.gcnArchName.partition(":")[0]  # as in "gfx942:sramecc+:xnack-"
        if arch not in TARGETS:
            raise DeviceError(f"no target runs on {properties.name}, which is a {arch}")
        self.index, self.target = index, TARGETS[arch]
        self.name = properties.name or arch
        self.memory_bytes = properties.totalGlobalMem
        # The partitions of one card, and cards that report no UUID, differ only by their place on the bus.
        self._bus_id = str(_checked("DeviceGetPCIBusId", 32, index))
        self.uuid = f"GPU-{_checked('DeviceGetUuid', index).bytes.decode(errors='replace')}@{self._bus_id}"
        self.driver = "HIP {}.{}".format(*split_version(_checked("RuntimeGetVersion")))
        self._thread = threading.local()

    def __enter__(self) -> Self:
        previous = _checked("GetDevice")
        _checked("SetDevice", self.index)
        vars(self._thread).setdefault("previous", []).append(previous)
        return self

    def __exit__(self, *failure: object) -> None:
        hip.hipSetDevice(self._thread.previous.pop())

    def call(self, name: str, *arguments: Any) -> Any:
        with self:
            return _checked(_HIP_NAMES.get(name, name), *arguments)

    def reading(self) -> Reading | None:
        return sensors.reading(self._bus_id)

    def processes(self) -> list[int]:
        return sensors.processes(self._bus_id)

    def load(self, source: Source, binary: Binary) -> HipKernel:
        return HipKernel(self, source, binary)


class HipKernel:
    def __init__(self, device: HipDevice, source: Source, binary: Binary) -> None:
        launch = source.launch
        if launch.blocks * launch.threads > _MOST_THREADS:
            raise DeviceError(
                f"{source.name} has {launch.blocks} blocks of {launch.threads}; HIP stops at 2^32 threads"
            )
        self._name, self._image = source.name, binary.image  # HIP does not promise to copy the image
        module = device.call("ModuleLoadData", self._image)
        device.release_with(self, "ModuleUnload", module)
        function = device.call("ModuleGetFunction", module, source.name.encode())
        self._configuration = (function, launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes)
        self._block = ArgumentBlock(len(source.arguments))

    def launch(self, addresses: tuple[int, ...], stream: int) -> None:
        self._block.values[:] = addresses
        try:
            _checked("ModuleLaunchKernel", *self._configuration, stream, self._block.address, None)
        except DeviceError as error:
            raise DeviceError(f"{self._name} did not launch: {error}") from None
