// CUDA's rounding to bfloat16.
#pragma once

#include <bit>
#include <cstdint>

inline uint16_t __float2bfloat16_rn(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline uint16_t __bfloat16_as_ushort(uint16_t bits) { return bits; }
