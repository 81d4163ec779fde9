// Products with a weight in GGML's blocks, whose input is rounded to 8 bits.
//
// A task is some outputs of one batch of rows, and sums them in a fixed order. So a result depends neither on
// the threads nor on the other experts.
#include "../gradient.h"
#include "cells.h"

namespace torchspill::int8 {
namespace {

constexpr int64_t kMostRows = 256, kBytesOfAWave = 8 << 20;

// A Product has:
//   step() and widest(rows), for tasks_of;
//   bytes_for(rows), of a batch's rounded input;
//   round(batch, some of its rows, to), for up to kLanes rows;
//   multiply(batch, rounded input, outputs, Workspace&).
struct Operands {
  Elements x;
  const ggml::Matrix& weight;
  const float* bias;
  Elements out;

  template <class Scheme>
  int64_t bytes_of_panels(int64_t rows) const {
    return divide_up(rows, kLanes) * divide_up(x.width, kBlock) * sizeof(typename Scheme::Cell);
  }

  template <class Scheme>
  void round_panel(Batch batch, Range rows, int centre, void* to) const {
    auto* cell = static_cast<typename Scheme::Cell*>(to) + rows.start / kLanes * divide_up(x.width, kBlock);
    x.from(batch.rows.start + rows.start, 0, [&](const auto* first) {
      for (int64_t at = 0; at < x.width; at += kBlock) {
        round_cell<Scheme>(first + at, x.width, rows.size(), std::min<int64_t>(kBlock, x.width - at), centre,
                           *cell++);
      }
    });
  }

  template <class Element, class Count>
  INLINE void finish(Element* corner, int64_t output, Floats sums, Count count) const {
    store(corner, bias ? sums + load(bias + output, count) : sums, count);
  }
};

template <class Scheme>
struct Forward : Operands {
  static constexpr int64_t kOutputs = 32;
  static constexpr int kDown = kRegisters / 4;
  struct Workspace {
    Unpacked<Scheme> tile[kOutputs];
    Floats sums[kMostRows / kLanes][kOutputs];
  };

  int centre;
  decltype(&multiply_rows<ggml::Q4_0, 1>) with_few_rows[kMostFewRows];
  void (*unpack)(const ggml::Matrix&, Range, int64_t, const Byte*, Unpacked<Scheme>*);

  static int64_t step() { return kOutputs; }
  static int64_t widest(int64_t) { return kOutputs; }

  int64_t strips() const { return divide_up(x.width, kStrip); }

  int64_t bytes_for(int64_t rows) const {
    return rows <= kMostFewRows ? rows * strips() * sizeof(RoundedStrip) : bytes_of_panels<Scheme>(rows);
  }

  void round(Batch batch, Range rows, void* to) const {
    if (batch.rows.size() > kMostFewRows) return round_panel<Scheme>(batch, rows, centre, to);
    for (int64_t row = rows.start; row < rows.stop; ++row) {
      x.from(batch.rows.start + row, 0, [&](const auto* first) {
        round_row(first, x.width, Scheme::kGroup, Scheme::kHasOffset ? 1 : -centre,
                  static_cast<RoundedStrip*>(to) + row * strips());
      });
    }
  }

