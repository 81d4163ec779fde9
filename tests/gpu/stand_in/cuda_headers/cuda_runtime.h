// Plays CUDA's threads, barriers and shuffles on one CPU thread, so that a kernel's own source can be tested.
//
// Each CUDA thread is a fiber. A warp runs as far ahead of the others as its barriers allow, and the order of
// the warps and of their lanes changes from launch to launch, so a missing barrier gives wrong values.
#pragma once

#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <mutex>

#define __CUDACC__
#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorMisalignedAddress = 716,
  cudaErrorLaunchFailure = 719
};
using cudaStream_t = void*;

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace played {

constexpr unsigned kLanes = 32, kMostThreads = 1024;
// Kernels must loop by the grid's size. A small grid makes them do so.
constexpr unsigned kMostBlocks = 5;

enum class Wait { kNothing, kWarp, kBlock, kDone };

struct Fiber {
  ucontext_t context;
  Wait wait;
  float offered, received;
  unsigned partner;
  char stack[32 << 10];
};

inline Fiber fibers[kMostThreads];
inline ucontext_t scheduler;
inline std::function<void()> kernel;
inline std::mutex mutex;
inline unsigned launches;

inline void wait_for(Wait wait) {
  fibers[threadIdx.x].wait = wait;
  swapcontext(&fibers[threadIdx.x].context, &scheduler);
}

inline void start() {
  kernel();
  wait_for(Wait::kDone);
}

inline unsigned waiting(unsigned first, unsigned count, Wait wait) {
  return std::count_if(fibers + first, fibers + first + count,
                       [=](Fiber& fiber) { return fiber.wait == wait; });
}

// False if only some of its lanes reach a shuffle.
inline bool run_warp(unsigned first, bool backwards) {
  while (true) {
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      threadIdx.x = first + (backwards ? kLanes - 1 - lane : lane);
      swapcontext(&scheduler, &fibers[threadIdx.x].context);
    }
    const unsigned shuffling = waiting(first, kLanes, Wait::kWarp);
    if (shuffling != kLanes) return !shuffling;
    for (Fiber* fiber = fibers + first; fiber < fibers + first + kLanes; ++fiber) {
      fiber->received = fibers[fiber->partner].offered;
    }
  }
}

// False if only some of its threads reach a barrier.
inline bool run_block(unsigned order) {
  for (Fiber* fiber = fibers; fiber < fibers + blockDim.x; ++fiber) {
    getcontext(&fiber->context);
    fiber->context.uc_stack = {.ss_sp = fiber->stack, .ss_size = sizeof fiber->stack};
    makecontext(&fiber->context, start, 0);
  }
  while (true) {
    for (unsigned first = 0; first < blockDim.x; first += kLanes) {
      if (!run_warp(order & 1 ? blockDim.x - kLanes - first : first, order & 2)) return false;
    }
    if (waiting(0, blockDim.x, Wait::kBlock) != blockDim.x)
      return waiting(0, blockDim.x, Wait::kDone) == blockDim.x;
  }
}

}  // namespace played

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  std::lock_guard lock(played::mutex);
  blockDim = config->blockDim;
  gridDim = std::min(config->gridDim.x, played::kMostBlocks);
  if (!gridDim.x || !blockDim.x || blockDim.x > played::kMostThreads || blockDim.x % played::kLanes) {
    return cudaErrorInvalidConfiguration;
  }
  played::kernel = [&] { kernel(arguments...); };
  ++played::launches;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    if (!played::run_block(played::launches + blockIdx.x)) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t count, cudaStream_t) {
  memset(to, byte, count);
  return cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure ? "threads diverged at a barrier or a shuffle" : "invalid argument";
}

inline void __syncthreads() { played::wait_for(played::Wait::kBlock); }

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  played::Fiber& fiber = played::fibers[threadIdx.x];
  fiber.offered = value, fiber.partner = threadIdx.x ^ distance;
  played::wait_for(played::Wait::kWarp);
  return fiber.received;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= uint32_t(bytes >> (selectors >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
