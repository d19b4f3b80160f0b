"""A stand-in for libamdhip64 with two cards, for the real hip-python to load. Kernels run on the emulator.

`build_library` writes a library whose every function calls the one of that name here. They keep to the rules
in hip_runtime_api.h, and refuse what HIP refuses. Times are made up: a millisecond a launch.
"""

import ctypes
import inspect
import itertools
import subprocess
import threading
import traceback
from dataclasses import replace

import numpy as np

ARCHES = ("gfx1030", "gfx90a:sramecc+:xnack-")  # no target runs on the first
MEMORY_BYTES = 2**30
INVALID_VALUE, OUT_OF_MEMORY, INVALID_HANDLE, NOT_FOUND, ILLEGAL_ADDRESS = 1, 2, 400, 500, 700
CAPTURE_UNSUPPORTED, UNKNOWN = 900, 999

TRAMPOLINE = """
typedef unsigned long W;
int PyGILState_Ensure(void);
void PyGILState_Release(int), *PyImport_ImportModule(char*), *PyObject_CallMethod(void*, char*, char*, ...);
long PyLong_AsLong(void*);
#define FORWARD(name) int name(W a, W b, W c, W d, W e, W f, W g, W h, W i, W j, W k) { \\
  int state = PyGILState_Ensure(); \\
  void* module = PyImport_ImportModule("hip_double"); \\
  int status = PyLong_AsLong(PyObject_CallMethod(module, "dispatch", "skkkkkkkkkkk", #name, a, b, c, d, e, f, g, h, i, j, k)); \\
  PyGILState_Release(state); \\
  return status; \\
}
"""  # noqa: E501


def build_library(root):
    """Makes `root` fit to be ROCM_PATH. With no hipRTC there, its version sends builds to clang."""
    text = TRAMPOLINE + "".join(f"FORWARD({name})\n" for name in vars(Runtime) if name.startswith("hip"))
    (root / "lib").mkdir()
    command = ["clang-22", "-shared", "-fPIC", "-xc", "-", "-o", root / "lib" / "libamdhip64.so"]
    subprocess.run(command, input=text, text=True, check=True)


class RefusedError(Exception):
    pass


def expect(condition, status=INVALID_VALUE):
    if not condition:
        raise RefusedError(status)


