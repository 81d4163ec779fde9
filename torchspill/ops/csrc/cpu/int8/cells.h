// Multiplies many rounded rows. Vectors run across the rows, or for the input's gradient across the columns.
//
// A *cell* is one block of the depth, for a vector's worth of rows or columns. A *panel* is cells along the
// depth. The other operand's words are broadcast one by one, so a weight is never transposed or repacked.
#pragma once

#include "rows.h"

namespace torchspill::int8 {

// How codes are multiplied. With kWithStart, the codes have a centre, which a sum's first term takes away.
template <class DotProduct, int kValuesInAGroup, bool kWithStart, bool kWithOffset>
struct Scheme {
  using Dot = DotProduct;
  static constexpr int kGroup = kValuesInAGroup, kGroups = kBlock / kGroup, kWords = kBlock / Dot::kInAWord;
  static constexpr bool kHasStart = kWithStart, kHasOffset = kWithOffset;

  struct Cell {
    Ints words[kWords];
    Floats step;
    // Each group's first term, and then the sum of its values.
    Ints extras[kGroups * (kHasStart + kHasOffset) + !(kHasStart || kHasOffset)];

    INLINE Ints start(int group) const { return kHasStart ? extras[group] : Ints{}; }
    INLINE Floats sum(int group) const { return Floats(extras[kHasStart * kGroups + group]); }
  };
};

// Centred, every code of under 8 bits has sums that fit 16 bits. Those of 8 bits go in pairs instead.
template <class Block>
constexpr int kCentre =
    Fours::kHoldsShorts && Block::kHasOffset && Block::kLargest > 15 ? 16 : Strip<Block>::kZero;

template <class Block>
using SchemeOf = Scheme<std::conditional_t<Fours::kHoldsShorts && kIsSigned<Block>, Pairs, Fours>,
                        Block::kGroup, kCentre<Block> != 0, Block::kHasOffset>;

// Rounds a block of up to kLanes rows. What lies past `rows` and `depth` is zero.
template <class Scheme, class Element>
void round_cell(const Element* from, int64_t stride, int64_t rows, int64_t depth, int centre,
                typename Scheme::Cell& cell) {
  using Dot = typename Scheme::Dot;
  constexpr int kBits = 32 / Dot::kInAWord, kWordsOfAGroup = Scheme::kWords / Scheme::kGroups;
  Floats values[kBlock], largest{};
  std::fill(values + depth, values + kBlock, Floats{});
  for_each_transposed(from, stride, rows, depth, [&](int64_t column, int64_t, Floats lanes, auto) INLINED {
    largest = max_magnitude(largest, values[column] = lanes);
  });
  const Floats step = cell.step = largest / float(kLargestInput);
  for (int group = 0; group < Scheme::kGroups; ++group) {
    Ints start{}, sum{};
    for (int index = group * kWordsOfAGroup; index < (group + 1) * kWordsOfAGroup; ++index) {
      Bits word{}, negated{};
      UNROLL for (int i = 0; i < Dot::kInAWord; ++i) {
        const Ints codes = rounded(values[index * Dot::kInAWord + i], step);
        word |= (Bits(codes) & ((1 << kBits) - 1)) << i * kBits;
        negated |= (Bits(-codes) & ((1 << kBits) - 1)) << i * kBits;
        sum += codes;
      }
      cell.words[index] = Ints(word);
      if (Scheme::kHasStart)
        start = Dot::add(start, splat(int32_t(centre * layout::kEachByte)), Ints(negated));
    }
    if (Scheme::kHasStart) cell.extras[group] = start;
    if (Scheme::kHasOffset)
      cell.extras[Scheme::kHasStart * Scheme::kGroups + group] = Ints(to_floats(sum) * step);
  }
}

// Adds kDown lines of `repeated` times kAcross panels to `sums`, which has a run of vectors for each panel.
template <class Scheme, int kDown, int kAcross, class Repeated>
__attribute__((noinline)) void multiply_cells(Repeated repeated, const typename Scheme::Cell* panels,
                                              int64_t panel_stride, int cells, Floats* sums,
                                              int64_t sums_stride) {
  using Dot = typename Scheme::Dot;
  constexpr int kWords = Scheme::kWords / Scheme::kGroups;
  for (int cell = 0; cell < cells; ++cell, ++panels) {
    UNROLL for (int group = 0; group < Scheme::kGroups; ++group) {
      Ints held[kDown][kAcross];
      UNROLL for (int word = group * kWords; word < (group + 1) * kWords; ++word) {
        Ints loaded[kAcross];
        UNROLL for (int j = 0; j < kAcross; ++j)
            keep_in_order(loaded[j] = panels[j * panel_stride].words[word]);
        UNROLL for (int i = 0; i < kDown; ++i) {
          const Ints factor = splat(repeated.word(i, cell, word));
          UNROLL for (int j = 0; j < kAcross; ++j) {
            const Ints before = word % kWords ? held[i][j] : panels[j * panel_stride].start(group);
            keep_in_order(held[i][j] = Dot::add(before, factor, loaded[j]));
          }
        }
      }
      const int index = cell * Scheme::kGroups + group;
      UNROLL for (int i = 0; i < kDown; ++i) {
        const Floats scale = splat(repeated.scale(i, index));
        Floats offset{};
        if constexpr (Scheme::kHasOffset) offset = splat(repeated.offset(i, index));
        UNROLL for (int j = 0; j < kAcross; ++j) {
          const auto& inputs = panels[j * panel_stride];
          Floats sum = sums[j * sums_stride + i];
          if constexpr (Scheme::kHasOffset) sum = multiply_add(offset, inputs.sum(group), sum);
          sums[j * sums_stride + i] =
              multiply_add(to_floats(Dot::total(held[i][j])), scale * inputs.step, sum);
        }
      }
    }
  }
}

// --- The forward pass: a channel's codes are broadcast ---

template <class Scheme>
struct alignas(64) Unpacked {
  int32_t words[kStrip / Scheme::Dot::kInAWord];
  float scales[kStrip / Scheme::kGroup], offsets[kStrip / Scheme::kGroup];
};

template <class Scheme>
struct Channels {
  const Unpacked<Scheme>* first;
  INLINE int32_t word(int i, int cell, int index) const {
    return first[i].words[cell * Scheme::kWords + index];
  }
  INLINE float scale(int i, int group) const { return first[i].scales[group]; }
  INLINE float offset(int i, int group) const { return first[i].offsets[group]; }
};

// The strip at `column` of each of the channels. Meanwhile, as many bytes from `ahead` on are fetched.
template <class Block>
__attribute__((noinline)) void unpack(const ggml::Matrix& weight, Range channels, int64_t column,
                                      const Byte* ahead, Unpacked<SchemeOf<Block>>* to) {
  using Weights = Strip<Block>;
  const Byte* bytes = weight.bytes + channels.start * weight.row_bytes + column / kStrip * Weights::kBytes;
  Byte spare[Weights::kBytes];
  for (auto* end = to + channels.size(); to != end;
       ++to, bytes += weight.row_bytes, ahead += Weights::kBytes) {
    UNROLL for (int at = 0; at < Weights::kBytes; at += 64) __builtin_prefetch(ahead + at, 0, 2);
    const Weights weights = Weights::at(bytes, weight.columns - column, spare);
    weights.for_each_scale([&](int i, RowFloats scales, RowFloats offsets) INLINED {
      write(to->scales + i, scales, kCodes / 4);
      if (Block::kHasOffset && kCentre<Block>) offsets += float(kCentre<Block>) * scales;
      if (Block::kHasOffset) write(to->offsets + i, offsets, kCodes / 4);
    });
    UNROLL for (int at = 0; at < kStrip; at += kCodes) {
      const Codes codes = weights.codes(at);
      if constexpr (std::is_same_v<typename SchemeOf<Block>::Dot, Fours>) {
        write(to->words + at / 4, codes, kCodes / 4);
      } else {
        UNROLL for (int i = 0; i < kCodes; i += 2 * kLanes) {
          store(to->words + (at + i) / 2, load_pairs(reinterpret_cast<const int8_t*>(&codes) + i, 2 * kLanes),
                kWhole);
        }
      }
    }
  }
}

// --- The input's gradient: a row's codes are broadcast ---
//
// Its sums run down the weight's columns, where each value has another scale. So the values are decoded, and
// held in 16 bits with a step for each cell's column, which loses 1/258 of what rounding the input does.

using GradientScheme = Scheme<Pairs, kBlock, false, false>;

// A cell's steps follow its words.
struct Rows {
  const GradientScheme::Cell* panel;
  int64_t first;
  INLINE int32_t word(int i, int cell, int index) const {
    return afresh(reinterpret_cast<const int32_t*>(panel + cell) + first)[index * kLanes + i];
  }
  INLINE float scale(int i, int cell) const {
    const int32_t bits = word(i, cell, GradientScheme::kWords);
    return ggml::word_at<float>(reinterpret_cast<const Byte*>(&bits));
  }
};

// `tile` has kBlock rows, kTileStride apart.
INLINE void narrow_cell(const float* tile, GradientScheme::Cell& cell) {
  // Floats this large are whole numbers, and have them in their low bits.
  constexpr float kWholeNumbers = 0x1.8p23f, kLargestWeight = 32767, kLeastWithAnInverse = 1e-33f;
  Floats largest[2] = {splat(kLeastWithAnInverse), Floats{}};
  UNROLL for (int i = 0; i < kBlock; ++i) {
    largest[i % 2] = max_magnitude(largest[i % 2], load(tile + i * kTileStride, kWhole));
  }
  const Floats inverse = kLargestWeight / max_magnitude(largest[0], largest[1]);
  cell.step = 1 / inverse;
  asm("" ::: "memory");  // Loading the values again costs less than spilling them.
  UNROLL for (int i = 0; i < kBlock; i += 2) {
    auto code = [&](int row) INLINED {
      return Bits(multiply_add(load(tile + row * kTileStride, kWhole), inverse, splat(kWholeNumbers)));
    };
    cell.words[i / 2] = Ints((code(i) & 0xffff) | code(i + 1) << 16);
  }
}

}  // namespace torchspill::int8
