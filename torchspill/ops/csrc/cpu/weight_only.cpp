// The weight-only linear layer, and its input's gradient.
#include "codes.h"
#include "few_rows.h"
#include "gradient.h"

namespace torchspill {
namespace {

// sums[input row][channel], for kChannels channels from `channel`. Any past the last repeat an earlier one.
template <int kRows, int kChannels, bool kPacked, bool kGrouped>
INLINE void dot_products(const float* x, int64_t x_stride, const Codes& weight, int64_t channel, float* sums,
                         int64_t sums_stride) {
  constexpr int kShared = kPacked ? 2 : 1, kStreams = kChannels / kShared;
  const int64_t columns = weight.columns;
  const int8_t* codes[kStreams];
  const float* scales[kStreams];
  UNROLL for (int s = 0; s < kStreams; ++s) {
    int64_t row = std::min(channel + s * kShared, weight.rows - kShared);
    codes[s] = weight.codes + row / kShared * columns;
    scales[s] = weight.scales + row;
  }
  Floats held[kRows][kChannels] = {};
  // Groups are scaled as they are decoded, and a whole channel at the end.
  float scale[kChannels];
  Nibbles nibbles[kChannels];
  UNROLL for (int c = 0; c < kChannels; ++c) nibbles[c] = Nibbles(scale[c] = 1);
  auto step = [&](int64_t at, auto count) INLINED {
    UNROLL for (int c = 0; c < kChannels; ++c) {
      Ints bytes = load(codes[c / kShared] + at, count);
      Floats values = !kPacked ? to_floats(bytes) * scale[c]
                      : c % 2  ? nibbles[c].high(bytes)
                               : nibbles[c].low(bytes);
      UNROLL for (int r = 0; r < kRows; ++r) {
        held[r][c] = multiply_add(values, load(x + r * x_stride + at, kWhole), held[r][c]);
      }
    }
  };
  for (int64_t start = 0, index = 0; start < columns; start += weight.group, ++index) {
    if constexpr (kGrouped) {
      __builtin_prefetch(scales[0] + index * weight.rows + 16, 0, 2);
      UNROLL for (int c = 0; c < kChannels; ++c) {
        nibbles[c] = Nibbles(scale[c] = scales[c / kShared][index * weight.rows + c % kShared]);
      }
    }
    int64_t at = start, stop = std::min(columns, start + weight.group);
    for (; at + 64 <= stop; at += 64) {
      UNROLL for (int s = 0; s < kStreams; ++s) __builtin_prefetch(codes[s] + at + kStreams * columns, 0, 2);
      UNROLL_TWICE for (int i = 0; i < 64; i += kLanes) step(at + i, kWhole);
    }
    for (; at < stop; at += kLanes) step(at, int(std::min<int64_t>(kLanes, stop - at)));
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int c = 0; c < kChannels; ++c) {
      sums[r * sums_stride + c] =
          sum_of(held[r][c]) * (kGrouped || !columns ? 1 : scales[c / kShared][c % kShared]);
    }
  }
}

template <int kRows, bool kPacked, bool kGrouped>
void multiply_channels(const float* x, int64_t x_stride, const Codes& weight, Range channels, float* sums) {
  constexpr int kChannels = kRows == 1 && kPacked && (!kGrouped || kRegisters > 16) ? 8
                            : kRows * 8 <= kRegisters                               ? 4
                                                                                    : 2;
  for (int64_t at = channels.start; at < channels.stop; at += kChannels) {
    dot_products<kRows, kChannels, kPacked, kGrouped>(x, x_stride, weight, at, sums + at - channels.start,
                                                      kChannelsOfATask);
  }
}

template <int kRows>
auto kernel_for(const Codes& weight) {
  if (weight.group < weight.columns) {
    return weight.packed ? multiply_channels<kRows, true, true> : multiply_channels<kRows, false, true>;
  }
  return weight.packed ? multiply_channels<kRows, true, false> : multiply_channels<kRows, false, false>;
}

}  // namespace

KERNEL weight_only_linear(const void* x, Dtype dtype, int64_t rows, const int8_t* codes, const float* scales,
                          int64_t channels, int64_t columns, int64_t group, int64_t packed, const float* bias,
                          void* out) {
  return guarded([&] {
    Codes weight(codes, scales, channels, columns, group, packed);
    const FewRowsKernel<Codes> kernels[] = {kernel_for<1>(weight), kernel_for<2>(weight),
                                            kernel_for<3>(weight), kernel_for<4>(weight)};
    linear(x, dtype, rows, weight, kernels, bias, out);
  });
}

KERNEL weight_only_input_gradient(void* grad, Dtype dtype, int64_t rows, const int8_t* codes,
                                  const float* scales, int64_t channels, int64_t columns, int64_t group,
                                  int64_t packed, void* out) {
  return guarded([&] {
    const Codes weight(codes, scales, channels, columns, group, packed);
    gradient::multiply({grad, dtype, channels}, weight, &rows, 1, nullptr, {out, dtype, columns});
  });
}

}  // namespace torchspill
