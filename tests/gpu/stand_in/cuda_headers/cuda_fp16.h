// CUDA's float16 conversions, by the compiler's own type.
#pragma once

#include <bit>
#include <cstdint>

inline _Float16 __ushort_as_half(uint16_t bits) { return std::bit_cast<_Float16>(bits); }
inline uint16_t __half_as_ushort(_Float16 value) { return std::bit_cast<uint16_t>(value); }
inline float __half2float(_Float16 value) { return value; }
inline _Float16 __float2half_rn(float value) { return _Float16(value); }
