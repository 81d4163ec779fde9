// Multiplies runs of rows, each by its own expert in a stack of weights.
//
// An expert has few rows, and any number of them. matmul.h would round that up to a vector, so here vectors
// run along the weight's rows instead: wholly for the input's gradient, and by fours for the forward pass.
//
// A task is some outputs of one batch, and sums them in a fixed order. So a result depends neither on the
// threads nor on the other experts.
#pragma once

#include "batches.h"
#include "few_rows.h"

namespace torchspill::grouped {

constexpr int64_t kRowsOfABatch = 64, kChannels = 192, kGradientDepth = 64;
constexpr int kHeight = 6, kVectors = kRegisters / 8;
constexpr int kQuad = 4, kRowsInAVector = kLanes / kQuad;
constexpr int64_t kPanelStride = kTile * kRowsInAVector + kLanes, kSumsStride = kQuad * kRowsOfABatch + 16;

// One thread's.
struct Workspace {
  float inputs[kRowsOfABatch * kTileStride];
  float panel[kRowsOfABatch / kRowsInAVector * kPanelStride];
  float tile[kGradientDepth * kTileStride];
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

// Adds kDown rows of `repeated` times kAcross of `vectors` to `sums`. In the forward pass these are the tile
// and the panel, and for the gradient the inputs and the tile.
template <bool kIsForward, int kDown, int kAcross>
__attribute__((noinline)) void multiply_strip(const float* repeated, const float* vectors, int64_t depth,
                                              float* sums) {
  Floats held[kDown][kAcross] = {};
  for (const float* end = repeated + depth; repeated != end; repeated += kIsForward ? kQuad : 1) {
    Floats loaded[kAcross];
    UNROLL for (int j = 0; j < kAcross; ++j) {
      loaded[j] = load(vectors + j * (kIsForward ? kPanelStride : kLanes), kWhole);
    }
    vectors += kIsForward ? kLanes : kTileStride;
    UNROLL for (int i = 0; i < kDown; ++i) {
      const float* at = repeated + i * kTileStride;
      const Floats factor = kIsForward ? repeat_quad(at) : splat(*at);
      UNROLL for (int j = 0; j < kAcross; ++j) held[i][j] = multiply_add(factor, loaded[j], held[i][j]);
    }
  }
  UNROLL for (int i = 0; i < kDown; ++i) {
    UNROLL for (int j = 0; j < kAcross; ++j) {
      float* sum = sums + i * kSumsStride + j * kLanes;
      store(sum, held[i][j] + load(sum, kWhole), kWhole);
    }
  }
}

// Calls body<kSize>(start) for runs of at most kMost that cover `size`. They are even, as a short one is
// slow.
template <int kMost, class Body>
INLINE void in_even_runs(int size, Body body) {
  for (int start = 0, runs = divide_up(size, kMost); runs; --runs) {
    const int length = (size - start) / runs;
    [&]<int... kLess>(std::integer_sequence<int, kLess...>) INLINED {
      ((length == kLess + 1 ? body.template operator()<kLess + 1>(start) : void()), ...);
    }(std::make_integer_sequence<int, kMost>{});
    start += length;
  }
}

// A vector of the panel holds four neighbours from each of kRowsInAVector rows.
inline void fill_panel(const float* inputs, int64_t rows, int64_t depth, float* panel) {
  for (int64_t row = 0; row < round_up(rows, kRowsInAVector); ++row) {
    const float* from = inputs + std::min(row, rows - 1) * kTileStride;
    float* to = panel + row / kRowsInAVector * kPanelStride + row % kRowsInAVector * kQuad;
    for (int64_t i = 0; i < depth; i += kQuad) std::memcpy(to + i * kRowsInAVector, from + i, 4 * kQuad);
  }
}

inline void forward(const Elements& x, const Weight<float>& stack, Batch batch, Range channels,
                    const Elements& out, Workspace& own) {
  const int64_t rows = batch.rows.size(), vectors = divide_up(rows, kRowsInAVector);
  for (int64_t i = 0; i < round_up(channels.size(), kHeight); ++i)
    std::fill_n(own.sums + i * kSumsStride, vectors * kLanes, 0.0f);
  for (int64_t piece = 0; piece * kTile < stack.columns; ++piece) {
    const Range deep = part_of(stack.columns, piece, kTile);
    x.read(batch.rows, deep, own.inputs);
    fill_panel(own.inputs, rows, deep.size(), own.panel);
    for (int64_t strip = 0; strip * kHeight < channels.size(); ++strip) {
      const Range down = part_of(channels.size(), strip, kHeight);
      stack.decode(shifted(down, batch.first_channel + channels.start), deep, own.tile);
      in_even_runs<kVectors>(vectors, [&]<int kAcross>(int first) INLINED {
        multiply_strip<true, kHeight, kAcross>(own.tile, own.panel + first * kPanelStride, deep.size(),
                                               own.sums + down.start * kSumsStride + first * kLanes);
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

inline void input_gradient(const Elements& grad, const Weight<float>& stack, Batch batch, Range columns,
                           const Elements& out, Workspace& own) {
  const int64_t rows = batch.rows.size();
  std::fill_n(own.sums, rows * kSumsStride, 0.0f);
  for (int64_t piece = 0; piece * kGradientDepth < grad.width; ++piece) {
    const Range deep = part_of(grad.width, piece, kGradientDepth);
    grad.read(batch.rows, deep, own.inputs);
    stack.decode(shifted(deep, batch.first_channel), columns, own.tile);
    for (int64_t column = 0; column < columns.size(); column += kVectors * kLanes) {
      in_even_runs<kHeight>(rows, [&]<int kDown>(int first) INLINED {
        multiply_strip<false, kDown, kVectors>(own.inputs + first * kTileStride, own.tile + column,
                                               deep.size(), own.sums + first * kSumsStride + column);
      });
    }
  }
  out.from(batch.rows.start, columns.start, [&](auto* corner) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < columns.size(); i += kLanes)
        store(corner + row * out.width + i, load(own.sums + row * kSumsStride + i, kWhole), kWhole);
    }
  });
}

// `stack` has the experts' channels one after another. `ends` says where each expert's rows of `x` end.
template <class Packed>
void multiply(const Elements& x, const Packed& stack, const int32_t* ends, int64_t experts, bool is_gradient,
              const Elements& out) {
  const std::vector<Batch> batches = batches_of(ends, experts, stack.rows, kRowsOfABatch, 1);
  const int64_t step = is_gradient ? kTile : kChannels, across = divide_up(out.width, step);
  const int64_t tasks = int64_t(batches.size()) * across;
  const int64_t threads = std::min(tasks, threads_for(double(batches.size()) * x.width * out.width));
  const int64_t few_size = is_gradient ? 0 : kRowsAtOnce * few_rows_stride(stack.columns);
  Scratch<Workspace> workspaces(threads);
  Scratch<float> few(threads * few_size);
  // Its padding is computed on, and must not be slow numbers.
  for (int64_t i = 0; i < threads; ++i) std::ranges::fill(workspaces.data()[i].tile, 0.0f);

  run_tasks(tasks, threads, [&](int64_t task, int64_t thread) {
    const Batch batch = batches[task / across];
    const Range outputs = part_of(out.width, task % across, step);
    const int64_t rows = batch.rows.size();
    if (is_gradient) return input_gradient(x, stack, batch, outputs, out, workspaces.data()[thread]);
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
