// Products with a weight in GGML's blocks, and its dequantization.
#include "few_rows.h"
#include "ggml_weight.h"
#include "gradient.h"
#include "grouped.h"

namespace torchspill {
namespace {

using ggml::Byte;

// With 16 lanes, a table gives scaled values as cheaply as bare codes.
template <class Block, int kRows = 1>
constexpr bool kUsesDot = kLanes < 16 && kRows == 1 && requires { Block::kPrepared; };

struct Blocks;

template <class Block, int kRows>
INTERLEAVED void multiply_channels(const float* x, int64_t x_stride, const Blocks& weight, Range channels,
                                   float* sums);

struct Blocks final : ggml::Matrix {
  FewRowsKernel<Blocks> kernels[kRowsAtOnce];

  Blocks(const Byte* bytes, int64_t type, int64_t rows, int64_t columns)
      : Matrix(bytes, type, rows, columns) {
    ggml::with_block(type, [&]<class Block>() {
      kernels[0] = multiply_channels<Block, 1>, kernels[1] = multiply_channels<Block, 2>;
      kernels[2] = multiply_channels<Block, 3>, kernels[3] = multiply_channels<Block, 4>;
    });
  }

  void prepare(float* x) const {
    ggml::with_block(type, [&]<class Block>() {
      if constexpr (kUsesDot<Block>) {
        for (int64_t i = 0; i < columns / Block::kSize; ++i)
          Block::prepare(x + i * Block::kSize, x + columns + i * Block::kPrepared);
      }
    });
  }
};

template <class Block, int kRows>
INTERLEAVED void multiply_channels(const float* x, int64_t x_stride, const Blocks& weight, Range channels,
                                   float* sums) {
  // Enough sums in flight to hide the latency of a multiply-add: from several channels, or from one block.
  constexpr int kChannels = Block::kSize == 32 || (kLanes == 16 && kRows == 1) ? std::max(4 / kRows, 1) : 1;
  constexpr int kChains = kUsesDot<Block, kRows> ? 1 : std::max(4 / kChannels / kRows, 2);
  const int64_t ahead = std::max<int64_t>(kChannels * weight.row_bytes, 4096);
  for (int64_t channel = channels.start; channel < channels.stop; channel += kChannels) {
    const Byte* blocks[kChannels];
    UNROLL for (int c = 0; c < kChannels; ++c) {
      blocks[c] = weight.bytes + std::min(channel + c, channels.stop - 1) * weight.row_bytes;
    }
    Floats held[kChannels][kRows][kChains] = {};
    for (int64_t index = 0; index < weight.columns / Block::kSize; ++index) {
      const float* parts[kRows];
      UNROLL for (int r = 0; r < kRows; ++r) parts[r] = afresh(x + r * x_stride + index * Block::kSize);
      UNROLL for (int c = 0; c < kChannels; ++c) {
        const Byte* block = afresh(blocks[c] + index * Block::kBytes);
        UNROLL for (int at = 0; at < Block::kBytes; at += 64) __builtin_prefetch(block + ahead + at, 0, 2);
        if constexpr (kUsesDot<Block, kRows>) {
          const float* prepared = x + weight.columns + index * Block::kPrepared;
          UNROLL for (int r = 0; r < kRows; ++r) {
            held[c][r][0] = Block::dot(block, parts[r], prepared + r * x_stride, held[c][r][0]);
          }
        } else {
          int emitted = 0;
          ggml::decode<Block>(block, [&](int at, Floats values) INLINED {
            // It must be known when compiling, and the portable path does not unroll a whole block.
            const int chain = (kLanes > 4 ? emitted : (at & 15) / kLanes) % kChains;
            UNROLL for (int r = 0; r < kRows; ++r) {
              Floats& sum = held[c][r][chain];
              sum = multiply_add(values, load(parts[r] + at, kWhole), sum);
            }
            ++emitted;
          });
        }
      }
    }
    UNROLL for (int c = 0; c < kChannels; ++c) {
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int chain = 1; chain < kChains; ++chain) held[c][r][0] += held[c][r][chain];
        sums[r * kChannelsOfATask + channel - channels.start + c] = sum_of(held[c][r][0]);
      }
    }
  }
}

}  // namespace

// `x` times the transposed weight, plus a bias that may be null; or, without `transpose`, times the weight.
KERNEL ggml_matmul(void* x, Dtype dtype, int64_t rows, const Byte* bytes, int64_t type, int64_t channels,
                   int64_t columns, int64_t transpose, const float* bias, void* out) {
  return guarded([&] {
    const Blocks weight(bytes, type, channels, columns);
    if (transpose) return linear(x, dtype, rows, weight, weight.kernels, bias, out);
    gradient::multiply({x, dtype, channels}, weight, &rows, 1, bias, {out, dtype, columns});
  });
}

// Each expert's rows of `x` times its transposed weight; or, for the input's gradient, times the weight.
KERNEL ggml_grouped_matmul(void* x, Dtype dtype, int64_t, const int32_t* ends, const Byte* bytes,
                           int64_t type, int64_t experts, int64_t channels, int64_t columns,
                           int64_t is_gradient, void* out) {
  return guarded([&] {
    const Blocks stack(bytes, type, experts * channels, columns);
    const Elements from{x, dtype, is_gradient ? channels : columns},
        to{out, dtype, is_gradient ? columns : channels};
    is_gradient ? gradient::multiply(from, stack, ends, experts, nullptr, to)
                : grouped::multiply(from, stack, ends, experts, to);
  });
}

KERNEL ggml_dequantize(const Byte* bytes, int64_t type, int64_t size, void* out, Dtype dtype) {
  return guarded([&] {
    const Blocks weight(bytes, type, 1, size);
    with_element(dtype, [&]<class Element>() {
      for_each_row(divide_up(size, kTile), kTile, [&](int64_t index) {
        const Range part = part_of(size, index, kTile);
        alignas(64) float values[kTile];
        weight.decode({0, 1}, part, values);
        for (int64_t i = 0; i < part.size(); i += kLanes) {
          store(static_cast<Element*>(out) + part.start + i, load(values + i, kWhole), kWhole);
        }
      });
    });
  });
}

}  // namespace torchspill
