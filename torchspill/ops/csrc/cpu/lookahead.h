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
  Lookahead(Region region, int64_t turns) {
    if (region.run_bytes == region.stride) region = {region.first, region.runs * region.stride, 1, 0};
    next_ = region.first & -kLine, end_ = region.first + region.run_bytes;
    run_bytes_ = region.run_bytes, stride_ = region.stride, runs_ = region.runs;
    each_turn_ = kLine * divide_up((divide_up(run_bytes_, kLine) + 1) * runs_, std::max<int64_t>(turns, 1));
  }

  INLINE void take_a_turn() {
    for (int64_t left = each_turn_; left > 0 && runs_ > 0;) {
      uintptr_t line = next_;
      for (const uintptr_t stop = std::min(end_, next_ + left); line < stop; line += kLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
      }
      left -= line - next_, next_ = line;
      if (line >= end_) end_ += stride_, next_ = (end_ - run_bytes_) & -kLine, --runs_;
    }
  }

 private:
  static constexpr int64_t kLine = 64;
  uintptr_t next_, end_;  // In the current run.
  int64_t run_bytes_, stride_, runs_, each_turn_;
};

}  // namespace torchspill
