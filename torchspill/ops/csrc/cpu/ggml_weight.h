// A weight in GGML's blocks, which decodes to tiles of floats.
#pragma once

#include "ggml_blocks.h"
#include "matmul.h"

namespace torchspill::ggml {

template <class Block>
__attribute__((noinline)) void decode_blocks(const Byte* block, int64_t size, float* to) {
  for (float* end = to + size; to != end; to += Block::kSize, block += Block::kBytes) {
    ggml::decode<Block>(block, [=](int at, Floats values) INLINED { store(to + at, values, kWhole); });
  }
}

struct Matrix : Weight<float> {
  const Byte* bytes;
  int64_t type, block_bytes, row_bytes;
  void (*decode_run)(const Byte*, int64_t, float*);

  Matrix(const Byte* bytes, int64_t type, int64_t rows, int64_t columns) : bytes(bytes), type(type) {
    this->rows = rows, this->columns = columns;
    const bool known = with_block(type, [&]<class Block>() {
      column_step = Block::kSize, block_bytes = Block::kBytes, decode_run = decode_blocks<Block>;
    });
    if (!known) throw Status::kFailed;
    row_bytes = columns / column_step * block_bytes;
  }

  Region bytes_of(Range down, Range across) const final {
    return {uintptr_t(bytes) + down.start * row_bytes + across.start / column_step * block_bytes,
            across.size() / column_step * block_bytes, down.size(), row_bytes};
  }

  void decode(Range down, Range across, float* tile) const final {
    const Byte* from = reinterpret_cast<const Byte*>(bytes_of(down, across).first);
    for (int64_t row = 0; row < down.size(); ++row, from += row_bytes, tile += kTileStride) {
      decode_run(from, across.size(), tile);
    }
  }
};

}  // namespace torchspill::ggml
