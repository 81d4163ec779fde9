// Multiplies rows by a weight that is not transposed, as the input's gradient does.
//
// Vectors run along the weight's rows, and inputs are broadcast one by one. So nothing is transposed, and any
// number of rows fills the vectors. A task is some columns of one batch. It sums them in a fixed order, so a
// result depends neither on the threads nor on the other experts.
#pragma once

#include "batches.h"

namespace torchspill::gradient {

constexpr int64_t kMostRows = 256, kMostDepth = 64, kMostSums = 768;
constexpr int kHeight = 6, kVectors = kRegisters / 8, kWidth = kVectors * kLanes;

// One thread's. The sums have a tile's width for each row, and then the next tile's.
struct Workspace {
  float inputs[kMostRows * kTileStride], tile[kMostDepth * kTileStride], sums[kMostSums * kTileStride];
};

// For tasks_of. With few rows, the sums are added to more often, and must be in a nearer cache.
inline int64_t widest(int64_t rows) { return (rows <= 32 ? kMostSums / 4 : kMostSums) / rows * kTile; }
inline int64_t step_of(const Weight<float>& weight) { return std::max<int64_t>(weight.column_step, 64); }

template <int kDown>
__attribute__((noinline)) void multiply_strip(const float* inputs, const float* tile, int64_t depth,
                                              float* sums, bool is_first) {
  Floats held[kDown][kVectors] = {};
  UNROLL for (int i = 0; i < kDown; ++i) {
    UNROLL for (int j = 0; j < kWidth; j += 16) __builtin_prefetch(sums + i * kTileStride + j);
  }
  UNROLL_TWICE for (const float* end = inputs + depth; inputs != end; ++inputs, tile += kTileStride) {
    Floats weights[kVectors];
    UNROLL for (int j = 0; j < kVectors; ++j) weights[j] = load(tile + j * kLanes, kWhole);
    UNROLL for (int i = 0; i < kDown; ++i) {
      const Floats input = splat(inputs[i * kTileStride]);
      UNROLL for (int j = 0; j < kVectors; ++j) held[i][j] = multiply_add(input, weights[j], held[i][j]);
    }
  }
  UNROLL for (int i = 0; i < kDown; ++i) {
    UNROLL for (int j = 0; j < kVectors; ++j) {
      float* sum = sums + i * kTileStride + j * kLanes;
      store(sum, is_first ? held[i][j] : held[i][j] + load(sum, kWhole), kWhole);
    }
  }
}

inline void multiply_batch(const Elements& x, const Weight<float>& stack, Batch batch, Range columns,
                           const float* bias, const Elements& out, Workspace& own) {
  const int64_t rows = batch.rows.size(), tiles = divide_up(columns.size(), kTile);
  // With few rows, decoding is much of the work, and a shallow tile stays in the nearest cache.
  const int64_t step = rows <= 8 ? 16 : rows <= 32 ? 32 : kMostDepth;
  for (int64_t piece = 0; !piece || piece * step < x.width; ++piece) {
    const Range deep = part_of(x.width, piece, step), channels = shifted(deep, batch.first_channel);
    const int64_t turns = divide_up(columns.size(), kWidth) * divide_up(rows, kHeight);
    Lookahead weights(stack.bytes_of(shifted(channels, step), columns), turns);
    Lookahead inputs(x.bytes_of(batch.rows, shifted(deep, step)), turns);
    x.read(batch.rows, deep, own.inputs);
    for (int64_t index = 0; index < tiles; ++index) {
      const Range across = shifted(part_of(columns.size(), index, kTile), columns.start);
      // A last strip of columns may be computed past their end, on what must not be slow numbers.
      if (across.size() % kWidth) std::fill_n(own.tile, deep.size() * kTileStride, 0.0f);
      stack.decode(channels, across, own.tile);
      for (int64_t column = 0; column < across.size(); column += kWidth) {
        in_even_runs<kHeight>(rows, [&]<int kDown>(int first) INLINED {
          weights.take_a_turn(), inputs.take_a_turn();
          multiply_strip<kDown>(own.inputs + first * kTileStride, own.tile + column, deep.size(),
                                own.sums + (index * rows + first) * kTileStride + column, piece == 0);
        });
      }
    }
  }
  out.from(batch.rows.start, columns.start, [&](auto* corner) {
    for (int64_t row = 0; row < rows; ++row) {
      for_each_vector(columns.size(), [&](int64_t i, auto count) INLINED {
        const Floats sums = load(own.sums + (i / kTile * rows + row) * kTileStride + i % kTile, kWhole);
        store(corner + row * out.width + i, bias ? sums + load(bias + columns.start + i, count) : sums,
              count);
      });
    }
  });
}

// `stack` has the experts' channels one after another. `ends` says where each expert's rows of `x` end.
template <class End>
void multiply(const Elements& x, const Weight<float>& stack, const End* ends, int64_t experts,
              const float* bias, const Elements& out) {
  const std::vector<Batch> batches = batches_of(ends, experts, stack.rows, kMostRows, 1);
  if (batches.empty()) return;
  const int64_t threads = threads_for(batches, x.width, out.width);
  const auto tasks = tasks_of(batches, {0, std::ssize(batches)}, out.width, step_of(stack), threads, widest);
  Scratch<Workspace> workspaces(threads);
  run_tasks(tasks.size(), threads, [&](int64_t task, int64_t thread) {
    multiply_batch(x, stack, batches[tasks[task].batch], tasks[task].outputs, bias, out,
                   workspaces.data()[thread]);
  });
}

}  // namespace torchspill::gradient
