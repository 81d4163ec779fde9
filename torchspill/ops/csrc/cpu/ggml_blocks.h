// GGML's block formats, on the CPU. The portable path decodes by ../ggml_layout.h, as CUDA does.
//
// For wide vectors, each has its own decode(block, emit), which calls emit(index, values) for every vector of
// the block, in any order. Where scaling each code would cost an op, the commonest formats also multiply by
// bare codes, and scale the sums:
//   prepare(x, prepared) works out kPrepared floats from a block's worth of an input;
//   dot(block, x, prepared, sum) adds the product to `sum`.
// A block of 256 has read_scales(block), which gives 16 scales, or 8 and then their offsets.
// Blocks are read as bytes, since they need not be aligned.
#pragma once

#include <array>

#include "convert.h"

#define SHARED INLINE

namespace torchspill {

INLINE float from_half(uint16_t bits) {
  const HalfBits copies = bits - HalfBits{};
  return load(reinterpret_cast<const Float16*>(&copies), kWhole)[0];
}

}  // namespace torchspill

#include "../ggml_layout.h"

namespace torchspill::ggml {

using layout::Byte;

template <class Word>
INLINE Word word_at(const Byte* at) {
  Word word;
  std::memcpy(&word, at, sizeof word);
  return word;
}

INLINE Ints bytes_at(const Byte* at) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepu8_epi32(read<__m128i>(at, kWhole)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(word_at<int64_t>(at))));
#else
  return load(reinterpret_cast<const int8_t*>(at), kWhole) & 0xff;
#endif
}

INLINE Floats signed_bytes_at(const Byte* at) {
  return to_floats(load(reinterpret_cast<const int8_t*>(at), kWhole));
}

// A float16, in every lane.
INLINE Floats half_at(const Byte* at) {
  HalfBits copies = word_at<uint16_t>(at) - HalfBits{};
  return load(reinterpret_cast<const Float16*>(&copies), kWhole);
}

template <class Body, int... kLane>
INLINE Ints by_lane(Body body, std::integer_sequence<int, kLane...>) {
  return Ints{body(kLane)...};
}

template <class Body>
INLINE Ints by_lane(Body body) {
  return by_lane(body, std::make_integer_sequence<int, kLanes>{});
}

// Turns codes of kBits into scale * (code - kZero), plus an offset if there is one.
template <int kBits, int kZero = 0>
class Levels {
 public:
  INLINE explicit Levels(Floats scale)
      : first_(kInTable ? scale * all() : scale), second_(scale * -float(kZero)) {}
  INLINE Levels(Floats scale, Floats offset)
      : first_(kInTable ? multiply_add(scale, all(), offset) : scale), second_(offset) {}

  // Of codes with nothing above their bits.
  INLINE Floats of(Ints codes) const {
#if defined(__AVX512F__)
    if constexpr (kInTable) return _mm512_permutexvar_ps(__m512i(codes), first_);
#endif
    return multiply_add(to_floats(codes), first_, second_);
  }

  INLINE Floats of_low_bits(Ints bytes) const { return of(kInTable ? bytes : bytes & kMask); }

 private:
  static constexpr int kMask = (1 << kBits) - 1;
  // Where one vector holds every level, a shuffle looks them up.
  static constexpr bool kInTable = kLanes == 16 && kBits <= 4;
  static INLINE Floats all() {
    return to_floats(by_lane([](int lane) { return (lane & kMask) - kZero; }));
  }

  Floats first_, second_;  // The table, or the scale and the offset.
};

// Moves bit `from` of each lane to bit `to`, with `count` - 1 bits above it, and clears the others.
INLINE Ints move_bits(Ints lanes, int from, int to, int count = 1) {
  return (from > to ? lanes >> (from - to) : lanes << (to - from)) & (((1 << count) - 1) << to);
}

// The products of 32 values from x, lane by lane, added to `sum`. codes(i) gives a vector of them.
template <class Codes>
INLINE Floats dot_of_32(const float* x, Floats sum, Codes codes) {
  UNROLL for (int i = 0; i < 32; i += kLanes) sum = multiply_add(codes(i), load(x + i, kWhole), sum);
  return sum;
}

INLINE Floats sum_of_32(const float* x) {
  return dot_of_32(x, Floats{}, [](int) INLINED { return splat(1.0f); });
}

