// Divides rows that are sorted by expert into batches, and reaches them in whatever element type.
#pragma once

#include <vector>

#include "matmul.h"

namespace torchspill {

// Some rows of one expert, whose channels begin at `first_channel` of the stack.
struct Batch {
  Range rows;
  int64_t first_channel;
};

// `ends` says where each expert's rows end. Its batches are of like sizes, and start at multiples of `step`,
// which divides `most_rows`.
template <class End>
std::vector<Batch> batches_of(const End* ends, int64_t experts, int64_t stacked_channels, int64_t most_rows,
                              int64_t step) {
  std::vector<Batch> batches;
  for (int64_t expert = 0, start = 0; expert < experts; start = ends[expert++]) {
    const int64_t rows = ends[expert] - start, count = divide_up(rows, most_rows),
                  steps = divide_up(rows, step);
    for (int64_t i = 0; i < count; ++i) {
      const Range part{steps * i / count * step, std::min(rows, steps * (i + 1) / count * step)};
      batches.push_back({shifted(part, start), expert * (stacked_channels / experts)});
    }
  }
  return batches;
}

// Reading a weight is as much work as multiplying a few rows by it.
inline int64_t threads_for(const std::vector<Batch>& batches, int64_t depth, int64_t outputs) {
  const int64_t rows = batches.empty() ? 0 : batches.back().rows.stop;
  return threads_for((2.0 * batches.size() + rows) * depth * outputs / 8);
}

struct Task {
  int64_t batch;
  Range outputs;
};

// Divides the outputs of each of `some` batches at multiples of `step`, which divides widest(rows). A task is
// as wide as that allows, since memory is fastest at long runs, but all threads get some.
template <class Widest>
std::vector<Task> tasks_of(const std::vector<Batch>& batches, Range some, int64_t outputs, int64_t step,
                           int64_t threads, Widest widest) {
  const int64_t steps = divide_up(outputs, step),
                least = threads == 1 ? 1 : divide_up(2 * threads, some.size());
  std::vector<Task> tasks;
  for (int64_t batch = some.start; batch < some.stop; ++batch) {
    int64_t parts = std::max(least, divide_up(outputs, widest(batches[batch].rows.size())));
    parts = std::min(steps, parts);
    auto edge = [=](int64_t index) { return std::min(outputs, steps * index / parts * step); };
    for (int64_t i = 0; i < parts; ++i) tasks.push_back({batch, {edge(i), edge(i + 1)}});
  }
  return tasks;
}

// Calls body<kSize>(start) for runs of at most kMost that cover `size`. They are even, as a short one is
// slow.
template <int kMost, class Body>
INLINE void in_even_runs(int size, Body body) {
  const int runs = (size + kMost - 1) / kMost, missing = runs * kMost - size;
  for (int run = 0, start = 0; run < runs; ++run) {
    // The first branch saves a slow division.
    const int length = missing <= runs ? kMost - (run < missing) : (size - start) / (runs - run);
    [&]<int... kLess>(std::integer_sequence<int, kLess...>) INLINED {
      ((length == kLess + 1 ? body.template operator()<kLess + 1>(start) : void()), ...);
    }(std::make_integer_sequence<int, kMost>{});
    start += length;
  }
}

// A matrix of any element type.
struct Elements {
  void* data;
  Dtype dtype;
  int64_t width;

  // Calls body(first element) with its type.
  template <class Body>
  INLINE void from(int64_t row, int64_t column, Body body) const {
    with_element(dtype, [&]<class Element>() { body(static_cast<Element*>(data) + row * width + column); });
  }

  Region bytes_of(Range rows, Range columns) const {
    const int64_t each = dtype == Dtype::kFloat32 ? 4 : 2;
    return {uintptr_t(data) + (rows.start * width + columns.start) * each, columns.size() * each, rows.size(),
            width * each};
  }

  // As floats, whose rows are kTileStride apart.
  void read(Range rows, Range columns, float* to) const {
    from(rows.start, columns.start, [&](const auto* row) {
      for (int64_t index = 0; index < rows.size(); ++index, row += width, to += kTileStride) {
        for_each_vector(columns.size(),
                        [=](int64_t i, auto count) INLINED { store(to + i, load(row + i, count), kWhole); });
      }
    });
  }
};

}  // namespace torchspill
