/* Float16 and bfloat16 elements, widened as they are loaded. Widening is exact. */
#ifndef WK_KERNELS_VEC_HALF_H
#define WK_KERNELS_VEC_HALF_H

#include "kernels/vec/vec.h"
#include "wick.h"

typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));

WK_INLINE uvec zero_extend(hvec halves) {
#if defined(WK_BUILD_AVX2)
    return (uvec)_mm256_cvtepu16_epi32((__m128i)halves);
#elif defined(__AVX512F__)
    return (uvec)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(WK_BUILD_NEON)
    return vmovl_u16(halves);
#else
    return __builtin_convertvector(halves, uvec);
#endif
}

WK_INLINE vec widen_f16s(hvec halves) {
#if defined(WK_BUILD_AVX2)
    return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)halves);
#elif defined(WK_BUILD_NEON)
    return vcvt_f32_f16(vreinterpret_f16_u16(halves));
#else
    ivec bits = (ivec)zero_extend(halves), magnitude = bits & 0x7fff;
    ivec bias = ((127 - 15) << 23) + ((magnitude >= 0x7c00) & ((127 - 15) << 23));
    vec subnormal = __builtin_convertvector(magnitude, vec) * 0x1p-24f;
    vec size = vec_select(magnitude < 0x400, subnormal, (vec)((magnitude << 13) + bias));
    return (vec)((uvec)size | ((uvec)bits & 0x8000) << 16);
#endif
}

/* LANES elements of float32, float16 or bfloat16. `dtype` should be a constant. */
WK_INLINE vec vec_load_as(wk_dtype dtype, const void *from) {
    if (dtype == WK_F32) return vec_load(from);
    hvec halves;
    memcpy(&halves, from, sizeof halves);
    return dtype == WK_F16 ? widen_f16s(halves) : (vec)(zero_extend(halves) << 16);
}

/* Whether runs of halves that start `stride` apart can be read as 32-bit words, two at a time. */
WK_INLINE bool holds_words(const void *first, int64_t stride) {
    return (uintptr_t)first % 4 == 0 && stride % 2 == 0;
}

/* The first and the second half of each word. */
WK_INLINE void widen_pairs(wk_dtype dtype, vec words, vec pair[2]) {
    if (dtype == WK_BF16) {
        pair[0] = (vec)((uvec)words << 16);
        pair[1] = (vec)((uvec)words & 0xffff0000);
        return;
    }
#if defined(WK_BUILD_AVX2)
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    __m256i sorted =
        _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)words, _mm256_set_m128i(order, order)), 0xd8);
    pair[0] = widen_f16s((hvec)_mm256_castsi256_si128(sorted));
    pair[1] = widen_f16s((hvec)_mm256_extracti128_si256(sorted, 1));
#else
    pair[0] = widen_f16s(__builtin_convertvector((uvec)words, hvec));
    pair[1] = widen_f16s(__builtin_convertvector((uvec)words >> 16, hvec));
#endif
}

WK_INLINE const void *element_at(wk_dtype dtype, const void *first, int64_t index) {
    return (const char *)first + index * (dtype == WK_F32 ? 4 : 2);
}

/* The same for `count` elements that lie `stride` apart; the other lanes are zero. */
WK_INLINE vec vec_gather_as(wk_dtype dtype, const void *from, int64_t stride, int64_t count) {
    size_t size = dtype == WK_F32 ? 4 : 2;
    _Alignas(vec) char elements[sizeof(vec)] = {0};
    for (int64_t i = 0; i < count; i++)
        memcpy(elements + (size_t)i * size, element_at(dtype, from, i * stride), size);
    return vec_load_as(dtype, elements);
}

/* Runs the statement with `constant` as the dtype, so that each of the three gets code of its own. */
#define WITH_CONSTANT_DTYPE(dtype, constant, ...)                                                            \
    do {                                                                                                     \
        if ((dtype) == WK_F32) {                                                                             \
            const wk_dtype constant = WK_F32;                                                                \
            __VA_ARGS__;                                                                                     \
        } else if ((dtype) == WK_F16) {                                                                      \
            const wk_dtype constant = WK_F16;                                                                \
            __VA_ARGS__;                                                                                     \
        } else {                                                                                             \
            const wk_dtype constant = WK_BF16;                                                               \
            __VA_ARGS__;                                                                                     \
        }                                                                                                    \
    } while (0)

#endif
