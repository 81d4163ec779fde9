// Makes torch's CUDA allocator ask for room before it raises, and then try again.
//
// torch tells its observers of a failure, but raises whatever they free, and its allocator cannot be replaced
// once it is in use. So that object gets a copy of its virtual table, in which only `allocate` differs.

#include <c10/core/Allocator.h>
#include <c10/util/Exception.h>

#include <cstdint>
#include <cstring>

namespace {

// In the Itanium ABI the object is the first argument, and a table has two entries before its functions.
using Allocate = c10::DataPtr (*)(c10::Allocator*, size_t);
constexpr size_t kEntriesBefore = 2;
// A table does not say how long it is. The allocator's has about 50, and more of its library's data follow.
constexpr size_t kEntries = 128;

Allocate original = nullptr;
bool (*make_room)(size_t) = nullptr;

c10::DataPtr allocate_or_make_room(c10::Allocator* allocator, size_t nbytes) {
  for (;;) {
    try {
      return original(allocator, nbytes);
    } catch (const c10::OutOfMemoryError&) {
      if (make_room == nullptr || !make_room(nbytes)) throw;
    }
  }
}

}  // namespace

// `callback` is told the size of a request that has failed, and says whether to try again. No lock is held.
extern "C" __attribute__((visibility("default"))) void torchspill_retry_install(bool (*callback)(size_t)) {
  make_room = callback;
  if (original != nullptr) return;
  struct VirtualMethod {
    uintptr_t offset, adjustment;
  } method;
  const auto allocate = &c10::Allocator::allocate;
  static_assert(sizeof method == sizeof allocate);
  std::memcpy(&method, &allocate, sizeof method);
  // x86 adds one to the offset, to mark it as virtual, and the division drops that.
  const size_t slot = method.offset / sizeof(void*);
  auto* table = reinterpret_cast<void***>(c10::GetAllocator(c10::DeviceType::CUDA));
  static void* copy[kEntriesBefore + kEntries];
  std::memcpy(copy, *table - kEntriesBefore, sizeof copy);
  original = reinterpret_cast<Allocate>((*table)[slot]);
  copy[kEntriesBefore + slot] = reinterpret_cast<void*>(allocate_or_make_room);
  *table = copy + kEntriesBefore;
}
