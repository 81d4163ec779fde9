// What is done to an input before a quantized product: the per-channel scale, and LLM.int8's rounding.
#include "runtime.h"

namespace torchspill {
namespace {

constexpr int kEach = 8, kThreads = 256, kRowsAtOnce = 32;

__global__ void scale_channels(Floats x, Floats scales, Floats out, int64_t rows, int64_t width) {
  const int64_t runs = divide_up(width, kEach);
  for (int64_t index = thread_in_grid(); index < rows * runs; index += threads_in_grid()) {
    const int64_t row = index / runs, at = (index - row * runs) * kEach;
    auto values = x.load<kEach>(row * width + at, width - at);
    const auto factors = scales.load<kEach>(at, width - at);
#pragma unroll
    for (int i = 0; i < kEach; ++i) values.at[i] *= factors.at[i];
    out.store(row * width + at, width - at, values);
  }
}

// Threads that find an outlier in the same column write the same byte.
__global__ void mark_outliers(Floats x, int64_t rows, int64_t columns, float threshold, int8_t* outliers) {
  const int64_t runs = divide_up(columns, kEach), tasks = runs * divide_up(rows, kRowsAtOnce);
  for (int64_t task = thread_in_grid(); task < tasks; task += threads_in_grid()) {
    const int64_t first = task / runs * kRowsAtOnce, at = task % runs * kEach;
    for (int64_t row = first; row < at_most(first + kRowsAtOnce, rows); ++row) {
      const auto values = x.load<kEach>(row * columns + at, columns - at);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (fabsf(values.at[i]) > threshold) outliers[at + i] = 1;
      }
    }
  }
}

__global__ void round_rows(Floats x, int64_t rows, int64_t columns, const int8_t* outliers, float threshold,
                           int8_t* codes, int64_t stride, float* steps) {
  const int64_t first = threadIdx.x * kEach, step = blockDim.x * kEach;
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    float largest = 0;
    for (int64_t at = first; at < columns; at += step) {
      const auto values = x.load<kEach>(row * columns + at, columns - at);
      for (float value : values.at)
        largest = LargestMagnitude()(largest, fabsf(value) > threshold ? 0 : value);
    }
    const float range = across_block(largest, LargestMagnitude());
    if (threadIdx.x == 0) steps[row] = range / 127;
    for (int64_t at = first; at < columns; at += step) {
      const auto values = x.load<kEach>(row * columns + at, columns - at);
      auto bytes = Pack<int8_t, kEach>::load(outliers + at, columns - at);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        bytes.at[i] = int8_t(bytes.at[i] ? 0 : round_half_away(values.at[i] * 127 / range, 127));
      }
      bytes.store(codes + row * stride + at, columns - at);
    }
  }
}

}  // namespace

KERNEL apply_per_channel_scale(const void* x, Dtype dtype, const float* scales, void* out, int64_t rows,
                               int64_t width, cudaStream_t stream) {
  return launch(scale_channels, divide_up(rows * divide_up(width, kEach), kThreads), kThreads, stream,
                Floats(x, dtype), Floats(scales), Floats(out, dtype), rows, width);
}

// Sets outliers[column] to whether any magnitude in the column is above the threshold.
KERNEL find_outliers(const void* x, Dtype dtype, int64_t rows, int64_t columns, double threshold,
                     int8_t* outliers, cudaStream_t stream) {
  if (const cudaError_t status = cudaMemsetAsync(outliers, 0, columns, stream)) return status;
  const int64_t blocks = divide_up(divide_up(columns, kEach) * divide_up(rows, kRowsAtOnce), kThreads);
  return launch(mark_outliers, blocks, kThreads, stream, Floats(x, dtype), rows, columns, float(threshold),
                outliers);
}

// Writes a row of codes every `stride` bytes, with 0 in outlier columns, and what one step of each is worth.
KERNEL quantize_rows(const void* x, Dtype dtype, int64_t rows, int64_t columns, const int8_t* outliers,
                     double threshold, int8_t* codes, int64_t stride, float* steps, cudaStream_t stream) {
  return launch(round_rows, rows, threads_for(columns, 2 * kEach, 512), stream, Floats(x, dtype), rows,
                columns, outliers, float(threshold), codes, stride, steps);
}

}  // namespace torchspill
