/* Loads that transpose. */
#ifndef WK_KERNELS_ISA_TRANSPOSE_H
#define WK_KERNELS_ISA_TRANSPOSE_H

#include "kernels/vec/vec.h"

/* How many floats of each run load_across takes. */
#if defined(WK_BUILD_AVX2)
#define ACROSS 4
#else
#define ACROSS LANES
#endif

/* Reads LANES runs, `stride` apart; vectors[i] gets the i-th float of each. */
WK_INLINE void load_across(vec vectors[ACROSS], const float *from, int64_t stride) {
#if defined(WK_BUILD_AVX2)
    /* Loading halves takes the place of the shuffles across halves, which are the slow ones. */
    vec runs[4];
    WK_UNROLL for (int i = 0; i < 4; i++) runs[i] =
        _mm256_loadu2_m128(from + (i + 4) * stride, from + i * stride);
    vec even[2], odd[2];
    WK_UNROLL for (int i = 0; i < 4; i += 2) {
        even[i / 2] = _mm256_shuffle_ps(runs[i], runs[i + 1], 0x88);
        odd[i / 2] = _mm256_shuffle_ps(runs[i], runs[i + 1], 0xdd);
    }
    vectors[0] = _mm256_shuffle_ps(even[0], even[1], 0x88);
    vectors[1] = _mm256_shuffle_ps(odd[0], odd[1], 0x88);
    vectors[2] = _mm256_shuffle_ps(even[0], even[1], 0xdd);
    vectors[3] = _mm256_shuffle_ps(odd[0], odd[1], 0xdd);
#else
    WK_UNROLL for (int i = 0; i < LANES; i++) vectors[i] = vec_load(from + i * stride);
    vec_transpose(vectors);
#endif
}

/* The first float of each run. */
WK_INLINE vec load_strided(const float *from, int64_t stride) {
    float lanes[LANES];
    WK_UNROLL for (int i = 0; i < LANES; i++) lanes[i] = from[i * stride];
    return vec_load(lanes);
}

#endif
