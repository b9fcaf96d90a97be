/* The float32 ops of float_ops.h on vectors: those of its steps that vec.h lacks, and the roundings. */
#ifndef WK_KERNELS_VEC_MATH_H
#define WK_KERNELS_VEC_MATH_H

#include "kernels/vec/vec_wide.h"
#include <stdbool.h>

WK_INLINE vec vec_add(vec a, vec b) { return a + b; }
WK_INLINE vec vec_sub(vec a, vec b) { return a - b; }
WK_INLINE vec vec_mul(vec a, vec b) { return a * b; }
WK_INLINE vec vec_div(vec a, vec b) { return a / b; }
WK_INLINE ivec vec_eq(vec a, vec b) { return a == b; }
WK_INLINE ivec vec_ne(vec a, vec b) { return a != b; }
WK_INLINE ivec vec_lt(vec a, vec b) { return a < b; }
WK_INLINE ivec vec_le(vec a, vec b) { return a <= b; }
/* Outside the mask, 0. */
WK_INLINE vec vec_keep(ivec mask, vec x) { return (vec)(mask & (ivec)x); }
/* All ones is a NaN. */
WK_INLINE vec vec_nan_where(ivec mask, vec x) { return (vec)(mask | (ivec)x); }

/* These take a lane's bits as an integer. */
WK_INLINE vec vec_bits(uint32_t bits) { return (vec)((uvec){0} + bits); }
WK_INLINE vec vec_and(vec a, vec b) { return (vec)((uvec)a & (uvec)b); }
WK_INLINE vec vec_or(vec a, vec b) { return (vec)((uvec)a | (uvec)b); }
WK_INLINE vec vec_xor(vec a, vec b) { return (vec)((uvec)a ^ (uvec)b); }
WK_INLINE vec vec_add_bits(vec a, vec b) { return (vec)((uvec)a + (uvec)b); }
WK_INLINE vec vec_sub_bits(vec a, vec b) { return (vec)((uvec)a - (uvec)b); }
WK_INLINE vec vec_shift_left(vec a, int count) { return (vec)((uvec)a << count); }
WK_INLINE vec vec_shift_right(vec a, int count) { return (vec)((uvec)a >> count); }
WK_INLINE vec vec_shift_signed(vec a, int count) { return (vec)((ivec)a >> count); }
WK_INLINE vec vec_from_integer(vec a) { return __builtin_convertvector((ivec)a, vec); }

#include "kernels/math/float_ops.h"

WK_INLINE bool vec_any(ivec mask) {
#if defined(WK_BUILD_AVX2)
    return !_mm256_testz_si256((__m256i)mask, (__m256i)mask);
#else
    /* Scalar lanes are slow to reach, so this folds the vector first. */
    WK_UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) mask |=
        (ivec)vec_shuffle((vec)mask, vec_lane_numbers() ^ distance);
    return mask[0];
#endif
}

/* From 2^23 on every float is an integer. */
WK_INLINE vec round_magnitude(vec magnitude) {
    vec shift = vec_keep(magnitude < 0x1p23f, vec_splat(0x1p23f));
    return magnitude + shift - shift;
}

WK_INLINE vec vec_round(vec x) { return vec_with_sign(round_magnitude(vec_abs(x)), x); }

WK_INLINE vec vec_trunc(vec x) {
    vec magnitude = vec_abs(x), nearest = round_magnitude(magnitude);
    return vec_with_sign(nearest - vec_keep(nearest > magnitude, vec_splat(1)), x);
}

WK_INLINE vec vec_floor(vec x) {
    vec nearest = vec_round(x);
    return nearest - vec_keep(nearest > x, vec_splat(1));
}

WK_INLINE vec vec_ceil(vec x) { return -vec_floor(-x); }

#endif
