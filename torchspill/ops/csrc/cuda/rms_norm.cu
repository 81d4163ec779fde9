// rms_norm and its backward. A block reads its row from memory to sum it, and from the cache to write it.
#include "runtime.h"

namespace torchspill {
namespace {

constexpr int kEach = 8;

__global__ void normalize(Floats x, Floats weight, Floats out, int64_t rows, int64_t width, float eps) {
  const int64_t first = threadIdx.x * kEach, step = blockDim.x * kEach;
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    float squares = 0;
    for (int64_t at = first; at < width; at += step) {
      const auto values = x.load<kEach>(row * width + at, width - at);
      for (float value : values.at) squares = fmaf(value, value, squares);
    }
    const float scale = 1 / sqrtf(across_block(squares, Sum()) / width + eps);
    for (int64_t at = first; at < width; at += step) {
      auto values = x.load<kEach>(row * width + at, width - at);
      const auto weights = weight.load<kEach>(at, width - at);
#pragma unroll
      for (int i = 0; i < kEach; ++i) values.at[i] = values.at[i] * scale * weights.at[i];
      out.store(row * width + at, width - at, values);
    }
  }
}

// A block sums the weight's gradient in registers, which hold a window of this many columns.
constexpr int kRounds = 2, kBackwardThreads = 512, kWindow = kRounds * kBackwardThreads * kEach;

// With n = x / rms, the input's gradient is (g w - n mean(g w n)) / rms, and the weight's is the sum of g n.
__global__ void __launch_bounds__(kBackwardThreads)
    differentiate(Floats grad, Floats x, Floats weight, Floats grad_x, Floats partial_sums, int64_t parts,
                  int64_t rows, int64_t width, float eps) {
  const int64_t first = threadIdx.x * kEach, step = blockDim.x * kEach;
  for (int64_t task = blockIdx.x; task < parts * divide_up(width, kWindow); task += gridDim.x) {
    const int64_t part = task % parts, window = task / parts * kWindow;
    Values<kEach> sums[kRounds] = {};
    for (int64_t row = part; row < rows; row += parts) {
      float squares = 0, products = 0;
      for (int64_t at = first; at < width; at += step) {
        const auto values = x.load<kEach>(row * width + at, width - at);
        const auto g = grad.load<kEach>(row * width + at, width - at), w = weight.load<kEach>(at, width - at);
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          squares = fmaf(values.at[i], values.at[i], squares);
          products = fmaf(g.at[i] * w.at[i], values.at[i], products);
        }
      }
      const float scale = 1 / sqrtf(across_block(squares, Sum()) / width + eps);
      const float mean = across_block(products, Sum()) * scale / width;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int64_t at = window + round * step + first;
        if (at >= width) continue;
        auto values = x.load<kEach>(row * width + at, width - at);
        const auto g = grad.load<kEach>(row * width + at, width - at), w = weight.load<kEach>(at, width - at);
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          const float normalized = values.at[i] * scale;
          sums[round].at[i] = fmaf(g.at[i], normalized, sums[round].at[i]);
          values.at[i] = fmaf(normalized, -mean, g.at[i] * w.at[i]) * scale;
        }
        grad_x.store(row * width + at, width - at, values);
      }
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int64_t at = window + round * step + first;
      if (at < width) partial_sums.store(part * width + at, width - at, sums[round]);
    }
  }
}

}  // namespace

KERNEL rms_norm(const void* x, Dtype dtype, const float* weight, void* out, int64_t rows, int64_t width,
                double eps, cudaStream_t stream) {
  return launch(normalize, rows, threads_for(width, 2 * kEach, 512), stream, Floats(x, dtype), Floats(weight),
                Floats(out, dtype), rows, width, float(eps));
}

// The rows of `partial_sums`, [parts, width], add up to the weight's gradient.
KERNEL rms_norm_backward(const void* grad, const void* x, Dtype dtype, const float* weight, void* grad_x,
                         float* partial_sums, int64_t parts, int64_t rows, int64_t width, double eps,
                         cudaStream_t stream) {
  return launch(differentiate, parts * divide_up(width, kWindow),
                threads_for(width, kRounds * kEach, kBackwardThreads), stream, Floats(grad, dtype),
                Floats(x, dtype), Floats(weight), Floats(grad_x, dtype), Floats(partial_sums), parts, rows,
                width, float(eps));
}

}  // namespace torchspill
