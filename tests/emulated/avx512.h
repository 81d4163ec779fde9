// Lets code for AVX-512 compile for AVX2, with SIMDe's intrinsics.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <memory>
#include <vector>

// Those that SIMDe 0.7 lacks or misnames, mostly from their halves.
template <class Wide, class Half>
Wide from_halves(Half low, Half high) {
  return __builtin_bit_cast(Wide, (std::array<Half, 2>{low, high}));
}
template <class Half, class Wide>
Half half_of(Wide both, int index) {
  return __builtin_bit_cast(std::array<Half, 2>, both)[index];
}

#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_stream_ps
#undef _mm512_fmadd_ps
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define WIDEN_BYTES(how, v) from_halves<__m512i>(how(v), how(_mm_srli_si128(v, 8)))
#define WIDEN(Wide, how, v) from_halves<Wide>(how(half_of<__m128i>(v, 0)), how(half_of<__m128i>(v, 1)))
#define _mm512_cvtepu8_epi32(v) WIDEN_BYTES(_mm256_cvtepu8_epi32, v)
#define _mm512_cvtepi8_epi32(v) WIDEN_BYTES(_mm256_cvtepi8_epi32, v)
#define _mm512_cvtepu16_epi32(v) WIDEN(__m512i, _mm256_cvtepu16_epi32, v)
#define _mm512_cvtph_ps(v) WIDEN(__m512, _mm256_cvtph_ps, v)
#define _mm512_cvtps_ph(v, how)                                     \
  from_halves<__m256i>(_mm256_cvtps_ph(half_of<__m256>(v, 0), how), \
                       _mm256_cvtps_ph(half_of<__m256>(v, 1), how))
#define _mm512_stream_ps _mm512_storeu_ps
#define FUSED(a, b, c, i) _mm256_fmadd_ps(half_of<__m256>(a, i), half_of<__m256>(b, i), half_of<__m256>(c, i))
#define _mm512_fmadd_ps(a, b, c) from_halves<__m512>(FUSED(a, b, c, 0), FUSED(a, b, c, 1))

#define __AVX512F__ 1
#if defined(WITH_VNNI)
#define __AVX512VNNI__ 1
#endif
// The kernels' are only hints, some about registers that are not there.
#define asm(...)