// --- Blocks of 32, with one scale ---

template <int kId, int kBits, bool kHasOffset>
struct NibbleBlock : layout::NibbleBlock<kId, kBits, kHasOffset> {
  using layout::NibbleBlock<kId, kBits, kHasOffset>::kHighAt,
      layout::NibbleBlock<kId, kBits, kHasOffset>::kLowAt;

  template <class Emit>
  static INLINE void decode(const Byte* block, Emit emit) {
    using Scaled = Levels<kBits, kHasOffset ? 0 : 1 << (kBits - 1)>;
    const Scaled levels = kHasOffset ? Scaled(half_at(block), half_at(block + 2)) : Scaled(half_at(block));
    UNROLL for (int i = 0; i < 16; i += kLanes) {
      const Ints bytes = bytes_at(block + kLowAt + i);
      if constexpr (kBits == 4) {
        emit(i, levels.of_low_bits(bytes));
        emit(16 + i, levels.of(bytes >> 4));
      } else {
        const Ints high = splat(word_at<int32_t>(block + kHighAt));
        auto with_fifth_bits = [&](Ints low, int first) INLINED {
          const Ints bit = by_lane([=](int lane) { return int32_t(1u << (first + lane)); });
          return (high & bit) == bit ? low | 16 : low;
        };
        emit(i, levels.of(with_fifth_bits(bytes & 15, i)));
        emit(16 + i, levels.of(with_fifth_bits(bytes >> 4, 16 + i)));
      }
    }
  }
};

struct Q4_0 : NibbleBlock<2, 4, false> {
  static constexpr int kPrepared = kLanes;

  static INLINE void prepare(const float* x, float* prepared) { store(prepared, -8 * sum_of_32(x), kWhole); }

  static INLINE Floats dot(const Byte* block, const float* x, const float* prepared, Floats sum) {
    auto codes = [=](int i) INLINED {
      const Ints bytes = bytes_at(block + 2 + i % 16);
      return to_floats(i < 16 ? bytes & 15 : bytes >> 4);
    };
    return multiply_add(half_at(block), dot_of_32(x, load(prepared, kWhole), codes), sum);
  }
};

using Q4_1 = NibbleBlock<3, 4, true>;
using Q5_0 = NibbleBlock<6, 5, false>;
using Q5_1 = NibbleBlock<7, 5, true>;

template <int kId, int kCodesAt>
struct ByteBlock : layout::ByteBlock<kId, kCodesAt> {
  template <class Emit>
  static INLINE void decode(const Byte* block, Emit emit) {
    const Floats scale = half_at(block);
    UNROLL for (int i = 0; i < 32; i += kLanes) emit(i, signed_bytes_at(block + kCodesAt + i) * scale);
  }
};

using Q8_0 = ByteBlock<8, 2>;
using Q8_1 = ByteBlock<9, 4>;

// --- Blocks of 256, with a small scale for each part ---

// A block's 16 small numbers. They are kept in memory, from where a broadcast costs no shuffle.
class Sixteen {
 public:
  // values(i) gives a vector of them, from the one at i.
  template <class Values>
  INLINE explicit Sixteen(Values values) {
    UNROLL for (int i = 0; i < 16; i += kLanes) store(held_ + i, values(i), kWhole);
    asm("" : "+m"(held_));
  }
  template <class Vector = Floats>
  INLINE Vector from(int index) const {
    return read<Vector>(held_ + index, sizeof(Vector) / sizeof(float));
  }
  INLINE Floats operator[](int index) const { return splat(held_[index]); }

 private:
  alignas(4 * kLanes) float held_[16];
};

// Four words, as 16 bytes.
struct Words {
  uint32_t __attribute__((vector_size(16))) words;
  INLINE Ints bytes_from(int index) const { return bytes_at(reinterpret_cast<const Byte*>(&words) + index); }
};

struct Q2_K : layout::Q2_K {
  static INLINE Sixteen read_scales(const Byte* block) {
    return Sixteen([=](int i) INLINED { return half_at(block + 80) * to_floats(bytes_at(block + i) & 15); });
  }
  static INLINE Sixteen read_offsets(const Byte* block) {
    return Sixteen([=](int i) INLINED { return -half_at(block + 82) * to_floats(bytes_at(block + i) >> 4); });
  }

