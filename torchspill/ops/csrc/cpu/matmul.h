// Multiplies many rows by the transpose of a weight that is decoded one tile at a time.
//
// Vectors run across the input's rows, and weights are broadcast one by one. So a decoded tile is used as it
// lies, with no transposing. What is transposed
// is the input, once on its way in, and the result, once on its way out.
//
// A Lane is a float, or an int32 that holds two int16 neighbours. *Depth* is the dimension that is summed
// over. Its order is fixed, so the result does not depend on the number of threads.
#pragma once

#include "lookahead.h"

namespace torchspill {

constexpr int64_t kTile = 256;
// Not a power of two, so that a tile's rows fall in different cache sets.
constexpr int64_t kTileStride = kTile + 16;
constexpr int64_t kPanel = 2 * kLanes;
constexpr int64_t kMostRowsInABatch = 512;

struct Range {
  int64_t start, stop;
  int64_t size() const { return stop - start; }
};

inline Range shifted(Range range, int64_t by) { return {range.start + by, range.stop + by}; }

inline Range part_of(int64_t size, int64_t index, int64_t step) {
  return {index * step, std::min(size, (index + 1) * step)};
}

// A matrix of `rows` by `columns` lanes, in whatever packing.
template <class Lane>
struct Weight {
  int64_t rows, columns;
  // Ranges of columns start at multiples of this, which divides kTile. Ranges of rows start at even rows.
  int64_t column_step;
  // Fills a tile, whose rows are kTileStride apart. It may write on to the end of a vector.
  virtual void decode(Range rows, Range columns, Lane* tile) const = 0;
  // Those that `decode` would read. The ranges may run past the weight.
  virtual Region bytes_of(Range rows, Range columns) const = 0;
};

namespace matmul {

template <class Lane, int kHeight, int kVectors>
INLINE void multiply_strip(const Lane* tile, const Lane* panel, int64_t depth, Lane* sums, bool first) {
  using Vector = decltype(splat(Lane{}));
  Vector held[kHeight][kVectors];
  UNROLL for (int i = 0; i < kHeight; ++i) {
    UNROLL for (int j = 0; j < kVectors; ++j) held[i][j] = Vector{};
    __builtin_prefetch(sums + i * kPanel);
    if (kVectors * kLanes > 16) __builtin_prefetch(sums + i * kPanel + 16);
  }
  UNROLL_TWICE for (const Lane* end = tile + depth; tile != end; ++tile) {
    Vector inputs[kVectors];
    UNROLL for (int j = 0; j < kVectors; ++j) inputs[j] = load(panel + j * kLanes, kWhole);
    panel += kVectors * kLanes;
    UNROLL for (int i = 0; i < kHeight; ++i) {
      Vector weight = splat(tile[i * kTileStride]);
      UNROLL for (int j = 0; j < kVectors; ++j) held[i][j] = multiply_add(weight, inputs[j], held[i][j]);
    }
  }
  UNROLL for (int i = 0; i < kHeight; ++i) {
    UNROLL for (int j = 0; j < kVectors; ++j) {
      Lane* sum = sums + i * kPanel + j * kLanes;
      store(sum, first ? held[i][j] : held[i][j] + load(sum, kWhole), kWhole);
    }
  }
}

constexpr int kTallStrip = 12, kShortStrip = 4;

constexpr int strip_height(int vectors) { return std::min(kTallStrip, kRegisters * 3 / 4 / vectors); }

// Adds a tile times a panel to `sums`, of kPanel lanes an output. It may compute kShortStrip - 1 outputs
// more.
template <class Lane, int kVectors>
__attribute__((noinline)) void multiply_panel(const Lane* tile, int64_t outputs, const Lane* panel,
                                              int64_t depth, Lane* sums, bool first, Lookahead& ahead) {
  constexpr int kHeight = strip_height(kVectors);
  int64_t at = 0;
  for (; at + kHeight <= outputs; at += kHeight) {
    ahead.take_a_turn();
    multiply_strip<Lane, kHeight, kVectors>(tile + at * kTileStride, panel, depth, sums + at * kPanel, first);
  }
  for (; at < outputs; at += kShortStrip) {
    multiply_strip<Lane, kShortStrip, kVectors>(tile + at * kTileStride, panel, depth, sums + at * kPanel,
                                                first);
  }
}

// A panel is up to kPanel rows of the input, transposed, and one or two vectors wide.
inline int64_t panel_width(int64_t rows) { return round_up(rows, kLanes); }

template <class Element, class Lane>
void pack(const Element* input, int64_t rows, int64_t depth, Lane* panels) {
  int64_t pieces = divide_up(depth, kTile);
  run_tasks(divide_up(rows, kPanel) * pieces, threads_for(double(rows) * depth), [&](int64_t task, int64_t) {
    Range part = part_of(rows, task / pieces, kPanel), deep = part_of(depth, task % pieces, kTile);
    int64_t width = panel_width(part.size());
    Lane* to = panels + part.start * depth + deep.start * width;
    for_each_transposed(input + part.start * depth + deep.start, depth, part.size(), deep.size(),
                        [&](int64_t column, int64_t row, auto values, auto)
                            INLINED { store(to + column * width + row, values, kWhole); });
  });
}

// How the work on `rows` rows is divided into tasks.
struct Blocks {
  int64_t rows, outputs;

