// Helpers that generated kernels call. Each starts at a `//:` line that names it; a kernel gets those it uses.

//: DEVICE
#define DEVICE static __device__ __forceinline__

//: UNROLL
#define UNROLL _Pragma("unroll")

//: Bytes
template <int N> struct alignas(N) Bytes { unsigned words[N / 4]; };

//: move
template <int N> DEVICE void move(void* to, const void* from) { *(Bytes<N>*)to = *(const Bytes<N>*)from; }

//: bits_at
// Element i of an array of words that packs BITS to an element.
template <int BITS> DEVICE unsigned bits_at(const unsigned* words, int i) {
  return words[i * BITS / 32] >> (i * BITS % 32) & ((1u << BITS) - 1);
}

//: insert
template <int BITS> DEVICE void insert(unsigned* words, int i, unsigned bits) {
  words[i * BITS / 32] |= bits << (i * BITS % 32);
}

//: bf16_at
DEVICE float bf16_at(const unsigned* words, int i) {
  return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
}

//: f16_at
DEVICE float f16_at(const unsigned* words, int i) { return from_f16(bits_at<16>(words, i)); }

//: f8e4m3_at
DEVICE float f8e4m3_at(const unsigned* words, int i) {
  const unsigned bits = bits_at<8>(words, i);
  if ((bits & 0x7f) == 0x7f) return __uint_as_float(0x7fc00000u);
  return from_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.0f;
}

//: f8e5m2_at
DEVICE float f8e5m2_at(const unsigned* words, int i) { return from_f16(bits_at<8>(words, i) << 8); }

//: i8_at
DEVICE int i8_at(const unsigned* words, int i) { return (signed char)bits_at<8>(words, i); }

//: u8_at
DEVICE int u8_at(const unsigned* words, int i) { return bits_at<8>(words, i); }

//: u4_at
DEVICE int u4_at(const unsigned* words, int i) { return bits_at<4>(words, i); }

//: bool_at
DEVICE bool bool_at(const unsigned* words, int i) { return bits_at<8>(words, i) != 0; }

//: to_f8
// Round to nearest even, saturating at LARGEST, into a float of MANTISSA bits with exponent bias BIAS.
template <int MANTISSA, int BIAS, int LARGEST> DEVICE unsigned to_f8(float x) {
  if (x != x) return 0x7f;
  const float magnitude = fminf(fabsf(x), LARGEST);
  const int exponent = max((int)(__float_as_uint(magnitude) >> 23) - 127, 1 - BIAS);
  const int units = (int)rintf(magnitude * __uint_as_float((127 + MANTISSA - exponent) << 23));
  return __float_as_uint(x) >> 31 << 7 | (((exponent + BIAS - 1) << MANTISSA) + units);
}

//: f8e4m3_pair
DEVICE unsigned f8e4m3_pair(float low, float high) { return to_f8<3, 7, 448>(low) | to_f8<3, 7, 448>(high) << 8; }

//: f8e5m2_pair
DEVICE unsigned f8e5m2_pair(float low, float high) {
  return to_f8<2, 15, 57344>(low) | to_f8<2, 15, 57344>(high) << 8;
}

//: i8_pair
DEVICE unsigned i8_pair(int low, int high) { return (low & 255) | (high & 255) << 8; }

//: u8_pair
DEVICE unsigned u8_pair(int low, int high) { return i8_pair(low, high); }

//: bool_pair
DEVICE unsigned bool_pair(bool low, bool high) { return i8_pair(low, high); }

//: u4_pair
DEVICE unsigned u4_pair(int low, int high) { return (low & 15) | (high & 15) << 4; }

//: rounded
// What a value becomes when it is stored in a narrower type and read back.
template <auto PAIR, auto AT, class T> DEVICE T rounded(T x) {
  const unsigned word = PAIR(x, x);
  return AT(&word, 0);
}

//: pack
template <int BITS, auto PAIR, class T, int N> DEVICE void pack(unsigned* words, const T (&wide)[N]) {
  UNROLL for (int i = 0; i < N; i += 2) {
    if (i * BITS % 32 == 0) words[i * BITS / 32] = 0;
    insert<BITS>(words, i, PAIR(wide[i], wide[i + 1 < N ? i + 1 : i]));
  }
}

//: small_to_float
// Exact below 2^23, and quicker than the conversion unit.
DEVICE float small_to_float(unsigned x) { return __uint_as_float(0x4b000000u | x) - 8388608.0f; }

//: saturated
template <int LOW, int HIGH, class T> DEVICE int saturated(T x) { return x < LOW ? LOW : x > HIGH ? HIGH : (int)x; }

//: larger
template <class T> DEVICE T larger(T a, T b) { return a > b || a != a ? a : b; }

//: smaller
template <class T> DEVICE T smaller(T a, T b) { return a < b || a != a ? a : b; }

//: arrive
// Whether this block's arrival completes the count. The one that does resets it.
DEVICE bool arrive(int* counter, int amount, int total) {
  __threadfence();
  if (atomicAdd(counter, amount) + amount != total) return false;
  *counter = 0;
  __threadfence();
  return true;
}
