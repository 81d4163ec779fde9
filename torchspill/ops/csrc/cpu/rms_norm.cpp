// rms_norm and its backward. Each row is read from memory once, and then again from the cache.
#include <cmath>

#include "runtime.h"

namespace torchspill {
namespace {

// The sum of term(index, count, sum) over a row. Runs are added in double, so long rows lose no accuracy.
template <class Term>
INLINE double sum_over(int64_t width, Term term) {
  constexpr int kChains = 4, kStep = kChains * kLanes, kRun = 32 * kStep;
  double total = 0;
  for (int64_t start = 0; start < width; start += kRun) {
    int64_t index = start, stop = std::min(width, start + kRun);
    Floats sums[kChains] = {};
    for (; index + kStep <= stop; index += kStep) {
      UNROLL for (int i = 0; i < kChains; ++i) sums[i] = term(index + i * kLanes, kWhole, sums[i]);
    }
    for_each_vector(stop - index, [&](int64_t i, auto count) INLINED { sums[0] = term(index + i, count, sums[0]); });
    total += sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return total;
}

template <class Element>
double inverse_rms(const Element* x, int64_t width, double eps) {
  double squares = sum_over(width, [&](int64_t i, auto count, Floats sum) INLINED {
    Floats values = load(x + i, count);
    return multiply_add(values, values, sum);
  });
  return 1 / std::sqrt(squares / width + eps);
}

template <class Element>
void forward_row(const Element* x, const float* weight, Element* out, int64_t width, double eps) {
  float scale = inverse_rms(x, width, eps);
  for_each_vector(width, [&](int64_t i, auto count) INLINED {
    store(out + i, load(x + i, count) * scale * load(weight + i, count), count);
  });
}

// With n = x / rms, the input's gradient is (g w - n mean(g w n)) / rms, and the weight's is g n.
template <class Element>
void backward_row(const Element* grad, const Element* x, const float* weight, Element* grad_x,
                  float* grad_weight, int64_t width, double eps) {
  double exact_scale = inverse_rms(x, width, eps);
  float scale = exact_scale;
  float mean = exact_scale / width * sum_over(width, [&](int64_t i, auto count, Floats sum) INLINED {
    return multiply_add(load(grad + i, count) * load(weight + i, count), load(x + i, count), sum);
  });
  for_each_vector(width, [&](int64_t i, auto count) INLINED {
    Floats g = load(grad + i, count), normalized = load(x + i, count) * scale;
    store(grad_x + i, multiply_add(normalized, splat(-mean), g * load(weight + i, count)) * scale, count);
    store(grad_weight + i, multiply_add(g, normalized, load(grad_weight + i, count)), count);
  });
}

}  // namespace

KERNEL rms_norm(const void* x, Dtype dtype, const float* weight, void* out, int64_t rows, int64_t width,
                double eps) {
  return guarded([&] {
    with_element(dtype, [&]<class Element>() {
      for_each_row(rows, width, [&](int64_t row) {
        int64_t at = row * width;
        forward_row(static_cast<const Element*>(x) + at, weight, static_cast<Element*>(out) + at, width, eps);
      });
    });
  });
}

KERNEL rms_norm_backward(const void* grad, const void* x, Dtype dtype, const float* weight, void* grad_x,
                         float* grad_weight, int64_t rows, int64_t width, double eps) {
  return guarded([&] {
    // The parts depend on the shape alone, so the weight's gradient does not depend on the threads.
    int64_t parts = std::min<int64_t>(divide_up(rows, 16), 128), stride = round_up(width, 16);
    Scratch<float> sums(parts * stride);
    with_element(dtype, [&]<class Element>() {
      run_tasks(parts, threads_for(double(rows) * width), [&](int64_t part, int64_t) {
        float* sum = sums.data() + part * stride;
        std::fill_n(sum, width, 0.0f);
        for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row) {
          int64_t at = row * width;
          backward_row(static_cast<const Element*>(grad) + at, static_cast<const Element*>(x) + at, weight,
                       static_cast<Element*>(grad_x) + at, sum, width, eps);
        }
      });
    });
    std::fill_n(grad_weight, width, 0.0f);
    for (int64_t part = 0; part < parts; ++part) {
      for_each_vector(width, [&](int64_t i, auto count) INLINED {
        store(grad_weight + i, load(grad_weight + i, count) + load(sums.data() + part * stride + i, count), count);
      });
    }
  });
}

}  // namespace torchspill
