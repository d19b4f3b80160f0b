// Narrow number formats, from their definitions.
#include <cmath>

#include "machine.h"

namespace emu {
struct Format { int bits, mantissa, bias; u32 largest, infinity, nan; };  // without infinities, overflow gives NaN

static Format format_of(Type type) {
  switch (type) {
    case Type::f16: return {16, 10, 15, 0x7BFF, 0x7C00, 0x7FFF};
    case Type::bf16: return {16, 7, 127, 0x7F7F, 0x7F80, 0x7FFF};
    case Type::e4m3: return {8, 3, 7, 0x7E, 0x7F, 0x7F};
    case Type::e5m2: return {8, 2, 15, 0x7B, 0x7C, 0x7F};
    case Type::e4m3fnuz: return {8, 3, 8, 0x7F, 0x80, 0x80};
    case Type::e5m2fnuz: return {8, 2, 16, 0x7F, 0x80, 0x80};
    default: fail("not a narrow float type");
  }
}

int width_of(Type type) {
  if (type == Type::f32 || type == Type::tf32 || type == Type::s32) return 4;
  return type == Type::f16 || type == Type::bf16 ? 2 : 1;
}

float decode(Type type, u32 bits) {
  switch (type) {
    case Type::f32: return __builtin_bit_cast(float, bits);
    case Type::tf32: return __builtin_bit_cast(float, bits & 0xFFFFE000);
    case Type::bf16: return __builtin_bit_cast(float, bits << 16);
    case Type::s8: return (signed char)bits;
    case Type::u8: return (u8)bits;
    case Type::s32: return (int)bits;
    default: break;
  }
  Format format = format_of(type);
  u32 sign = 1 << (format.bits - 1), magnitude = bits & (sign - 1), one = 1 << format.mantissa;
  if ((bits & (2 * sign - 1)) == format.nan || magnitude == format.nan) return NAN;
  int exponent = magnitude >> format.mantissa;
  float value = ldexpf(exponent ? one + magnitude % one : magnitude, std::max(exponent, 1) - format.bias - format.mantissa);
  if (magnitude > format.largest) value = magnitude == format.infinity ? INFINITY : NAN;
  return bits & sign ? -value : value;
}

// Rounds to nearest, ties to even; tf32 rounds ties away from zero, as cvt.rna does.
u32 encode(Type type, float value, bool saturate) {
  u32 word = __builtin_bit_cast(u32, value);
  if (type == Type::f32) return word;
  if (type == Type::tf32) return std::isfinite(value) ? (word + 0x1000) & 0xFFFFE000 : word;
  if (type == Type::s32 || type == Type::s8 || type == Type::u8) {
    double low = type == Type::s32 ? -0x1p31 : type == Type::s8 ? -128 : 0;
    double high = type == Type::u8 ? 255 : -low - 1;
    return std::isnan(value) ? 0 : (int)std::clamp(rint((double)value), low, high);
  }
  Format format = format_of(type);
  if (std::isnan(value)) return format.nan;
  u32 magnitude = format.largest + 1;
  if (std::isfinite(value)) {
    int exponent = std::max(value ? ilogbf(value) : -1000, 1 - format.bias);
    magnitude = ((exponent + format.bias - 1) << format.mantissa) + (u32)rint(ldexp(fabs(value), format.mantissa - exponent));
  }
  if (magnitude > format.largest) magnitude = saturate ? format.largest : format.infinity;
  bool has_no_negative_zero = format.nan == 0x80;
  return magnitude == 0 && has_no_negative_zero ? 0 : magnitude | word >> 31 << (format.bits - 1);
}

double element(Type type, const void* elements, int index) {
  if (type == Type::s32) return ((int*)elements)[index];
  int width = width_of(type);
  return decode(type, width == 4 ? ((u32*)elements)[index] : width == 2 ? ((u16*)elements)[index] : ((u8*)elements)[index]);
}

u32 packed_fma(Type type, u32 a, u32 b, u32 c) {
  auto half = [&](int index) { return encode(type, element(type, &a, index) * element(type, &b, index) + element(type, &c, index)); };
  return half(0) | half(1) << 16;
}

u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int position = 0; position < 4; position++, selector >>= 4) {
    u8 byte = ((u64)high << 32 | low) >> 8 * (selector & 7);
    result |= (selector & 8 ? (byte & 0x80 ? 0xFF : 0) : byte) << 8 * position;
  }
  return result;
}

u32 lookup_logic(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; row++)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}
}  // namespace emu

// The host compiler's conversion to __bf16, which older versions of libgcc lack. To return a __bf16 would
// call it again; _Float16 comes back in the same register.
extern "C" _Float16 __truncsfbf2(float value) {
  return __builtin_bit_cast(_Float16, (emu::u16)emu::encode(emu::Type::bf16, value));
}
