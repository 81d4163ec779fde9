// The driver's calls: contexts, and the virtual memory behind expandable_segments:True.
#include <dlfcn.h>

#include "streams.h"

namespace stand_in {
namespace {

struct PhysicalMemory {
  int device;
  size_t nbytes;
};

CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

// torch looks up many that it never calls.
EXPORT cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                    unsigned long long,
                                                    cudaDriverEntryPointQueryResult* result) {
  static void* const library = dlopen("libstand_in.so", RTLD_LAZY | RTLD_NOLOAD);
  void* found = dlsym(library, name);
  *function = found ? found : reinterpret_cast<void*>(not_supported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

EXPORT CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}

EXPORT CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&card);  // Anything but null.
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0, *is_active = true;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressReserve(CUdeviceptr* address, size_t nbytes, size_t, CUdeviceptr,
                                    unsigned long long) {
  Lock lock;
  *address = reserve(nbytes);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressFree(CUdeviceptr, size_t) { return CUDA_SUCCESS; }

EXPORT CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t nbytes,
                            const CUmemAllocationProp* properties, unsigned long long) {
  Lock lock;
  if (!charge(properties->location.id, nbytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = Address(new PhysicalMemory{properties->location.id, nbytes});
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Lock lock;
  const auto* memory = reinterpret_cast<PhysicalMemory*>(handle);
  used_bytes[memory->device] -= memory->nbytes;
  counts.frees.add(memory->nbytes);
  delete memory;
  return CUDA_SUCCESS;
}

// The bytes belong to the mapping, which serves because torch maps each handle once.
EXPORT CUresult cuMemMap(CUdeviceptr address, size_t nbytes, size_t, CUmemGenericAllocationHandle,
                         unsigned long long) {
  Lock lock;
  map(address, nbytes);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }

// Unlike cudaFree, it does not promise to wait for the device.
EXPORT CUresult cuMemUnmap(CUdeviceptr address, size_t nbytes) {
  Lock lock;
  if (is_in_use({address, address + nbytes, true})) report_fault("Memory was unmapped while it was in use.");
  unmap(address, nbytes);
  return CUDA_SUCCESS;
}

}  // namespace stand_in
