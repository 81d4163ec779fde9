// The integer half of LLM.int8. Outlier columns go through the weight-only kernel.
#include "matmul.h"

namespace torchspill {
namespace {

constexpr int64_t kFewRows = 4;
constexpr std::integral_constant<int, 2 * kLanes> kWholePairs;

// Calls body(index, count) for each vector of pairs in `size` bytes.
template <class Body>
INLINE void for_each_pairs(int64_t size, Body body) {
  int64_t at = 0;
  for (; at + kWholePairs <= size; at += kWholePairs) body(at, kWholePairs);
  if (at < size) body(at, int(size - at));
}

struct Pairs final : Weight<int32_t> {
  const int8_t* codes;
  int64_t row_bytes;

  Pairs(const int8_t* codes, int64_t rows, int64_t row_bytes) : codes(codes), row_bytes(row_bytes) {
    this->rows = rows, this->columns = divide_up(row_bytes, 2), this->column_step = kTile;
  }

  Region bytes_of(Range down, Range across) const override {
    return {uintptr_t(codes) + down.start * row_bytes + 2 * across.start, 2 * across.size(), down.size(),
            row_bytes};
  }

  void decode(Range down, Range across, int32_t* tile) const override {
    for (int64_t row = down.start; row < down.stop; ++row, tile += kTileStride) {
      const int8_t* from = codes + row * row_bytes + 2 * across.start;
      for_each_pairs(std::min(row_bytes, 2 * across.stop) - 2 * across.start,
                     [&](int64_t at, auto count)
                         INLINED { store(tile + at / 2, load_pairs(from + at, count), kWhole); });
    }
  }
};

// Writes a row's codes as int16, with 0 in outlier columns. Returns what one step of a code is worth.
template <class Element>
float quantize_row(const Element* x, int64_t columns, const int8_t* outliers, float threshold,
                   int16_t* codes) {
  Floats largest{};
  for_each_vector(columns, [&](int64_t i, auto count) INLINED {
    Floats values = load(x + i, count);
    largest = max_magnitude(largest, abs(values) > threshold ? Floats{} : values);
  });
  const float range = largest_magnitude_of(largest);
  for_each_vector(columns, [&](int64_t i, auto count) INLINED {
    Ints rounded = round_half_away(load(x + i, count) * 127.0f / range, 127);
    write(codes + i, __builtin_convertvector(load(outliers + i, count) ? Ints{} : rounded, Shorts), count);
  });
  if (columns % 2) codes[columns] = 0;
  return range / 127;
}

// Leaves sums as multiply_in_tiles does.
void multiply_row(const int32_t* x, const Pairs& weight, Range channels, int32_t* sums) {
  constexpr int kChannels = 4;
  for (int64_t channel = channels.start; channel < channels.stop; channel += kChannels) {
    const int8_t* codes[kChannels];
    UNROLL for (int c = 0; c < kChannels; ++c) codes[c] =
        weight.codes + std::min(channel + c, weight.rows - 1) * weight.row_bytes;
    Ints held[kChannels] = {};
    for_each_pairs(weight.row_bytes, [&](int64_t at, auto count) INLINED {
      Ints values = load(x + at / 2, (count + 1) / 2);
      UNROLL for (int c = 0; c < kChannels; ++c) {
        __builtin_prefetch(codes[c] + at + kChannels * weight.row_bytes, 0, 2);
        held[c] = multiply_add(load_pairs(codes[c] + at, count), values, held[c]);
      }
    });
    UNROLL for (int c = 0; c < kChannels; ++c) sums[(channel - channels.start + c) * kPanel] =
        sum_of(held[c]);
  }
}

}  // namespace

// Sets outliers[column] to whether any magnitude in the column is above the threshold.
KERNEL find_outliers(const void* x, Dtype dtype, int64_t rows, int64_t columns, double threshold,
                     int8_t* outliers) {
  return guarded([&] {
    constexpr int64_t kWidth = 1024;
    with_element(dtype, [&]<class Element>() {
      run_tasks(divide_up(columns, kWidth), threads_for(double(rows) * columns), [&](int64_t task, int64_t) {
        const Range part = part_of(columns, task, kWidth);
        Ints found[kWidth / kLanes] = {};
        for (int64_t row = 0; row < rows; ++row) {
          const Element* from = static_cast<const Element*>(x) + row * columns + part.start;
          for_each_vector(part.size(), [&](int64_t i, auto count) INLINED {
            found[i / kLanes] |= abs(load(from + i, count)) > float(threshold);
          });
        }
        for_each_vector(part.size(), [&](int64_t i, auto count) INLINED {
          store(outliers + part.start + i, found[i / kLanes] & 1, count);
        });
      });
    });
  });
}

// `addend`, which may be null, has a row of floats every `addend_stride`. The sums must fit in int32.
KERNEL llm_int8_linear(const void* x, Dtype dtype, int64_t rows, const int8_t* codes, const float* scales,
                       int64_t channels, int64_t columns, const int8_t* outliers, double threshold,
                       const float* addend, int64_t addend_stride, void* out) {
  return guarded([&] {
    const Pairs weight(codes, channels, columns);
    Scratch<float> steps(rows);
    Scratch<int32_t> quantized(std::min<int64_t>(rows, kMostRowsInABatch) * weight.columns);
    auto quantize = [&](Range part) {
      with_element(dtype, [&]<class Element>() {
        for_each_row(part.size(), columns, [&](int64_t row) {
          steps.data()[part.start + row] =
              quantize_row(static_cast<const Element*>(x) + (part.start + row) * columns, columns, outliers,
                           threshold, reinterpret_cast<int16_t*>(quantized.data() + row * weight.columns));
        });
      });
    };
    auto finish = [&](Range down, Range across, const int32_t* sums) {
      with_element(dtype, [&]<class Element>() {
        for_each_transposed(sums, kPanel, across.size(), down.size(),
                            [&](int64_t row, int64_t channel, Ints sum, auto count) INLINED {
                              row += down.start, channel += across.start;
                              Floats values =
                                  to_floats(sum) * steps.data()[row] * load(scales + channel, count);
                              if (addend) values += load(addend + row * addend_stride + channel, count);
                              store(static_cast<Element*>(out) + row * channels + channel, values, count);
                            });
      });
    };
    if (rows > kFewRows) {
      auto pack = [&](Range part, int32_t* panels) {
        quantize(part);
        matmul::pack(quantized.data(), part.size(), weight.columns, panels);
      };
      return multiply_in_tiles(rows, weight, pack, finish);
    }
    quantize({0, rows});
    constexpr int64_t kChannels = 32;
    run_tasks(divide_up(channels, kChannels), threads_for(double(rows) * channels * columns / 4),
              [&](int64_t task, int64_t) {
                const Range part = part_of(channels, task, kChannels);
                int32_t sums[kChannels * kPanel];
                for (int64_t row = 0; row < rows; ++row)
                  multiply_row(quantized.data() + row * weight.columns, weight, part, sums + row);
                finish({0, rows}, part, sums);
              });
  });
}

}  // namespace torchspill
