// The entry points that belong to no op.
#include "runtime.h"

namespace torchspill {
namespace {

__global__ void nothing() {}

}  // namespace

// Fails if the driver is too old for this build, or the build is for another GPU.
KERNEL check_device(cudaStream_t stream) { return launch(nothing, 1, kWarp, stream); }

extern "C" __attribute__((visibility("default"))) const char* explain_error(cudaError_t error) {
  return cudaGetErrorString(error);
}

}  // namespace torchspill
