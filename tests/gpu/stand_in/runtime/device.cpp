// The card's properties, errors, and the answer to every call that is written nowhere else.
#include <cstring>
#include <string_view>

#include "state.h"

namespace stand_in {
namespace {

cudaDeviceProp properties() {
  cudaDeviceProp its = {.name = "Stand-in"};
  its.totalGlobalMem = card.memory_bytes;
  its.major = 9;
  its.warpSize = 32;
  its.multiProcessorCount = 132;
  its.maxBlocksPerMultiProcessor = 32;
  its.maxThreadsPerMultiProcessor = 2048;
  its.maxThreadsPerBlock = its.maxThreadsDim[0] = its.maxThreadsDim[1] = 1024;
  its.maxThreadsDim[2] = 64;
  its.maxGridSize[0] = INT32_MAX;
  its.maxGridSize[1] = its.maxGridSize[2] = 65535;
  its.sharedMemPerBlock = 48 << 10;
  its.sharedMemPerBlockOptin = 227 << 10;
  its.sharedMemPerMultiprocessor = 228 << 10;
  its.regsPerBlock = its.regsPerMultiprocessor = 64 << 10;
  its.l2CacheSize = 50 << 20;
  return its;
}

int attribute_of(const cudaDeviceProp& its, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return its.major;
    case cudaDevAttrWarpSize: return its.warpSize;
    case cudaDevAttrMultiProcessorCount: return its.multiProcessorCount;
    case cudaDevAttrMaxThreadsPerBlock: return its.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return its.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return its.maxGridSize[0];
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return its.maxGridSize[1];
    case cudaDevAttrMaxSharedMemoryPerBlock: return its.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return its.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return its.sharedMemPerMultiprocessor;
    case cudaDevAttrMemoryPoolsSupported: return true;
    default: return 0;
  }
}

template <class Value, class Given>
cudaError_t answer(Value* place, Given value) {
  *place = value;
  return cudaSuccess;
}

}  // namespace

// Libraries that only compute may do nothing, as results come from the CPU. Any other call is refused.
EXPORT int stand_in_unwritten(const char* symbol) {
  for (const char* harmless : {"__cuda", "cublas", "cusparse", "cusolver", "cufft", "nvrtc", "cupti"}) {
    if (std::string_view(symbol).starts_with(harmless)) return 0;
  }
  fprintf(stderr, "The stand-in has no %s.\n", symbol);
  return cudaErrorNotSupported;
}

EXPORT cudaError_t cudaGetDeviceCount(int* count) { return answer(count, card.devices); }
EXPORT cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* its, int) { return answer(its, properties()); }
EXPORT cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, false); }
EXPORT cudaError_t cudaDriverGetVersion(int* version) { return answer(version, 13000); }
EXPORT cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, 13000); }
EXPORT int ncclGetVersion(int* version) { return answer(version, 22809); }
EXPORT size_t cudnnGetVersion() { return 91900; }
EXPORT size_t cudnnGetCudartVersion() { return 13000; }

EXPORT cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= std::min<int64_t>(card.devices, kMostDevices)) {
    return fail(cudaErrorInvalidDevice);
  }
  return answer(&current_device, device);
}

EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return answer(value, attribute_of(properties(), attribute));
}

EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

EXPORT cudaError_t cudaPeekAtLastError() { return last_error; }

EXPORT cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

EXPORT const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorHostMemoryAlreadyRegistered: return "part of the range is already registered";
    case cudaErrorHostMemoryNotRegistered: return "the range is not registered";
    case cudaErrorNotSupported: return "not supported by the stand-in";
    default: return "unknown error";
  }
}

EXPORT const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

}  // namespace stand_in
