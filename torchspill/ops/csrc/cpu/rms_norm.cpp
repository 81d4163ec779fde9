// rms_norm and its backward. Each row is read from memory to be summed, and from the cache to be written.
#include <array>
#include <cmath>

#include "runtime.h"

namespace torchspill {
namespace {

// Calls body(index, count, sums) along a row, and returns the totals of what it added to the kSums vectors.
// Runs are added up in double, so long rows lose no accuracy.
template <int kSums, class Body>
INLINE std::array<double, kSums> sum_along(int64_t width, Body body) {
  constexpr int kChains = 4 / kSums, kStep = kChains * kLanes, kRun = 32 * kStep;
  std::array<double, kSums> totals{};
  for (int64_t start = 0; start < width; start += kRun) {
    int64_t index = start, stop = std::min(width, start + kRun);
    Floats sums[kChains][kSums] = {};
    for (; index + kStep <= stop; index += kStep) {
      UNROLL for (int chain = 0; chain < kChains; ++chain) body(index + chain * kLanes, kWhole, sums[chain]);
    }
    for_each_vector(stop - index, [&](int64_t i, auto count) INLINED { body(index + i, count, sums[0]); });
    UNROLL for (int which = 0; which < kSums; ++which) {
      UNROLL for (int chain = 1; chain < kChains; ++chain) sums[0][which] += sums[chain][which];
      totals[which] += sum_of(sums[0][which]);
    }
  }
  return totals;
}

// An op that touches more than a cache can keep would only push its inputs out with its output.
bool should_stream(const void* out, int64_t tensors, int64_t rows, int64_t width) {
  return tensors * rows * width * int64_t(sizeof(float)) >= 12 << 20 && intptr_t(out) % 64 == 0 &&
         width % 16 == 0;
}

// Stores value(index, count) along a row. Streaming leaves the memory free to fetch what ahead(index) asks
// for.
template <class Element, class Value, class Ahead>
INLINE void write_row(Element* out, int64_t width, bool streaming, bool backwards, Value value, Ahead ahead) {
  if (!streaming) {
    return for_each_vector(width, backwards,
                           [=](int64_t i, auto count) INLINED { store(out + i, value(i, count), count); });
  }
  for_each_vector(width, backwards, [=](int64_t i, auto count) INLINED {
    if (i % 16 == 0) ahead(i);
    stream(out + i, value(i, count), count);
  });
}

template <class Element>
void forward_rows(const Element* x, const float* weight, Element* out, int64_t rows, int64_t width,
                  double eps, bool streaming) {
  for (; rows; --rows, x += width, out += width) {
    auto [squares] = sum_along<1>(width, [=](int64_t i, auto count, Floats* sums) INLINED {
      Floats values = load(x + i, count);
      sums[0] = multiply_add(values, values, sums[0]);
    });
    const float scale = 1 / std::sqrt(squares / width + eps);
    auto value = [=](int64_t i, auto count)
                     INLINED { return load(x + i, count) * scale * load(weight + i, count); };
    write_row(out, width, streaming, is_faster_backwards(out, {x, weight}), value,
              [=](int64_t i) INLINED { __builtin_prefetch(x + width + i, 0, 2); });
  }
  finish_streaming();
}

// With n = x / rms, the input's gradient is (g w - n mean(g w n)) / rms, and the weight's is the sum of g n.
template <class Element>
void backward_rows(const Element* grad, const Element* x, const float* weight, Element* grad_x,
                   float* grad_weight, int64_t rows, int64_t width, double eps, bool streaming) {
  std::fill_n(grad_weight, width, 0.0f);
  for (; rows; --rows, grad += width, x += width, grad_x += width) {
    auto [squares, products] = sum_along<2>(width, [=](int64_t i, auto count, Floats* sums) INLINED {
      Floats values = load(x + i, count);
      sums[0] = multiply_add(values, values, sums[0]);
      sums[1] = multiply_add(load(grad + i, count) * load(weight + i, count), values, sums[1]);
    });
    const double exact_scale = 1 / std::sqrt(squares / width + eps);
    const float scale = exact_scale, mean = products * exact_scale / width;
    auto value = [=](int64_t i, auto count) INLINED {
      Floats g = load(grad + i, count), normalized = load(x + i, count) * scale, w = load(weight + i, count);
      store(grad_weight + i, multiply_add(g, normalized, load(grad_weight + i, count)), count);
      return multiply_add(normalized, splat(-mean), g * w) * scale;
    };
    write_row(grad_x, width, streaming, is_faster_backwards(grad_x, {x, grad, weight}), value,
              [=](int64_t i) INLINED {
                __builtin_prefetch(x + width + i, 0, 2);
                __builtin_prefetch(grad + width + i, 0, 2);
              });
  }
  finish_streaming();
}

}  // namespace

KERNEL rms_norm(const void* x, Dtype dtype, const float* weight, void* out, int64_t rows, int64_t width,
                double eps) {
  return guarded([&] {
    const int64_t threads = threads_for(double(rows) * width),
                  parts = std::min(rows, threads > 1 ? 4 * threads : 1);
    with_element(dtype, [&]<class Element>() {
      run_tasks(parts, threads, [&](int64_t part, int64_t) {
        const int64_t first = rows * part / parts, at = first * width;
        forward_rows(static_cast<const Element*>(x) + at, weight, static_cast<Element*>(out) + at,
                     rows * (part + 1) / parts - first, width, eps, should_stream(out, 2, rows, width));
      });
    });
  });
}

KERNEL rms_norm_backward(const void* grad, const void* x, Dtype dtype, const float* weight, void* grad_x,
                         float* grad_weight, int64_t rows, int64_t width, double eps) {
  return guarded([&] {
    // The parts depend on the shape alone, so the weight's gradient does not depend on the threads.
    const int64_t parts = std::min<int64_t>(divide_up(rows, 32), 128), stride = round_up(width, 16);
    Scratch<float> sums(parts * stride);
    with_element(dtype, [&]<class Element>() {
      run_tasks(parts, threads_for(double(rows) * width), [&](int64_t part, int64_t) {
        const int64_t first = rows * part / parts, at = first * width;
        backward_rows(static_cast<const Element*>(grad) + at, static_cast<const Element*>(x) + at, weight,
                      static_cast<Element*>(grad_x) + at, sums.data() + part * stride,
                      rows * (part + 1) / parts - first, width, eps, should_stream(grad_x, 3, rows, width));
      });
    });
    for_each_vector(width, [&](int64_t i, auto count) INLINED {
      Floats total{};
      for (int64_t part = 0; part < parts; ++part) total += load(sums.data() + part * stride + i, count);
      store(grad_weight + i, total, count);
    });
  });
}

}  // namespace torchspill
