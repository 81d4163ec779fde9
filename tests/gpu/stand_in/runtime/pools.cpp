// The memory pools behind backend:cudaMallocAsync. A block is reused for its own size, on the stream that
// freed it.
#include "streams.h"

namespace stand_in {
namespace {

struct Level {
  uint64_t now = 0, peak = 0;

  void change(int64_t nbytes) { peak = std::max(peak, now += nbytes); }
};

struct Pool {
  int device;
  Level used, reserved;
  uint64_t release_threshold = 0;
  Ranges lent;
  std::multimap<std::pair<Stream*, size_t>, Address> idle;

  void trim_to(size_t kept) {
    while (reserved.now > kept && !idle.empty()) {
      const auto block = idle.extract(idle.begin());
      const size_t nbytes = block.key().second;
      unmap(block.mapped(), nbytes);
      used_bytes[device] -= nbytes;
      reserved.change(-nbytes);
      counts.frees.add(nbytes);
    }
  }

  // 0 if the device has no room.
  Address grow(size_t nbytes) {
    if (!charge(device, nbytes)) {
      trim_to(0);
      if (!charge(device, nbytes)) return 0;
    }
    const Address address = reserve(nbytes);
    map(address, nbytes);
    reserved.change(nbytes);
    return address;
  }
};

Pool& pool_of(int device) {
  static auto& pools = *new std::map<int, Pool>;
  return pools.try_emplace(device, Pool{device}).first->second;
}

Pool& pool_of(cudaMemPool_t handle) { return *reinterpret_cast<Pool*>(handle); }

}  // namespace

EXPORT cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* handle, int device) {
  Lock lock;
  *handle = reinterpret_cast<cudaMemPool_t>(&pool_of(device));
  return cudaSuccess;
}

EXPORT cudaError_t cudaMallocAsync(void** pointer, size_t nbytes, cudaStream_t stream) {
  Lock lock;
  Pool& pool = pool_of(current_device);
  const auto block = pool.idle.extract({&stream_of(stream), nbytes});
  const Address address = block ? block.mapped() : pool.grow(nbytes);
  if (!address) return fail(cudaErrorMemoryAllocation);
  pool.lent[address] = nbytes;
  pool.used.change(nbytes);
  *pointer = reinterpret_cast<void*>(address);
  return cudaSuccess;
}

EXPORT cudaError_t cudaFreeAsync(void* pointer, cudaStream_t handle) {
  Lock lock;
  Pool& pool = pool_of(current_device);
  const auto block = pool.lent.extract(Address(pointer));
  if (!block) return fail(cudaErrorInvalidValue);
  const size_t nbytes = block.mapped();
  const Access range = {block.key(), block.key() + nbytes, true};
  Stream& stream = stream_of(handle);
  if (mode == Mode::kValues) stream.enqueue("A free", {&range, 1}, 0);
  pool.idle.insert({{&stream, nbytes}, range.start});
  pool.used.change(-nbytes);
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemPoolTrimTo(cudaMemPool_t handle, size_t kept) {
  Lock lock;
  pool_of(handle).trim_to(kept);
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t handle, cudaMemPoolAttr attribute, void* place) {
  Lock lock;
  const Pool& pool = pool_of(handle);
  uint64_t& value = *static_cast<uint64_t*>(place);
  switch (attribute) {
    case cudaMemPoolAttrReleaseThreshold: value = pool.release_threshold; break;
    case cudaMemPoolAttrReservedMemCurrent: value = pool.reserved.now; break;
    case cudaMemPoolAttrReservedMemHigh: value = pool.reserved.peak; break;
    case cudaMemPoolAttrUsedMemCurrent: value = pool.used.now; break;
    case cudaMemPoolAttrUsedMemHigh: value = pool.used.peak; break;
    default: return fail(cudaErrorNotSupported);
  }
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t handle, cudaMemPoolAttr attribute, void* value) {
  Lock lock;
  Pool& pool = pool_of(handle);
  switch (attribute) {
    case cudaMemPoolAttrReleaseThreshold: pool.release_threshold = *static_cast<uint64_t*>(value); break;
    case cudaMemPoolAttrReservedMemHigh: pool.reserved.peak = pool.reserved.now; break;
    case cudaMemPoolAttrUsedMemHigh: pool.used.peak = pool.used.now; break;
    default: break;  // The others allow kinds of reuse that this pool never makes.
  }
  return cudaSuccess;
}

}  // namespace stand_in
