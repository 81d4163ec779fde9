// Weights of int8 or int4 codes: to codes and back, and products with few rows.
#include "weights.h"

namespace torchspill {
namespace {

template <bool kPacked>
struct Scaled {
  static constexpr int kZero = kPacked ? 8 : 128;
  static constexpr bool kHasOffset = false;
  const int8_t* codes;  // [channels, columns], or [channels / 2, columns] when packed
  const float* scales;  // [groups, channels]
  int64_t channels, columns;
  int group_shift;  // A group has 64 or 128 columns, or all of them.

  SHARED Run run_at(int64_t channel, int64_t column) const {
    const auto bytes =
        Pack<int8_t, kRun>::load(codes + (channel >> kPacked) * columns + column, columns - column);
    layout::Codes words;
    memcpy(&words, &bytes, sizeof words);
    words = kPacked ? layout::from_signed(layout::field(words, int(channel & 1) * 4, 4), 4)
                    : layout::from_signed(words, 8);
    return {words, scales[(column >> group_shift) * channels + channel], 0};
  }
};

template <class Body>
cudaError_t with_codes(const int8_t* codes, const float* scales, int64_t channels, int64_t columns,
                       int64_t group, bool packed, Body body) {
  const int shift = group >= columns ? 62 : group == 64 ? 6 : 7;
  return packed ? body(Scaled<true>{codes, scales, channels, columns, shift})
                : body(Scaled<false>{codes, scales, channels, columns, shift});
}

constexpr int kSide = 64;
static_assert(kSide * kSide == kThreads * kRun);

// Turns squares over in shared memory, so that both reads and writes run along memory.
template <class Weight>
__global__ void decode_transposed(Weight weight, Floats out) {
  __shared__ float square[kSide][kSide + 1];
  const int line = threadIdx.x / (kSide / kRun), start = threadIdx.x % (kSide / kRun) * kRun;
  const int64_t across = divide_up(weight.channels, kSide);
  for (int64_t task = blockIdx.x; task < across * divide_up(weight.columns, kSide); task += gridDim.x) {
    const int64_t channel = task % across * kSide, column = task / across * kSide;
    Values<kRun> values = {};
    if (channel + line < weight.channels && column + start < weight.columns) {
      values = values_at(weight, channel + line, column + start);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) square[line][start + i] = values.at[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRun; ++i) values.at[i] = square[start + i][line];
    if (column + line < weight.columns) {
      out.store((column + line) * weight.channels + channel + start, weight.channels - channel - start,
                values);
    }
    __syncthreads();
  }
}

constexpr int kEach = 4;

// A warp takes one group of one row of codes. The odd channel of a packed row joins the even one's bytes.
__global__ void encode(Floats x, int8_t* codes, float* scales, int64_t channels, int64_t columns,
                       int64_t group, int packed, float limit) {
  const int64_t groups = divide_up(columns, group), tasks = (channels >> packed) * groups;
  for (int64_t task = thread_in_grid() / kWarp; task < tasks; task += threads_in_grid() / kWarp) {
    const int64_t row = task / groups, index = task % groups, stop = at_most((index + 1) * group, columns);
    const int64_t first = index * group + threadIdx.x % kWarp * kEach;
    for (int odd = 0; odd <= packed; ++odd) {
      const int64_t channel = (row << packed) + odd;
      float largest = 0;
      for (int64_t at = first; at < stop; at += kWarp * kEach) {
        const auto values = x.load<kEach>(channel * columns + at, stop - at);
        for (float value : values.at) largest = LargestMagnitude()(largest, value);
      }
      const float scale = across_warp(largest, LargestMagnitude()) / limit;
      if (threadIdx.x % kWarp == 0) scales[index * channels + channel] = scale;
      for (int64_t at = first; at < stop; at += kWarp * kEach) {
        const auto values = x.load<kEach>(channel * columns + at, stop - at);
        auto bytes = Pack<int8_t, kEach>::load(codes + row * columns + at, odd ? stop - at : 0);
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          const int code = scale == 0 ? 0 : round_half_away(values.at[i] / scale, limit);
          bytes.at[i] = int8_t(!packed ? code : odd ? code * 16 + bytes.at[i] : code & 15);
        }
        bytes.store(codes + row * columns + at, stop - at);
      }
    }
  }
}

}  // namespace

// `x` is [channels, columns]. `limit` is the largest code.
KERNEL weight_quantize(const void* x, Dtype dtype, int64_t channels_first, int8_t* codes, float* scales,
                       int64_t channels, int64_t columns, int64_t group, int64_t packed, int64_t limit,
                       cudaStream_t stream) {
  if (!channels_first) return cudaErrorInvalidValue;
  const int64_t blocks = divide_up((channels >> packed) * divide_up(columns, group), kThreads / kWarp);
  return launch(encode, blocks, kThreads, stream, Floats(x, dtype), codes, scales, channels, columns, group,
                int(packed), float(limit));
}

// `out` is [columns, channels].
KERNEL weight_dequantize(const int8_t* codes, const float* scales, int64_t channels, int64_t columns,
                         int64_t group, int64_t packed, void* out, Dtype dtype, cudaStream_t stream) {
  return with_codes(codes, scales, channels, columns, group, packed, [&]<class Weight>(const Weight& weight) {
    const int64_t squares = divide_up(channels, kSide) * divide_up(columns, kSide);
    return launch(decode_transposed<Weight>, squares, kThreads, stream, weight, Floats(out, dtype));
  });
}

// `out` is [count, columns], from channel `first` on.
KERNEL weight_tile(const int8_t* codes, const float* scales, int64_t channels, int64_t columns, int64_t group,
                   int64_t packed, int64_t first, int64_t count, void* out, Dtype dtype,
                   cudaStream_t stream) {
  return with_codes(codes, scales, channels, columns, group, packed, [&](const auto& weight) {
    return decode(weight, first, count, Floats(out, dtype), stream);
  });
}

KERNEL weight_only_linear(const void* x, Dtype dtype, int64_t rows, const int8_t* codes, const float* scales,
                          int64_t channels, int64_t columns, int64_t group, int64_t packed, const float* bias,
                          void* out, cudaStream_t stream) {
  return with_codes(codes, scales, channels, columns, group, packed, [&](const auto& weight) {
    return multiply(Floats(x, dtype), rows, weight, bias, Floats(out, dtype), stream);
  });
}

}  // namespace torchspill
