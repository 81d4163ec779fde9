// Where GGML's formats keep their codes and scales. The CUDA kernels and the CPU's portable path decode by
// this.
//
// A block is read in runs of 16 values, each of which is (code - kZero) * scale + offset. The CPU's integer
// kernels read 32 codes at once. The includer defines SHARED, the qualifiers of a function, and from_half.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__) && !defined(__CUDACC__)
#include <immintrin.h>
#endif

namespace torchspill::layout {

using Byte = uint8_t;
constexpr int kRun = 16;

// A run's codes, one in each byte. by_word calls `body` on each of their words, or on all at once.
#if defined(__CUDACC__)
struct Codes {
  uint32_t words[4];
  SHARED uint32_t& operator[](int i) { return words[i]; }
  SHARED uint32_t operator[](int i) const { return words[i]; }
};

template <class Body, class... Operands>
SHARED Codes by_word(Body body, Operands... all) {
  return Codes{body(all[0]...), body(all[1]...), body(all[2]...), body(all[3]...)};
}
#else
using Codes = uint32_t __attribute__((vector_size(kRun)));

template <class Body, class... Operands>
SHARED auto by_word(Body body, Operands... all) {
  return body(all...);
}
#endif

// On a GPU a block is aligned to the largest power of two in its size, and is read as widely as that allows.
template <class Value, int kAlignment>
SHARED Value read(const Byte* at) {
#if defined(__CUDACC__)
  constexpr int kWidth = kAlignment < int(sizeof(Value)) ? kAlignment : int(sizeof(Value));
  struct alignas(kWidth) Part {
    Byte bytes[kWidth];
  } parts[sizeof(Value) / kWidth];
  for (int i = 0; i < int(sizeof(Value)) / kWidth; ++i) parts[i] = reinterpret_cast<const Part*>(at)[i];
  at = parts[0].bytes;
#endif
  Value value;
  memcpy(&value, at, sizeof value);
  return value;
}

constexpr uint32_t kEachByte = 0x01010101;

// From each byte, `count` bits from bit `from`, moved to bit `to`.
template <class C>
SHARED C field(C bytes, int from, int count, int to = 0) {
  const uint32_t mask = ((1u << count) - 1) * kEachByte << to;
  return by_word([=](auto word) { return (from > to ? word >> (from - to) : word << (to - from)) & mask; },
                 bytes);
}

template <class C>
SHARED C join(C a, C b) {
  return by_word([](auto first, auto second) { return first | second; }, a, b);
}

// Signed codes of `bits` bits, as unsigned ones with a zero in the middle.
template <class C>
SHARED C from_signed(C codes, int bits) {
  return by_word([=](auto word) { return word ^ kEachByte << (bits - 1); }, codes);
}

// Of the 32 codes in 16 bytes, those from `at` on. The first 16 are in the low nibbles.
SHARED void read_nibbles(Codes bytes, int at, Codes& codes) { codes = field(bytes, at / 4, 4); }

// Each bit from `at` on, as bit 4 of a byte. The product puts four bits one in each byte.
SHARED void read_fifth_bits(const Byte* bits, int at, Codes& codes) {
  const uint32_t all = read<uint16_t, 2>(bits + at / 8);
  codes = by_word([](auto four) { return ((four & 15) * 0x00204081 & kEachByte) << 4; },
                  Codes{all, all >> 4, all >> 8, all >> 12});
}

// The byte of `table` that each code names.
SHARED Codes look_up(Codes table, Codes codes) {
#if defined(__CUDACC__)
  auto four = [=](uint32_t word) {
    const uint32_t pairs = (word | word >> 4) & 0x00ff00ff, nibbles = pairs | pairs >> 8;
    return __byte_perm(__byte_perm(table[0], table[1], nibbles & 0x7777),
                       __byte_perm(table[2], table[3], nibbles & 0x7777), 0x3210 | (nibbles & 0x8888) >> 1);
  };
  return by_word(four, codes);
#elif defined(__AVX2__)
  return Codes(_mm_shuffle_epi8(__m128i(table), __m128i(codes)));
#elif defined(__aarch64__)
  return Codes(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
#else
  using Bytes = Byte __attribute__((vector_size(kRun)));
  Bytes found;
  for (int i = 0; i < kRun; ++i) found[i] = Bytes(table)[Bytes(codes)[i]];
  return Codes(found);
#endif
}

#if defined(__AVX2__) && !defined(__CUDACC__)
// The codes of two runs, from a multiple of 32.
using TwoRuns = uint32_t __attribute__((vector_size(2 * kRun)));

SHARED TwoRuns twice(Codes codes) { return TwoRuns(_mm256_broadcastsi128_si256(__m128i(codes))); }

SHARED void read_nibbles(Codes bytes, int, TwoRuns& codes) {
  codes = twice(bytes) >> TwoRuns{0, 0, 0, 0, 4, 4, 4, 4} & 15 * kEachByte;
}

SHARED void read_fifth_bits(const Byte* bits, int, TwoRuns& codes) {
  const TwoRuns owners = TwoRuns{0, 0, 1, 1, 2, 2, 3, 3} * kEachByte;
  const __m256i own = _mm256_set1_epi64x(0x8040201008040201);
  const __m256i bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(read<int32_t, 2>(bits)), __m256i(owners));
  codes = TwoRuns(_mm256_cmpeq_epi8(bytes & own, own)) & 16 * kEachByte;
}

SHARED TwoRuns look_up(Codes table, TwoRuns codes) {
  return TwoRuns(_mm256_shuffle_epi8(__m256i(twice(table)), __m256i(codes)));
}
#endif

struct Scale {
  float scale, offset = 0;
};

struct Run {
  Codes codes;
  float scale, offset;
};

// A format adds codes_at<C>(block, at), and scale_at(block, at). kGroup values share a scale.
template <int kId, int kValues, int kBlockBytes, int kLargestCode, int kZeroCode, bool kWithOffset = false,
          int kScaledTogether = 32>
struct Format {
  static constexpr int kType = kId, kSize = kValues, kBytes = kBlockBytes, kGroup = kScaledTogether;
  static constexpr int kLargest = kLargestCode, kZero = kZeroCode;
  static constexpr bool kHasOffset = kWithOffset;
  static constexpr int kAlignment = (kBytes & -kBytes) < 16 ? (kBytes & -kBytes) : 16;

