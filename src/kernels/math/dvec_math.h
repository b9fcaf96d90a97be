/* The float64 functions of double_ops.h on vectors: its steps, and the functions that leave rare arguments to
 * the C library. */
#ifndef WK_KERNELS_DVEC_MATH_H
#define WK_KERNELS_DVEC_MATH_H

#include "kernels/math/vec_math.h"

typedef int64_t wide_mask __attribute__((vector_size(4 * LANES)));

WK_INLINE dvec dvec_splat(double value) { return value - (dvec){0}; }
WK_INLINE dvec dvec_neg(dvec x) { return -x; }
WK_INLINE dvec dvec_add(dvec a, dvec b) { return a + b; }
WK_INLINE dvec dvec_sub(dvec a, dvec b) { return a - b; }
WK_INLINE dvec dvec_mul(dvec a, dvec b) { return a * b; }
WK_INLINE dvec dvec_div(dvec a, dvec b) { return a / b; }
WK_INLINE wide_mask dvec_eq(dvec a, dvec b) { return a == b; }
WK_INLINE wide_mask dvec_lt(dvec a, dvec b) { return a < b; }
WK_INLINE wide_mask dvec_le(dvec a, dvec b) { return a <= b; }
/* Whether the sign bit is set. */
WK_INLINE wide_mask dvec_is_negative(dvec x) { return -(wide_mask)((qvec)x >> 63); }
WK_INLINE bool dvec_may_hold(wide_mask mask) { return vec_any((ivec)mask); }
WK_INLINE dvec dvec_keep(wide_mask mask, dvec x) { return (dvec)(mask & (wide_mask)x); }
WK_INLINE dvec dvec_nan_where(wide_mask mask, dvec x) { return (dvec)(mask | (wide_mask)x); }
WK_INLINE dvec dvec_select(wide_mask mask, dvec yes, dvec no) {
    return (dvec)vec_select((ivec)mask, (vec)yes, (vec)no);
}

/* These take a lane's bits as an integer. */
WK_INLINE dvec dvec_bits(uint64_t bits) { return (dvec)((qvec){0} + bits); }
WK_INLINE dvec dvec_and(dvec a, dvec b) { return (dvec)((qvec)a & (qvec)b); }
WK_INLINE dvec dvec_or(dvec a, dvec b) { return (dvec)((qvec)a | (qvec)b); }
WK_INLINE dvec dvec_xor(dvec a, dvec b) { return (dvec)((qvec)a ^ (qvec)b); }
WK_INLINE dvec dvec_add_bits(dvec a, dvec b) { return (dvec)((qvec)a + (qvec)b); }
WK_INLINE dvec dvec_sub_bits(dvec a, dvec b) { return (dvec)((qvec)a - (qvec)b); }
WK_INLINE dvec dvec_shift_left(dvec a, int count) { return (dvec)((qvec)a << count); }
WK_INLINE dvec dvec_shift_right(dvec a, int count) { return (dvec)((qvec)a >> count); }

#include "kernels/math/double_ops.h"

/* `result`, but the function's value in the lanes that are hard. The portable kernels' FMA rounds twice, so
 * for them all are. */
WK_INLINE dvec with_hard_lanes(dvec result, wide_mask is_hard, double (*function)(double, double), dvec x,
                               dvec y) {
#if defined(WK_BUILD_PORTABLE)
    is_hard = ~(wide_mask){0};
#endif
    if (__builtin_expect(!dvec_may_hold(is_hard), 1)) return result;
    for (int i = 0; i < WIDE_LANES; i++) result[i] = is_hard[i] ? function(x[i], y[i]) : result[i];
    return result;
}

/* A power that is a float64 comes out exactly. The C library has the special values and the ends of the
 * range. */
WK_INLINE dvec dvec_pow(dvec x, dvec y) {
    dvec magnitude = dvec_abs(x), whole = y + WIDE_ROUNDER, shifted, exponent,
         f = wide_split_exponent(magnitude, &exponent);
    dvec_sum logarithm = precise_product(wide_precise_log(f, exponent), y);
    dvec scaled = wide_precise_exp(logarithm, &shifted);
    dvec result =
        dvec_with_sign(scaled * wide_power_of_two(shifted, 0), dvec_and(dvec_shift_left(whole, 63), x));
    wide_mask is_easy = (magnitude >= 0x1p-1022) & (magnitude < INFINITY) & (dvec_abs(logarithm.high) < 708) &
                        (dvec_abs(y) < 0x1p51) & ((x > 0) | (whole - WIDE_ROUNDER == y));
    return with_hard_lanes(result, ~is_easy, pow, x, y);
}

WK_INLINE dvec dvec_rem(dvec x, dvec y) {
    dvec a = dvec_abs(x), b = dvec_abs(y), quotient = a / b;
    return with_hard_lanes(dvec_with_sign(wide_remainder(a, b, quotient), x),
                           ~((quotient < 0x1p50) & (b < INFINITY)), fmod, x, y);
}

WK_INLINE dvec with_huge_wide_angles(dvec result, dvec x, double (*function)(double)) {
    wide_mask huge = dvec_abs(x) >= 0x1p20;
    if (__builtin_expect(!dvec_may_hold(huge), 1)) return result;
    for (int i = 0; i < WIDE_LANES; i++) result[i] = huge[i] ? function(x[i]) : result[i];
    return result;
}

WK_INLINE dvec dvec_sin(dvec x) {
    dvec quadrant, r = wide_reduced_angle(dvec_abs(x), &quadrant);
    return with_huge_wide_angles(dvec_xor(wide_shifted_sin(r, quadrant, 0), dvec_sign_of(x)), x, sin);
}

WK_INLINE dvec dvec_cos(dvec x) {
    dvec quadrant, r = wide_reduced_angle(dvec_abs(x), &quadrant);
    return with_huge_wide_angles(wide_shifted_sin(r, quadrant, 1), x, cos);
}

#endif