  Blocks(int64_t all_rows, int64_t all_outputs, int64_t threads)
      : rows(round_up(all_rows, kPanel)), outputs(16 * kTallStrip) {
    // With few rows, reading the weight is much of the work: go along a few of its rows, in the nearest
    // cache.
    if (all_rows <= kPanel) outputs = 2 * kTallStrip;
    auto too_few = [&] { return divide_up(all_rows, rows) * divide_up(all_outputs, outputs) < 6 * threads; };
    while (threads > 1 && too_few() && rows > 128) rows = round_up(rows / 2, kPanel);
    while (threads > 1 && too_few() && outputs % (2 * kTallStrip) == 0) outputs /= 2;
  }
};

}  // namespace matmul

// input [rows, depth] times the weight's transpose.
//   pack(Range rows, Lane* panels) calls matmul::pack on those rows of the input.
//   finish(Range rows, Range outputs, const Lane* sums) takes results, transposed, kPanel lanes an output.
template <class Lane, class Pack, class Finish>
void multiply_in_tiles(int64_t rows, const Weight<Lane>& weight, Pack pack, Finish finish) {
  using namespace matmul;
  const int64_t depth = weight.columns, outputs = weight.rows;
  if (!rows || !outputs) return;
  // Enough rows to pay for decoding the weight again, while their panels stay near 16 MiB.
  const int64_t most_rows =
      std::clamp<int64_t>((4 << 20) / std::max<int64_t>(depth, 1), 128, kMostRowsInABatch);
  const int64_t batch_rows = round_up(divide_up(rows, divide_up(rows, most_rows)), kPanel);
  const int64_t threads = threads_for(double(std::max<int64_t>(rows, kLanes)) * outputs * depth / 8);
  const Blocks blocks(std::min(rows, batch_rows), outputs, threads);
  const int64_t padded_outputs = blocks.outputs + kShortStrip;
  const int64_t tile_size = padded_outputs * kTileStride;
  const int64_t own_size = tile_size + blocks.rows * padded_outputs;
  Scratch<Lane> panels(batch_rows * depth), own(threads * own_size);
  // The padding is computed on, and must not be slow numbers. With no depth, these are the sums.
  std::fill_n(own.data(), threads * own_size, Lane{});

  for (int64_t batch_index = 0; batch_index * batch_rows < rows; ++batch_index) {
    const Range batch = part_of(rows, batch_index, batch_rows);
    pack(batch, panels.data());
    const int64_t across = divide_up(outputs, blocks.outputs);
    run_tasks(divide_up(batch.size(), blocks.rows) * across, threads, [&](int64_t task, int64_t thread) {
      const Range down = part_of(batch.size(), task / across, blocks.rows);
      const Range out = part_of(outputs, task % across, blocks.outputs);
      Lane *tile = own.data() + thread * own_size, *sums = tile + tile_size;
      const int64_t strips =
          divide_up(down.size(), kPanel) * (out.size() / strip_height(down.size() > kLanes ? 2 : 1));
      // A few channels fit the cache whole, and memory is fastest at bytes that follow each other.
      const bool is_small = out.size() <= 2 * kTallStrip;
      Lookahead ahead(weight.bytes_of(shifted(out, out.size()), {0, depth}),
                      strips * divide_up(depth, kTile));
      for (int64_t piece = 0; piece * kTile < depth; ++piece) {
        const Range deep = part_of(depth, piece, kTile);
        if (!is_small) ahead = Lookahead(weight.bytes_of(out, shifted(deep, kTile)), strips);
        weight.decode(out, deep, tile);
        for (int64_t row = down.start; row < down.stop; row += kPanel) {
          int64_t width = panel_width(std::min(kPanel, down.stop - row));
          auto multiply = width == kPanel ? multiply_panel<Lane, 2> : multiply_panel<Lane, 1>;
          multiply(tile, out.size(), panels.data() + row * depth + deep.start * width, deep.size(),
                   sums + (row - down.start) * padded_outputs, piece == 0, ahead);
        }
      }
      for (int64_t row = down.start; row < down.stop; row += kPanel) {
        finish(Range{batch.start + row, batch.start + std::min(row + kPanel, down.stop)}, out,
               sums + (row - down.start) * padded_outputs);
      }
    });
  }
}

// The float product, for any element type. `bias` may be null.
inline void multiply_floats(const void* input, Dtype dtype, int64_t rows, const Weight<float>& weight,
                            const float* bias, void* out) {
  const int64_t depth = weight.columns, outputs = weight.rows;
  auto pack = [&](Range part, float* panels) {
    with_element(dtype, [&]<class Element>() {
      matmul::pack(static_cast<const Element*>(input) + part.start * depth, part.size(), depth, panels);
    });
  };
  auto finish = [&](Range down, Range across, const float* sums) {
    with_element(dtype, [&]<class Element>() {
      Element* corner = static_cast<Element*>(out) + down.start * outputs + across.start;
      for_each_transposed(sums, kPanel, across.size(), down.size(),
                          [&](int64_t row, int64_t column, Floats values, auto count) INLINED {
                            if (bias) values += load(bias + across.start + column, count);
                            store(corner + row * outputs + column, values, count);
                          });
    });
  };
  multiply_in_tiles(rows, weight, pack, finish);
}

}  // namespace torchspill
