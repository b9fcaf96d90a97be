/* Float32 functions on vectors. docs/numerics.md states their errors, which hold with and without a fused
 * multiply-add. A lane's result depends on that lane alone. jit/functions.c repeats most of them step by
 * step.
 *
 * The polynomials are weighted minimax fits, lowest power first; each coefficient was rounded to float32
 * before the higher ones were fitted again. */
#ifndef WK_KERNELS_VEC_MATH_H
#define WK_KERNELS_VEC_MATH_H

#include "base/numbers.h"
#include "kernels/math/math_constants.h"
#include "kernels/vec/vec_wide.h"
#include <math.h>
#include <stdbool.h>

WK_INLINE vec vec_abs(vec x) { return (vec)((uvec)x & ~SIGN_BIT); }
WK_INLINE vec vec_keep(ivec mask, vec x) { return (vec)(mask & (ivec)x); }
WK_INLINE vec vec_with_sign(vec magnitude, vec sign) {
    return (vec)((uvec)magnitude | ((uvec)sign & SIGN_BIT));
}
WK_INLINE vec vec_between(vec x, float low, float high) {
    return vec_clamp(x, vec_splat(low), vec_splat(high));
}
WK_INLINE ivec vec_is_nan(vec x) { return x != x; } /* NOLINT(misc-redundant-expression) */

/* NaN if either operand is: all ones is a NaN, and the instruction passes on a NaN `b`. */
WK_INLINE vec vec_maximum(vec a, vec b) { return (vec)((ivec)vec_greater(a, b) | vec_is_nan(a)); }
WK_INLINE vec vec_minimum(vec a, vec b) { return (vec)((ivec)vec_lesser(a, b) | vec_is_nan(a)); }

WK_INLINE bool vec_any(ivec mask) {
    uint64_t any = 0;
    WK_UNROLL for (int i = 0; i < WIDE_LANES; i++) any |= ((qvec)mask)[i];
    return any != 0;
}

