// What a CUDA kernel needs around it: an entry point, checked launches, wide loads and stores, and sums.
//
// Entry points take plain pointers to contiguous data, and last the stream. Python has checked every size,
// allocated the outputs and chosen the device. They return a cudaError_t.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>

#define KERNEL extern "C" __attribute__((visibility("default"))) cudaError_t
#define SHARED __device__ __forceinline__

namespace torchspill {

// Mirrored in ops/native.py.
enum class Dtype : int64_t { kFloat32, kFloat16, kBFloat16 };

constexpr int kWarp = 32, kMostWarps = 32;

__host__ __device__ constexpr int64_t divide_up(int64_t size, int64_t step) {
  return (size + step - 1) / step;
}
__host__ __device__ constexpr int64_t at_most(int64_t value, int64_t most) {
  return value < most ? value : most;
}

// Each kernel loops over `tasks` by the grid's size, so their number is not limited by CUDA's 32 bits.
template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), int64_t tasks, int threads, cudaStream_t stream,
                   Arguments... arguments) {
  if (tasks == 0) return cudaSuccess;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(at_most(tasks, 1 << 20)));
  config.blockDim = dim3(threads);
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

SHARED int64_t thread_in_grid() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
SHARED int64_t threads_in_grid() { return int64_t(gridDim.x) * blockDim.x; }

// --- Memory ---

// Up to kCount elements, and zeros after them. They move up to 16 bytes at a time where they are aligned.
template <class Element, int kCount>
struct alignas(at_most(sizeof(Element) * kCount, 16)) Pack {
  Element at[kCount];

  static SHARED Pack load(const Element* from, int64_t left) {
    if (is_wide(from, left)) return *reinterpret_cast<const Pack*>(from);
    Pack pack;
#pragma unroll
    for (int i = 0; i < kCount; ++i) pack.at[i] = i < left ? from[i] : Element();
    return pack;
  }

  SHARED void store(Element* to, int64_t left) const {
    if (is_wide(to, left)) {
      *reinterpret_cast<Pack*>(to) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < left) to[i] = at[i];
    }
  }

  static SHARED bool is_wide(const Element* at, int64_t left) {
    return left >= kCount && reinterpret_cast<uintptr_t>(at) % alignof(Pack) == 0;
  }
};

template <int kCount>
using Values = Pack<float, kCount>;

SHARED float from_half(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

// A tensor of any float dtype. Every thread takes the same branch, and one kernel serves all three.
struct Floats {
  void* data;
  Dtype dtype;

  __host__ __device__ Floats(const void* data, Dtype dtype = Dtype::kFloat32)
      : data(const_cast<void*>(data)), dtype(dtype) {}

  template <int kCount>
  SHARED Values<kCount> load(int64_t index, int64_t left) const {
    if (dtype == Dtype::kFloat32) return Values<kCount>::load(static_cast<const float*>(data) + index, left);
    const auto bits = Pack<uint16_t, kCount>::load(static_cast<const uint16_t*>(data) + index, left);
    Values<kCount> values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values.at[i] =
          dtype == Dtype::kFloat16 ? from_half(bits.at[i]) : __uint_as_float(uint32_t(bits.at[i]) << 16);
    }
    return values;
  }

  template <int kCount>
  SHARED void store(int64_t index, int64_t left, const Values<kCount>& values) const {
    if (dtype == Dtype::kFloat32) return values.store(static_cast<float*>(data) + index, left);
    Pack<uint16_t, kCount> bits;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      bits.at[i] = dtype == Dtype::kFloat16 ? __half_as_ushort(__float2half_rn(values.at[i]))
                                            : __bfloat16_as_ushort(__float2bfloat16_rn(values.at[i]));
    }
    bits.store(static_cast<uint16_t*>(data) + index, left);
  }
};

// --- Reductions. Every thread gets the result, and its bits do not vary between runs. ---

struct Sum {
  SHARED float operator()(float a, float b) const { return a + b; }
};

// NaN is the largest.
struct LargestMagnitude {
  SHARED float operator()(float a, float b) const {
    const uint32_t first = __float_as_uint(a) & 0x7fffffff, second = __float_as_uint(b) & 0x7fffffff;
    return __uint_as_float(first > second ? first : second);
  }
};

template <class Combine>
SHARED float across_warp(float value, Combine combine) {
#pragma unroll
  for (int distance = kWarp / 2; distance; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
  }
  return value;
}

// The block is a whole number of warps. Zero must change nothing that it is combined with.
template <class Combine>
SHARED float across_block(float value, Combine combine) {
  __shared__ float of_warps[kMostWarps];
  const unsigned lane = threadIdx.x % kWarp;
  value = across_warp(value, combine);
  __syncthreads();  // The last call may still be reading.
  if (lane == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  return across_warp(lane < blockDim.x / kWarp ? of_warps[lane] : 0.0f, combine);
}

// Enough threads for a row at `each` elements a thread.
inline int threads_for(int64_t width, int each, int most) {
  return int(at_most(divide_up(width + !width, each * kWarp) * kWarp, most));
}

// NaN gives 0.
SHARED int round_half_away(float value, float limit) {
  return value == value ? int(roundf(fminf(fmaxf(value, -limit), limit))) : 0;
}

}  // namespace torchspill
