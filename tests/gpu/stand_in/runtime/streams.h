// Streams that keep CUDA's promises about order, and no others.
//
// A kernel runs when it is launched. A copy to or from pinned memory is put off until something waits for it,
// or until a random moment, so copies finish late and out of order. That a kernel would still be running is
// played by vector clocks: two accesses to the same bytes, one a write, with no chain of waits between them,
// are a *fault*. Accesses are kept by address, so this also sees an allocator reuse memory too soon.
#pragma once

#include <deque>
#include <random>
#include <span>
#include <vector>

#include "clock.h"
#include "memory.h"

namespace stand_in {

using Tick = uint64_t;

// For each stream, how many of its operations are known to come first.
class VectorClock {
 public:
  Tick operator[](size_t stream) const { return stream < ticks_.size() ? ticks_[stream] : 0; }
  Tick advance(size_t stream);
  void merge(const VectorClock& other);

 private:
  std::vector<Tick> ticks_;
};

// A place in a stream, which is what an event holds.
struct Moment {
  VectorClock order;
  Seconds time = 0;
};

struct Access {
  Address start, stop;
  uint64_t writes;
};

struct Copy {
  Address target, source;
  size_t nbytes;

  void perform() const;
};

struct Stream {
  struct PastAccess : Access {
    Tick tick;
  };
  struct LateCopy : Copy {
    VectorClock order;
  };

  int index = -1;  // Given on first use, as torch creates streams by the hundred.
  bool is_capturing = false;
  Moment end;
  std::deque<PastAccess> accesses;
  std::deque<LateCopy> late_copies;

  // Adds an operation, and reports the accesses that it races with.
  void enqueue(const char* name, std::span<const Access> ranges, Seconds duration);
  // Finishes the copies that come before its end.
  void catch_up();
};

inline std::minstd_rand chance;

Stream& stream_of(cudaStream_t handle);
void synchronize(const Moment& moment);
void synchronize_all();
// If it is, the host now knows so.
bool is_reached(const Moment& moment);
// By an operation that the host has not waited for.
bool is_in_use(const Access& range);

}  // namespace stand_in
