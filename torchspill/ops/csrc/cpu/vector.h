// The vector layer. Kernels are written once over these types, and compiled once for each instruction set.
// Arithmetic is the compiler's own vector extension. Intrinsics appear only where it does badly without.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
// On x86, GCC leaves independent chains one after another, further apart than the processor looks ahead.
#if defined(__clang__) || !defined(__AVX2__)
#define INTERLEAVED
#else
#define INTERLEAVED __attribute__((optimize("schedule-insns", "sched-pressure")))
#endif
#define UNROLL _Pragma("GCC unroll 32")
#define UNROLL_TWICE _Pragma("GCC unroll 2")

namespace torchspill {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
using HalfBits = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// --- Loops ---

// A count of lanes that is known when compiling. An ordinary int stands for a part of a vector.
constexpr std::integral_constant<int, kLanes> kWhole;

// Calls body(index, count) for each vector of `size` elements. Only the last can be partial.
template <class Body>
INLINE void for_each_vector(int64_t size, Body body) {
  int64_t index = 0;
  for (; index + kLanes <= size; index += kLanes) body(index, kWhole);
  if (index < size) body(index, int(size - index));
}

// A load waits for a recent store whose address ends in the same 12 bits. So a loop runs up to three times
// slower when its output lies just past an input modulo 4096, as malloc tends to place it. Backwards it does
// not.
INLINE bool is_faster_backwards(const void* output, std::initializer_list<const void*> inputs) {
  uintptr_t ahead = 512, behind = 512;
  for (const void* input : inputs) {
    uintptr_t distance = (uintptr_t(output) - uintptr_t(input)) % 4096;
    if (distance && distance < ahead) ahead = distance;
    if (4096 - distance < behind) behind = 4096 - distance;
  }
  return ahead < behind;
}

template <class Body>
INLINE void for_each_vector(int64_t size, bool backwards, Body body) {
  constexpr int64_t kRound = 32;
  const int64_t whole = size / kRound * kRound;
  if (backwards) {
    for (int64_t index = whole; index; index -= kRound) {
      UNROLL for (int i = kLanes; i <= kRound; i += kLanes) body(index - i, kWhole);
    }
  } else {
    for (int64_t index = 0; index < whole; index += kRound) {
      UNROLL for (int i = 0; i < kRound; i += kLanes) body(index + i, kWhole);
    }
  }
  for_each_vector(size - whole, [=](int64_t i, auto count) INLINED { body(whole + i, count); });
}

// --- Memory ---

// Nothing past `count` elements is touched. The other lanes are zero.
template <class Vector, class Element, class Count>
INLINE Vector read(const Element* from, Count count) {
  Vector vector{};
  std::memcpy(&vector, from, count * sizeof(Element));
  return vector;
}

template <class Vector, class Element, class Count>
INLINE void write(Element* to, Vector vector, Count count) {
  std::memcpy(static_cast<void*>(to), &vector, count * sizeof(Element));
}

// Hides where a pointer came from. In a long loop, GCC would keep each address that follows from it apart,
// and so on the stack.
template <class Element>
INLINE Element* afresh(Element* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// --- Arithmetic ---

// Subtracting zero keeps the sign of -0, so it compiles to a bare broadcast.
INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(int32_t value) { return value - Ints{}; }

INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats abs(Floats values) { return Floats(Ints(values) & 0x7fffffff); }
INLINE Ints max(Ints a, Ints b) { return a > b ? a : b; }

// Magnitudes order as their bits do, with NaN on top, so an integer maximum keeps it.
INLINE Floats max_magnitude(Floats so_far, Floats values) {
  return Floats(max(Ints(so_far), Ints(abs(values))));
}

// To the nearest whole number within `limit`, halves away from zero. NaN gives 0.
INLINE Ints round_half_away(Floats values, float limit) {
  Floats size = abs(values);
  size = size > limit ? splat(limit) : size;
  // Adding 0.5 itself would round the float below 0.5 up to 1.
  size = size == size ? size + 0x1.fffffep-2f : Floats{};
  Ints whole = __builtin_convertvector(size, Ints);
  return values < 0 ? -whole : whole;
}

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

// Each lane of `a` and `b` is a pair of int16. Both products are added to the lane of `sum`.
INLINE Ints multiply_add(Ints a, Ints b, Ints sum) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#elif defined(__AVX512F__)
  return sum + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
  return sum + (a >> 16) * (b >> 16) + (Ints(Bits(a) << 16) >> 16) * (Ints(Bits(b) << 16) >> 16);
#endif
}

// --- Across lanes ---

template <int... kIndex, class Vector>
INLINE Vector shuffle(Vector a, Vector b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, Ints{kIndex...});
#endif
}

template <int kDistance = kLanes / 2, class Vector, class Combine>
INLINE auto reduce(Vector values, Combine combine) {
  Vector others = [&]<int... kLane>(std::integer_sequence<int, kLane...>) INLINED {
    return shuffle<(kLane ^ kDistance)...>(values, values);
  }(std::make_integer_sequence<int, kLanes>{});
  values = combine(values, others);
  if constexpr (kDistance > 1)
    return reduce<kDistance / 2>(values, combine);
  else
    return +values[0];
}

template <class Vector>
INLINE auto sum_of(Vector values) {
  return reduce(values, [](Vector a, Vector b) INLINED { return a + b; });
}

INLINE float largest_magnitude_of(Floats values) {
  return reduce(values, [](Floats a, Floats b) INLINED { return max_magnitude(a, b); });
}

// Swaps the off-diagonal halves of the square, then those of its quarters, and so on.
template <int kSpan = kLanes / 2, class Vector>
INLINE void transpose(Vector (&square)[kLanes]) {
  [&]<int... kLane>(std::integer_sequence<int, kLane...>) INLINED {
    UNROLL for (int row = 0; row < kLanes; ++row) {
      if (row & kSpan) continue;
      Vector upper = square[row], lower = square[row | kSpan];
      square[row] = shuffle<((kLane & kSpan) ? kLanes + kLane - kSpan : kLane)...>(upper, lower);
      square[row | kSpan] = shuffle<((kLane & kSpan) ? kLanes + kLane : kLane + kSpan)...>(upper, lower);
    }
  }(std::make_integer_sequence<int, kLanes>{});
  if constexpr (kSpan > 1) transpose<kSpan / 2>(square);
}

}  // namespace torchspill