  void multiply(Batch batch, const void* input, Range outputs, Workspace& own) const {
    const int64_t rows = batch.rows.size();
    const Range channels = shifted(outputs, batch.first_channel);
    if (rows <= kMostFewRows) {
      float* sums = reinterpret_cast<float*>(own.sums);
      with_few_rows[rows - 1](static_cast<const RoundedStrip*>(input), weight, channels, sums, kOutputs);
      return out.from(batch.rows.start, outputs.start, [&](auto* corner) {
        for (int64_t row = 0; row < rows; ++row) {
          for_each_vector(outputs.size(), [&](int64_t i, auto count) INLINED {
            finish(corner + row * out.width + i, outputs.start + i, load(sums + row * kOutputs + i, count),
                   count);
          });
        }
      });
    }
    const int64_t panels = divide_up(rows, kLanes), cells = x.width / kBlock;
    std::fill_n(reinterpret_cast<Floats*>(own.sums), panels * kOutputs, Floats{});
    // What is computed past the last channel must not be slow numbers.
    std::fill(own.tile + outputs.size(), own.tile + round_up(outputs.size(), kDown), Unpacked<Scheme>{});
    // The next task's channels follow these. They are fetched in order, which memory is fastest at.
    const Byte* ahead = weight.bytes + channels.stop * weight.row_bytes;
    const int64_t strip_bytes = kStrip / weight.column_step * weight.block_bytes;
    for (int64_t column = 0; column < x.width; column += kStrip) {
      const int depth = std::min<int64_t>(kStrip, x.width - column) / kBlock;
      for (int64_t panel = 0; panel < panels; panel += 2) {
        const auto* inputs =
            static_cast<const typename Scheme::Cell*>(input) + panel * cells + column / kBlock;
        const auto kernel = panel + 1 < panels ? multiply_cells<Scheme, kDown, 2, Channels<Scheme>>
                                               : multiply_cells<Scheme, kDown, 1, Channels<Scheme>>;
        for (int64_t at = 0; at < outputs.size(); at += kDown) {
          if (!panel) {
            const Range some = shifted(part_of(outputs.size(), at / kDown, kDown), channels.start);
            unpack(weight, some, column, ahead, own.tile + at);
            ahead += kDown * strip_bytes;
          }
          kernel({own.tile + at}, inputs, cells, depth, own.sums[panel] + at, kOutputs);
        }
      }
    }
    for (int64_t panel = 0; panel < panels; ++panel) {
      out.from(batch.rows.start + panel * kLanes, outputs.start, [&](auto* corner) {
        for_each_transposed(reinterpret_cast<float*>(own.sums[panel]), kLanes, outputs.size(),
                            part_of(rows, panel, kLanes).size(),
                            [&](int64_t row, int64_t at, Floats sums, auto count) INLINED {
                              finish(corner + row * out.width + at, outputs.start + at, sums, count);
                            });
      });
    }
  }
};

struct Gradient : Operands {
  // Up to this many rows are rounded and then multiplied in floats. With so few, narrowing the weight costs
  // more than it saves, and NEON is no faster at pairs.
  static constexpr int64_t kMostFloatRows = kLanes > 4 ? 32 : kMostRows;
  static constexpr int64_t kPanels = kTile / kLanes, kCells = 4;
  static constexpr int kDown = 4, kAcross = std::min<int>(kRegisters / 8, kBlock / kLanes);
  struct InPairs {
    float tile[kBlock * kTileStride];
    GradientScheme::Cell panels[kPanels][kCells];
    Floats sums[kMostRows / kDown][kPanels][kDown];
  };
  union Workspace {
    gradient::Workspace in_floats;
    InPairs in_pairs;
  };

  int64_t step() const { return gradient::step_of(weight); }
  static int64_t widest(int64_t rows) { return rows <= kMostFloatRows ? gradient::widest(rows) : kTile; }

  int64_t bytes_for(int64_t rows) const {
    return rows <= kMostFloatRows ? rows * x.width * sizeof(float) : bytes_of_panels<GradientScheme>(rows);
  }

  void round(Batch batch, Range rows, void* to) const {
    if (batch.rows.size() > kMostFloatRows) return round_panel<GradientScheme>(batch, rows, 0, to);
    for (int64_t row = rows.start; row < rows.stop; ++row) {
      x.from(batch.rows.start + row, 0, [&](const auto* first) {
        round_to_floats(first, x.width, static_cast<float*>(to) + row * x.width);
      });
    }
  }

  void multiply(Batch batch, void* input, Range outputs, Workspace& own) const {
    const int64_t rows = batch.rows.size();
    if (rows > kMostFloatRows)
      return multiply_pairs(batch, static_cast<GradientScheme::Cell*>(input), outputs, own.in_pairs);
    out.from(batch.rows.start, 0, [&](auto* first) {
      gradient::multiply_batch({input, Dtype::kFloat32, x.width}, weight, {{0, rows}, batch.first_channel},
                               outputs, bias, {first, out.dtype, out.width}, own.in_floats);
    });
  }

  void multiply_pairs(Batch batch, const GradientScheme::Cell* input, Range outputs, InPairs& own) const {
    const int64_t rows = batch.rows.size(), cells = divide_up(x.width, kBlock),
                  panels = outputs.size() / kLanes;
    std::fill_n(reinterpret_cast<Floats*>(own.sums), round_up(rows, kDown) * kPanels, Floats{});
    for (int64_t piece = 0; piece * kCells < cells; ++piece) {
      const Range deep = part_of(cells, piece, kCells);
      for (int64_t cell = deep.start; cell < deep.stop; ++cell) {
        const Range channels = part_of(x.width, cell, kBlock);
        weight.decode(shifted(channels, batch.first_channel), outputs, own.tile);
        std::fill(own.tile + channels.size() * kTileStride, std::end(own.tile), 0.0f);
        for (int64_t panel = 0; panel < panels; ++panel) {
          narrow_cell(own.tile + panel * kLanes, own.panels[panel][cell - deep.start]);
        }
      }
      const Range next{deep.stop * kBlock, (deep.stop + kCells) * kBlock};
      Lookahead ahead(weight.bytes_of(shifted(next, batch.first_channel), outputs),
                      rows / kDown * (panels / kAcross));
      for (int64_t row = 0; row < rows; row += kDown) {
        const Rows inputs{input + row / kLanes * cells + deep.start, row % kLanes};
        for (int64_t panel = 0; panel < panels; panel += kAcross) {
          ahead.take_a_turn();
          multiply_cells<GradientScheme, kDown, kAcross>(inputs, own.panels[panel], kCells, deep.size(),
                                                         own.sums[row / kDown][panel], kDown);
        }
      }
    }
    out.from(batch.rows.start, outputs.start, [&](auto* corner) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t at = 0; at < outputs.size(); at += kLanes) {
          finish(corner + row * out.width + at, outputs.start + at,
                 own.sums[row / kDown][at / kLanes][row % kDown], kWhole);
        }
      }
    });
  }
};

