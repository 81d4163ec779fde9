// A weight of int8 or int4 codes, with a scale for each group of columns in each row.
#pragma once

#include "matmul.h"

namespace torchspill {

// Takes a nibble from each of some sign-extended bytes, and multiplies it by a scale.
class Nibbles {
 public:
  Nibbles() = default;
#if defined(__AVX512F__)
  // One vector holds all 16 products.
  explicit Nibbles(float scale)
      : held_(scale * Floats{0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1}) {}
  INLINE Floats low(Ints bytes) const { return _mm512_permutexvar_ps(__m512i(bytes), held_); }
  INLINE Floats high(Ints bytes) const { return low(bytes >> 4); }
#else
  explicit Nibbles(float scale) : held_(splat(scale)) {}
  INLINE Floats low(Ints bytes) const { return to_floats(Ints(Bits(bytes) << 28) >> 28) * held_; }
  INLINE Floats high(Ints bytes) const { return to_floats(bytes >> 4) * held_; }
#endif

 private:
  Floats held_;
};

struct Codes final : Weight<float> {
  const int8_t* codes;  // [rows, columns], or [rows / 2, columns] when packed
  const float* scales;  // [groups, rows]
  int64_t group;        // Columns in a group: a multiple of 64, or all of them.
  bool packed;

  Codes(const int8_t* codes, const float* scales, int64_t rows, int64_t columns, int64_t group, bool packed)
      : codes(codes), scales(scales), group(std::max<int64_t>(group, 1)), packed(packed) {
    this->rows = rows, this->columns = columns, this->column_step = 64;
  }

  Region bytes_of(Range down, Range across) const override {
    return {uintptr_t(codes) + (down.start >> packed) * columns + across.start, across.size(),
            down.size() >> packed, columns};
  }

  void decode(Range down, Range across, float* tile) const override {
    const int64_t first_group = across.start / group;
    for (int64_t row = down.start; row < down.stop; row += 1 + packed) {
      const int8_t* from = codes + (row >> packed) * columns;
      for (int64_t index = first_group, start = across.start; start < across.stop; ++index) {
        const int64_t stop = std::min(across.stop, (index + 1) * group);
        const int8_t* run = from + start;
        float* to = tile + (row - down.start) * kTileStride + start - across.start;
        const float scale = scales[index * rows + row];
        if (packed) {
          const Nibbles even(scale), odd(scales[index * rows + row + 1]);
          for_each_vector(stop - start, [&](int64_t i, auto count) INLINED {
            Ints bytes = load(run + i, count);
            store(to + i, even.low(bytes), kWhole);
            store(to + kTileStride + i, odd.high(bytes), kWhole);
          });
        } else {
          for_each_vector(stop - start, [&](int64_t i, auto count) INLINED {
            store(to + i, to_floats(load(run + i, count)) * scale, kWhole);
          });
        }
        start = stop;
      }
    }
  }
};

}  // namespace torchspill