WK_INLINE vec polynomial(vec x, const float *coefficients, int count) {
    vec sum = vec_splat(coefficients[count - 1]);
    WK_UNROLL for (int i = count - 2; i >= 0; i--) sum = vec_fma(sum, x, vec_splat(coefficients[i]));
    return sum;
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

/* x = n ln 2 + r with |r| <= ln 2 / 2. Returns r; `shifted` is n + ROUNDER. */
WK_INLINE vec reduce_by_ln2(vec x, vec *shifted) {
    *shifted = vec_fma(x, vec_splat(LOG2_E), vec_splat(ROUNDER));
    vec n = *shifted - ROUNDER;
    return vec_fma(n, vec_splat(-LN2_LOW), vec_fma(n, vec_splat(-LN2_HIGH), x));
}

/* exp(r) - 1 for |r| <= ln 2 / 2. */
WK_INLINE vec expm1_near_zero(vec r) {
    return vec_fma(polynomial(r, expm1_terms, WK_COUNT_OF(expm1_terms)), r * r, r);
}

/* 2^(n + bias), where n is in the low bits; the result must be a normal number. */
WK_INLINE vec power_of_two(uvec n, int bias) { return (vec)((n + (unsigned)(127 + bias)) << 23); }

/* exp(r) * 2^n. Two factors reach subnormal results and infinity with one rounding. Lanes outside `nonzero`
 * give 0 without an underflow, which some processors take very long over. */
WK_INLINE vec scaled_exp(vec r, vec shifted, ivec nonzero) {
    uvec half = (uvec)shifted >> 1;
    vec first = power_of_two(half, 0), second = power_of_two((uvec)shifted - half, 0);
    return vec_fma(expm1_near_zero(r), first, first) * vec_keep(nonzero, second);
}

WK_INLINE vec vec_exp(vec x) {
    vec shifted, r = reduce_by_ln2(vec_between(x, -104, 89), &shifted);
    return scaled_exp(r, shifted, x > -104);
}

/* exp(x) for -87 <= x <= 88. */
WK_INLINE vec exp_in_range(vec x) {
    vec shifted, r = reduce_by_ln2(x, &shifted), scale = power_of_two((uvec)shifted, 0);
    return vec_fma(expm1_near_zero(r), scale, scale);
}

/* (exp(x) - 1) * 2^bias, where 2^bias * exp(x) is well inside the normal numbers. */
WK_INLINE vec scaled_expm1(vec x, int bias) {
    vec shifted, r = reduce_by_ln2(x, &shifted), scale = power_of_two((uvec)shifted, bias);
    return vec_fma(expm1_near_zero(r), scale, scale - power_of_two((uvec){0}, bias));
}

WK_INLINE vec vec_expm1(vec x) {
    return vec_select(vec_abs(x) < 0x1p-25f, x, scaled_expm1(vec_between(x, -20, 89), -1) * 2);
}

WK_INLINE vec vec_tanh(vec x) {
    vec grown = scaled_expm1(vec_lesser(vec_splat(10), vec_abs(x)) * 2, 0);
    return vec_with_sign(grown / (grown + 2), x);
}

/* 1 + exp(-x). Below -88.4 the power of two is infinite. */
WK_INLINE vec logistic_divisor(vec x) {
    x = vec_between(x, -89, 20);
    vec shifted = vec_fma(x, vec_splat(-LOG2_E), vec_splat(BIASED_ROUNDER)), n = shifted - BIASED_ROUNDER;
    vec r = vec_fma(n, vec_splat(LN2_LOW), vec_fma(n, vec_splat(LN2_HIGH), x));
    return vec_fma(polynomial(r, decay_terms, WK_COUNT_OF(decay_terms)), (vec)((uvec)shifted << 23),
                   vec_splat(1));
}

WK_INLINE vec vec_sigmoid(vec x) { return 1 / logistic_divisor(x); }
WK_INLINE vec vec_silu(vec x) { return x / logistic_divisor(x); }

/* (1 + tanh u) / 2 is the sigmoid of 2u, and 2u = 2 sqrt(2 / pi) (x + 0.044715 x^3). */
WK_INLINE vec vec_gelu_tanh(vec x) {
    return x / logistic_divisor(x * vec_fma(x * x, vec_splat(GELU_CUBIC), vec_splat(GELU_LINEAR)));
}

WK_INLINE vec vec_hardswish(vec x) { return x * vec_between(x + 3, 0, 6) / 6; }

/* x times the normal distribution function, whose tail beyond |x| is 2^polynomial. */
WK_INLINE vec vec_gelu(vec x) {
    vec magnitude = vec_abs(x),
        exponent = polynomial(vec_lesser(vec_splat(6), magnitude), gelu_terms, WK_COUNT_OF(gelu_terms));
    vec shifted = exponent + BIASED_ROUNDER, fraction = exponent - (shifted - BIASED_ROUNDER);
    vec tail = polynomial(fraction, exp2_terms, WK_COUNT_OF(exp2_terms)) *
               vec_keep(magnitude < 6, (vec)((uvec)shifted << 23));
    return x * vec_select(x > 0, 1 - tail, tail);
}

/* Below 1, x + x * polynomial(x^2); from there, 1 - exp(polynomial(x - 1)), which rounds to 1 from 4 on. */
WK_INLINE vec vec_erf(vec x) {
    vec magnitude = vec_lesser(vec_splat(4), vec_abs(x));
    vec small = vec_fma(polynomial(magnitude * magnitude, erf_near_terms, WK_COUNT_OF(erf_near_terms)),
                        magnitude, magnitude);
    vec large = 1 - exp_in_range(polynomial(magnitude - 1, erf_far_terms, WK_COUNT_OF(erf_far_terms)));
    return vec_with_sign(vec_select(magnitude < 1, small, large), x);
}

/* A positive x = 2^exponent (1 + f) with sqrt(1/2) <= 1 + f < sqrt(2). Returns f. */
WK_INLINE vec split_exponent(vec x, vec *exponent) {
    ivec subnormal = x < 0x1p-126f;
    uvec bits = (uvec)vec_select(subnormal, x * 0x1p23f, x) - ROOT_OF_HALF_BITS;
    *exponent = __builtin_convertvector(((ivec)bits >> 23) - (subnormal & 23), vec);
    return (vec)((bits & FRACTION_BITS) + ROOT_OF_HALF_BITS) - 1;
}

/* log(x) + correction, where the correction is far smaller than the result. */
WK_INLINE vec corrected_log(vec x, vec correction) {
    vec exponent, f = split_exponent(x, &exponent);
    vec small = vec_fma(polynomial(f, log_terms, WK_COUNT_OF(log_terms)), f * f,
                        vec_fma(exponent, vec_splat(LN2_LOW), correction));
    vec result = vec_select(x < INFINITY, vec_fma(exponent, vec_splat(LN2_HIGH), f + small), x);
    return vec_select(x == 0, vec_splat(-INFINITY), (vec)((ivec)result | (x < 0)));
}

WK_INLINE vec vec_log(vec x) { return corrected_log(x, vec_zero()); }

/* The correction makes up for the rounding of 1 + x. */
WK_INLINE vec vec_log1p(vec x) {
    vec sum = 1 + x;
    return vec_select(vec_abs(x) < 0x1p-25f, x, corrected_log(sum, (x - (sum - 1)) / sum));
}

/* x - n pi / 2. The first part of pi / 2 has 33 bits, so its product with n < 2^20 is exact. */
WK_INLINE dvec reduce_by_half_pi(dvec x, dvec n) {
    return x - n * 0x1.921fb544p0 - n * 0x1.0b4611a626331p-34;
}

/* sin(x + quarter_turns * pi / 2) for 0 <= x < 2^17. */
WK_INLINE vec shifted_sin(vec x, unsigned quarter_turns) {
    static const float odd[] = {-0.166666552f, 0.00833218824f, -0.00019517995f};
    static const float even[] = {1, -0.5f, 0.0416666456f, -0.00138873013f, 2.4430663e-05f};
    vec shifted = vec_fma(x, vec_splat(0.636619772f), vec_splat(ROUNDER)), n = shifted - ROUNDER;
    vec r = vec_narrow(reduce_by_half_pi(dvec_low(x), dvec_low(n)),
                       reduce_by_half_pi(dvec_high(x), dvec_high(n)));
    vec square = r * r, sine = vec_fma(polynomial(square, odd, WK_COUNT_OF(odd)), square * r, r);
    uvec quadrant = (uvec)shifted + quarter_turns;
    vec value = vec_select((quadrant & 1) == 0, sine, polynomial(square, even, WK_COUNT_OF(even)));
    return (vec)((uvec)value ^ ((quadrant & 2) << 30));
}

/* `result`, but libm's value where x is too large for shifted_sin. */
WK_INLINE vec with_huge_angles(vec result, vec x, double (*function)(double)) {
    ivec huge = vec_abs(x) >= 0x1p17f;
    if (__builtin_expect(!vec_any(huge), 1)) return result;
    for (int i = 0; i < LANES; i++) result[i] = huge[i] ? (float)function(x[i]) : result[i];
    return result;
}

WK_INLINE vec vec_sin(vec x) {
    return with_huge_angles((vec)((uvec)shifted_sin(vec_abs(x), 0) ^ ((uvec)x & SIGN_BIT)), x, sin);
}

WK_INLINE vec vec_cos(vec x) { return with_huge_angles(shifted_sin(vec_abs(x), 1), x, cos); }

/* log(2^exponent (1 + f)) to 34 bits, by the series of 2 atanh(f / (2 + f)). */
WK_INLINE dvec precise_log(dvec f, dvec exponent) {
    dvec s = f / (f + 2), square = s * s, sum = {0};
    WK_UNROLL for (int power = 11; power > 0; power -= 2) sum =
        dvec_fma(sum, square, (dvec){0} + 2.0 / power);
    return dvec_fma(sum, s, exponent * LN2);
}

/* x^y for a positive, finite x. */
WK_INLINE vec positive_pow(vec x, vec y) {
    vec exponent, f = split_exponent(x, &exponent);
    dvec low = precise_log(dvec_low(f), dvec_low(exponent)) * dvec_low(y);
    dvec high = precise_log(dvec_high(f), dvec_high(exponent)) * dvec_high(y);
    vec rough = vec_narrow(low, high),
        shifted = vec_fma(vec_between(rough, -104, 90), vec_splat(LOG2_E), vec_splat(ROUNDER));
    vec n = shifted - ROUNDER, r = vec_narrow(low - dvec_low(n) * LN2, high - dvec_high(n) * LN2);
    return scaled_exp(vec_between(r, -0.5f, 0.5f), shifted, rough > -104);
}

/* With the special values of C's pow. */
WK_INLINE vec vec_pow(vec x, vec y) {
    vec magnitude = vec_abs(x), result = positive_pow(magnitude, y);
    ivec extreme = (magnitude == 0) | (magnitude == INFINITY);
    result = vec_select(extreme, vec_keep((magnitude == 0) ^ (y > 0), vec_splat(INFINITY)), result);
    ivec whole = vec_round(y) == y, odd = whole & (vec_round(y * 0.5f) * 2 != y);
    ivec undefined = ((x < 0) & ~extreme & ~whole) | vec_is_nan(x) | vec_is_nan(y);
    result = vec_with_sign(vec_select(magnitude == 1, magnitude, result), vec_keep(odd, x));
    return vec_select((y == 0) | (x == 1), vec_splat(1), (vec)((ivec)result | undefined));
}

#endif
