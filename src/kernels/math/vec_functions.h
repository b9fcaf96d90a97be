/* The float32 functions that only the interpreter has. The polynomials of sine and cosine are minimax fits,
 * and the others Chebyshev fits. */
#ifndef WK_KERNELS_VEC_FUNCTIONS_H
#define WK_KERNELS_VEC_FUNCTIONS_H

#include "kernels/math/dvec_math.h"

/* clang-format off */
#define WK_INTERPRETED_FLOAT_OPS(UNARY, BINARY) \
    UNARY(exp2) UNARY(log2) UNARY(log10) UNARY(sin) UNARY(cos) UNARY(erfc) BINARY(pow) BINARY(rem) BINARY(atan2)
/* clang-format on */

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
    vec square = normal_square(r), cube = square * vec_keep(square > 0x1p-60f, r);
    vec sine = vec_fma(polynomial(square, odd, WK_COUNT_OF(odd)), cube, r);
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

/* exp(x) to 31 bits, by its series; 0 where a float32 would be. */
WK_INLINE dvec precise_exp(dvec x) {
    static const double terms[] = {1,         1,         1.0 / 2,    1.0 / 6,    1.0 / 24,
                                   1.0 / 120, 1.0 / 720, 1.0 / 5040, 1.0 / 40320};
    dvec bounded = dvec_at_most(x, 90),
         shifted = dvec_fma(bounded, dvec_splat(WIDE_LOG2_E), dvec_splat(WIDE_ROUNDER));
    dvec r = dvec_fma(shifted - WIDE_ROUNDER, dvec_splat(-LN2), bounded);
    return dvec_keep(x > -104, wide_polynomial(r, terms, WK_COUNT_OF(terms)) * wide_power_of_two(shifted, 0));
}

/* x^y for a positive, finite x. It is rounded once, so a power that is a float32 comes out exactly. */
WK_INLINE vec positive_pow(vec x, vec y) {
    vec exponent, f = split_exponent(x, &exponent);
    return vec_narrow(precise_exp(precise_log(dvec_low(f), dvec_low(exponent)) * dvec_low(y)),
                      precise_exp(precise_log(dvec_high(f), dvec_high(exponent)) * dvec_high(y)));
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

WK_INLINE vec vec_exp2(vec x) {
    vec bounded = vec_between(x, -151, 129), shifted = bounded + ROUNDER;
    return scaled_exp((bounded - (shifted - ROUNDER)) * (float)LN2, shifted, x, -151);
}

/* The logarithm in the base whose log 2 is high + low. `high` is short, so its product with an exponent is
 * exact, and the sum rounds once: the base's powers give integers. */
WK_INLINE vec log_in_base(vec x, float high, float low, float per_nat) {
    static const float terms[] = {0.66666685f, 0.399887784f, 0.295800462f};
    vec exponent, f = split_exponent(x, &exponent), s = f / (f + 2), square = s * s;
    vec rest = s * vec_fma(polynomial(square, terms, WK_COUNT_OF(terms)), square, -f);
    vec small = vec_fma(f + rest, vec_splat(per_nat), exponent * low);
    return with_special_logarithms(x, vec_fma(exponent, vec_splat(high), small));
}

WK_INLINE vec vec_log2(vec x) { return log_in_base(x, 1, 0, LOG2_E); }
WK_INLINE vec vec_log10(vec x) { return log_in_base(x, 0x1.344p-2f, 4.60503898e-06f, 0.434294482f); }

/* exp(-x^2) (1 + polynomial) / (1 + 2x). The square is split, as exp magnifies its rounding. */
WK_INLINE vec vec_erfc(vec x) {
    static const float terms[] = {0.276978377f,   -0.0927639562f,  -0.166030427f,  0.16405506f,
                                  -0.0542140764f, -0.00806145042f, 0.00866313716f, 0.00132829174f,
                                  -0.0012623772f, -0.000423322257f};
    vec a = vec_between(vec_abs(x), 0x1p-30f, 10.1f), high = (vec)((uvec)a & 0xfffff000), low = a - high;
    vec scaled = (1 + polynomial((a - 2) / (a + 2), terms, WK_COUNT_OF(terms))) / (1 + 2 * a);
    vec tail = vec_fma(expm1_near_zero(nudged(-low * (a + high))), scaled, scaled) * vec_exp(-high * high);
    return vec_select(x < 0, 2 - tail, tail);
}

WK_INLINE vec vec_atan2(vec y, vec x) {
    static const float terms[] = {-0.333333317f, 0.199997393f,  -0.142785687f, 0.110337641f,   -0.0865688043f,
                                  0.0625016944f, -0.035871539f, 0.0135077714f, -0.00238699732f};
    vec rise = vec_abs(y), run = vec_abs(x);
    ivec is_steep = rise > run;
    vec ratio = vec_select(is_steep, run, rise) / vec_select(is_steep, rise, run);
    vec square = normal_square(ratio),
        angle = vec_fma(polynomial(square, terms, WK_COUNT_OF(terms)) * square, ratio, ratio);
    vec diagonal = vec_splat((float)(PI / 4));
    angle = vec_select(rise == run, vec_keep(run > 0, diagonal), vec_lesser(diagonal, angle));
    angle = vec_select(is_steep, (float)(PI / 2) - angle, angle);
    return vec_with_sign(vec_select((ivec)x < 0, (float)PI - angle, angle), y);
}

/* C's fmod. While the quotient is an exact integer, it is at most one too large, and an FMA leaves no error.
 */
WK_INLINE vec vec_rem(vec x, vec y) {
    vec a = vec_abs(x), b = vec_abs(y), quotient = a / b, rest = vec_fma(-round_magnitude(quotient), b, a);
    vec result = vec_with_sign(rest + vec_keep(rest < 0, b), x);
#if defined(WK_BUILD_PORTABLE)
    ivec is_hard = ~(ivec){0};
#else
    ivec is_hard = ~((quotient < 0x1p22f) & (b < INFINITY));
#endif
    if (__builtin_expect(!vec_any(is_hard), 1)) return result;
    for (int i = 0; i < LANES; i++) result[i] = is_hard[i] ? fmodf(x[i], y[i]) : result[i];
    return result;
}

#endif
