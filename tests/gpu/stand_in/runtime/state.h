// What every part of the stand-in shares. Python mirrors Card, Counts and Mode, in library.py.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstdio>
#include <mutex>
#include <string>

static_assert(CUDART_VERSION / 1000 == 13, "The wheel was built for CUDA 13, whose structures differ.");

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace stand_in {

constexpr int kMostDevices = 16;

// Roughly an H100 on PCIe 5.
struct Card {
  int64_t devices = 1;
  int64_t memory_bytes = int64_t(79) << 30;
  int64_t most_registered_bytes = INT64_MAX;
  double link_gb_per_s = 50, memory_gb_per_s = 2800, tflop_per_s = 680;
};

struct Traffic {
  int64_t calls, bytes;

  void add(int64_t nbytes) { ++calls, bytes += nbytes; }
};

struct Counts {
  int64_t events_created, blocking_events_created, timing_events_created, event_records, event_queries;
  int64_t stream_waits, capture_queries, memory_queries, launches;
  int64_t stream_synchronizes, device_synchronizes, event_synchronizes;
  Traffic uploads, downloads, pageable_uploads, pageable_downloads, device_copies, memsets;
  Traffic registers, unregisters, allocations, frees;
};

enum class Mode : int64_t {
  kUnchosen,  // A kernel is an error, as nothing would give its results.
  kValues,    // Bytes move, and their order is checked.
  kTiming,    // Only the clocks move.
};

inline Card card;
inline Counts counts;
inline Mode mode;

// Globals with destructors are never destroyed, as torch's threads make calls while the process ends.
inline auto& mutex = *new std::recursive_mutex;
inline auto& faults = *new std::string;

struct Lock {
  std::lock_guard<std::recursive_mutex> guard{mutex};
};

inline thread_local int current_device;
// An op's CUDA host code is running, and Python will write its results afterwards.
inline thread_local bool is_in_op;
// CUDA keeps an error until cudaGetLastError reads it.
inline thread_local cudaError_t last_error;

inline cudaError_t fail(cudaError_t error) { return last_error = error; }
inline void report_fault(const std::string& text) { faults += text + "\n"; }
inline size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

}  // namespace stand_in
