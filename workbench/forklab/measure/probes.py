"""The small GPU kernels that measuring itself needs. They owe nothing to the lowering that they check."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from forklab import backends, dtypes
from forklab.backends.code import Launch, Source
from forklab.backends.device import Device, Kernel
from forklab.graph.data import numpy_dtype
from forklab.targets import Target
from forklab.tile import Buffer

_LAUNCH = Launch(blocks=1024, threads=256)
_THREADS = _LAUNCH.blocks * _LAUNCH.threads
_PRELUDE = {
    "cuda": "#define KERNEL __global__\n#define THREAD (blockIdx.x * 256 + threadIdx.x)\n",
    "hip": "#define KERNEL __attribute__((global))\n"
    "#define THREAD (__builtin_amdgcn_workgroup_id_x() * 256 + __builtin_amdgcn_workitem_id_x())\n",
}
# Types of up to 16 bits are decoded through a table of all their values.
_ELEMENT = {"f64": "double", "f32": "float", "i32": "int", "f16": "unsigned short", "bf16": "unsigned short"}

_COMPARE = """
extern "C" KERNEL void compare(const {element}* got, const double* expected, const double* scale,
                               const double* settings, float* worst) {{
  const double relative = settings[1], absolute = settings[2], *table = settings + 3;
  float largest = 0;
  for (long long i = THREAD; i < (long long)settings[0]; i += {threads}) {{
    const double value = {decode}, wanted = expected[i];
    if (value == wanted || (value != value && wanted != wanted)) continue;
    const double gap = value > wanted ? value - wanted : wanted - value;
    const float share = gap / (relative * scale[i] + absolute);
    if (!(share <= largest)) largest = share < 1e30f ? share : 1e30f;
  }}
  worst[THREAD] = largest;
}}
"""

_EVICT = """
struct alignas(16) Words {{ int a, b, c, d; }};
extern "C" KERNEL void evict(Words* zeros) {{
  int seen = 0;
  for (long long i = THREAD; i < {count}; i += {threads}) {{
    const Words words = zeros[i];
    seen |= words.a | words.b | words.c | words.d;
  }}
  if (seen) zeros[0].a = seen;
}}
"""

# AMD has an instruction for it. NVIDIA has none, so every multiprocessor runs more code than its caches hold.
_FLUSH = {
    "hip": 'asm volatile("s_icache_inv\\n.rept 16\\ns_nop 0\\n.endr");',
    "cuda": "float x = *zero;\n#pragma unroll\n"
    "for (int i = 0; i < 10240; ++i) x += x * x;\nif (x) *zero = x;",
}


def _source(name: str, text: str, arguments: int, target: Target) -> Source:
    pointers = tuple(Buffer(f"p{slot}", "input", slot, dtypes.u8, 0) for slot in range(arguments))
    return Source(name, target.backend, _PRELUDE[target.backend] + text, pointers, _LAUNCH)


def compare_source(dtype: dtypes.DType, target: Target) -> Source:
    element = _ELEMENT.get(dtype.name, "unsigned char")
    decode = "table[got[i]]" if dtype.bits <= 16 else "got[i]"
    return _source("compare", _COMPARE.format(element=element, decode=decode, threads=_THREADS), 5, target)


def evict_source(target: Target) -> Source:
    return _source("evict", _EVICT.format(count=4 * target.l2_bytes // 16, threads=_THREADS), 1, target)


def flush_source(target: Target) -> Source:
    source = _source(
        "flush", f'extern "C" KERNEL void flush(float* zero) {{\n{_FLUSH[target.backend]}\n}}', 1, target
    )
    return replace(source, launch=Launch(blocks=2 * target.units, threads=target.lanes))


def _load(device: Device, source: Source) -> Kernel:
    return device.load(source, backends.build(source, device.target))


class Comparer:
    """Finds an output's worst element without bringing the output to the host."""

    def __init__(self, device: Device, dtype: dtypes.DType) -> None:
        self._device = device
        self._kernel = _load(device, compare_source(dtype, device.target))
        patterns = np.arange(2**dtype.bits if dtype.bits <= 16 else 0).astype(f"u{dtype.bits // 8}")
        with np.errstate(invalid="ignore"):
            settings = np.concatenate([np.zeros(3), patterns.view(numpy_dtype(dtype)).astype(np.float64)])
        self._settings = device.allocate(settings.nbytes)
        device.upload(self._settings.address, settings.view(np.uint8))
        self._worst = device.allocate(4 * _THREADS)

    def worst(self, addresses: tuple[int, int, int], count: int, relative: float, absolute: float) -> float:
        """The largest share of its tolerance that an element uses, given (output, expected, scale)."""
        device = self._device
        device.upload(self._settings.address, np.array([count, relative, absolute], float).view(np.uint8))
        device.fill(self._worst.address, 0x7F, self._worst.bytes)  # huge, so that silence is no pass
        with device:
            self._kernel.launch((*addresses, self._settings.address, self._worst.address), device.stream)
        worst = np.empty(min(count, _THREADS), np.float32)
        device.download(self._worst.address, worst.view(np.uint8))
        return float(worst.max())


class Evictor:
    """Empties the cache by reading four times its size, which leaves nothing to be written back."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._kernel = _load(device, evict_source(device.target))
        self._zeros = device.allocate(4 * device.target.l2_bytes)
        device.fill(self._zeros.address, 0, self._zeros.bytes)

    def __call__(self) -> None:
        with self._device:
            self._kernel.launch((self._zeros.address,), self._device.stream)


class InstructionFlush:
    """Empties the instruction caches. Call it inside `with device:`."""

    def __init__(self, device: Device) -> None:
        self._kernel = _load(device, flush_source(device.target))
        self._zero = device.allocate(4)
        device.fill(self._zero.address, 0, self._zero.bytes)

    def __call__(self, stream: int) -> None:
        self._kernel.launch((self._zero.address,), stream)
