// What NVRTC and hipRTC give a header-free kernel, for the host.
#pragma once
#include "instructions.h"

namespace emu {
template <class To, class From> To bits(From value) {
  static_assert(sizeof(To) == sizeof(From), "an asm operand's size does not match its constraint");
  return __builtin_bit_cast(To, value);
}
template <class Word, class Value> Word* place(Value& value) {
  static_assert(sizeof(Word) == sizeof(Value), "an asm operand's size does not match its constraint");
  return (Word*)&value;
}
template <class T> T shuffled(u64 mask, T value, u32 from_lane) {
  u64 word = 0;
  *(T*)&word = value;
  word = shuffle(mask, word, from_lane);
  return *(T*)&word;
}
// Becomes whichever parameter the kernel declares: a pointer, or a tensor map by value.
struct Pointer {
  void* address;
  template <class T> operator T*() { return (T*)address; }
};
struct ByValue {
  void* address;
  template <class T, class = char[sizeof(T) == 128 ? 1 : -1]> operator T() { return *(T*)address; }
};
inline float real(u32 word) { return __builtin_bit_cast(float, word); }
inline u32 word(float value) { return __builtin_bit_cast(u32, value); }
}  // namespace emu

template <class T> T emu_fetch_add(T* address, T value) {
  T before = *address;
  *address = before + value;
  return before;
}

#ifdef EMULATE_CUDA
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
using emu::threadIdx, emu::blockIdx, emu::blockDim, emu::gridDim;

#define VECTORS(T, name)                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                          \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };                    \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                  \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(int, int) VECTORS(unsigned, uint) VECTORS(unsigned short, ushort)

extern "C" {
#define LIBM(name) float name##f(float); double name(double);
LIBM(exp) LIBM(exp2) LIBM(log) LIBM(log2) LIBM(sqrt) LIBM(tanh) LIBM(erf) LIBM(sin) LIBM(cos)
LIBM(floor) LIBM(fabs) LIBM(rint) LIBM(trunc) LIBM(expm1) LIBM(erfc)
#define LIBM2(name) float name##f(float, float); double name(double, double);
LIBM2(pow) LIBM2(fmax) LIBM2(fmin) LIBM2(copysign)
float fmaf(float, float, float);
double fma(double, double, double);
int abs(int);
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
#define __expf expf
#define __logf logf
#define __fmaf_rn fmaf
template <class A, class B> auto min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B> auto max(A a, B b) { return b > a || a != a ? b : a; }
inline int __float2int_rn(float x) { return emu::encode(emu::Type::s32, x); }
inline float __uint_as_float(unsigned x) { return emu::real(x); }
inline float __int_as_float(int x) { return emu::real(x); }
inline unsigned __float_as_uint(float x) { return emu::word(x); }
inline int __float_as_int(float x) { return emu::word(x); }
inline double __longlong_as_double(long long x) { return emu::bits<double>(x); }
inline long long __double_as_longlong(double x) { return emu::bits<long long>(x); }
inline double __hiloint2double(int high, int low) { return emu::bits<double>((emu::u64)high << 32 | (unsigned)low); }
inline int __double2hiint(double x) { return emu::bits<emu::u64>(x) >> 32; }
inline int __double2loint(double x) { return emu::bits<emu::u64>(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (emu::u64)a * b >> 32; }
inline unsigned __byte_perm(unsigned a, unsigned b, unsigned s) { return emu::permute_bytes(a, b, s & 0x7777); }
inline unsigned long __cvta_generic_to_shared(const void* pointer) { return emu::shared_address(pointer); }
inline void __syncthreads() { emu::sync_block(); }
inline void __syncwarp(unsigned mask = ~0u) { emu::sync_warp(mask); }
inline void __threadfence() {}
template <class T> T __ldg(const T* address) { return *(T*)emu::read_only_global((emu::u64)address); }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> T __shfl_sync(unsigned mask, T value, int from, int width = 32) {
  return emu::shuffled(mask, value, (emu::lane() & -width) | (from & (width - 1)));
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return emu::shuffled(mask, value, (emu::lane() ^ flip) & 31);
}
template <class T, class V> T atomicAdd(T* address, V value) { return emu_fetch_add(address, (T)value); }
#else
#define amdgpu_flat_work_group_size(...) unused
#define __HIP_MEMORY_SCOPE_AGENT 4
#define __builtin_amdgcn_workitem_id_x() emu::threadIdx.x
#define __builtin_amdgcn_workgroup_id_x() emu::blockIdx.x
#define __builtin_amdgcn_s_barrier() emu::sync_block()
#define __builtin_amdgcn_wave_barrier() emu::sync_warp(~0ull)
#define __builtin_amdgcn_fence(...)
#define __builtin_amdgcn_sched_barrier(mask)
#define __builtin_amdgcn_exp2f __builtin_exp2f
#define __builtin_amdgcn_logf __builtin_log2f
#define __builtin_amdgcn_rcpf(x) (1.0f / (x))
#define __builtin_amdgcn_rsqf(x) (1.0f / __builtin_sqrtf(x))
#define __builtin_amdgcn_readfirstlane(x) emu::shuffled(~0ull, x, 0)
// The index is in bytes and wraps around the wave.
#define __builtin_amdgcn_ds_bpermute(index, x) emu::shuffled<int>(~0ull, x, (unsigned)(index) / 4 % EMULATE_LANES)
#define __hip_atomic_fetch_add(address, value, order, scope) emu_fetch_add<__typeof(*(address) + 0)>(address, value)
#endif
