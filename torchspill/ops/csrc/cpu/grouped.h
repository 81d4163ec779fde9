// Multiplies runs of rows, each by the transpose of its own expert in a stack of weights.
//
// An expert has few rows, and any number of them. matmul.h would round that up to a vector, so here vectors
// run along the weight's rows, by fours.
//
// A task is some outputs of one batch, and sums them in a fixed order. So a result depends neither on the
// threads nor on the other experts.
#pragma once

#include "batches.h"
#include "few_rows.h"

namespace torchspill::grouped {

constexpr int64_t kRowsOfABatch = 64, kChannels = 384;
constexpr int kHeight = 6, kVectors = kRegisters / 8;
constexpr int kQuad = 4, kRowsInAVector = kLanes / kQuad;
constexpr int64_t kPanelStride = kTile * kRowsInAVector + kLanes, kSumsStride = kQuad * kRowsOfABatch + 16;

// One thread's.
struct Workspace {
  float panel[kRowsOfABatch / kRowsInAVector * kPanelStride];
  float tile[kHeight * kTileStride];
  float sums[kChannels * kSumsStride];
};

INLINE Floats repeat_quad(const float* from) {
#if defined(__AVX512F__)
  return _mm512_broadcast_f32x4(_mm_loadu_ps(from));
#elif defined(__AVX2__)
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
#else
  return load(from, kWhole);
#endif
}

// Adds kHeight channels of the tile times kAcross vectors of the panel to `sums`.
template <int kAcross>
__attribute__((noinline)) void multiply_strip(const float* tile, const float* panel, int64_t depth,
                                              float* sums, bool is_first) {
  Floats held[kHeight][kAcross] = {};
  UNROLL for (int i = 0; i < kHeight; ++i) __builtin_prefetch(sums + i * kSumsStride);
  UNROLL_TWICE for (const float* end = tile + depth; tile != end; tile += kQuad, panel += kLanes) {
    Floats inputs[kAcross];
    UNROLL for (int j = 0; j < kAcross; ++j) inputs[j] = load(panel + j * kPanelStride, kWhole);
    UNROLL for (int i = 0; i < kHeight; ++i) {
      const Floats weights = repeat_quad(tile + i * kTileStride);
      UNROLL for (int j = 0; j < kAcross; ++j) held[i][j] = multiply_add(weights, inputs[j], held[i][j]);
    }
  }
  UNROLL for (int i = 0; i < kHeight; ++i) {
    UNROLL for (int j = 0; j < kAcross; ++j) {
      float* sum = sums + i * kSumsStride + j * kLanes;
      store(sum, is_first ? held[i][j] : held[i][j] + load(sum, kWhole), kWhole);
    }
  }
}

// A vector of the panel holds four neighbours from each of kRowsInAVector rows. `depth` is whole vectors.
template <class Element>
void fill_panel(const Element* inputs, int64_t stride, int64_t rows, int64_t depth, float* panel) {
  for (int64_t row = 0; row < round_up(rows, kRowsInAVector); ++row) {
    const Element* from = inputs + std::min(row, rows - 1) * stride;
    float* to = panel + row / kRowsInAVector * kPanelStride + row % kRowsInAVector * kQuad;
    for (int64_t i = 0; i < depth; i += kLanes) {
      const Floats values = load(from + i, kWhole);
      UNROLL for (int j = 0; j < kLanes; j += kQuad) {
        std::memcpy(to + (i + j) * kRowsInAVector, reinterpret_cast<const float*>(&values) + j, 4 * kQuad);
      }
    }
  }
}

inline void forward(const Elements& x, const Weight<float>& stack, Batch batch, Range channels,
                    const Elements& out, Workspace& own) {
  const int64_t rows = batch.rows.size(), vectors = divide_up(rows, kRowsInAVector);
  const Range stacked = shifted(channels, batch.first_channel);
  const int64_t turns = divide_up(channels.size(), kHeight) * divide_up(vectors, kVectors);
  Lookahead ahead(stack.bytes_of(shifted(stacked, stacked.size()), {0, stack.columns}),
                  turns * divide_up(stack.columns, kTile));
  for (int64_t piece = 0; !piece || piece * kTile < stack.columns; ++piece) {
    const Range deep = part_of(stack.columns, piece, kTile);
    Lookahead inputs(x.bytes_of(batch.rows, shifted(deep, kTile)), turns);
    x.from(batch.rows.start, deep.start,
           [&](const auto* corner) { fill_panel(corner, x.width, rows, deep.size(), own.panel); });
    for (int64_t strip = 0; strip * kHeight < channels.size(); ++strip) {
      const Range down = part_of(channels.size(), strip, kHeight);
      stack.decode(shifted(down, stacked.start), deep, own.tile);
      in_even_runs<kVectors>(vectors, [&]<int kAcross>(int first) INLINED {
        ahead.take_a_turn(), inputs.take_a_turn();
        multiply_strip<kAcross>(own.tile, own.panel + first * kPanelStride, deep.size(),
                                own.sums + down.start * kSumsStride + first * kLanes, piece == 0);
      });
    }
  }
  out.from(batch.rows.start, channels.start, [&](auto* corner) {
    Floats total{};
    for_each_transposed(own.sums, kSumsStride, channels.size(), rows * kQuad,
                        [&](int64_t lane, int64_t channel, Floats values, auto count) INLINED {
                          total = lane % kQuad ? total + values : values;
                          if (lane % kQuad == kQuad - 1)
                            store(corner + lane / kQuad * out.width + channel, total, count);
                        });
  });
}

// `stack` has the experts' channels one after another. `ends` says where each expert's rows of `x` end.
template <class Packed>
void multiply(const Elements& x, const Packed& stack, const int32_t* ends, int64_t experts,
              const Elements& out) {
  const std::vector<Batch> batches = batches_of(ends, experts, stack.rows, kRowsOfABatch, 1);
  const int64_t across = divide_up(out.width, kChannels);
  const int64_t tasks = int64_t(batches.size()) * across;
  const int64_t threads = std::min(tasks, threads_for(double(batches.size()) * x.width * out.width));
  const int64_t few_size = kRowsAtOnce * few_rows_stride(stack.columns);
  Scratch<Workspace> workspaces(threads);
  Scratch<float> few(threads * few_size);
  // Its padding is computed on, and must not be slow numbers.
  for (int64_t i = 0; i < threads; ++i) std::ranges::fill(workspaces.data()[i].tile, 0.0f);

  run_tasks(tasks, threads, [&](int64_t task, int64_t thread) {
    const Batch batch = batches[task / across];
    const Range outputs = part_of(out.width, task % across, kChannels);
    const int64_t rows = batch.rows.size();
    if (rows > kRowsAtOnce) return forward(x, stack, batch, outputs, out, workspaces.data()[thread]);
    float* prepared = few.data() + thread * few_size;
    x.from(batch.rows.start, 0, [&](const auto* first) { prepare_few_rows(first, rows, stack, prepared); });
    for (int64_t index = 0; index * kChannelsOfATask < outputs.size(); ++index) {
      const Range part = shifted(part_of(outputs.size(), index, kChannelsOfATask), outputs.start);
      out.from(batch.rows.start, part.start, [&](auto* corner) {
        multiply_few_rows(prepared, rows, stack, stack.kernels, shifted(part, batch.first_channel), nullptr,
                          corner, out.width);
      });
    }
  });
}

}  // namespace torchspill::grouped
