// What a kernel needs around it: an entry point, element types, scratch memory and torch's threads.
//
// Entry points take plain pointers to contiguous data. Python has checked every size and allocated the
// outputs.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>

#include "convert.h"

// Opens an entry point's definition, whose body is `return guarded([&] { ... });`.
#define KERNEL extern "C" __attribute__((visibility("default"))) Status

namespace torchspill {

// These two are mirrored in ops/native.py.
enum class Status : int { kDone, kOutOfMemory, kFailed };
enum class Dtype : int64_t { kFloat32, kFloat16, kBFloat16 };

template <class Body>
Status guarded(Body body) {
  try {
    body();
    return Status::kDone;
  } catch (const std::bad_alloc&) {
    return Status::kOutOfMemory;
  } catch (...) {
    return Status::kFailed;
  }
}

// Calls body<Element>().
template <class Body>
INLINE void with_element(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat32: return body.template operator()<float>();
    case Dtype::kFloat16: return body.template operator()<Float16>();
    case Dtype::kBFloat16: return body.template operator()<BFloat16>();
  }
}

constexpr int64_t divide_up(int64_t size, int64_t step) { return (size + step - 1) / step; }
constexpr int64_t round_up(int64_t size, int64_t step) { return divide_up(size, step) * step; }

// Uninitialized, and aligned to a cache line.
template <class Element>
class Scratch {
 public:
  explicit Scratch(int64_t size) : memory_(new char[size * sizeof(Element) + kLine]) {}
  // Aligned by hand: malloc seldom reuses the hole that an aligned request leaves.
  Element* data() const { return reinterpret_cast<Element*>(round_up(intptr_t(memory_.get()), kLine)); }

 private:
  static constexpr int64_t kLine = 64;
  std::unique_ptr<char[]> memory_;
};

// How many threads are worth waking for this many element operations.
inline int64_t threads_for(double work) {
  constexpr double kWorkOfAWakeUp = 32768;
  uint32_t threads = 1;
  torch_get_num_threads(&threads);
  return int64_t(std::clamp(work / kWorkOfAWakeUp, 1.0, double(threads)));
}

// Calls body(task, thread) for each task, with `thread` below `threads`. It must not throw.
// Each thread starts on its own run of tasks, for its caches' sake, and then helps with the others' runs.
template <class Body>
void run_tasks(int64_t tasks, int64_t threads, Body body) {
  threads = std::min(threads, tasks);
  if (threads <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::unique_ptr<Run[]> runs(new Run[threads]);
  for (int64_t thread = 0; thread < threads; ++thread) {
    runs[thread].next.store(tasks * thread / threads, std::memory_order_relaxed);
    runs[thread].end = tasks * (thread + 1) / threads;
  }
  auto work = [&](int64_t thread) {
    for (int64_t turn = 0; turn < threads; ++turn) {
      Run& run = runs[(thread + turn) % threads];
      for (int64_t task; (task = run.next.fetch_add(1, std::memory_order_relaxed)) < run.end;)
        body(task, thread);
    }
  };
  auto start = [](int64_t thread, int64_t, void* context) {
    (*static_cast<decltype(work)*>(context))(thread);
  };
  if (torch_parallel_for(0, threads, 1, start, &work) != AOTI_TORCH_SUCCESS) throw Status::kFailed;
}

// Calls body(row) for each row of a matrix.
template <class Body>
void for_each_row(int64_t rows, int64_t width, Body body) {
  int64_t step = divide_up(32768, std::max<int64_t>(width, 1));
  run_tasks(divide_up(rows, step), threads_for(double(rows) * width), [&](int64_t task, int64_t) {
    for (int64_t row = task * step; row < std::min(rows, (task + 1) * step); ++row) body(row);
  });
}

}  // namespace torchspill