  template <class Emit>
  static INLINE void decode(const Byte* block, Emit emit) {
    const Sixteen scales = read_scales(block), offsets = read_offsets(block);
    UNROLL for (int i = 0; i < 64; i += kLanes) {
      const Ints bytes = bytes_at(block + 16 + i);
      UNROLL for (int pair = 0; pair < 4; ++pair) {
        const int at = i / 32 * 128 + pair * 32 + i % 32;
        emit(at, Levels<2>(scales[at / 16], offsets[at / 16]).of_low_bits(bytes >> 2 * pair));
      }
    }
  }
};

struct Q3_K : layout::Q3_K {
  static INLINE Sixteen read_scales(const Byte* block) {
    const uint32_t a = word_at<uint32_t>(block + 96), b = word_at<uint32_t>(block + 100),
                   tops = word_at<uint32_t>(block + 104);
    auto join = [](uint32_t low, uint32_t top)
                    INLINED { return (low & 0x0f0f0f0f) | (top & 0x03030303) << 4; };
    const Words small{{join(a, tops), join(b, tops >> 2), join(a >> 4, tops >> 4), join(b >> 4, tops >> 6)}};
    return Sixteen([&](int i) INLINED { return half_at(block + 108) * to_floats(small.bytes_from(i) - 32); });
  }

  template <class Emit>
  static INLINE void decode(const Byte* block, Emit emit) {
    const Sixteen scales = read_scales(block);
    UNROLL for (int i = 0; i < 64; i += kLanes) {
      const Ints low = bytes_at(block + 32 + i), high = bytes_at(block + i % 32);
      UNROLL for (int pair = 0; pair < 4; ++pair) {
        const int at = i / 32 * 128 + pair * 32 + i % 32;
        emit(at,
             Levels<3, 4>(scales[at / 16]).of(move_bits(low, 2 * pair, 0, 2) | move_bits(high, at / 32, 2)));
      }
    }
  }
};

template <int kId, int kBits>
struct NibbleSuperBlock : layout::NibbleSuperBlock<kId, kBits> {
  using layout::NibbleSuperBlock<kId, kBits>::kLowAt;

  static INLINE Sixteen read_scales(const Byte* block) {
    // They have 6 bits. The last four of each have their top bits in the first four.
    const uint32_t a = word_at<uint32_t>(block + 4), b = word_at<uint32_t>(block + 8),
                   rest = word_at<uint32_t>(block + 12);
    auto join = [](uint32_t low, uint32_t top)
                    INLINED { return (low & 0x0f0f0f0f) | (top >> 2 & 0x30303030); };
    const Words small{{a & 0x3f3f3f3f, join(rest, a), b & 0x3f3f3f3f, join(rest >> 4, b)}};
    return Sixteen([&](int i) INLINED {
      const Ints is_scale = by_lane([=](int lane) { return i + lane < 8; });
      return (is_scale ? half_at(block) : -half_at(block + 2)) * to_floats(small.bytes_from(i));
    });
  }

  template <class Emit>
  static INLINE void decode(const Byte* block, Emit emit) {
    const Sixteen both = read_scales(block);
    UNROLL for (int part = 0; part < 8; part += 2) {
      const Levels<kBits> even(both[part], both[8 + part]), odd(both[part + 1], both[9 + part]);
      UNROLL for (int i = 0; i < 32; i += kLanes) {
        const Ints bytes = bytes_at(block + kLowAt + 16 * part + i);
        if constexpr (kBits == 4) {
          emit(32 * part + i, even.of_low_bits(bytes));
          emit(32 * part + 32 + i, odd.of(bytes >> 4));
        } else {
          const Ints high = bytes_at(block + 16 + i);
          emit(32 * part + i, even.of((bytes & 15) | move_bits(high, part, 4)));
          emit(32 * part + 32 + i, odd.of((bytes >> 4) | move_bits(high, part + 1, 4)));
        }
      }
    }
  }
};

struct Q4_K : NibbleSuperBlock<12, 4> {
  static constexpr int kPrepared = 8;

  static INLINE void prepare(const float* x, float* prepared) {
    for (int part = 0; part < 8; ++part) prepared[part] = sum_of(sum_of_32(x + 32 * part));
  }

