// Products with a weight in GGML's blocks, and its dequantization.
#include "weights.h"

namespace torchspill {
namespace {

template <class Block>
struct Blocks {
  static constexpr int kZero = Block::kZero;
  static constexpr bool kHasOffset = Block::kHasOffset;
  const uint8_t* bytes;
  int64_t channels, columns;

  SHARED Run run_at(int64_t channel, int64_t column) const {
    const uint64_t index = channel * columns + column;
    return layout::run_at<Block>(bytes + index / Block::kSize * Block::kBytes, int(index % Block::kSize));
  }
};

// Calls body(weight) for the format with this GGML id.
template <class Body>
cudaError_t with_blocks(const uint8_t* bytes, int64_t type, int64_t channels, int64_t columns, Body body) {
  using namespace layout;
  cudaError_t status = cudaErrorInvalidValue;
  with_one_of<Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K, IQ4_NL, IQ4_XS, MXFP4>(
      type, [&]<class Block>() {
        const bool is_aligned = reinterpret_cast<uintptr_t>(bytes) % Block::kAlignment == 0;
        status = is_aligned ? body(Blocks<Block>{bytes, channels, columns}) : cudaErrorMisalignedAddress;
      });
  return status;
}

}  // namespace

KERNEL ggml_linear(const void* x, Dtype dtype, int64_t rows, const uint8_t* bytes, int64_t type,
                   int64_t channels, int64_t columns, const float* bias, void* out, cudaStream_t stream) {
  return with_blocks(bytes, type, channels, columns, [&](const auto& weight) {
    return multiply(Floats(x, dtype), rows, weight, bias, Floats(out, dtype), stream);
  });
}

// `rows` is the last of the `ends`.
KERNEL ggml_grouped_matmul(const void* x, Dtype dtype, int64_t rows, const int32_t* ends,
                           const uint8_t* bytes, int64_t type, int64_t experts, int64_t channels,
                           int64_t columns, int64_t is_gradient, void* out, cudaStream_t stream) {
  return with_blocks(bytes, type, channels, columns, [&](const auto& weight) {
    const Floats from(x, dtype), to(out, dtype);
    return is_gradient ? input_gradient(from, rows, weight, to, stream, {ends, experts})
                       : multiply(from, rows, weight, nullptr, to, stream, {ends, experts});
  });
}

KERNEL ggml_dequantize(const uint8_t* bytes, int64_t type, int64_t size, void* out, Dtype dtype,
                       cudaStream_t stream) {
  return with_blocks(bytes, type, 1, size,
                     [&](const auto& weight) { return decode(weight, 0, 1, Floats(out, dtype), stream); });
}

}  // namespace torchspill
