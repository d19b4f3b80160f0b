"""The emulator itself, on small kernels written by hand: right ones pass, and each planted fault shows."""

import ml_dtypes
import numpy as np
import pytest
from emulator import EmulationError, run

from forklab.backends.code import Launch, Source, TensorMap
from forklab.dtypes import f16, f32, u8
from forklab.targets import target
from forklab.tile import Buffer

pytestmark = pytest.mark.needs("clang++-22", "addr2line")

# c[64, 8] = a[64, 64] b[8, 64]^T, from TMA through the 128-byte swizzle into wgmma.
WGMMA = r"""
struct __align__(64) TensorMap { unsigned long long words[16]; };
__device__ __forceinline__ void load(unsigned to, const TensorMap* map, unsigned barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];" :: "r"(to), "l"(map), "r"(0), "r"(0), "r"(barrier) : "memory");
}
__device__ __forceinline__ bool landed(unsigned barrier) {
  unsigned done;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
               : "=r"(done) : "r"(barrier) : "memory");
  return done;
}
extern "C" __global__ void kernel(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                                  float* c) {
  extern __shared__ __align__(1024) unsigned char smem[];
  unsigned base = __cvta_generic_to_shared(smem), barrier = base + 9216, t = threadIdx.x;
  if (t == 0) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(barrier));
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 9216;" :: "r"(barrier));
    load(base, &a, barrier);
    load(base + 8192, &b, barrier);
  }
  __syncthreads();
  while (!landed(barrier)) {}
  float d[4];
  asm volatile("wgmma.fence.sync.aligned;");
  for (int k = 0; k < 4; k++) {
    unsigned long long layout = 1ull << 62 | 64ull << 32, start = (base + 32 * k) / 16;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %6, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %5, p, 1, 1, 0, 0; }"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "l"(layout | start), "l"(layout | start + 512), "r"(k));
  }
  asm volatile("wgmma.commit_group.sync.aligned;");
  asm volatile("wgmma.wait_group.sync.aligned 0;");
  for (int i = 0; i < 4; i++) c[(t / 32 * 16 + t % 32 / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = d[i];
}
"""


def wgmma_is_right(text=WGMMA, swizzle=128, **options):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(64, 64)).astype(np.float16), rng.normal(size=(8, 64)).astype(np.float16)
    maps = [
        TensorMap(
            name, Buffer(name, "input", 0, f16, rows * 64), f16, 0, (64, rows), (128,), (64, rows), swizzle
        )
        for name, rows in (("a", 64), ("b", 8))
    ]
    source = Source("kernel", "cuda", text, (*maps, Buffer("c", "output", 0, f32, 512)), Launch(1, 128, 9224))
    c = np.zeros((64, 8), np.float32)
    run(source, target("sm_90"), {"a": a, "b": b, "c": c}, **options)
    return np.allclose(c, a.astype(float) @ b.astype(float).T, atol=1e-4)


def test_tma_and_wgmma_multiply():
    assert wgmma_is_right()
    assert wgmma_is_right(reverse=True, eager=True)
    assert not wgmma_is_right(swizzle=0)


@pytest.mark.parametrize(
    ("right", "wrong", "report"),
    [
        (
            "[%0], 9216;",
            "[%0], 9232;",
            r"(?s)deadlock.*threads 0-127 wait for an mbarrier.*while \(!landed.*16 bytes",
        ),
        ("while (!landed(barrier)) {}", "", "copy in flight"),
        ("aligned 0;", "aligned 1;", "wgmma in flight"),
        ("c[(t", "c[1 + (t", r"(?s)out of bounds: write of 4 bytes at byte 2048 of c.*thread 127.*line 36"),
        ("= d[i];", "= *(float*)(smem + 2);", "misaligned: read of 4 bytes at byte 2 of shared memory"),
        ("float d[4];", "float d[4]; smem[0] = 0;", "no fence.proxy.async"),
        ("1, 1, 0, 0;", "1, 1;", "the last operands must be"),
        ("wgmma.fence.sync.aligned", "wgmma.fence", "does not know wgmma.fence"),
    ],
)
def test_a_planted_fault_is_reported(right, wrong, report):
    with pytest.raises(EmulationError, match=report):
        wgmma_is_right(WGMMA.replace(right, wrong))


def test_a_tensor_map_that_the_driver_would_refuse():
    with pytest.raises(EmulationError, match="rows fit the swizzle"):
        wgmma_is_right(swizzle=64)


CONVERT = r"""
extern "C" __global__ void kernel(const float* x, unsigned short* y) {
  unsigned short narrow[4];
  for (int i = 0; i < 4096; i++) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow[0]) : "f"(x[i]));
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow[1]) : "f"(x[i]));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(narrow[2]) : "f"(0.0f), "f"(x[i]));
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(narrow[3]) : "f"(0.0f), "f"(x[i]));
    for (int j = 0; j < 4; j++) y[j * 4096 + i] = narrow[j];
  }
}
"""


def test_conversions_round_as_numpy_does(seed):
    rng = np.random.default_rng(seed)
    # Short mantissas, so that ties are common.
    x = np.ldexp(rng.integers(-4096, 4096, 4096) >> rng.integers(0, 9, 4096), rng.integers(-36, 8, 4096))
    x, y = x.astype(np.float32), np.zeros((4, 4096), np.uint16)
    buffers = (Buffer("x", "input", 0, f32, x.size), Buffer("y", "output", 0, u8, y.nbytes))
    run(Source("kernel", "cuda", CONVERT, buffers, Launch(1)), target("sm_90"), {"x": x, "y": y})
    with np.errstate(over="ignore"):
        assert (y[0] == x.astype(np.float16).view(np.uint16)).all()
    assert (y[1] == x.astype(ml_dtypes.bfloat16).view(np.uint16)).all()
    assert (y[2] == x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)).all()
    assert (y[3] == x.clip(-57344, 57344).astype(ml_dtypes.float8_e5m2).view(np.uint8)).all()
