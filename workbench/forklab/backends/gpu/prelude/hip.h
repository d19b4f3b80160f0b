// What differs on AMD chips. The source is built with no header and no device library, so that plain clang
// can build it too. This therefore also has the CUDA names and the mathematics that kernels use.

//: __device__
#define __device__ __attribute__((device))

//: __global__
#define __global__ __attribute__((global))

//: __shared__
#define __shared__ __attribute__((shared))

//: __forceinline__
#define __forceinline__ inline __attribute__((always_inline))

//: __align__
#define __align__(BYTES) __attribute__((aligned(BYTES)))

//: __launch_bounds__
#define __launch_bounds__(THREADS) __attribute__((amdgpu_flat_work_group_size(1, THREADS)))

//: Place
struct Place { unsigned x; };

//: threadIdx
#define threadIdx Place{__builtin_amdgcn_workitem_id_x()}

//: blockIdx
#define blockIdx Place{__builtin_amdgcn_workgroup_id_x()}

//: Vector
template <class T, int N> using Vector __attribute__((ext_vector_type(N))) = T;

//: move
// As a vector: an array that is only ever copied as a struct would be left in scratch memory.
template <int N> DEVICE void move(void* to, const void* from) {
  typedef unsigned Words __attribute__((ext_vector_type(N / 4), may_alias));
  *(Words*)to = *(const Words*)from;
}

//: warp_number
DEVICE int warp_number() { return __builtin_amdgcn_readfirstlane(threadIdx.x / LANES); }

//: __syncthreads
// No instruction is moved across it either, which keeps fewer registers alive.
DEVICE void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_sched_barrier(0);
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_sched_barrier(0);
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

//: __threadfence
DEVICE void __threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }

