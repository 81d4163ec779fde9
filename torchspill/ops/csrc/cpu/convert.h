// Loads each element type into 32-bit lanes, and stores it back, rounding to the nearest even.
#pragma once

#include "vector.h"

namespace torchspill {

template <class Count>
INLINE Floats load(const float* from, Count count) {
  return read<Floats>(from, count);
}

template <class Count>
INLINE void store(float* to, Floats values, Count count) {
  write(to, values, count);
}

template <class Count>
INLINE Ints load(const int32_t* from, Count count) {
  return read<Ints>(from, count);
}

template <class Count>
INLINE void store(int32_t* to, Ints values, Count count) {
  write(to, values, count);
}

// --- int8 ---

template <class Count>
INLINE Ints load(const int8_t* from, Count count) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepi8_epi32(read<__m128i>(from, count)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from, count))));
#else
  return __builtin_convertvector(__builtin_convertvector(read<Bytes>(from, count), Shorts), Ints);
#endif
}

template <class Count>
INLINE void store(int8_t* to, Ints values, Count count) {
  write(to, __builtin_convertvector(__builtin_convertvector(values, Shorts), Bytes), count);
}

// Up to 2 * kLanes bytes, as pairs of int16.
template <class Count>
INLINE Ints load_pairs(const int8_t* from, Count count) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepi8_epi16(read<__m256i>(from, count)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi16(read<__m128i>(from, count)));
#else
  using Narrow = int8_t __attribute__((vector_size(2 * kLanes)));
  using Wide = int16_t __attribute__((vector_size(4 * kLanes)));
  return Ints(__builtin_convertvector(read<Narrow>(from, count), Wide));
#endif
}

// --- 16-bit floats ---

template <class Element, class Count>
INLINE Bits load_half_bits(const Element* from, Count count) {
#if defined(__AVX512F__)
  return Bits(_mm512_cvtepu16_epi32(read<__m256i>(from, count)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(read<__m128i>(from, count)));
#else
  return __builtin_convertvector(read<HalfBits>(from, count), Bits);
#endif
}

template <class Count>
INLINE Floats load(const BFloat16* from, Count count) {
  return Floats(load_half_bits(from, count) << 16);
}

template <class Count>
INLINE void store(BFloat16* to, Floats values, Count count) {
  Bits bits = Bits(values);
  bits = values == values ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : Bits{} + 0x7fc0;
  write(to, __builtin_convertvector(bits, HalfBits), count);
}

template <class Count>
INLINE Floats load(const Float16* from, Count count) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(from, count));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from, count));
#else
  Bits half = load_half_bits(from, count), size = half & 0x7fff;
  Bits normal = (size << 13) + ((127 - 15) << 23);
  Bits subnormal = Bits(to_floats(Ints(size)) * 0x1p-24f);
  Bits bits = size >= 0x7c00 ? normal | 0x7f800000 : size < 0x400 ? subnormal : normal;
  return Floats(bits | ((half & 0x8000) << 16));
#endif
}

template <class Count>
INLINE void store(Float16* to, Floats values, Count count) {
#if defined(__AVX512F__)
  write(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), count);
#elif defined(__AVX2__)
  write(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), count);
#else
  Floats size = abs(values);
  Bits bits = Bits(size);
  Bits normal = (bits - ((127 - 15) << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  // Floats just above 0.5 are as far apart as subnormal halves, so the addition does the rounding.
  Bits subnormal = Bits(size + 0.5f) - Bits(splat(0.5f));
  Bits finite = size < 0x1p-14f ? subnormal : normal;
  Bits half = size < 65520.0f ? finite : size == size ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  write(to, __builtin_convertvector(half | ((Bits(values) >> 16) & 0x8000), HalfBits), count);
#endif
}

// --- Past the cache ---

// Like store, but without first reading the memory into the cache. `to` is aligned to a whole vector.
// It pays only for whole lines, so only floats take it. The thread must call finish_streaming() afterwards.
template <class Element, class Count>
INLINE void stream(Element* to, Floats values, Count count) {
  if constexpr (std::is_same_v<Element, float> && !std::is_same_v<Count, int>) {
#if defined(__AVX512F__)
    return _mm512_stream_ps(to, values);
#elif defined(__AVX2__)
    return _mm256_stream_ps(to, values);
#endif
  }
  store(to, values, count);
}

INLINE void finish_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

// --- Matrices ---

// Calls emit(column, row, values, count) with `count` lanes that run down the column from that row.
template <class Element, class Emit>
INLINE void for_each_transposed(const Element* from, int64_t stride, int64_t rows, int64_t columns,
                                Emit emit) {
  using Vector = decltype(load(from, kWhole));
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      const Element* corner = from + row * stride + column;
      Vector square[kLanes];
      if (row + kLanes <= rows && column + kLanes <= columns) {
        UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(corner + i * stride, kWhole);
        transpose(square);
        for (int i = 0; i < kLanes; ++i) emit(column + i, row, square[i], kWhole);
        continue;
      }
      int height = rows - row < kLanes ? rows - row : kLanes;
      int width = columns - column < kLanes ? columns - column : kLanes;
      for (int i = 0; i < kLanes; ++i) {
        if (i >= height)
          square[i] = Vector{};
        else
          square[i] = width == kLanes ? load(corner + i * stride, kWhole) : load(corner + i * stride, width);
      }
      transpose(square);
      for (int i = 0; i < width; ++i) emit(column + i, row, square[i], height);
    }
  }
}

}  // namespace torchspill
