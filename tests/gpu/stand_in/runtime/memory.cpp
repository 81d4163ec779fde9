// Device memory and pinned memory.
#include "memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "streams.h"

namespace stand_in {
namespace {

constexpr size_t kPage = 4 << 10, kHugePage = 2 << 20;
constexpr int kUntouched = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

struct Allocation {
  int device;
  size_t nbytes;
};

auto& mapped = *new Ranges;
auto& allocations = *new std::map<Address, Allocation>;

void replace_backing(Address address, size_t nbytes, int protection) {
  if (mmap(backing_of(address), nbytes, protection, kUntouched | MAP_FIXED, -1, 0) == MAP_FAILED) abort();
}

}  // namespace

Address Ranges::end_of(Address address) const {
  auto range = upper_bound(address);
  if (range == begin()) return 0;
  const auto [start, nbytes] = *--range;
  return address < start + nbytes ? start + nbytes : 0;
}

Address first_device_address() {
  static const Address first = [] {
    void* both = mmap(nullptr, 2 * kDeviceSpan + kHugePage, PROT_NONE, kUntouched, -1, 0);
    if (both == MAP_FAILED) perror("The stand-in could not reserve its addresses"), abort();
    return round_up(Address(both), kHugePage);
  }();
  return first;
}

bool is_on_device(Address address) { return address - first_device_address() < kDeviceSpan; }

void* backing_of(Address address) {
  return reinterpret_cast<void*>(is_on_device(address) ? address + kDeviceSpan : address);
}

// An expandable segment is mapped in pieces.
bool is_mapped(Address address, size_t nbytes) {
  Address reached = address;
  while (reached && reached < address + nbytes) reached = mapped.end_of(reached);
  return reached;
}

Address reserve(size_t nbytes) {
  static size_t reserved;
  const Address address = first_device_address() + reserved;
  reserved += round_up(nbytes + kPage, kHugePage);  // With a gap, in which an overrun kills the process.
  if (reserved > kDeviceSpan) fputs("The stand-in has run out of addresses.\n", stderr), abort();
  return address;
}

void map(Address address, size_t nbytes) {
  mapped[address] = nbytes;
  replace_backing(address, nbytes, PROT_READ | PROT_WRITE);
  if (mode == Mode::kValues) memset(backing_of(address), 0xff, nbytes);  // NaN, in every float type.
}

void unmap(Address address, size_t nbytes) {
  synchronize_all();
  mapped.erase(mapped.lower_bound(address), mapped.lower_bound(address + nbytes));
  replace_backing(address, nbytes, PROT_NONE);
}

bool charge(int device, size_t nbytes) {
  if (int64_t(nbytes) > card.memory_bytes - used_bytes[device]) return false;
  used_bytes[device] += nbytes;
  counts.allocations.add(nbytes);
  return true;
}

EXPORT cudaError_t cudaMalloc(void** pointer, size_t nbytes) {
  Lock lock;
  *pointer = nullptr;
  if (!nbytes) return cudaSuccess;
  if (!charge(current_device, nbytes)) return fail(cudaErrorMemoryAllocation);
  const Address address = reserve(nbytes);
  map(address, nbytes);
  allocations[address] = {current_device, nbytes};
  *pointer = reinterpret_cast<void*>(address);
  return cudaSuccess;
}

EXPORT cudaError_t cudaFree(void* pointer) {
  Lock lock;
  if (!pointer) return cudaSuccess;
  const auto found = allocations.extract(Address(pointer));
  if (!found) return fail(cudaErrorInvalidValue);
  const auto [device, nbytes] = found.mapped();
  unmap(Address(pointer), nbytes);
  used_bytes[device] -= nbytes;
  counts.frees.add(nbytes);
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  Lock lock;
  ++counts.memory_queries;
  *total = card.memory_bytes;
  *free = std::max<int64_t>(card.memory_bytes - used_bytes[current_device], 0);
  return cudaSuccess;
}

EXPORT cudaError_t cudaHostAlloc(void** pointer, size_t nbytes, unsigned) {
  Lock lock;
  *pointer = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, kUntouched, -1, 0);
  if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  pinned[Address(*pointer)] = nbytes;
  return cudaSuccess;
}

EXPORT cudaError_t cudaFreeHost(void* pointer) {
  Lock lock;
  const auto found = pinned.extract(Address(pointer));
  if (!found) return fail(cudaErrorInvalidValue);
  synchronize_all();
  munmap(pointer, found.mapped());
  return cudaSuccess;
}

EXPORT cudaError_t cudaHostRegister(void* pointer, size_t nbytes, unsigned) {
  Lock lock;
  const Address address = Address(pointer);
  if (!nbytes || is_on_device(address)) return fail(cudaErrorInvalidValue);
  if (pinned.end_of(address) || pinned.lower_bound(address) != pinned.lower_bound(address + nbytes)) {
    return fail(cudaErrorHostMemoryAlreadyRegistered);
  }
  if (registered_bytes + int64_t(nbytes) > card.most_registered_bytes) return fail(cudaErrorMemoryAllocation);
  pinned[address] = nbytes;
  registered_bytes += nbytes;
  counts.registers.add(nbytes);
  return cudaSuccess;
}

EXPORT cudaError_t cudaHostUnregister(void* pointer) {
  Lock lock;
  const auto found = pinned.extract(Address(pointer));
  if (!found) return fail(cudaErrorHostMemoryNotRegistered);
  synchronize_all();
  registered_bytes -= found.mapped();
  counts.unregisters.add(found.mapped());
  return cudaSuccess;
}

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  Lock lock;
  *attributes = {.type = cudaMemoryTypeUnregistered, .device = current_device};
  if (pinned.end_of(Address(pointer))) attributes->type = cudaMemoryTypeHost;
  if (is_on_device(Address(pointer))) attributes->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}

}  // namespace stand_in
