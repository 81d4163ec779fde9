// A CPU allocator for torch that keeps large tensors in one range of huge pages, and reuses their holes.
//
// torch's stable interface has no allocators, so this one file uses c10. The build is keyed on torch's version.

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

namespace {

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kHugePage = 2 * kMiB;
constexpr size_t kGrain = 64 * 1024;  // A whole number of pages, whatever their size.
constexpr size_t kSmallest = 256 * 1024;
constexpr size_t kLargest = 1024 * kMiB;
constexpr size_t kAddressSpace = 64 * 1024 * kMiB;

size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// Best fit, with free neighbours joined. Callers hold `lock`.
class Arena {
 public:
  explicit Arena(char* base) : base_(base), touched_(kAddressSpace / kHugePage) { add_hole(0, kAddressSpace); }

  bool holds(const void* address) const { return address >= base_ && address < base_ + kAddressSpace; }

  void* take(size_t nbytes) {
    const size_t size = round_up(nbytes, kGrain);
    const auto fit = holes_by_size_.lower_bound({size, 0});
    if (fit == holes_by_size_.end()) return nullptr;
    const auto [room, start] = *fit;
    remove_hole(start, room);
    if (room > size) add_hole(start + size, room - size);
    taken_[start] = size;
    taken_bytes_ += size;
    peak_bytes_ = std::max(peak_bytes_, taken_bytes_);
    mark(start / kHugePage, round_up(start + size, kHugePage) / kHugePage, true);
    end_ = std::max(end_, round_up(start + size, kHugePage));
    return base_ + start;
  }

  void give(void* address) {
    const auto entry = taken_.extract(static_cast<char*>(address) - base_);
    size_t start = entry.key(), stop = start + entry.mapped();
    taken_bytes_ -= entry.mapped();
    if (const auto after = holes_.find(stop); after != holes_.end()) {
      stop += after->second;
      remove_hole(after->first, after->second);
    }
    if (auto before = holes_.lower_bound(start); before != holes_.begin()) {
      if (--before; before->first + before->second == start) {
        start = before->first;
        remove_hole(before->first, before->second);
      }
    }
    add_hole(start, stop - start);
    idle_after_trim_ = std::min(idle_after_trim_, idle_bytes());
    if (idle_bytes() > idle_after_trim_ + most_idle) trim();
  }

  // Gives the holes' pages back to the system.
  void trim() {
    for (const auto& [start, size] : holes_) {
      const size_t stop = std::min(start + size, end_);
      if (start < stop) {
        madvise(base_ + start, stop - start, MADV_DONTNEED);
        mark(round_up(start, kHugePage) / kHugePage, stop / kHugePage, false);
      }
    }
    idle_after_trim_ = idle_bytes();
  }

  // How far use has fallen from its peak since the last call.
  size_t fall() { return std::exchange(peak_bytes_, taken_bytes_) - taken_bytes_; }

  std::mutex lock;
  size_t most_idle = 0;

 private:
  size_t idle_bytes() const { return touched_pages_ * kHugePage - taken_bytes_; }

  void mark(size_t first_page, size_t stop_page, bool touched) {
    for (size_t page = first_page; page < stop_page; ++page) {
      touched_pages_ += int{touched} - int{touched_[page]};
      touched_[page] = touched;
    }
  }

  void add_hole(size_t start, size_t size) {
    holes_[start] = size;
    holes_by_size_.insert({size, start});
  }

  void remove_hole(size_t start, size_t size) {
    holes_.erase(start);
    holes_by_size_.erase({size, start});
  }

  char* const base_;
  std::map<size_t, size_t> holes_;  // Start to size, as in `taken_`.
  std::set<std::pair<size_t, size_t>> holes_by_size_;
  std::unordered_map<size_t, size_t> taken_;
  std::vector<bool> touched_;  // By huge page: whether it may be in RSS.
  size_t touched_pages_ = 0, taken_bytes_ = 0, peak_bytes_ = 0, idle_after_trim_ = 0, end_ = 0;
};

// Never destroyed, as tensors are still freed while the process exits.
Arena* arena = nullptr;

// Raw allocations come back through whichever allocator is current, even those from before this one.
void release(void* address) {
  if (!arena->holds(address)) return c10::GetDefaultCPUAllocator()->raw_deallocate(address);
  c10::profiledCPUMemoryReporter().Delete(address);
  const std::lock_guard guard(arena->lock);
  arena->give(address);
}

struct ArenaAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    void* address = nullptr;
    if (nbytes >= kSmallest && nbytes <= kLargest) {
      const std::lock_guard guard(arena->lock);
      address = arena->take(nbytes);
    }
    if (address == nullptr) return c10::GetDefaultCPUAllocator()->allocate(nbytes);
    c10::profiledCPUMemoryReporter().New(address, nbytes);
    return {address, address, &release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* target, const void* source, size_t nbytes) const override {
    std::memcpy(target, source, nbytes);
  }
};

}  // namespace

// Leaves another library's allocator in place, and takes no share of a limited address space.
extern "C" __attribute__((visibility("default"))) bool torchspill_arena_install() {
  if (arena != nullptr) return true;
  rlimit limit;
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY) return false;
  if (c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator()) return false;
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* range = mmap(nullptr, kAddressSpace + kHugePage, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (range == MAP_FAILED) return false;
  char* base = reinterpret_cast<char*>(round_up(reinterpret_cast<size_t>(range), kHugePage));
  madvise(base, kAddressSpace, MADV_HUGEPAGE);
  arena = new Arena(base);
  pthread_atfork([] { arena->lock.lock(); }, [] { arena->lock.unlock(); }, [] { arena->lock.unlock(); });
  auto* allocator = new ArenaAllocator;
  c10::SetCPUAllocator(allocator);
  return c10::GetCPUAllocator() == allocator;
}

extern "C" __attribute__((visibility("default"))) void torchspill_arena_trim() {
  const std::lock_guard guard(arena->lock);
  arena->trim();
}

extern "C" __attribute__((visibility("default"))) size_t torchspill_arena_fall() {
  const std::lock_guard guard(arena->lock);
  return arena->fall();
}

// How much freed memory it may keep before it trims by itself.
extern "C" __attribute__((visibility("default"))) void torchspill_arena_keep(size_t nbytes) {
  const std::lock_guard guard(arena->lock);
  arena->most_idle = nbytes;
}
