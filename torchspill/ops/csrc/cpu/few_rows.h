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

// After each row there is room for half as much again, for what the weight wants to prepare from it.
constexpr int64_t few_rows_stride(int64_t columns) { return round_up(columns * 3 / 2, 16) + 16; }

template <class Element, class Packed>
void prepare_few_rows(const Element* from, int64_t rows, const Packed& weight, float* to) {
  for (int64_t row = 0; row < rows; ++row, from += weight.columns, to += few_rows_stride(weight.columns)) {
    for_each_vector(weight.columns,
                    [=](int64_t i, auto count) INLINED { store(to + i, load(from + i, count), kWhole); });
    if constexpr (requires { weight.prepare(to); }) weight.prepare(to);
  }
}

// kernels[i] takes i + 1 rows. `bias`, which may be null, and `out` begin at the first of the channels.
template <class Packed, class Element>
void multiply_few_rows(const float* x, int64_t rows, const Packed& weight,
                       const FewRowsKernel<Packed> (&kernels)[kRowsAtOnce], Range channels, const float* bias,
                       Element* out, int64_t out_stride) {
  const int64_t stride = few_rows_stride(weight.columns);
  float sums[kFewRows][kChannelsOfATask];
  for (int64_t row = 0; row < rows; row += kRowsAtOnce) {
    auto kernel = kernels[std::min<int64_t>(kRowsAtOnce, rows - row) - 1];
    kernel(x + row * stride, stride, weight, channels, sums[row]);
  }
  for (int64_t row = 0; row < rows; ++row) {
    for_each_vector(channels.size(), [&](int64_t i, auto count) INLINED {
      Floats values = load(sums[row] + i, count);
      if (bias) values += load(bias + i, count);
      store(out + row * out_stride + i, values, count);
    });
  }
}

// The input times the weight's transpose. `bias` may be null.
template <class Packed>
void linear(const void* input, Dtype dtype, int64_t rows, const Packed& weight,
            const FewRowsKernel<Packed> (&kernels)[kRowsAtOnce], const float* bias, void* out) {
  if (rows > kFewRows) return multiply_floats(input, dtype, rows, weight, bias, out);
  Scratch<float> x(rows * few_rows_stride(weight.columns));
  with_element(dtype, [&]<class Element>() {
    prepare_few_rows(static_cast<const Element*>(input), rows, weight, x.data());
  });
  const int64_t threads = threads_for(double(rows) * weight.rows * weight.columns / 4);
  run_tasks(divide_up(weight.rows, kChannelsOfATask), threads, [&](int64_t task, int64_t) {
    const Range channels = part_of(weight.rows, task, kChannelsOfATask);
    with_element(dtype, [&]<class Element>() {
      multiply_few_rows(x.data(), rows, weight, kernels, channels, bias ? bias + channels.start : nullptr,
                        static_cast<Element*>(out) + channels.start, weight.rows);
    });
  });
}

}  // namespace torchspill
