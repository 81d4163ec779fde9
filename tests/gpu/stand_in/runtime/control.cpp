// What Python calls, through library.py.
#include "launches.h"

namespace stand_in {
namespace {

// It lasts until this thread's next call.
const char* hand_over(std::string& text) {
  static thread_local std::string taken;
  Lock lock;
  taken = std::move(text);
  text.clear();
  return taken.c_str();
}

}  // namespace

EXPORT Card* stand_in_card() { return &card; }
EXPORT Counts* stand_in_counts() { return &counts; }
EXPORT void stand_in_set_mode(Mode chosen) { mode = chosen; }
EXPORT void stand_in_set_listing(bool chosen) { is_listing = chosen; }
EXPORT void stand_in_set_in_op(bool chosen) { is_in_op = chosen; }
EXPORT const char* stand_in_take_launches() { return hand_over(launch_list); }
EXPORT const char* stand_in_take_faults() { return hand_over(faults); }
EXPORT Address stand_in_first_address() { return first_device_address(); }
EXPORT size_t stand_in_span() { return kDeviceSpan; }
EXPORT int64_t stand_in_used_bytes() { return used_bytes[current_device]; }
EXPORT int64_t stand_in_registered_bytes() { return registered_bytes; }

EXPORT void stand_in_seed(unsigned seed) {
  Lock lock;
  chance.seed(seed);
}

EXPORT Seconds stand_in_now() {
  Lock lock;
  return host_time();
}

EXPORT void stand_in_hold_host(Seconds duration) {
  Lock lock;
  host_waits += duration;
}

// For a kernel that the CPU is about to play. False if an operand is not in device memory.
EXPORT bool stand_in_begin_kernel(cudaStream_t handle, const char* name, const Access* first, size_t count) {
  Lock lock;
  const std::span ranges(first, count);
  for (const Access& range : ranges) {
    if (!is_mapped(range.start, range.stop - range.start)) return false;
  }
  Stream& stream = stream_of(handle);
  stream.enqueue(name, ranges, 0);
  stream.catch_up();
  return true;
}

// For one of torchspill's own, which does not go through cudaLaunchKernel here.
EXPORT void stand_in_list_kernel(const char* name) {
  Lock lock;
  ++counts.launches;
  if (is_listing) list_launch(name, {});
}

}  // namespace stand_in