  static INLINE Floats dot(const Byte* block, const float* x, const float* prepared, Floats sum) {
    const Sixteen both = read_scales(block);
    Floats total{};
    UNROLL for (int i = 0; i < 8; i += kLanes) total =
        multiply_add(both.from(8 + i), load(prepared + i, kWhole), total);
    UNROLL for (int part = 0; part < 8; ++part) {
      auto codes = [=](int i) INLINED {
        const Ints bytes = bytes_at(block + kLowAt + part / 2 * 32 + i);
        return to_floats(part % 2 ? bytes >> 4 : bytes & 15);
      };
      total = multiply_add(both[part], dot_of_32(x + 32 * part, Floats{}, codes), total);
    }
    return sum + total;
  }
};

using Q5_K = NibbleSuperBlock<13, 5>;

struct Q6_K : layout::Q6_K {
  static INLINE Sixteen read_scales(const Byte* block) {
    return Sixteen([=](int i) INLINED { return half_at(block + 208) * signed_bytes_at(block + 192 + i); });
  }

  template <class Emit>
  static INLINE void decode(const Byte* block, Emit emit) {
    const Sixteen scales = read_scales(block);
    UNROLL for (int i = 0; i < 128; i += kLanes) {
      const Ints low = bytes_at(block + i), high = bytes_at(block + 128 + i / 64 * 32 + i % 32);
      UNROLL for (int nibble = 0; nibble < 2; ++nibble) {
        const int at = i / 64 * 128 + nibble * 64 + i % 64;
        const Ints codes = (nibble ? low >> 4 : low & 15) | move_bits(high, at % 128 / 32 * 2, 4, 2);
        emit(at, to_floats(codes - 32) * scales[at / 16]);
      }
    }
  }
};

struct Q8_K : layout::Q8_K {
  static INLINE Sixteen read_scales(const Byte* block) {
    return Sixteen([=](int) INLINED { return splat(word_at<float>(block)); });
  }

  template <class Emit>
  static INLINE void decode(const Byte* block, Emit emit) {
    const Floats scale = splat(word_at<float>(block));
    UNROLL for (int i = 0; i < 64; i += kLanes) {
      UNROLL for (int at = i; at < 256; at += 64) emit(at, signed_bytes_at(block + 4 + at) * scale);
    }
  }
};

// --- Nibbles that name levels in a table ---

// The levels of the 32 codes from `at` on. Each is exact in bfloat16, whose two bytes are looked up apart.
template <class Block>
class NamedLevels {
 public:
  INLINE NamedLevels(const Byte* block, int at) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    using Table = uint8_t __attribute__((vector_size(16)));
    // Puts the codes where the steps below take them to their own lanes.
    const __m256i order = _mm256_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 0, 8, 1, 9, 2, 10, 3, 11,  //
                                           4, 12, 5, 13, 6, 14, 7, 15, 4, 12, 5, 13, 6, 14, 7, 15);
    const auto bytes = layout::twice(Block::template bytes<Block::kLowAt>(block, at / 2));
    const Bits codes =
        Bits(_mm256_shuffle_epi8(__m256i(bytes), order)) >> Bits{0, 0, 4, 4, 0, 0, 4, 4} & 0x0f0f0f0f;
    auto byte_of_each = [=](int index) INLINED {
      auto byte_of = [=](float level) INLINED {
        return uint8_t(word_at<uint32_t>(reinterpret_cast<const Byte*>(&level)) >> 8 * index);
      };
      return __m256i(layout::look_up(layout::Codes(Block::template levels<Table>(byte_of)), codes));
    };
    pairs_[0] = Bits(_mm256_unpacklo_epi8(byte_of_each(2), byte_of_each(3)));
    pairs_[1] = Bits(_mm256_unpackhi_epi8(byte_of_each(2), byte_of_each(3)));
#endif
  }
  INLINE Floats operator()(int index) const {
    return Floats(index & 8 ? pairs_[index / 16] & 0xffff0000 : pairs_[index / 16] << 16);
  }

 private:
  Bits pairs_[2];
};

