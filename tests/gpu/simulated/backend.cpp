// A torch device whose memory is the host's. Only its allocator and its layout ops are here.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <map>
#include <mutex>

#define EXPORT extern "C" __attribute__((visibility("default")))

// From ATen/autocast_mode.h, which takes long to compile.
namespace at::autocast {
TORCH_API Tensor cached_cast(ScalarType to, const Tensor& tensor, c10::DeviceType type);
TORCH_API ScalarType get_autocast_dtype(c10::DeviceType type);
}  // namespace at::autocast

namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int64_t kAlignment = 512;

// These two are mirrored in memory.py.
struct Allocation {
  int64_t address, nbytes, stream;
};
struct State {
  int64_t capacity, used, peak, turnover, failures, stream;
};

struct Pool {
  std::mutex mutex;
  std::map<int64_t, Allocation> all;
  std::map<std::pair<int64_t, int64_t>, std::vector<int64_t>> idle;  // By stream and size.
  std::vector<Allocation> just_freed;
};
Pool& pool = *new Pool;  // Tensors outlive static destructors.

State state = {int64_t(1) << 32};

// Like CUDA's, it gives freed memory straight to the next request on the stream that it was allocated on.
struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t wanted) override {
    const c10::Device device(kType, 0);
    const int64_t nbytes = (wanted + kAlignment - 1) / kAlignment * kAlignment;
    if (!nbytes) return {nullptr, device};
    std::lock_guard lock(pool.mutex);
    state.failures += state.used + nbytes > state.capacity;
    TORCH_CHECK_WITH(OutOfMemoryError, state.used + nbytes <= state.capacity, "The device is out of memory.");
    state.turnover += nbytes;
    state.peak = std::max(state.peak, state.used += nbytes);
    auto& idle = pool.idle[{state.stream, nbytes}];
    if (idle.empty()) {
      const auto address = int64_t(memset(aligned_alloc(kAlignment, nbytes), 0xff, nbytes));
      pool.all[address] = {address, nbytes, state.stream};
      idle.push_back(address);
    }
    void* memory = reinterpret_cast<void*>(idle.back());
    idle.pop_back();
    return {memory, memory, release, device};
  }

  static void release(void* memory) {
    std::lock_guard lock(pool.mutex);
    const Allocation allocation = pool.all.at(int64_t(memory));
    state.used -= allocation.nbytes;
    pool.idle[{allocation.stream, allocation.nbytes}].push_back(allocation.address);
    pool.just_freed.push_back(allocation);
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override { memcpy(to, from, nbytes); }
} allocator;

struct Guard : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  c10::Device getDevice() const override { return {kType, 0}; }
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, {kType, 0});
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  // FSDP2 resizes only to nothing and back.
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    storage.set_data_ptr_noswap(allocator.allocate(nbytes));
    storage.set_nbytes(nbytes);
  }
};

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
using Sizes = c10::IntArrayRef;
template <class Value>
using Maybe = std::optional<Value>;

at::Tensor empty(Sizes size, Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<at::Device>, Maybe<bool>,
                 Maybe<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(Sizes size, Sizes stride, Maybe<at::ScalarType> dtype, Maybe<at::Layout>,
                         Maybe<at::Device>, Maybe<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, c10::dtype_or_default(dtype));
}

at::Tensor& set_storage(at::Tensor& tensor, at::Storage storage) { return at::native::set_(tensor, storage); }

const at::Tensor& resize(const at::Tensor& tensor, Sizes size, Maybe<at::MemoryFormat> format) {
  return at::native::resize_(tensor, size, format);
}

// `cpu_parameter.data = cuda_tensor` is allowed, and module.to() keeps its ties by that.
bool can_rebind(const at::Tensor& tensor, const at::Tensor& other) {
  const auto is_dense = [](const at::Tensor& each) {
    return each.layout() == at::kStrided && !each.is_meta();
  };
  return (is_dense(tensor) && is_dense(other)) ||
         tensor.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(other.key_set());
}

void in_lower_precision(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard only_once(c10::DispatchKey::AutocastPrivateUse1);
  for (auto argument = stack->end() - op.schema().arguments().size(); argument != stack->end(); ++argument) {
    if (!argument->isTensor()) continue;
    *argument =
        at::autocast::cached_cast(at::autocast::get_autocast_dtype(kType), argument->toTensor(), kType);
  }
  op.callBoxed(stack);
}

torch::Library& library(const char* name, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name, key, __FILE__, __LINE__);
}

}  // namespace

EXPORT void install() {
  c10::SetAllocator(kType, &allocator);
  c10::impl::DeviceGuardImplRegistrar(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  auto& ops = library("aten", c10::DispatchKey::PrivateUse1);
  ops.impl("empty.memory_format", empty);
  ops.impl("empty_strided", empty_strided);
  ops.impl("as_strided", at::native::as_strided_tensorimpl);
  ops.impl("view", at::native::view);
  ops.impl("view_as_real", at::native::view_as_real);
  ops.impl("view_as_complex", at::native::view_as_complex);
  ops.impl("_reshape_alias", at::native::_reshape_alias);
  ops.impl("resize_", resize);
  ops.impl("unfold", at::native::unfold);
  ops.impl("set_.source_Storage", set_storage);
  ops.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  ops.impl("set_.source_Tensor", at::native::set_tensor_);
  library("_", c10::DispatchKey::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());
  auto& autocast = library("aten", c10::DispatchKey::AutocastPrivateUse1);
  for (const char* name : {"linear", "matmul", "mm", "addmm", "bmm", "scaled_dot_product_attention"}) {
    autocast.impl(name, torch::CppFunction::makeFromBoxedFunction<in_lower_precision>());
  }
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } quiet;
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  library("aten", c10::DispatchKey::CompositeImplicitAutograd)
      .impl("_has_compatible_shallow_copy_type", can_rebind);
}

EXPORT void* shared_state() { return &state; }

// The start of the allocation that holds an address, or 0.
EXPORT int64_t allocation_at(int64_t address) {
  std::lock_guard lock(pool.mutex);
  auto after = pool.all.upper_bound(address);
  if (after == pool.all.begin()) return 0;
  const Allocation& found = std::prev(after)->second;
  return address < found.address + found.nbytes ? found.address : 0;
}

EXPORT bool next_freed(Allocation* freed) {
  std::lock_guard lock(pool.mutex);
  if (pool.just_freed.empty()) return false;
  *freed = pool.just_freed.back();
  pool.just_freed.pop_back();
  return true;
}
