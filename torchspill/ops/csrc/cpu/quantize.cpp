// Weights to codes and back, and the per-channel scale that goes before them.
#include "codes.h"

namespace torchspill {
namespace {

// Quantizes one channel. With a shift of 4, the codes join the ones that are in the low nibbles already.
void quantize_channel(const float* values, int64_t columns, int64_t group, float limit, bool packed,
                      int shift, int8_t* codes, float* scales, int64_t scales_stride) {
  for (int64_t start = 0; start < columns; start += group, scales += scales_stride) {
    const int64_t size = std::min(group, columns - start);
    Floats largest{};
    for_each_vector(size, [&](int64_t i, auto count)
                              INLINED { largest = max_magnitude(largest, load(values + start + i, count)); });
    const float scale = *scales = largest_magnitude_of(largest) / limit;
    for_each_vector(size, [&](int64_t i, auto count) INLINED {
      Ints code = scale == 0 ? Ints{} : round_half_away(load(values + start + i, count) / scale, limit);
      if (packed) code = shift ? code * 16 + load(codes + start + i, count) : code & 15;
      store(codes + start + i, code, count);
    });
  }
}

}  // namespace

// `x` is [columns, channels], or [channels, columns] if `channels_first`. `limit` is the largest code.
KERNEL weight_quantize(const void* x, Dtype dtype, int64_t channels_first, int8_t* codes, float* scales,
                       int64_t channels, int64_t columns, int64_t group, int64_t packed, int64_t limit) {
  return guarded([&] {
    constexpr int64_t kChannels = 16;
    const int64_t stride = round_up(columns, 16) + 16, threads = threads_for(double(channels) * columns);
    Scratch<float> scratch(threads * kChannels * stride);
    run_tasks(divide_up(channels, kChannels), threads, [&](int64_t task, int64_t thread) {
      const Range part = part_of(channels, task, kChannels);
      float* values = scratch.data() + thread * kChannels * stride;
      auto keep = [&](int64_t channel, int64_t column, Floats loaded, auto)
                      INLINED { store(values + channel * stride + column, loaded, kWhole); };
      with_element(dtype, [&]<class Element>() {
        const Element* from = static_cast<const Element*>(x);
        if (!channels_first)
          return for_each_transposed(from + part.start, channels, columns, part.size(), keep);
        for (int64_t channel = 0; channel < part.size(); ++channel) {
          for_each_vector(columns, [&](int64_t i, auto count) INLINED {
            keep(channel, i, load(from + (part.start + channel) * columns + i, count), count);
          });
        }
      });
      for (int64_t channel = part.start; channel < part.stop; ++channel) {
        quantize_channel(values + (channel - part.start) * stride, columns, group, limit, packed,
                         channel % 2 * 4, codes + (channel >> packed) * columns, scales + channel, channels);
      }
    });
  });
}

// `out` is [columns, channels].
KERNEL weight_dequantize(const int8_t* codes, const float* scales, int64_t channels, int64_t columns,
                         int64_t group, int64_t packed, void* out, Dtype dtype) {
  return guarded([&] {
    constexpr int64_t kChannels = 64;
    const Codes weight(codes, scales, channels, columns, group, packed);
    const int64_t across = divide_up(channels, kChannels), threads = threads_for(double(channels) * columns);
    Scratch<float> scratch(threads * kChannels * kTileStride);
    run_tasks(divide_up(columns, kTile) * across, threads, [&](int64_t task, int64_t thread) {
      const Range down = part_of(columns, task / across, kTile),
                  part = part_of(channels, task % across, kChannels);
      float* tile = scratch.data() + thread * kChannels * kTileStride;
      weight.decode(part, down, tile);
      with_element(dtype, [&]<class Element>() {
        Element* corner = static_cast<Element*>(out) + down.start * channels + part.start;
        for_each_transposed(tile, kTileStride, part.size(), down.size(),
                            [&](int64_t column, int64_t channel, Floats values, auto count)
                                INLINED { store(corner + column * channels + channel, values, count); });
      });
    });
  });
}

KERNEL apply_per_channel_scale(const void* x, Dtype dtype, const float* scales, void* out, int64_t rows,
                               int64_t width) {
  return guarded([&] {
    with_element(dtype, [&]<class Element>() {
      for_each_row(rows, width, [&](int64_t row) {
        const Element* from = static_cast<const Element*>(x) + row * width;
        Element* to = static_cast<Element*>(out) + row * width;
        for_each_vector(width, is_faster_backwards(to, {from, scales}), [=](int64_t i, auto count) INLINED {
          store(to + i, load(from + i, count) * load(scales + i, count), count);
        });
      });
    });
  });
}

}  // namespace torchspill