//: atomicAdd
template <class T> DEVICE T atomicAdd(T* to, T amount) {
  return __hip_atomic_fetch_add(to, amount, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

//: shuffle
template <class T> DEVICE T shuffle(T x, int mask) {
  int words[(sizeof x + 3) / 4] = {};
  __builtin_memcpy(words, &x, sizeof x);
  UNROLL for (int& word : words) word = __builtin_amdgcn_ds_bpermute((threadIdx.x ^ mask) % LANES * 4, word);
  __builtin_memcpy(&x, words, sizeof x);
  return x;
}

//: __uint_as_float
DEVICE float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

//: __float_as_uint
DEVICE unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

//: from_f16
DEVICE float from_f16(unsigned short bits) { return (float)__builtin_bit_cast(_Float16, bits); }

//: to_f16
DEVICE unsigned to_f16(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }

//: f16_pair
DEVICE unsigned f16_pair(float low, float high) { return to_f16(low) | to_f16(high) << 16; }

//: to_bf16
DEVICE unsigned to_bf16(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

//: bf16_pair
DEVICE unsigned bf16_pair(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }

//: min
template <class A, class B> DEVICE auto min(A a, B b) { return a < b ? a : b; }

//: max
template <class A, class B> DEVICE auto max(A a, B b) { return a > b ? a : b; }

//: max_f32
DEVICE float max_f32(float a, float b) { return larger(a, b); }

//: min_f32
DEVICE float min_f32(float a, float b) { return smaller(a, b); }

//: exp2_f32
DEVICE float exp2_f32(float x) { return __builtin_amdgcn_exp2f(x); }

//: reciprocal_f32
DEVICE float reciprocal_f32(float x) { return __builtin_amdgcn_rcpf(x); }

//: rsqrtf
DEVICE float rsqrtf(float x) { return 1 / sqrtf(x); }

//: rsqrt
DEVICE double rsqrt(double x) { return 1 / sqrt(x); }

//: expm1_series
// e^x - 1 for |x| up to 0.7.
template <class T> DEVICE T expm1_series(T x) {
  T sum = 1;
  UNROLL for (int k = sizeof x == 4 ? 9 : 17; k > 1; --k) sum = 1 + sum * x * T(1.0 / k);
  return sum * x;
}

//: exp2
DEVICE double exp2(double x) {
  if (!(fabs(x) < 1100)) return x < 0 ? 0 : x * __builtin_inf();
  const double whole = __builtin_rint(x);
  return __builtin_ldexp(1 + expm1_series((x - whole) * 0.6931471805599453), (int)whole);
}

//: log2
// By the series of 2 atanh(z), which is the logarithm of (1 + z) / (1 - z).
DEVICE double log2(double x) {
  if (!(x > 0 && x < __builtin_inf())) return x == 0 ? -__builtin_inf() : x > 0 ? x : __builtin_nan("");
  int exponent;
  double mantissa = __builtin_frexp(x, &exponent), sum = 0;
  if (mantissa < 0.7071) mantissa *= 2, --exponent;
  const double z = (mantissa - 1) / (mantissa + 1);
  UNROLL for (int k = 23; k > 0; k -= 2) sum = sum * z * z + 1.0 / k;
  return exponent + 2.8853900817779268 * z * sum;
}

//: pow
DEVICE double pow(double x, double y) {
  const bool whole = floor(y) == y, odd = whole && floor(y / 2) != y / 2;
  if (whole && fabs(y) <= 8) {
    double product = 1;
    for (int count = fabs(y); count > 0; --count) product *= x;
    return y < 0 ? 1 / product : product;
  }
  if (x < 0 && x > -__builtin_inf() && !whole) return __builtin_nan("");
  const double magnitude = fabs(x) == 1 ? 1 : exp2(y * log2(fabs(x)));
  return odd ? __builtin_copysign(magnitude, x) : magnitude;
}

//: powf
DEVICE float powf(float x, float y) { return pow(x, y); }

//: turned_sine
// sin(x + quarters * pi / 2). Three parts of pi / 2 keep the remainder exact for |x| up to 2^50.
DEVICE double turned_sine(double x, int quarters) {
  if (!(fabs(x) < 0x1p50)) return __builtin_nan("");
  const double turns = __builtin_rint(x * 0.6366197723675814);
  x = __builtin_fma(turns, -1.5707963267948966, x);
  x = __builtin_fma(turns, -6.123233995736766e-17, x);
  x = __builtin_fma(turns, 1.4973849048591698e-33, x);
  quarters += (long long)turns & 3;
  double sine = 1, cosine = 1;
  UNROLL for (int k = 18; k > 0; k -= 2) {
    sine = 1 - sine * x * x * (1.0 / (k * (k + 1)));
    cosine = 1 - cosine * x * x * (1.0 / (k * (k - 1)));
  }
  return (quarters & 2 ? -1 : 1) * (quarters & 1 ? cosine : sine * x);
}

//: sin
DEVICE double sin(double x) { return turned_sine(x, 0); }

//: cos
DEVICE double cos(double x) { return turned_sine(x, 1); }

//: sinf
DEVICE float sinf(float x) { return sin(x); }

//: cosf
DEVICE float cosf(float x) { return cos(x); }

//: tanhf
DEVICE float tanhf(float x) {
  const float near = expm1_series(2 * x), far = 1 - 2 * reciprocal_f32(exp2_f32(2.88539008f * fabsf(x)) + 1);
  return fabsf(x) < 0.35f ? near * reciprocal_f32(near + 2) : __builtin_copysignf(far, x);
}

//: coarse_tanh_f32
DEVICE float coarse_tanh_f32(float x) { return tanhf(x); }

//: tanh
DEVICE double tanh(double x) {
  if (fabs(x) < 0.35) return expm1_series(2 * x) / (expm1_series(2 * x) + 2);
  return __builtin_copysign(1 - 2 / (exp2(2.8853900817779268 * fabs(x)) + 1), x);
}

//: erf_series
template <int TERMS, class T> DEVICE T erf_series(T x) {
  T sum = 1;
  UNROLL for (int k = TERMS; k > 0; --k) sum = 1 - sum * x * x * T((2 * k - 1.0) / (k * (2 * k + 1)));
  return T(1.1283791670955126) * x * sum;
}

//: erff
// From 1 on, by formula 7.1.26 of Abramowitz and Stegun.
DEVICE float erff(float x) {
  const float t = reciprocal_f32(1 + 0.3275911f * fabsf(x));
  const float tail = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return fabsf(x) < 1 ? erf_series<9>(x) : __builtin_copysignf(1 - tail * exp2_f32(-1.44269504f * x * x), x);
}

//: erf
// From 1.5 on, by Laplace's continued fraction for the complement.
DEVICE double erf(double x) {
  if (fabs(x) < 1.5) return erf_series<26>(x);
  double fraction = fabs(x);
  for (int k = 100; k > 0; --k) fraction = fabs(x) + 0.5 * k / fraction;
  return __builtin_copysign(1 - 0.5641895835477563 * exp2(-1.4426950408889634 * x * x) / fraction, x);
}

//: abs
#define abs(...) __builtin_abs(__VA_ARGS__)

//: fabs
#define fabs(...) __builtin_fabs(__VA_ARGS__)

//: fabsf
#define fabsf(...) __builtin_fabsf(__VA_ARGS__)

//: floor
#define floor(...) __builtin_floor(__VA_ARGS__)

//: floorf
#define floorf(...) __builtin_floorf(__VA_ARGS__)

//: fminf
#define fminf(...) __builtin_fminf(__VA_ARGS__)

//: log2f
#define log2f(...) __builtin_log2f(__VA_ARGS__)

//: rintf
#define rintf(...) __builtin_rintf(__VA_ARGS__)

//: sqrt
#define sqrt(...) __builtin_sqrt(__VA_ARGS__)

//: sqrtf
#define sqrtf(...) __builtin_sqrtf(__VA_ARGS__)
