/* More float32 functions on vectors, beside those of vec_math.h. The polynomials are Chebyshev fits. */
#ifndef WK_KERNELS_VEC_FUNCTIONS_H
#define WK_KERNELS_VEC_FUNCTIONS_H

#include "kernels/math/vec_math.h"

#define PI 3.141592653589793

WK_INLINE vec vec_exp2(vec x) {
    vec bounded = vec_between(x, -151, 129), shifted = bounded + ROUNDER;
    return scaled_exp((bounded - (shifted - ROUNDER)) * (float)LN2, shifted, x > -151);
}

/* The logarithm in the base whose log 2 is high + low. `high` is short, so its product with an exponent is
 * exact, and the sum rounds once: the base's powers give integers. */
WK_INLINE vec log_in_base(vec x, float high, float low, float per_nat) {
    static const float terms[] = {0.66666685f, 0.399887784f, 0.295800462f};
    vec exponent, f = split_exponent(x, &exponent), s = f / (f + 2), square = s * s;
    vec rest = s * vec_fma(polynomial(square, terms, WK_COUNT_OF(terms)), square, -f);
    vec small = vec_fma(f + rest, vec_splat(per_nat), exponent * low);
    vec result = vec_select(x < INFINITY, vec_fma(exponent, vec_splat(high), small), x);
    return vec_select(x == 0, vec_splat(-INFINITY), (vec)((ivec)result | (x < 0)));
}

WK_INLINE vec vec_log2(vec x) { return log_in_base(x, 1, 0, LOG2_E); }
WK_INLINE vec vec_log10(vec x) { return log_in_base(x, 0x1.344p-2f, 4.60503898e-06f, 0.434294482f); }

/* exp(-x^2) (1 + polynomial) / (1 + 2x). The square is split, as exp magnifies its rounding. */
WK_INLINE vec vec_erfc(vec x) {
    static const float terms[] = {0.276978377f,   -0.0927639562f,  -0.166030427f,  0.16405506f,
                                  -0.0542140764f, -0.00806145042f, 0.00866313716f, 0.00132829174f,
                                  -0.0012623772f, -0.000423322257f};
    vec a = vec_lesser(vec_splat(10.1f), vec_abs(x)), high = (vec)((uvec)a & 0xfffff000), low = a - high;
    vec scaled = (1 + polynomial((a - 2) / (a + 2), terms, WK_COUNT_OF(terms))) / (1 + 2 * a);
    vec tail = vec_fma(expm1_near_zero(-low * (a + high)), scaled, scaled) * vec_exp(-high * high);
    return vec_select(x < 0, 2 - tail, tail);
}

WK_INLINE vec vec_atan2(vec y, vec x) {
    static const float terms[] = {-0.333333317f, 0.199997393f,  -0.142785687f, 0.110337641f,   -0.0865688043f,
                                  0.0625016944f, -0.035871539f, 0.0135077714f, -0.00238699732f};
    vec rise = vec_abs(y), run = vec_abs(x);
    ivec is_steep = rise > run;
    vec ratio = vec_select(is_steep, run, rise) / vec_select(is_steep, rise, run);
    ratio = vec_select(rise == run, vec_keep(run > 0, vec_splat(1)), ratio);
    vec square = ratio * ratio,
        angle = vec_fma(polynomial(square, terms, WK_COUNT_OF(terms)) * square, ratio, ratio);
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
