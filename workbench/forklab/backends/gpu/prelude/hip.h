// What differs on AMD chips.

//: warp_number
DEVICE int warp_number() { return __builtin_amdgcn_readfirstlane(threadIdx.x / LANES); }

//: shuffle
template <class T> DEVICE T shuffle(T x, int mask) { return __shfl_xor(x, mask); }

//: from_f16
DEVICE float from_f16(unsigned short bits) { return (float)__builtin_bit_cast(_Float16, bits); }

//: f16_pair
DEVICE unsigned f16_pair(float low, float high) {
  return __builtin_bit_cast(unsigned short, (_Float16)low) | (unsigned)__builtin_bit_cast(unsigned short, (_Float16)high) << 16;
}

//: to_bf16
DEVICE unsigned to_bf16(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

//: bf16_pair
DEVICE unsigned bf16_pair(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }

//: exp2_f32
DEVICE float exp2_f32(float x) { return __builtin_amdgcn_exp2f(x); }

//: reciprocal_f32
DEVICE float reciprocal_f32(float x) { return __builtin_amdgcn_rcpf(x); }

//: max_f32
DEVICE float max_f32(float a, float b) { return larger(a, b); }

//: min_f32
DEVICE float min_f32(float a, float b) { return smaller(a, b); }
