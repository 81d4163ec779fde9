// The kernels over any quantized weight: products with few rows, and dequantization.
//
// A Weight has `channels` and `columns`, kZero and kHasOffset, and run_at(channel, column), which gives the
// run of 16 values that starts there.
#pragma once

#include "runtime.h"
// After runtime.h, which defines what it needs.
#include "../ggml_layout.h"

namespace torchspill {

using layout::kRun;
using layout::Run;

// Each code less the zero. Converting an integer is slow, so a code is made the low byte of 2^23 instead.
template <class Weight>
SHARED Values<kRun> levels_of(const Run& run) {
  Values<kRun> levels;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const float shifted = __uint_as_float(__byte_perm(run.codes[i / 4], 0x4b000000, 0x7650 + i % 4));
    levels.at[i] = shifted - (0x1p23f + Weight::kZero);
  }
  return levels;
}

template <class Weight>
SHARED Values<kRun> values_at(const Weight& weight, int64_t channel, int64_t column) {
  const Run run = weight.run_at(channel, column);
  Values<kRun> values = levels_of<Weight>(run);
  for (float& value : values.at)
    value = Weight::kHasOffset ? fmaf(value, run.scale, run.offset) : value * run.scale;
  return values;
}

constexpr int kThreads = 256;

// `out` is [count, columns], from channel `first` on.
template <class Weight>
__global__ void decode_channels(Weight weight, int64_t first, int64_t count, Floats out) {
  const int64_t runs = divide_up(weight.columns, kRun);
  for (int64_t index = thread_in_grid(); index < count * runs; index += threads_in_grid()) {
    const int64_t row = index / runs, column = (index - row * runs) * kRun;
    out.store(row * weight.columns + column, weight.columns - column, values_at(weight, first + row, column));
  }
}

template <class Weight>
cudaError_t decode(const Weight& weight, int64_t first, int64_t count, Floats out, cudaStream_t stream) {
  const int64_t blocks = divide_up(count * divide_up(weight.columns, kRun), kThreads);
  return launch(decode_channels<Weight>, blocks, kThreads, stream, weight, first, count, out);
}

// A weight may be a stack of `count` experts, whose rows of the input end at `ends`. Without, it is one.
struct Experts {
  const int32_t* ends = nullptr;
  int64_t count = 1;

  // Calls body(expert, first row, rows) for each that has any of the rows from `start` to `stop`.
  template <class Body>
  SHARED void for_each(int64_t start, int64_t stop, Body body) const {
    for (int64_t expert = 0; start < stop;) {
      for (int64_t last = count - 1; expert < last;) {
        const int64_t middle = (expert + last) / 2;
        if (ends[middle] > start)
          last = middle;
        else
          expert = middle + 1;
      }
      const int64_t end = ends ? at_most(ends[expert], stop) : stop;
      body(expert, start, int(end - start));
      start = end;
    }
  }
};

// A block takes a few channels, which share each load of the input. Its threads divide the columns.
constexpr int kChannels = 4, kProductWarps = 4;

template <class Weight, int kRows>
__global__ void __launch_bounds__(kProductWarps* kWarp)
    multiply_rows(Floats x, int64_t rows, Weight weight, Experts experts, const float* bias, Floats out) {
  __shared__ float of_warps[kProductWarps][kRows * kChannels];
  const int64_t groups = divide_up(rows, kRows), columns = weight.columns;
  for (int64_t task = blockIdx.x; task < groups * divide_up(weight.channels, kChannels); task += gridDim.x) {
    const int64_t start = task % groups * kRows, first_channel = task / groups * kChannels;
    experts.for_each(start, at_most(start + kRows, rows), [&](int64_t expert, int64_t first_row, int count) {
      float sums[kRows][kChannels] = {};
      for (int64_t column = threadIdx.x * kRun; column < columns; column += blockDim.x * kRun) {
        Run runs[kChannels];
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          runs[c] = weight.run_at(expert * weight.channels + at_most(first_channel + c, weight.channels - 1),
                                  column);
        }
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          if (r >= count) continue;
          const auto inputs = x.load<kRun>((first_row + r) * columns + column, columns - column);
          float total = 0;
          for (float input : inputs.at) total += input;
#pragma unroll
          for (int c = 0; c < kChannels; ++c) {
            const auto levels = levels_of<Weight>(runs[c]);
            float product = 0;
#pragma unroll
            for (int i = 0; i < kRun; ++i) product = fmaf(levels.at[i], inputs.at[i], product);
            sums[r][c] = fmaf(product, runs[c].scale, sums[r][c]);
            if (Weight::kHasOffset) sums[r][c] = fmaf(total, runs[c].offset, sums[r][c]);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kRows * kChannels; ++i) {
        const float sum = across_warp(sums[i / kChannels][i % kChannels], Sum());
        if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp][i] = sum;
      }
      __syncthreads();
      const int64_t row = first_row + threadIdx.x / kChannels,
                    channel = first_channel + threadIdx.x % kChannels;
      if (row < first_row + count && channel < weight.channels) {
        Values<1> sum = {};
        for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp) sum.at[0] += of_warps[warp][threadIdx.x];
        if (bias) sum.at[0] += bias[channel];
        out.store(row * weight.channels + channel, 1, sum);
      }
      __syncthreads();
    });
  }
}

