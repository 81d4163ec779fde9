// Reads a *strip* of a weight's row: 256 values, in one large block or in eight small ones.
#pragma once

#include "../runtime.h"
#include "dot.h"

namespace torchspill::int8 {

using ggml::Byte;

// An input is rounded in blocks of kBlock, each with a step of its own.
constexpr int kBlock = 32, kStrip = 256, kLargestInput = 127;

template <class Block>
struct Strip {
  static constexpr int kBytes = kStrip / Block::kSize * Block::kBytes, kGroups = kStrip / Block::kGroup;
  static constexpr int kZero = kIsSigned<Block> ? 0 : Block::kZero;
  const Byte* bytes;

  // The last of a row may be short. It is then copied to `spare`, and filled out with blocks of zeros.
  static INLINE Strip at(const Byte* bytes, int64_t values, Byte (&spare)[kBytes]) {
    if (Block::kSize == kStrip || values >= kStrip) return {bytes};
    std::memset(spare, 0, kBytes);
    std::memcpy(spare, bytes, values / Block::kSize * Block::kBytes);
    return {spare};
  }

  INLINE Codes codes(int at) const {
    const Codes stored =
        Block::template codes_at<Codes>(bytes + at / Block::kSize * Block::kBytes, at % Block::kSize);
    return kIsSigned<Block> ? layout::from_signed(stored, 8) : stored;
  }

  // Calls emit(first group, scales, offsets) for each vector of them.
  template <class Emit>
  INLINE void for_each_scale(Emit emit) const {
    if constexpr (Block::kSize == kStrip) {
      const ggml::Sixteen scales = Block::read_scales(bytes);
      UNROLL for (int i = 0; i < kGroups; i += kCodes / 4) {
        RowFloats offsets{};
        if constexpr (Block::kHasOffset && kGroups == 8) offsets = scales.from<RowFloats>(8 + i);
        if constexpr (Block::kHasOffset && kGroups == 16)
          offsets = Block::read_offsets(bytes).template from<RowFloats>(i);
        emit(i, scales.from<RowFloats>(i), offsets);
      }
    } else {
      UNROLL for (int i = 0; i < kGroups; i += kCodes / 4) {
        const Byte* first = bytes + i * Block::kBytes;
        if constexpr (requires { Block::kScales; }) {
          emit(i, gathered([=](int lane) INLINED { return Block::kScales[first[lane * Block::kBytes]]; }),
               RowFloats{});
        } else {
          emit(i, halves(first), Block::kHasOffset ? halves(first + 2) : RowFloats{});
        }
      }
    }
  }

 private:
  template <class Value>
  static INLINE RowFloats gathered(Value value) {
    return [=]<int... kLane>(std::integer_sequence<int, kLane...>)
               INLINED { return RowFloats{value(kLane)...}; }(std::make_integer_sequence<int, kCodes / 4>{});
  }

  // The float16 at the same place in each block.
  static INLINE RowFloats halves(const Byte* first) {
#if defined(__AVX2__)
    // A load from two bytes short of each block's length on has the next one in the next lane.
    auto from = [=](int lane)
                    INLINED { return layout::read<__m128i, 1>(first + lane * (Block::kBytes - 2)); };
    auto two = [=](int lane) INLINED { return _mm_blend_epi16(from(lane), from(lane + 1), 0xaa); };
    auto four = [=](int lane) INLINED { return _mm_blend_epi32(two(lane), two(lane + 2), 0xa); };
    return _mm256_cvtph_ps(_mm_blend_epi32(four(0), four(4), 0xc));
#else
    auto at = [=](int lane) INLINED { return ggml::word_at<uint16_t>(first + lane * Block::kBytes); };
    return vcvt_f32_f16(float16x4_t(HalfBits{at(0), at(1), at(2), at(3)}));
#endif
  }
};

}  // namespace torchspill::int8