// Batches go in waves, so that the rounded input stays small: a wave is rounded, and then multiplied.
template <class Product>
void run(const Product& product, const int64_t* ends, int64_t experts) {
  const int64_t depth = product.x.width, outputs = product.out.width;
  const int64_t most_rows =
      std::clamp<int64_t>(kBytesOfAWave / 2 / std::max<int64_t>(depth, 1) / 16 * 16, 32, kMostRows);
  const std::vector<Batch> batches = batches_of(ends, experts, product.weight.rows, most_rows, 16);
  const int64_t threads = threads_for(batches, depth, outputs);
  Scratch<typename Product::Workspace> workspaces(threads);
  for (int64_t first = 0, last = 0; first < std::ssize(batches); first = last) {
    std::vector<int64_t> starts{0};
    std::vector<std::pair<int64_t, Range>> panels;
    for (; last < std::ssize(batches) && starts.back() < kBytesOfAWave; ++last) {
      const int64_t rows = batches[last].rows.size();
      starts.push_back(starts.back() + round_up(product.bytes_for(rows), 64));
      for (int64_t i = 0; i * kLanes < rows; ++i) panels.emplace_back(last - first, part_of(rows, i, kLanes));
    }
    Scratch<Byte> input(starts.back());
    run_tasks(panels.size(), threads_for(starts.back()), [&](int64_t task, int64_t) {
      const auto [index, rows] = panels[task];
      product.round(batches[first + index], rows, input.data() + starts[index]);
    });
    const auto tasks = tasks_of(batches, {first, last}, outputs, product.step(), threads, Product::widest);
    run_tasks(tasks.size(), threads, [&](int64_t index, int64_t thread) {
      const Task task = tasks[index];
      product.multiply(batches[task.batch], input.data() + starts[task.batch - first], task.outputs,
                       workspaces.data()[thread]);
    });
  }
}

void multiply(void* x, Dtype dtype, const int64_t* ends, const Byte* bytes, int64_t type, int64_t experts,
              int64_t channels, int64_t columns, bool is_gradient, const float* bias, void* out) {
  const ggml::Matrix stack(bytes, type, experts * channels, columns);
  const Operands operands{{x, dtype, is_gradient ? channels : columns},
                          stack,
                          bias,
                          {out, dtype, is_gradient ? columns : channels}};
  if (is_gradient) return run(Gradient{operands}, ends, experts);
  ggml::with_block(type, [&]<class Block>() {
    run(Forward<SchemeOf<Block>>{operands,
                                 kCentre<Block>,
                                 {multiply_rows<Block, 1>, multiply_rows<Block, 2>, multiply_rows<Block, 3>,
                                  multiply_rows<Block, 4>},
                                 unpack<Block>},
        ends, experts);
  });
}

}  // namespace

// These two are as in ../ggml.cpp.

KERNEL ggml_matmul(void* x, Dtype dtype, int64_t rows, const Byte* bytes, int64_t type, int64_t channels,
                   int64_t columns, int64_t transpose, const float* bias, void* out) {
  return guarded(
      [&] { multiply(x, dtype, &rows, bytes, type, 1, channels, columns, !transpose, bias, out); });
}

KERNEL ggml_grouped_matmul(void* x, Dtype dtype, int64_t, const int32_t* ends, const Byte* bytes,
                           int64_t type, int64_t experts, int64_t channels, int64_t columns,
                           int64_t is_gradient, void* out) {
  return guarded([&] {
    const std::vector<int64_t> wide(ends, ends + experts);
    multiply(x, dtype, wide.data(), bytes, type, experts, channels, columns, is_gradient, nullptr, out);
  });
}

}  // namespace torchspill::int8
