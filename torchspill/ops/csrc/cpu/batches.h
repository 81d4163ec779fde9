// Divides rows that are sorted by expert into batches, and reaches them in whatever element type.
#pragma once

#include <vector>

#include "matmul.h"

namespace torchspill {

inline Range shifted(Range range, int64_t by) { return {range.start + by, range.stop + by}; }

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
