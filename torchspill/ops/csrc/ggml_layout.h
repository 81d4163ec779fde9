// Where GGML's formats keep their codes and scales. The CUDA kernels and the CPU's portable path decode by
// this.
//
// A block is read in runs of 16 values, each of which is (code - kZero) * scale + offset.
// The includer defines SHARED, the qualifiers of a function, and from_half.
#pragma once

#include <cstdint>
#include <cstring>

namespace torchspill::layout {

using Byte = uint8_t;
constexpr int kRun = 16;

// A run's codes, one in each byte.
#if defined(__CUDACC__)
struct Codes {
  uint32_t words[4];
  SHARED uint32_t& operator[](int i) { return words[i]; }
  SHARED uint32_t operator[](int i) const { return words[i]; }
};
#else
using Codes = uint32_t __attribute__((vector_size(kRun)));
#endif

template <class Body>
SHARED Codes by_word(Body body) {
  return Codes{body(0), body(1), body(2), body(3)};
}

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
SHARED Codes field(Codes bytes, int from, int count, int to = 0) {
  const uint32_t mask = ((1u << count) - 1) * kEachByte;
  return by_word([=](int i) -> uint32_t { return (bytes[i] >> from & mask) << to; });
}

SHARED Codes join(Codes a, Codes b) {
  return by_word([=](int i) -> uint32_t { return a[i] | b[i]; });
}

// Signed codes of `bits` bits, as unsigned ones with a zero in the middle.
SHARED Codes from_signed(Codes codes, int bits) {
  return by_word([=](int i) -> uint32_t { return codes[i] ^ kEachByte << (bits - 1); });
}

struct Run {
  Codes codes;
  float scale, offset;
};

template <int kId, int kValues, int kBlockBytes, int kZeroCode, bool kWithOffset = false>
struct Format {
  static constexpr int kType = kId, kSize = kValues, kBytes = kBlockBytes, kZero = kZeroCode;
  static constexpr bool kHasOffset = kWithOffset;
  static constexpr int kAlignment = (kBytes & -kBytes) < 16 ? (kBytes & -kBytes) : 16;

  // The field at kAt, from `skip` bytes on, which is a multiple of 16.
  template <int kAt>
  static SHARED Codes bytes(const Byte* block, int skip) {
    return read<Codes, ((kAt | kAlignment) & -(kAt | kAlignment))>(block + kAt + skip);
  }
  static SHARED float half(const Byte* at) { return from_half(read<uint16_t, 2>(at)); }
};

template <int kId, int kBits, bool kWithOffset, int kHigh = kWithOffset ? 4 : 2,
          int kLow = kHigh + (kBits == 5 ? 4 : 0)>
struct NibbleBlock : Format<kId, 32, kLow + 16, kWithOffset ? 0 : 1 << (kBits - 1), kWithOffset> {
  static constexpr int kHighAt = kHigh, kLowAt = kLow;

  static SHARED Run run_at(const Byte* block, int at) {
    Codes codes = field(NibbleBlock::template bytes<kLow>(block, 0), at / 4, 4);
    if constexpr (kBits == 5) {
      const uint32_t high = read<uint16_t, 2>(block + kHigh + at / 8);
      // The product puts four bits one in each byte.
      auto spread = [=](int i) -> uint32_t { return ((high >> 4 * i & 15) * 0x00204081 & kEachByte) << 4; };
      codes = join(codes, by_word(spread));
    }
    return {codes, NibbleBlock::half(block), kWithOffset ? NibbleBlock::half(block + 2) : 0};
  }
};

template <int kId, int kCodesAt>
struct ByteBlock : Format<kId, 32, kCodesAt + 32, 128> {
  static SHARED Run run_at(const Byte* block, int at) {
    return {from_signed(ByteBlock::template bytes<kCodesAt>(block, at), 8), ByteBlock::half(block), 0};
  }
};

struct Q2_K : Format<10, 256, 84, 0, true> {
  static SHARED Run run_at(const Byte* block, int at) {
    const int both = block[at / 16];
    return {field(bytes<16>(block, at / 128 * 32 + at % 32), at % 128 / 32 * 2, 2),
            half(block + 80) * (both & 15), -half(block + 82) * (both >> 4)};
  }
};

struct Q3_K : Format<11, 256, 110, 4> {
  static SHARED Run run_at(const Byte* block, int at) {
    const int i = at / 16;
    const int small = (block[96 + i % 8] >> i / 8 * 4 & 15) | (block[104 + i % 4] >> i / 4 * 2 & 3) << 4;
    return {join(field(bytes<32>(block, at / 128 * 32 + at % 32), at % 128 / 32 * 2, 2),
                 field(bytes<0>(block, at % 32), at / 32, 1, 2)),
            half(block + 108) * (small - 32), 0};
  }
};

template <int kId, int kBits, int kLow = kBits == 5 ? 48 : 16>
struct NibbleSuperBlock : Format<kId, 256, kLow + 128, 0, true> {
  static constexpr int kLowAt = kLow;

  static SHARED Run run_at(const Byte* block, int at) {
    using Self = NibbleSuperBlock;
    const int part = at / 32, byte = part % 4 * 8;
    // Scales and minimums have 6 bits. The last four of each have their top bits in the first four.
    const Codes head = Self::template bytes<0>(block, 0);
    const int a = head[1] >> byte & 255, b = head[2] >> byte & 255, rest = head[3] >> byte & 255;
    const int scale = part < 4 ? a & 63 : (rest & 15) | (a >> 6) << 4;
    const int least = part < 4 ? b & 63 : (rest >> 4) | (b >> 6) << 4;
    Codes codes = field(Self::template bytes<kLow>(block, part / 2 * 32 + at % 32), part % 2 * 4, 4);
    if constexpr (kBits == 5)
      codes = join(codes, field(Self::template bytes<16>(block, at % 32), part, 1, 4));
    return {codes, from_half(uint16_t(head[0])) * scale, -from_half(uint16_t(head[0] >> 16)) * least};
  }
};

struct Q6_K : Format<14, 256, 210, 32> {
  static SHARED Run run_at(const Byte* block, int at) {
    return {join(field(bytes<0>(block, at / 128 * 64 + at % 64), at % 128 / 64 * 4, 4),
                 field(bytes<128>(block, at / 128 * 32 + at % 32), at % 128 / 32 * 2, 2, 4)),
            half(block + 208) * int8_t(block[192 + at / 16]), 0};
  }
};

struct Q8_K : Format<15, 256, 292, 128> {
  static SHARED Run run_at(const Byte* block, int at) {
    return {from_signed(bytes<4>(block, at), 8), read<float, 4>(block), 0};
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

template <class... Block, class Body>
bool with_one_of(int64_t type, Body body) {
  return ((type == Block::kType && (body.template operator()<Block>(), true)) || ...);
}

}  // namespace torchspill::layout
