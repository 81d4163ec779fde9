// Integer dot products, for each instruction set that has them.
//
// A lane is a word of neighbouring codes. `add` multiplies the two operands' words, and adds to what is held.
// `total` gives the sum of each lane, after at most one block of 32.
#pragma once

#include "../ggml_blocks.h"

namespace torchspill::int8 {

#if defined(__AVX512VNNI__)
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

// Two int16 by two int16.
struct Pairs {
  static constexpr int kInAWord = 2;
  static INLINE Ints add(Ints held, Ints weights, Ints inputs) { return multiply_add(weights, inputs, held); }
  static INLINE Ints total(Ints held) { return held; }
};

// Four of a weight's codes by four int8.
struct Fours {
  static constexpr int kInAWord = 4;
#if defined(__AVX512VNNI__)
  static constexpr bool kHoldsShorts = false;
  static INLINE Ints add(Ints held, Ints weights, Ints inputs) {
    return Ints(_mm512_dpbusd_epi32(__m512i(held), __m512i(weights), __m512i(inputs)));
  }
  static INLINE Ints total(Ints held) { return held; }
#elif defined(__AVX2__)
  // A lane holds two sums of 16 bits. They may wrap on the way, but must end in range.
  static constexpr bool kHoldsShorts = true;
  using Held = uint16_t __attribute__((vector_size(4 * kLanes)));
  static INLINE Ints add(Ints held, Ints weights, Ints inputs) {
#if defined(__AVX512F__)
    return Ints(Held(held) + Held(_mm512_maddubs_epi16(__m512i(weights), __m512i(inputs))));
#else
    return Ints(Held(held) + Held(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs))));
#endif
  }
  static INLINE Ints total(Ints held) { return multiply_add(held, splat(0x00010001), Ints{}); }
#else
  static constexpr bool kHoldsShorts = false;
  static INLINE Ints add(Ints held, Ints weights, Ints inputs) {
    return vdotq_s32(held, int8x16_t(weights), int8x16_t(inputs));
  }
  static INLINE Ints total(Ints held) { return held; }
#endif
};

// Keeps a sum in a register, and its terms in order. GCC would add them as a tree, and run out of registers.
template <class Vector>
INLINE void keep_in_order(Vector& sum) {
#if defined(__aarch64__)
  asm("" : "+w"(sum));
#else
  asm("" : "+v"(sum));
#endif
}

// Only VNNI multiplies whole unsigned bytes. Elsewhere, codes of 8 bits are made signed.
template <class Block>
constexpr bool kIsSigned = Block::kLargest > 127 && !kHasVnni;

// --- Along a row. These vectors have at most 256 bits, as memory is what holds such a product up. ---

#if defined(__AVX2__)
using Codes = layout::TwoRuns;
#else
using Codes = layout::Codes;
#endif
constexpr int kCodes = sizeof(Codes);
using RowFloats = float __attribute__((vector_size(kCodes)));
using RowInts = int32_t __attribute__((vector_size(kCodes)));

INLINE RowFloats add_product(RowFloats a, RowFloats b, RowFloats sum) {
#if defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#else
  return vfmaq_f32(sum, a, b);
#endif
}

template <bool kSigned>
INLINE RowFloats dot_of_fours(Codes weights, Codes inputs) {
#if defined(__AVX512VNNI__)
  const auto sums = _mm256_dpbusd_epi32(__m256i{}, __m256i(weights), __m256i(inputs));
#elif defined(__AVX2__)
  __m256i sizes = __m256i(weights), values = __m256i(inputs);
  if (kSigned) values = _mm256_sign_epi8(values, sizes), sizes = _mm256_abs_epi8(sizes);
  const auto sums = _mm256_madd_epi16(_mm256_maddubs_epi16(sizes, values), _mm256_set1_epi16(1));
#else
  const auto sums = Fours::add(Ints{}, Ints(weights), Ints(inputs));
#endif
  return __builtin_convertvector(RowInts(sums), RowFloats);
}

}  // namespace torchspill::int8
