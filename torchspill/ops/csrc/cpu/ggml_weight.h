// A weight in GGML's blocks, which decodes to tiles of floats.
#pragma once

#include "ggml_blocks.h"
#include "matmul.h"

namespace torchspill::ggml {

template <class Block>
__attribute__((noinline)) void decode_blocks(Region bytes, float* tile) {
  for (int64_t row = 0; row < bytes.runs; ++row, tile += kTileStride) {
    const Byte* block = reinterpret_cast<const Byte*>(bytes.first + row * bytes.stride);
    // From where a Lookahead left them, into the nearest cache.
    constexpr int kRowsAhead = 6, kTileBytes = kTile / Block::kSize * Block::kBytes;
    UNROLL for (int at = 0; at < kTileBytes + 48; at += 64)
        __builtin_prefetch(block + kRowsAhead * bytes.stride + at);
    float* to = tile;
    for (const Byte* end = block + bytes.run_bytes; block != end;
         to += Block::kSize, block += Block::kBytes) {
      float* const first = afresh(to);
      ggml::decode<Block>(afresh(block),
                          [=](int at, Floats values) INLINED { store(first + at, values, kWhole); });
    }
  }
}

struct Matrix : Weight<float> {
  const Byte* bytes;
  int64_t type, block_bytes, row_bytes;
  void (*decode_region)(Region, float*);

  Matrix(const Byte* bytes, int64_t type, int64_t rows, int64_t columns) : bytes(bytes), type(type) {
    this->rows = rows, this->columns = columns;
    const bool known = with_block(type, [&]<class Block>() {
      column_step = Block::kSize, block_bytes = Block::kBytes, decode_region = decode_blocks<Block>;
    });
    if (!known) throw Status::kFailed;
    row_bytes = columns / column_step * block_bytes;
  }

  Region bytes_of(Range down, Range across) const final {
    return {uintptr_t(bytes) + down.start * row_bytes + across.start / column_step * block_bytes,
            across.size() / column_step * block_bytes, down.size(), row_bytes};
  }

  void decode(Range down, Range across, float* tile) const final {
    decode_region(bytes_of(down, across), tile);
  }
};

}  // namespace torchspill::ggml