// `x` times the transposed weight, plus a bias that may be null.
template <class Weight>
cudaError_t multiply(Floats x, int64_t rows, const Weight& weight, const float* bias, Floats out,
                     cudaStream_t stream, Experts experts = {}) {
  const int64_t tasks = divide_up(rows, 4) * divide_up(weight.channels, kChannels);
  const auto kernel = rows == 1 ? multiply_rows<Weight, 1> : multiply_rows<Weight, 4>;
  const int threads = threads_for(weight.columns, kRun, kProductWarps * kWarp);
  return launch(kernel, tasks, threads, stream, x, rows, weight, experts, bias, out);
}

// A block takes a few rows, and a run of columns for each thread of a warp. Its warps divide the channels.
constexpr int kGradientRows = 4, kGradientWarps = 8;

template <class Weight>
__global__ void __launch_bounds__(kGradientWarps* kWarp)
    multiply_gradient(Floats grad, int64_t rows, Weight weight, Experts experts, Floats out) {
  __shared__ float of_warps[kGradientWarps][kRun][kWarp];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int64_t groups = divide_up(rows, kGradientRows), channels = weight.channels, columns = weight.columns;
  for (int64_t task = blockIdx.x; task < groups * divide_up(columns, kWarp * kRun); task += gridDim.x) {
    const int64_t start = task % groups * kGradientRows, column = (task / groups * kWarp + lane) * kRun;
    experts.for_each(
        start, at_most(start + kGradientRows, rows), [&](int64_t expert, int64_t first_row, int count) {
          float sums[kGradientRows][kRun] = {};
          for (int64_t channel = warp; channel < channels && column < columns; channel += kGradientWarps) {
            const auto values = values_at(weight, expert * channels + channel, column);
#pragma unroll
            for (int r = 0; r < kGradientRows; ++r) {
              if (r >= count) continue;
              const float factor = grad.load<1>((first_row + r) * channels + channel, 1).at[0];
#pragma unroll
              for (int i = 0; i < kRun; ++i) sums[r][i] = fmaf(factor, values.at[i], sums[r][i]);
            }
          }
#pragma unroll
          for (int r = 0; r < kGradientRows; ++r) {
            if (r >= count) continue;
#pragma unroll
            for (int i = 0; i < kRun; ++i) of_warps[warp][i][lane] = sums[r][i];
            __syncthreads();
            if (warp == 0 && column < columns) {
              Values<kRun> totals = {};
              for (int other = 0; other < kGradientWarps; ++other) {
#pragma unroll
                for (int i = 0; i < kRun; ++i) totals.at[i] += of_warps[other][i][lane];
              }
              out.store((first_row + r) * columns + column, columns - column, totals);
            }
            __syncthreads();
          }
        });
  }
}

// `grad` times the weight.
template <class Weight>
cudaError_t input_gradient(Floats grad, int64_t rows, const Weight& weight, Floats out, cudaStream_t stream,
                           Experts experts) {
  const int64_t tasks = divide_up(rows, kGradientRows) * divide_up(weight.columns, kWarp * kRun);
  return launch(multiply_gradient<Weight>, tasks, kGradientWarps * kWarp, stream, grad, rows, weight, experts,
                out);
}

}  // namespace torchspill
