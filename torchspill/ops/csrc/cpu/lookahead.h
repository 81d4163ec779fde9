// Fetches the bytes that a kernel will need next, a few at a time, while it computes.
//
// The hardware does not see a tile coming, whose rows are far apart. And fetches that are all asked for at
// once stall the core until most have come.
#pragma once

#include "runtime.h"

namespace torchspill {

// `runs` of `run_bytes` each, `stride` apart. They may lie outside any tensor, as a fetch cannot fault.
struct Region {
  uintptr_t first;
  int64_t run_bytes, runs, stride;
};

class Lookahead {
 public:
  // It is all fetched after this many turns.
  Lookahead(Region region, int64_t turns) : region_(region) {
    if (region.run_bytes == region.stride) region_ = {region.first, region.runs * region.stride, 1, 0};
    next_ = region_.first & -kLine;
    lines_ = divide_up((divide_up(region_.run_bytes, kLine) + 1) * region_.runs, std::max<int64_t>(turns, 1));
  }

  INLINE void take_a_turn() {
    for (int64_t left = lines_; left && region_.runs > 0; --left) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);
      if ((next_ += kLine) < region_.first + region_.run_bytes) continue;
      next_ = (region_.first += region_.stride) & -kLine;
      --region_.runs;
    }
  }

 private:
  static constexpr int64_t kLine = 64;
  Region region_;
  uintptr_t next_;
  int64_t lines_;
};

}  // namespace torchspill