// Emits the 32 values from `at` on.
template <class Block, class Emit>
INLINE void decode_levels(const Byte* block, int at, Floats scale, Emit emit) {
#if defined(__AVX512F__)
  const Floats table = scale * Block::template levels<Floats>([](int level) INLINED { return float(level); });
  const Ints bytes = bytes_at(block + Block::kLowAt + at / 2);
  emit(at, _mm512_permutexvar_ps(__m512i(bytes), table));
  emit(at + 16, _mm512_permutexvar_ps(__m512i(bytes >> 4), table));
#else
  const NamedLevels<Block> levels(block, at);
  UNROLL for (int i = 0; i < 32; i += kLanes) emit(at + i, levels(i) * scale);
#endif
}

// Its decode and its dot, from Self::read_scales(block), which can be indexed by the part of 32.
template <class Self, class Layout>
struct TableBlock : Layout {
  template <class Emit>
  static INLINE void decode(const Byte* block, Emit emit) {
    const auto scales = Self::read_scales(block);
    UNROLL for (int at = 0; at < Layout::kSize; at += 32)
        decode_levels<Layout>(block, at, scales[at / 32], emit);
  }

#if defined(__AVX2__)
  static constexpr int kPrepared = 0;

  static INLINE void prepare(const float*, float*) {}

  static INLINE Floats dot(const Byte* block, const float* x, const float*, Floats sum) {
    const auto scales = Self::read_scales(block);
    Floats total = Layout::kSize == 32 ? sum : Floats{};
    UNROLL for (int at = 0; at < Layout::kSize; at += 32) {
      const NamedLevels<Layout> levels(block, at);
      total = multiply_add(scales[at / 32],
                           dot_of_32(x + at, Floats{}, [&](int i) INLINED { return levels(i); }), total);
    }
    return Layout::kSize == 32 ? total : sum + total;
  }
#endif
};

struct IQ4_NL : TableBlock<IQ4_NL, layout::IQ4_NL> {
  static INLINE std::array<Floats, 1> read_scales(const Byte* block) { return {half_at(block)}; }
};

struct IQ4_XS : TableBlock<IQ4_XS, layout::IQ4_XS> {
  static INLINE Sixteen read_scales(const Byte* block) {
    const Bits low = word_at<uint32_t>(block + 4) - Bits{}, high = word_at<uint16_t>(block + 2) - Bits{};
    return Sixteen([=](int i) INLINED {
      const Bits part = Bits(by_lane([=](int lane) { return (i + lane) % 8; }));
      return half_at(block) * to_floats(Ints((low >> 4 * part & 15) | (high >> 2 * part & 3) << 4) - 32);
    });
  }
};

struct MXFP4 : TableBlock<MXFP4, layout::MXFP4> {
  // A load broadcasts a scale from here for less than it takes to compute one.
  static constexpr auto kScales = [] {
    std::array<float, 256> scales{0x1p-128f};
    for (int i = 1; i < 256; ++i) scales[i] = 2 * scales[i - 1];
    return scales;
  }();

  static INLINE std::array<Floats, 1> read_scales(const Byte* block) { return {splat(kScales[*block])}; }
};

template <class Block, class Emit>
INLINE void decode(const Byte* block, Emit emit) {
  if constexpr (kLanes > 4) return Block::decode(block, emit);
  // Unrolled whole, a block of 256 takes long to compile.
  UNROLL_TWICE for (unsigned index = 0; index < Block::kSize / layout::kRun; ++index) {
    const int at = index * layout::kRun;
    const layout::Run run = layout::run_at<Block>(block, at);
    using Narrow = uint8_t __attribute__((vector_size(layout::kRun)));
    using Middle = uint16_t __attribute__((vector_size(2 * layout::kRun)));
    using Wide = int32_t __attribute__((vector_size(4 * layout::kRun)));
    const Wide codes = __builtin_convertvector(__builtin_convertvector(Narrow(run.codes), Middle), Wide);
    UNROLL for (int i = 0; i < layout::kRun; i += kLanes) {
      const Floats levels =
          to_floats(load(reinterpret_cast<const int32_t*>(&codes) + i, kWhole) - Block::kZero);
      emit(at + i, Block::kHasOffset ? multiply_add(levels, splat(run.scale), splat(run.offset))
                                     : levels * run.scale);
    }
  }
}

// Calls body<Block>() for the format with this GGML id. False if there is none.
template <class Body>
bool with_block(int64_t type, Body body) {
  return layout::with_one_of<Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K, IQ4_NL,
                             IQ4_XS, MXFP4>(type, body);
}

}  // namespace torchspill::ggml