  // The field at kAt, from `skip` bytes on, which is a multiple of 16.
  template <int kAt, class C = Codes>
  static SHARED C bytes(const Byte* block, int skip) {
    return read<C, ((kAt | kAlignment) & -(kAt | kAlignment))>(block + kAt + skip);
  }
  template <int kAt, class C>
  static SHARED C nibbles(const Byte* block, int at) {
    C codes;
    read_nibbles(bytes<kAt>(block, at / 32 * 16), at % 32, codes);
    return codes;
  }
  static SHARED float half(const Byte* at) { return from_half(read<uint16_t, 2>(at)); }
};

template <class Block>
SHARED Run run_at(const Byte* block, int at) {
  const Scale scale = Block::scale_at(block, at);
  return {Block::template codes_at<Codes>(block, at), scale.scale, scale.offset};
}

template <int kId, int kBits, bool kWithOffset, int kHigh = kWithOffset ? 4 : 2,
          int kLow = kHigh + (kBits == 5 ? 4 : 0)>
struct NibbleBlock
    : Format<kId, 32, kLow + 16, (1 << kBits) - 1, kWithOffset ? 0 : 1 << (kBits - 1), kWithOffset> {
  static constexpr int kHighAt = kHigh, kLowAt = kLow;

  template <class C>
  static SHARED C codes_at(const Byte* block, int at) {
    C high{};
    if constexpr (kBits == 5) read_fifth_bits(block + kHigh, at, high);
    return join(NibbleBlock::template nibbles<kLow, C>(block, at), high);
  }
  static SHARED Scale scale_at(const Byte* block, int) {
    return {NibbleBlock::half(block), kWithOffset ? NibbleBlock::half(block + 2) : 0};
  }
};

template <int kId, int kCodesAt>
struct ByteBlock : Format<kId, 32, kCodesAt + 32, 255, 128> {
  template <class C>
  static SHARED C codes_at(const Byte* block, int at) {
    return from_signed(ByteBlock::template bytes<kCodesAt, C>(block, at), 8);
  }
  static SHARED Scale scale_at(const Byte* block, int) { return {ByteBlock::half(block)}; }
};

struct Q2_K : Format<10, 256, 84, 3, 0, true, 16> {
  template <class C>
  static SHARED C codes_at(const Byte* block, int at) {
    return field(bytes<16, C>(block, at / 128 * 32 + at % 32), at % 128 / 32 * 2, 2);
  }
  static SHARED Scale scale_at(const Byte* block, int at) {
    const int both = block[at / 16];
    return {half(block + 80) * (both & 15), -half(block + 82) * (both >> 4)};
  }
};

struct Q3_K : Format<11, 256, 110, 7, 4, false, 16> {
  template <class C>
  static SHARED C codes_at(const Byte* block, int at) {
    return join(field(bytes<32, C>(block, at / 128 * 32 + at % 32), at % 128 / 32 * 2, 2),
                field(bytes<0, C>(block, at % 32), at / 32, 1, 2));
  }
  static SHARED Scale scale_at(const Byte* block, int at) {
    const int i = at / 16;
    const int small = (block[96 + i % 8] >> i / 8 * 4 & 15) | (block[104 + i % 4] >> i / 4 * 2 & 3) << 4;
    return {half(block + 108) * (small - 32)};
  }
};

template <int kId, int kBits, int kLow = kBits == 5 ? 48 : 16>
struct NibbleSuperBlock : Format<kId, 256, kLow + 128, (1 << kBits) - 1, 0, true> {
  using Self = NibbleSuperBlock;
  static constexpr int kLowAt = kLow;

