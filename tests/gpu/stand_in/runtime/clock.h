// The modelled clocks. They are a rough model of a card, not a measurement.
#pragma once

#include <time.h>

#include <algorithm>

#include "state.h"

namespace stand_in {

using Seconds = double;

inline Seconds host_waits;

inline Seconds read_clock(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

// CPU time takes a system call to read, which would count as the program's. So a reading serves for a while.
inline Seconds host_time() {
  constexpr Seconds kFreshFor = 50e-6;
  static Seconds cpu_time, read_at;
  if (const Seconds wall = read_clock(CLOCK_MONOTONIC); wall - read_at > kFreshFor) {
    cpu_time = read_clock(CLOCK_PROCESS_CPUTIME_ID), read_at = wall;
  }
  return cpu_time + host_waits;
}

inline void hold_host_until(Seconds time) { host_waits += std::max(time - host_time(), 0.0); }

constexpr Seconds kLatency = 2e-6;

inline Seconds over_the_link(double nbytes) { return nbytes / (card.link_gb_per_s * 1e9); }
inline Seconds through_memory(double nbytes) { return nbytes / (card.memory_gb_per_s * 1e9); }
inline Seconds of_arithmetic(double flops) { return flops / (card.tflop_per_s * 1e12); }

}  // namespace stand_in
