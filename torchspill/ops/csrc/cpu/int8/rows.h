// Multiplies a few rounded rows by a weight whose codes are read in registers. Vectors run along the rows.
#pragma once

#include "../ggml_weight.h"
#include "strips.h"

namespace torchspill::int8 {

constexpr int kMostFewRows = 4;

// A strip of an input. For each group of the weight's: the step, and what its offset is multiplied by.
struct alignas(64) RoundedStrip {
  int8_t codes[kStrip];
  float steps[16], sums[16];
};

INLINE Ints rounded(Floats values, Floats step) { return round_half_away(values / step, kLargestInput); }

// The values that the codes stand for.
template <class Element>
void round_to_floats(const Element* from, int64_t size, float* to) {
  for (int64_t start = 0; start < size; start += kBlock, from += kBlock, to += kBlock) {
    const int64_t length = std::min<int64_t>(kBlock, size - start);
    Floats largest{};
    for_each_vector(length, [&](int64_t i, auto count)
                                INLINED { largest = max_magnitude(largest, load(from + i, count)); });
    const Floats step = splat(largest_magnitude_of(largest) / kLargestInput);
    for_each_vector(length, [&](int64_t i, auto count) INLINED {
      store(to + i, to_floats(rounded(load(from + i, count), step)) * step, count);
    });
  }
}

// A format with no offset has its zero in `factor`, and its scale stands for the offset.
template <class Element>
void round_row(const Element* from, int64_t size, int group, float factor, RoundedStrip* to) {
  if (size % kStrip) to[size / kStrip] = {};
  for (int64_t start = 0; start < size; start += kBlock) {
    RoundedStrip& strip = to[start / kStrip];
    Floats values[kBlock / kLanes], largest{};
    UNROLL for (int i = 0; i < kBlock / kLanes; ++i) {
      largest = max_magnitude(largest, values[i] = load(from + start + i * kLanes, kWhole));
    }
    const float step = largest_magnitude_of(largest) / kLargestInput;
    Ints sums{};
    UNROLL for (int i = 0; i < kBlock / kLanes; ++i) {
      const int at = start % kStrip + i * kLanes;
      const Ints codes = rounded(values[i], splat(step));
      store(strip.codes + at, codes, kWhole);
      sums += codes;
      if ((i + 1) * kLanes & (group - 1)) continue;
      const int index = group == kBlock ? at / kBlock : at / 16;
      strip.steps[index] = step, strip.sums[index] = float(sum_of(sums)) * factor * step;
      sums = Ints{};
    }
  }
}

// The factors for the lanes of the codes from `at` on.
template <int kGroup>
INLINE RowFloats spread(const float* factors, int at) {
  const RowFloats first = factors[at / kGroup] - RowFloats{};
#if defined(__AVX2__)
  if (kGroup < kCodes) return _mm256_blend_ps(first, factors[at / kGroup + 1] - RowFloats{}, 0xf0);
#endif
  return first;
}

// Fills sums[row * stride + channel - channels.start]. `x` has each row's strips in turn.
template <class Block, int kRows>
INTERLEAVED void multiply_rows(const RoundedStrip* x, const ggml::Matrix& weight, Range channels, float* sums,
                               int64_t stride) {
  using Weights = Strip<Block>;
  constexpr int kChains = kRows <= 2 ? 2 : 1, kAhead = 4096, kAtOnce = 8;
  const int64_t columns = weight.columns, strips = divide_up(columns, kStrip);
  Byte spare[Weights::kBytes];
  for (int64_t channel = channels.start; channel < channels.stop; ++channel) {
    const Byte* bytes = weight.bytes + channel * weight.row_bytes;
    RowFloats held[kRows][kChains] = {};
    // Scales are slow to come, so those of several strips are worked out before any is needed.
    for (int64_t run = 0; run * kAtOnce < strips; ++run) {
      const Range some = part_of(strips, run, kAtOnce);
      auto weights_at = [&](int64_t index) INLINED {
        return Weights::at(afresh(bytes + index * Weights::kBytes), columns - index * kStrip, spare);
      };
      alignas(kCodes) float factors[kAtOnce][kRows][Weights::kGroups];
      for (int64_t index = some.start; index < some.stop; ++index) {
        weights_at(index).for_each_scale([&](int i, RowFloats scales, RowFloats offsets) INLINED {
          UNROLL for (int r = 0; r < kRows; ++r) {
            const RoundedStrip& input = x[r * strips + index];
            write(factors[index - some.start][r] + i, scales * read<RowFloats>(input.steps + i, kCodes / 4),
                  kCodes / 4);
            if (!Block::kHasOffset && !Weights::kZero) continue;
            held[r][0] = add_product(Block::kHasOffset ? offsets : scales,
                                     read<RowFloats>(input.sums + i, kCodes / 4), held[r][0]);
          }
        });
      }
      for (int64_t index = some.start; index < some.stop; ++index) {
        UNROLL for (int at = 0; at < Weights::kBytes; at += 64)
            __builtin_prefetch(bytes + index * Weights::kBytes + kAhead + at);
        const Weights weights = weights_at(index);
        const auto* own = afresh(factors[index - some.start]);
        const RoundedStrip* inputs[kRows];
        UNROLL for (int r = 0; r < kRows; ++r) inputs[r] = afresh(x + r * strips + index);
        UNROLL for (int at = 0; at < kStrip; at += kCodes) {
          const Codes codes = weights.codes(at);
          UNROLL for (int r = 0; r < kRows; ++r) {
            const Codes input = read<Codes>(inputs[r]->codes + at, kCodes);
            RowFloats& sum = held[r][at / kCodes % kChains];
            sum = add_product(dot_of_fours<kIsSigned<Block>>(codes, input), spread<Block::kGroup>(own[r], at),
                              sum);
          }
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      const RowFloats lanes = kChains == 1 ? held[r][0] : held[r][0] + held[r][kChains - 1];
      float total = (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
      if constexpr (kCodes == 32) total += (lanes[4] + lanes[6]) + (lanes[5] + lanes[7]);
      sums[r * stride + channel - channels.start] = total;
    }
  }
}

}  // namespace torchspill::int8