def put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def host_bytes(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Runtime:
    """A parameter marked `int` is 32 bits wide."""

    # ruff: noqa: N802

    def __init__(self):
        self.thread = threading.local()
        self.objects, self.memory, self.sources, self.captures = {}, {}, {}, {}
        self.handles = itertools.count(0x1000, 16)
        self.launches, self.fault = 0, 0

    def new(self, out, kind, value=None):
        expect(self.device == 1, INVALID_HANDLE)
        handle = next(self.handles)
        self.objects[kind, handle] = value
        put(out, handle)

    def get(self, kind, handle):
        expect((kind, handle) in self.objects and self.device == 1, INVALID_HANDLE)
        return self.objects[kind, handle]

    def destroy(self, kind, handle):
        self.get(kind, handle)
        del self.objects[kind, handle]

    @property
    def device(self):
        return getattr(self.thread, "device", 0)

    def rest_of_allocation(self, address, size=0):
        for start, memory in self.memory.items():
            if start <= address <= start + memory.size - size:
                return memory[address - start :]
        raise RefusedError(INVALID_VALUE)

    def enqueue(self, stream, work):
        self.get("stream", stream)
        if stream in self.captures:
            self.captures[stream].append(work)
        else:
            work()

    def hipRuntimeGetVersion(self, out):
        put(out, 50_700_000, ctypes.c_int)

    def hipGetLastError(self):
        pass

    def hipGetDeviceCount(self, out):
        from forklab.backends.hip.device import HipDevice

        # A code object cannot be emulated, so the source of each is noted on its way here.
        def load(device, source, binary, load=HipDevice.load):
            self.sources[binary.image] = source
            return load(device, source, binary)

        HipDevice.load = load
        put(out, len(ARCHES), ctypes.c_int)

    def hipGetDevice(self, out):
        put(out, self.device, ctypes.c_int)

    def hipSetDevice(self, index: int):
        self.thread.device = index

    def hipGetDevicePropertiesR0600(self, out, index: int):
        ctypes.memmove(out, b"AMD Double\0", 11)
        put(out + 288, MEMORY_BYTES)  # totalGlobalMem
        ctypes.memmove(out + 1160, ARCHES[index].encode() + b"\0", len(ARCHES[index]) + 1)  # gcnArchName

    def hipDeviceGetUuid(self, out, index: int):
        ctypes.memmove(out, b"0123456789abcdef", 16)

    def hipDeviceGetPCIBusId(self, out, length: int, index: int):
        ctypes.memmove(out, b"0000:0%d:00.0\0" % index, 13)

    def hipMalloc(self, out, size):
        expect(size <= MEMORY_BYTES, OUT_OF_MEMORY)
        expect(self.device == 1)
        spare = np.full(size + 256, 0xEE, np.uint8)
        memory = spare[-spare.ctypes.data % 256 :][:size]
        self.memory[memory.ctypes.data] = memory
        put(out, memory.ctypes.data)

    def hipFree(self, address):
        expect(not self.captures, CAPTURE_UNSUPPORTED)
        expect(self.memory.pop(address, None) is not None)

    def hipMemcpyHtoDAsync(self, to, source, size, stream):
        memory = self.rest_of_allocation(to, size)[:size]
        self.enqueue(stream, lambda: np.copyto(memory, host_bytes(source, size)))

    def hipMemcpyDtoHAsync(self, to, source, size, stream):
        memory = self.rest_of_allocation(source, size)[:size]
        self.enqueue(stream, lambda: np.copyto(host_bytes(to, size), memory))

    def hipMemcpyDtoDAsync(self, to, source, size, stream):
        self.rest_of_allocation(source, size)
        self.hipMemcpyHtoDAsync(to, source, size, stream)

    def hipMemsetD8Async(self, to, byte: int, size, stream):
        memory = self.rest_of_allocation(to, size)[:size]
        self.enqueue(stream, lambda: memory.fill(byte & 255))

    def hipDeviceSynchronize(self):
        expect(not self.fault, self.fault)

    def hipStreamCreateWithFlags(self, out, flags: int):
        expect(flags in (0, 1))
        self.new(out, "stream")

    def hipStreamSynchronize(self, stream):
        self.get("stream", stream)
        expect(stream not in self.captures, CAPTURE_UNSUPPORTED)
        self.hipDeviceSynchronize()

    def hipStreamBeginCapture(self, stream, mode: int):
        self.get("stream", stream)
        expect(stream not in self.captures and mode == 2)
        self.captures[stream] = []

    def hipStreamEndCapture(self, stream, out):
        self.new(out, "graph", self.captures.pop(stream))

    def hipGraphInstantiateWithFlags(self, out, graph, flags):
        expect(flags == 0)
        self.new(out, "executable", self.get("graph", graph))

    def hipGraphDestroy(self, graph):
        self.destroy("graph", graph)

    def hipGraphExecDestroy(self, executable):
        self.destroy("executable", executable)

    def hipGraphUpload(self, executable, stream):
        self.get("executable", executable)
        self.get("stream", stream)

    def hipGraphLaunch(self, executable, stream):
        for work in self.get("executable", executable):
            self.enqueue(stream, work)

    def hipEventCreateWithFlags(self, out, flags: int):
        expect(flags == 0)
        self.new(out, "event", [])

    def hipEventRecord(self, event, stream):
        self.enqueue(stream, lambda: self.get("event", event).append(self.launches))

    def hipEventSynchronize(self, event):
        self.get("event", event)

    def hipEventElapsedTime(self, out, start, stop):
        put(out, self.get("event", stop)[-1] - self.get("event", start)[-1], ctypes.c_float)

    def hipModuleLoadData(self, out, address):
        known = (image for image in self.sources if ctypes.string_at(address, len(image)) == image)
        self.new(out, "module", max(known, key=len))

    def hipModuleUnload(self, module):
        self.destroy("module", module)

    def hipModuleGetFunction(self, out, module, name):
        from forklab.backends.hip.toolchain import metadata

        (kernel,) = metadata(self.get("module", module))["amdhsa.kernels"]
        expect(kernel[".name"] == ctypes.string_at(name).decode(), NOT_FOUND)
        self.new(out, "function", (module, kernel))

    def hipModuleLaunchKernel(
        self,
        function,
        gx: int,
        gy: int,
        gz: int,
        bx: int,
        by: int,
        bz: int,
        shared: int,
        stream,
        values,
        extra,
    ):
        module, kernel = self.get("function", function)
        source = self.sources[self.get("module", module)]
        expect((gy, gz, by, bz, extra) == (1, 1, 1, 1, 0) and gx and bx <= kernel[".max_flat_workgroup_size"])
        # As HIP does, read as many arguments as the code object declares, and read them now.
        count = sum(not each[".value_kind"].startswith("hidden") for each in kernel[".args"])
        addresses = [
            ctypes.c_uint64.from_address(each).value
            for each in (ctypes.c_uint64 * count).from_address(values)
        ]
        launch = replace(source.launch, blocks=gx, threads=bx, shared_bytes=shared)
        self.enqueue(stream, lambda: self.run(replace(source, launch=launch), addresses))

    def run(self, source, addresses):
        import emulator

        from forklab import dtypes, targets

        self.launches += 1
        if source.name == "evict":  # it only reads zeros, and a great many
            return
        arrays = {
            buffer.name: self.rest_of_allocation(address)[: buffer.bytes or None]
            for buffer, address in zip(source.arguments, addresses, strict=True)
        }
        buffers = tuple(
            replace(each, role="scratch", dtype=dtypes.u8, size=arrays[each.name].size)
            for each in source.arguments
        )
        try:
            emulator.run(replace(source, arguments=buffers), targets.target("gfx90a"), arrays)
        except emulator.EmulationError:
            self.fault = ILLEGAL_ADDRESS


RUNTIME = Runtime()


def dispatch(name, *words):
    function = getattr(RUNTIME, name)
    parameters = inspect.signature(function).parameters.values()
    try:
        function(
            *(
                word % 2**32 if each.annotation is int else word
                for each, word in zip(parameters, words, strict=False)
            )
        )
    except RefusedError as refusal:
        return refusal.args[0]
    except Exception:
        traceback.print_exc()
        return UNKNOWN
    return 0
