// The calls by which compiled code, and code that torch compiles at run time, launches a kernel.
#include "launches.h"

#include <cxxabi.h>

#include <cstring>
#include <unordered_map>

namespace stand_in {
namespace {

// Arguments are opaque, so a kernel's work is guessed from its name and the size of its grid. It is too
// much for strided elementwise kernels, and far too little for memory-efficient attention.
struct Work {
  double bytes_of_a_block = 0, flops_of_a_block = 0;
};

Work guess_work(const char* name) {
  constexpr double kElementsOfAListsChunk = 65536;
  if (strstr(name, "multi_tensor_apply")) return {kElementsOfAListsChunk * (strstr(name, "Adam") ? 28 : 6)};
  if (strstr(name, "flash")) return {.flops_of_a_block = 97e6};  // At 2,048 tokens a sequence.
  return {6144};                                                 // 1,024 halves: two read, one written.
}

struct Kernel {
  const char* name = "unknown";
  bool is_guessed = false;
  Work work;
};

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

auto& kernels = *new std::unordered_map<const void*, Kernel>;
thread_local Configuration pushed;

std::string demangled(const char* name) {
  char* readable = abi::__cxa_demangle(name, nullptr, nullptr, nullptr);
  const std::string copy = readable ? readable : name;
  free(readable);
  return copy;
}

cudaError_t launch(const void* function, dim3 grid, dim3 block, cudaStream_t stream) {
  Lock lock;
  const double blocks = double(grid.x) * grid.y * grid.z;
  if (!blocks) return fail(cudaErrorInvalidConfiguration);
  Kernel& kernel = kernels[function];
  if (!kernel.is_guessed) kernel = {kernel.name, true, guess_work(kernel.name)};
  const auto [bytes, flops] = kernel.work;
  count_launch(kernel.name, stream, through_memory(blocks * bytes) + of_arithmetic(blocks * flops));
  if (is_listing) list_launch(demangled(kernel.name), {grid.x, grid.y, grid.z, block.x, block.y, block.z});
  return cudaSuccess;
}

}  // namespace

void count_launch(const char* name, cudaStream_t stream, Seconds duration) {
  ++counts.launches;
  if (mode == Mode::kTiming) return stream_of(stream).enqueue(name, {}, duration);
  if (mode == Mode::kUnchosen) {
    fputs("Call stand_in.compute_values() or stand_in.keep_time() before the first kernel.\n", stderr);
    fail(cudaErrorNotSupported);
  } else if (!is_in_op) {
    report_fault(demangled(name) + " was launched outside any op that has values.");
    fail(cudaErrorNotSupported);
  }
}

void list_launch(const std::string& name, std::initializer_list<int64_t> sizes,
                 std::initializer_list<int64_t> alignments) {
  launch_list += name;
  for (const auto& numbers : {sizes, alignments}) {
    launch_list += "\t";
    for (const int64_t number : numbers) launch_list += std::to_string(number) + " ";
  }
  launch_list += "\n";
}

// --- What nvcc's generated code calls ---

EXPORT void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

EXPORT void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  Lock lock;
  kernels[function].name = name;
}

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                              cudaStream_t* stream) {
  *grid = pushed.grid, *block = pushed.block, *shared_bytes = pushed.shared_bytes, *stream = pushed.stream;
  return cudaSuccess;
}

EXPORT cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

EXPORT cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t,
                                      cudaStream_t stream) {
  return launch(kernel, grid, block, stream);
}

EXPORT cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void**, size_t,
                                    cudaStream_t stream) {
  return launch(function, grid, block, stream);
}

EXPORT cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void**) {
  return launch(function, config->gridDim, config->blockDim, config->stream);
}

// --- What torch asks before it chooses a grid ---

EXPORT cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
  return cudaSuccess;
}

EXPORT cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = 2;
  return cudaSuccess;
}

EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* function,
                                                                          int threads, size_t shared_bytes,
                                                                          unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}

// --- NVRTC, whose programs are empty ---

EXPORT int nvrtcVersion(int* major, int* minor) {
  *major = 13, *minor = 0;
  return 0;
}

EXPORT int nvrtcGetCUBINSize(void*, size_t* nbytes) {
  *nbytes = 1;
  return 0;
}

EXPORT CUresult cuModuleLoadData(CUmodule*, const void*) { return CUDA_SUCCESS; }

EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  Lock lock;
  char* kept = strdup(name);
  kernels[kept].name = kept;
  *function = reinterpret_cast<CUfunction>(kept);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                               unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                               CUstream stream, void**, void**) {
  return CUresult(launch(function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, stream));
}

}  // namespace stand_in
