/* The few integer operations that quantizing needs, and that have no operator. */
#ifndef WK_KERNELS_INT8_LANES_H
#define WK_KERNELS_INT8_LANES_H

#include "kernels/int8/isa/operands.h"

#if defined(__AVX512F__)
#define X86_VECTOR(name, ...) _mm512_##name(__VA_ARGS__)
typedef __m512i x86_integers;
#elif defined(WK_BUILD_AVX2)
#define X86_VECTOR(name, ...) _mm256_##name(__VA_ARGS__)
typedef __m256i x86_integers;
#endif

WK_INLINE ivec greater_signed(ivec a, ivec b) {
#if defined(X86_VECTOR)
    return (ivec)X86_VECTOR(max_epi32, (x86_integers)a, (x86_integers)b);
#elif defined(WK_BUILD_NEON)
    return vmaxq_s32(a, b);
#else
    return (ivec)vec_select(a > b, (vec)a, (vec)b);
#endif
}

WK_INLINE uvec greater_unsigned(uvec a, uvec b) {
#if defined(X86_VECTOR)
    return (uvec)X86_VECTOR(max_epu32, (x86_integers)a, (x86_integers)b);
#elif defined(WK_BUILD_NEON)
    return vmaxq_u32(a, b);
#else
    return (uvec)vec_select(a > b, (vec)a, (vec)b);
#endif
}

/* Stores the lowest byte of each lane, less SOURCE_BIAS. */
WK_INLINE void store_chunk(uint8_t *to, const ivec lanes[CHUNK_VECTORS]) {
#if defined(__AVX512F__)
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)lanes[0]));
#elif defined(WK_BUILD_AVX2)
    const __m256i lowest = _mm256_set1_epi32(0x0c080400), order = _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0);
    __m256i words = _mm256_blend_epi32(_mm256_shuffle_epi8((__m256i)lanes[0], lowest),
                                       _mm256_shuffle_epi8((__m256i)lanes[1], lowest), 0x22);
    _mm_storeu_si128((__m128i *)to, _mm256_castsi256_si128(_mm256_permutevar8x32_epi32(words, order)));
#elif defined(WK_BUILD_NEON)
    uint8x16_t first = (uint8x16_t)vuzp1q_u16((uint16x8_t)lanes[0], (uint16x8_t)lanes[1]),
               second = (uint8x16_t)vuzp1q_u16((uint16x8_t)lanes[2], (uint16x8_t)lanes[3]);
    vst1q_u8(to, vuzp1q_u8(first, second) ^ SOURCE_BIAS);
#else
    for (int i = 0; i < CHUNK; i++) to[i] = (uint8_t)lanes[i / LANES][i % LANES];
#endif
}

/* Bit i is set if lane i is not zero. */
WK_INLINE unsigned nonzero_lanes(ivec lanes) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask((__m512i)lanes, (__m512i)lanes);
#elif defined(WK_BUILD_AVX2)
    return (unsigned)_mm256_movemask_ps((vec)(lanes == 0)) ^ 255;
#elif defined(WK_BUILD_NEON)
    return (unsigned)vaddvq_s32((lanes != 0) & (ivec){1, 2, 4, 8});
#else
    unsigned bits = 0;
    for (int i = 0; i < LANES; i++) bits |= (unsigned)(lanes[i] != 0) << i;
    return bits;
#endif
}

#endif