  template <class C>
  static SHARED C codes_at(const Byte* block, int at) {
    const C low = field(Self::template bytes<kLow, C>(block, at / 64 * 32 + at % 32), at / 32 % 2 * 4, 4);
    return kBits == 4 ? low : join(low, field(Self::template bytes<16, C>(block, at % 32), at / 32, 1, 4));
  }
  static SHARED Scale scale_at(const Byte* block, int at) {
    const int part = at / 32, byte = part % 4 * 8;
    // Scales and minimums have 6 bits. The last four of each have their top bits in the first four.
    const Codes head = Self::template bytes<0>(block, 0);
    const int a = head[1] >> byte & 255, b = head[2] >> byte & 255, rest = head[3] >> byte & 255;
    const int scale = part < 4 ? a & 63 : (rest & 15) | (a >> 6) << 4;
    const int least = part < 4 ? b & 63 : (rest >> 4) | (b >> 6) << 4;
    return {from_half(uint16_t(head[0])) * scale, -from_half(uint16_t(head[0] >> 16)) * least};
  }
};

struct Q6_K : Format<14, 256, 210, 63, 32, false, 16> {
  template <class C>
  static SHARED C codes_at(const Byte* block, int at) {
    return join(field(bytes<0, C>(block, at / 128 * 64 + at % 64), at % 128 / 64 * 4, 4),
                field(bytes<128, C>(block, at / 128 * 32 + at % 32), at % 128 / 32 * 2, 2, 4));
  }
  static SHARED Scale scale_at(const Byte* block, int at) {
    return {half(block + 208) * int8_t(block[192 + at / 16])};
  }
};

struct Q8_K : Format<15, 256, 292, 255, 128> {
  template <class C>
  static SHARED C codes_at(const Byte* block, int at) {
    return from_signed(bytes<4, C>(block, at), 8);
  }
  static SHARED Scale scale_at(const Byte* block, int) { return {read<float, 4>(block)}; }
};

// Each nibble names one of 16 levels. What is read as the code is that level, plus the zero.
template <int kId, int kValues, int kLow, int kZeroCode, int... kLevels>
struct TableBlock
    : Format<kId, kValues, kLow + kValues / 2, kZeroCode == 128 ? 255 : 2 * kZeroCode, kZeroCode> {
  static constexpr int kLowAt = kLow;

  template <class Vector, class Convert>
  static SHARED Vector levels(Convert convert) {
    return Vector{convert(kLevels)...};
  }

  static SHARED uint32_t word_of_the_table(uint32_t at) {
    uint32_t word = 0, index = 0;
    ((word |= index / 4 == at ? uint32_t(kLevels + kZeroCode) << index % 4 * 8 : 0, ++index), ...);
    return word;
  }

  template <class C>
  static SHARED C codes_at(const Byte* block, int at) {
    return look_up(
        Codes{word_of_the_table(0), word_of_the_table(1), word_of_the_table(2), word_of_the_table(3)},
        TableBlock::template nibbles<kLow, C>(block, at));
  }
};

template <int kId, int kValues, int kLow>
using NonlinearBlock = TableBlock<kId, kValues, kLow, 128, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13,
                                  25, 38, 53, 69, 89, 113>;

struct IQ4_NL : NonlinearBlock<20, 32, 2> {
  static SHARED Scale scale_at(const Byte* block, int) { return {half(block)}; }
};

struct IQ4_XS : NonlinearBlock<23, 256, 8> {
  static SHARED Scale scale_at(const Byte* block, int at) {
    const int part = at / 32;
    const uint32_t low = read<uint32_t, 4>(block + 4), high = read<uint16_t, 2>(block + 2);
    return {half(block) * (int((low >> 4 * part & 15) | (high >> 2 * part & 3) << 4) - 32)};
  }
};

// The levels are twice FP4's, so the scale is half the power of two that its byte stands for.
struct MXFP4 : TableBlock<39, 32, 1, 12, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12> {
  static SHARED Scale scale_at(const Byte* block, int) {
    const uint32_t exponent = *block, bits = exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23;
    float scale;
    memcpy(&scale, &bits, sizeof scale);
    return {scale};
  }
};

using Q4_0 = NibbleBlock<2, 4, false>;
using Q4_1 = NibbleBlock<3, 4, true>;
using Q5_0 = NibbleBlock<6, 5, false>;
using Q5_1 = NibbleBlock<7, 5, true>;
using Q8_0 = ByteBlock<8, 2>;
using Q8_1 = ByteBlock<9, 4>;
using Q4_K = NibbleSuperBlock<12, 4>;
using Q5_K = NibbleSuperBlock<13, 5>;

static_assert(Q4_0::kBytes == 18 && Q4_1::kBytes == 20 && Q5_0::kBytes == 22 && Q5_1::kBytes == 24);
static_assert(Q8_0::kBytes == 34 && Q8_1::kBytes == 36 && Q4_K::kBytes == 144 && Q5_K::kBytes == 176);
static_assert(IQ4_NL::kBytes == 18 && IQ4_XS::kBytes == 136 && MXFP4::kBytes == 17);

template <class... Block, class Body>
bool with_one_of(int64_t type, Body body) {
  return ((type == Block::kType && (body.template operator()<Block>(), true)) || ...);
}

}  // namespace torchspill::layout
