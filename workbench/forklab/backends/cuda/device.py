"""An NVIDIA GPU, through the driver API on the primary context, which PyTorch also uses."""

from __future__ import annotations

import ctypes
import math
import uuid
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from cuda.bindings import driver

from forklab import logs
from forklab.backends.code import Binary, Launch, Source, TensorMap
from forklab.backends.device import Reading
from forklab.backends.driver import ArgumentBlock, DriverDevice
from forklab.dtypes import f64
from forklab.errors import DeviceError
from forklab.targets import TARGETS, Target

_TENSOR_MAP_BYTES = 128
_L2_PROMOTION = driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B
_launch = driver.cuLaunchKernelEx
_replace_address = driver.cuTensorMapReplaceAddress


def _checked(name: str, *arguments: Any) -> Any:
    status, *results = getattr(driver, f"cu{name}")(*arguments)
    if status:
        raise DeviceError(f"cu{name} failed: {status.name}")
    return results[0] if results else None


def _loads_on(capability: tuple[int, int], target: Target) -> bool:
    """A cubin runs on later chips of its major version, unless it uses one chip's own features ("a")."""
    major, minor = divmod(int(target.arch.removeprefix("sm_").removesuffix("a")), 10)
    if target.arch.endswith("a"):
        return capability == (major, minor)
    return capability[0] == major and capability[1] >= minor


def find_devices() -> list[CudaDevice]:
    try:
        _checked("Init", 0)
    except (RuntimeError, DeviceError):  # no driver, or no card
        return []
    found = []
    for index in range(_checked("DeviceGetCount")):
        try:
            found.append(CudaDevice(index))
        except DeviceError as error:
            logs.logger(__name__).warning("cuda:%d is left out: %s", index, error)
    return found


class CudaDevice(DriverDevice):
    relaxed_capture = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self._handle = _checked("DeviceGet", index)
        self.name = _checked("DeviceGetName", 256, self._handle).split(b"\0")[0].decode()
        self.uuid = f"GPU-{uuid.UUID(bytes=bytes(_checked('DeviceGetUuid', self._handle).bytes))}"
        self.memory_bytes = _checked("DeviceTotalMem", self._handle)
        version = _checked("DriverGetVersion")
        self.driver = f"CUDA {version // 1000}.{version % 1000 // 10}"
        transfers = 2e3 * self._attribute("MEMORY_CLOCK_RATE")  # kHz, and two transfers a cycle
        self.bytes_per_second = transfers * self._attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8 or math.inf
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self._capability = major, minor
        able = [each for each in TARGETS.values() if each.backend == "cuda" and self.runs(each)]
        if not able:
            raise DeviceError(f"no target runs on {self.name}, of compute capability {major}.{minor}")
        self.target = able[-1]
        if self._attribute("SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO") > 2:  # f64 is cut down on some cards
            fast = tuple(each for each in self.target.instructions if each.operand != f64)
            self.target = replace(self.target, instructions=fast)

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked("DeviceGetAttribute", attribute, self._handle))

    @cached_property
    def _context(self) -> Any:
        # Made on first use: it costs time and memory that listing devices and compiling should not.
        return _checked("DevicePrimaryCtxRetain", self._handle)

    def __enter__(self) -> Self:
        driver.cuCtxPushCurrent(self._context)
        return self

    def __exit__(self, *failure: object) -> None:
        driver.cuCtxPopCurrent()

    def adopt(self) -> None:
        driver.cuCtxSetCurrent(self._context)  # as the runtime would, at the thread's first launch

    def runs(self, target: Target) -> bool:
        return _loads_on(self._capability, target)

    def call(self, name: str, *arguments: Any) -> Any:
        with self:
            return _checked(name, *arguments)

    def reading(self) -> Reading | None:
        from forklab.backends.cuda import sensors  # NVML is slow to import, and only timing needs it

        return sensors.reading(self.uuid)

    def processes(self) -> list[int]:
        from forklab.backends.cuda import sensors

        return sensors.processes(self.uuid)

    def load(self, source: Source, binary: Binary) -> CudaKernel:
        return CudaKernel(self, source, binary)


class CudaKernel:
    """Everything a launch needs is built once. A launch rewrites only the addresses that changed."""

    def __init__(self, device: CudaDevice, source: Source, binary: Binary) -> None:
        self._name = source.name
        module = device.call("ModuleLoadData", binary.image)
        device.release_with(self, "ModuleUnload", module)
        self._function = device.call("ModuleGetFunction", module, source.name.encode())
        shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        device.call("FuncSetAttribute", self._function, shared, source.launch.shared_bytes)
        if source.launch.cluster > 8:
            large = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            device.call("FuncSetAttribute", self._function, large, 1)
        self._config = _configuration(source.launch)
        self._stream = 0
        self._addresses: tuple[int, ...] = (0,) * len(source.arguments)
        self._block = ArgumentBlock(len(source.arguments))
        self._maps: list[tuple[int, _Descriptor]] = []
        for position, argument in enumerate(source.arguments):
            if isinstance(argument, TensorMap):
                descriptor = _Descriptor(argument)
                self._block.entries[position] = descriptor.address
                self._maps.append((position, descriptor))

    def launch(self, addresses: tuple[int, ...], stream: int) -> None:
        if addresses != self._addresses:
            self._block.values[:] = addresses
            for position, descriptor in self._maps:
                if addresses[position] != descriptor.base:
                    descriptor.point_at(addresses[position])
            self._addresses = addresses
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        (status,) = _launch(self._config, self._function, self._block.address, 0)
        if status:
            raise DeviceError(f"{self._name} did not launch: {status.name}")


def _configuration(launch: Launch) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    attributes = []
    if launch.cluster > 1:
        cluster = driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        sides = cluster.value.clusterDim
        sides.x, sides.y, sides.z = launch.cluster, 1, 1
        attributes.append(cluster)
    if launch.dependent:
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        attributes.append(early)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class _Descriptor:
    """A TMA descriptor in host memory: encoded once, and after that only pointed elsewhere."""

    def __init__(self, layout: TensorMap) -> None:
        self._layout = layout
        self._storage = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)  # with room to align it
        self.address = -(-ctypes.addressof(self._storage) // _TENSOR_MAP_BYTES) * _TENSOR_MAP_BYTES
        self._handle = driver.CUtensorMap(_ptr=self.address)
        self.base = 0

    def point_at(self, base: int) -> None:
        start = base + self._layout.byte_offset
        if not self.base:
            encoded = self._encode(start)
            ctypes.memmove(self.address, encoded.getPtr(), _TENSOR_MAP_BYTES)
        elif status := _replace_address(self._handle, start)[0]:
            raise DeviceError(f"cuTensorMapReplaceAddress failed: {status.name}")
        self.base = base

    def _encode(self, start: int) -> Any:
        layout = self._layout
        swizzle = f"{layout.swizzle_bytes}B" if layout.swizzle_bytes else "NONE"
        try:
            return _checked(
                "TensorMapEncodeTiled",
                getattr(
                    driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{max(layout.dtype.bits, 8)}"
                ),
                len(layout.shape),
                start,
                [driver.cuuint64_t(size) for size in layout.shape],
                # One spare, since the bindings pass an empty list as a null pointer.
                [driver.cuuint64_t(stride) for stride in (*layout.byte_strides, 0)],
                [driver.cuuint32_t(size) for size in layout.box],
                [driver.cuuint32_t(1) for _ in layout.box],
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
                _L2_PROMOTION,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        except DeviceError as error:
            raise DeviceError(f"{error}, for {layout}") from None
