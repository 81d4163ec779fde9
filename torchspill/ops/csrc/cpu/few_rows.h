// Multiplies a few rows by a weight that is decoded in registers, and chooses between that and tiles.
#pragma once

#include "matmul.h"

namespace torchspill {

// Tiles pay only when the rows fill most of a vector.
constexpr int64_t kFewRows = std::max(kLanes / 2, 4);
constexpr int kRowsAtOnce = 4;
constexpr int64_t kChannelsOfATask = 64;

// Fills sums[row * kChannelsOfATask + channel - channels.start]. Rows of `x` are padded with zeros to a
// vector.
template <class Packed>
using FewRowsKernel = void (*)(const float* x, int64_t x_stride, const Packed& weight, Range channels,
                               float* sums);

// The input times the weight's transpose. kernels[i] takes i + 1 rows. `bias` may be null.
template <class Packed>
void linear(const void* input, Dtype dtype, int64_t rows, const Packed& weight,
            const FewRowsKernel<Packed> (&kernels)[kRowsAtOnce], const float* bias, void* out) {
  if (rows > kFewRows) return multiply_floats<false>(input, dtype, rows, weight, bias, out);
  // After each row there is room for half as much again, for what the weight wants to prepare from it.
  const int64_t stride = round_up(weight.columns * 3 / 2, 16) + 16;
  Scratch<float> x(rows * stride);
  with_element(dtype, [&]<class Element>() {
    for (int64_t row = 0; row < rows; ++row) {
      const Element* from = static_cast<const Element*>(input) + row * weight.columns;
      float* to = x.data() + row * stride;
      for_each_vector(weight.columns,
                      [=](int64_t i, auto count) INLINED { store(to + i, load(from + i, count), kWhole); });
      if constexpr (requires { weight.prepare(to); }) weight.prepare(to);
    }
  });
  const int64_t threads = threads_for(double(rows) * weight.rows * weight.columns / 4);
  run_tasks(divide_up(weight.rows, kChannelsOfATask), threads, [&](int64_t task, int64_t) {
    const Range channels = part_of(weight.rows, task, kChannelsOfATask);
    float sums[kFewRows][kChannelsOfATask];
    for (int64_t row = 0; row < rows; row += kRowsAtOnce) {
      auto kernel = kernels[std::min<int64_t>(kRowsAtOnce, rows - row) - 1];
      kernel(x.data() + row * stride, stride, weight, channels, sums[row]);
    }
    with_element(dtype, [&]<class Element>() {
      for (int64_t row = 0; row < rows; ++row) {
        for_each_vector(channels.size(), [&](int64_t i, auto count) INLINED {
          Floats values = load(sums[row] + i, count);
          if (bias) values += load(bias + channels.start + i, count);
          store(static_cast<Element*>(out) + row * weight.rows + channels.start + i, values, count);
        });
      }
    });
  });
}

}  // namespace torchspill
