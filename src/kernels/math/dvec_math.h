/* Float64 functions on vectors, by the methods of their float32 namesakes. The polynomials are Chebyshev
 * fits, lowest power first. */
#ifndef WK_KERNELS_DVEC_MATH_H
#define WK_KERNELS_DVEC_MATH_H

#include "kernels/math/vec_math.h"

typedef int64_t wide_mask __attribute__((vector_size(4 * LANES)));

#define PI 3.141592653589793
#define LN2 0.6931471805599453
#define WIDE_SIGN_BIT (UINT64_C(1) << 63)
/* Adding this rounds a number below 2^51 to an integer, which then stands in the sum's low bits. */
#define WIDE_ROUNDER 0x1.8p52
#define WIDE_LN2_HIGH 0x1.62e42feep-1
#define WIDE_LN2_LOW 0x1.a39ef35793c76p-33
#define WIDE_LOG2_E 1.4426950408889634

WK_INLINE dvec dvec_splat(double value) { return value - (dvec){0}; }
WK_INLINE dvec dvec_abs(dvec x) { return (dvec)((qvec)x & ~WIDE_SIGN_BIT); }
WK_INLINE dvec dvec_keep(wide_mask mask, dvec x) { return (dvec)(mask & (wide_mask)x); }
WK_INLINE dvec dvec_select(wide_mask mask, dvec yes, dvec no) {
    return (dvec)vec_select((ivec)mask, (vec)yes, (vec)no);
}
WK_INLINE dvec dvec_with_sign(dvec magnitude, dvec sign) {
    return (dvec)((qvec)magnitude | ((qvec)sign & WIDE_SIGN_BIT));
}
/* Both leave NaN. */
WK_INLINE dvec dvec_at_most(dvec x, double high) { return dvec_select(x > high, dvec_splat(high), x); }
WK_INLINE dvec dvec_between(dvec x, double low, double high) {
    return dvec_at_most(dvec_select(x < low, dvec_splat(low), x), high);
}

WK_INLINE dvec wide_normal_square(dvec x) { return (x + 0x1p-120) * (x + 0x1p-120); }

/* Even and odd powers apart, which halves the chain of dependent operations. */
WK_INLINE dvec wide_polynomial(dvec x, const double *terms, int count) {
    dvec square = wide_normal_square(x), sums[2];
    WK_UNROLL for (int i = count - 1; i >= 0; i--) sums[i & 1] =
        i >= count - 2 ? dvec_splat(terms[i]) : dvec_fma(sums[i & 1], square, dvec_splat(terms[i]));
    return dvec_fma(sums[1], x, sums[0]);
}

/* (exp(r) - 1 - r) / r^2, for an r of at most ln 2 / 2. */
WK_INLINE dvec wide_exp_tail(dvec r) {
    static const double terms[] = {0.5,
                                   0.1666666666666667,
                                   0.04166666666666667,
                                   0.008333333333326136,
                                   0.001388888888888375,
                                   0.00019841269874815834,
                                   2.480158732554432e-05,
                                   2.7557255406285044e-06,
                                   2.7557273647451087e-07,
                                   2.5105214474751413e-08,
                                   2.0914685161418067e-09};
    return wide_polynomial(r, terms, WK_COUNT_OF(terms));
}

/* exp(high + low) - 1, for such a sum. The parts keep the sum's rounding out of the first term. */
WK_INLINE dvec wide_expm1_near_zero(dvec high, dvec low) {
    dvec r = high + low;
    return high + dvec_fma(wide_exp_tail(r), wide_normal_square(r), low);
}

/* exp(x) = 2^n (1 + excess). Returns the excess; `shifted` is n + WIDE_ROUNDER. */
WK_INLINE dvec wide_excess(dvec x, dvec *shifted) {
    *shifted = dvec_fma(x, dvec_splat(WIDE_LOG2_E), dvec_splat(WIDE_ROUNDER));
    dvec n = *shifted - WIDE_ROUNDER;
    return wide_expm1_near_zero(dvec_fma(n, dvec_splat(-WIDE_LN2_HIGH), x), n * -WIDE_LN2_LOW);
}

WK_INLINE dvec wide_power_of_two(qvec n, int bias) { return (dvec)((n + (uint64_t)(1023 + bias)) << 52); }

WK_INLINE dvec wide_scaled_exp(dvec excess, dvec shifted, wide_mask nonzero) {
    qvec half = (qvec)shifted >> 1;
    dvec first = wide_power_of_two(half, 0), second = wide_power_of_two((qvec)shifted - half, 0);
    return dvec_fma(excess, first, first) * dvec_keep(nonzero, second);
}

WK_INLINE dvec dvec_exp(dvec x) {
    dvec shifted, excess = wide_excess(dvec_between(x, -746, 710), &shifted);
    return wide_scaled_exp(excess, shifted, x > -746);
}

WK_INLINE dvec dvec_exp2(dvec x) {
    dvec bounded = dvec_between(x, -1076, 1025), shifted = bounded + WIDE_ROUNDER;
    dvec excess = wide_expm1_near_zero((bounded - (shifted - WIDE_ROUNDER)) * LN2, (dvec){0});
    return wide_scaled_exp(excess, shifted, x > -1076);
}

WK_INLINE dvec wide_scaled_expm1(dvec x, int bias) {
    dvec shifted, excess = wide_excess(x, &shifted), scale = wide_power_of_two((qvec)shifted, bias);
    return dvec_fma(excess, scale, scale - wide_power_of_two((qvec){0}, bias));
}

WK_INLINE dvec dvec_expm1(dvec x) {
    return dvec_select(dvec_abs(x) < 0x1p-54, x, wide_scaled_expm1(dvec_between(x, -40, 710), -1) * 2);
}

WK_INLINE dvec dvec_tanh(dvec x) {
    dvec magnitude = dvec_abs(x), grown = wide_scaled_expm1(dvec_between(magnitude, 1e-8, 20) * 2, 0);
    dvec quotient = grown / (grown + 2);
    return dvec_with_sign(dvec_select(quotient < magnitude, quotient, magnitude), x);
}

WK_INLINE dvec dvec_sigmoid(dvec x) { return 1 / (1 + dvec_exp(-x)); }
WK_INLINE dvec dvec_silu(dvec x) { return x / (1 + dvec_exp(-x)); }
WK_INLINE dvec dvec_gelu_tanh(dvec x) {
    return x / (1 + dvec_exp(-1.5957691216057308 * dvec_fma(0.044715 * wide_normal_square(x), x, x)));
}

/* erfc of a magnitude, but for the factor exp(-a^2). */
WK_INLINE dvec wide_scaled_tail(dvec a) {
    static const double terms[] = {
        0.23299511862555256,    -0.1396211168405626,     0.015379652102606335,    0.06809705425470826,
        -0.10103906603558883,   0.09373283499780011,     -0.06633036582719405,    0.03716751554495891,
        -0.016197733896081708,  0.0050319699333652435,   -0.000757774311953688,   -0.00019925661348791846,
        0.00015062572040252812, -2.4398824898573882e-05, -1.1232269801279568e-05, 5.707145040289054e-06,
        3.103102566197293e-07,  -8.189831956867985e-07,  5.845493461944841e-08,   1.0181275012136232e-07,
        -9.297814102078909e-09, -8.85115922344989e-09};
    return (1 + wide_polynomial((a - 4) / (a + 4), terms, WK_COUNT_OF(terms))) / (1 + 2 * a);
}

WK_INLINE dvec dvec_erfc(dvec x) {
    dvec a = dvec_between(dvec_abs(x), 0x1p-60, 27.5), high = (dvec)((qvec)a >> 27 << 27),
         excess = (high - a) * (a + high);
    dvec scaled = wide_scaled_tail(a), correction = excess * (1 + excess * (0.5 + excess * (1.0 / 6)));
    dvec tail = dvec_fma(correction, scaled, scaled) * dvec_exp(-high * high);
    return dvec_select(x < 0, 2 - tail, tail);
}

WK_INLINE dvec dvec_erf(dvec x) {
    static const double terms[] = {0.12837916709551256,     -0.37612638903183543,   0.11283791670945006,
                                   -0.02686617064323777,    0.0052239776071164225,  -0.0008548325975389692,
                                   0.00012055294904839707,  -1.492473690741966e-05, 1.6447424703317362e-06,
                                   -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10};
    dvec a = dvec_at_most(dvec_abs(x), 6), square = wide_normal_square(a);
    dvec result = dvec_fma(wide_polynomial(square, terms, WK_COUNT_OF(terms)), a, a);
    if (vec_any((ivec)(a >= 1))) {
        dvec shifted, excess = wide_excess(-square, &shifted);
        dvec scaled = wide_scaled_tail(a) * wide_power_of_two((qvec)shifted, 0);
        result = dvec_select(a >= 1, 1 - dvec_fma(excess, scaled, scaled), result);
    }
    return dvec_with_sign(result, x);
}

WK_INLINE dvec dvec_gelu(dvec x) { return 0.5 * x * dvec_erfc(x * -0.7071067811865476); }

/* The f for which a normal x is 2^exponent (1 + f), with 1 + f between the roots of 1/2 and 2. */
WK_INLINE dvec wide_split_exponent(dvec x, dvec *exponent) {
    const uint64_t root_of_half = 0x3fe6a09e667f3bcd, one = 0x3ff0000000000000,
                   fraction = (UINT64_C(1) << 52) - 1;
    qvec bits = (qvec)x + (one - root_of_half);
    *exponent = (dvec)(bits >> 52 | (qvec)dvec_splat(0x1p52)) - (0x1p52 + 1023);
    return (dvec)((bits & fraction) + root_of_half) - 1;
}

/* (log(x) + correction) * per_nat, where high + low is that of 2. */
WK_INLINE dvec wide_log(dvec x, dvec correction, double high, double low, double per_nat) {
    static const double terms[] = {0.666666666666667,   0.3999999999989945,  0.28571428626001427,
                                   0.22222211130560726, 0.18182889433757515, 0.15331711346672997,
                                   0.14616576421644387};
    wide_mask subnormal = x < 0x1p-1022;
    dvec exponent, f = wide_split_exponent(dvec_select(subnormal, x * 0x1p52, x), &exponent);
    exponent -= dvec_keep(subnormal, dvec_splat(52));
    dvec s = f / (f + 2), square = s * s;
    dvec rest =
        dvec_fma(s, dvec_fma(wide_polynomial(square, terms, WK_COUNT_OF(terms)), square, -f), correction);
    dvec small = dvec_fma(f + rest, dvec_splat(per_nat), exponent * low);
    dvec result = dvec_select(x < INFINITY, dvec_fma(exponent, dvec_splat(high), small), x);
    return dvec_select(x == 0, dvec_splat(-INFINITY), (dvec)((wide_mask)result | (x < 0)));
}

WK_INLINE dvec dvec_log(dvec x) { return wide_log(x, (dvec){0}, WIDE_LN2_HIGH, WIDE_LN2_LOW, 1); }
WK_INLINE dvec dvec_log2(dvec x) { return wide_log(x, (dvec){0}, 1, 0, WIDE_LOG2_E); }
WK_INLINE dvec dvec_log10(dvec x) {
    return wide_log(x, (dvec){0}, 0x1.34413509f6p-2, 0x1.9fef311f12b36p-42, 0.4342944819032518);
}

WK_INLINE dvec dvec_log1p(dvec x) {
    dvec sum = 1 + x, result = wide_log(sum, (x - (sum - 1)) / sum, WIDE_LN2_HIGH, WIDE_LN2_LOW, 1);
    return dvec_select(dvec_abs(x) < 0x1p-54, x, result);
}

/* A number as an unrounded sum, for more bits than a double has. */
typedef struct {
    dvec high, low;
} dvec_sum;

/* `larger` is so in magnitude, or 0. */
WK_INLINE dvec_sum exact_sum(dvec larger, dvec smaller) {
    dvec high = larger + smaller;
    return (dvec_sum){high, larger - high + smaller};
}

/* Needs an FMA that rounds once. */
WK_INLINE dvec_sum precise_product(dvec_sum x, dvec y) {
    dvec high = x.high * y;
    return (dvec_sum){high, dvec_fma(x.low, y, dvec_fma(x.high, y, -high))};
}

/* The logarithm of a normal x to 64 bits, by the series of 2 atanh(s) with s = f / (2 + f). */
WK_INLINE dvec_sum wide_precise_log(dvec x) {
    static const double terms[] = {2.0 / 5,  2.0 / 7,  2.0 / 9,  2.0 / 11, 2.0 / 13, 2.0 / 15,
                                   2.0 / 17, 2.0 / 19, 2.0 / 21, 2.0 / 23, 2.0 / 25};
    const double lost_of_two_thirds = 0x1p-53 / 3;
    dvec exponent, f = wide_split_exponent(x, &exponent);
    dvec_sum divisor = exact_sum(dvec_splat(2), f);
    dvec inverse = 1 / divisor.high, s = f * inverse;
    dvec lost_of_s = dvec_fma(-s, divisor.low, dvec_fma(-s, divisor.high, f)) * inverse;
    dvec square = s * s;
    dvec_sum cube = precise_product((dvec_sum){square, dvec_fma(s, s, -square)}, s),
             second = precise_product(cube, dvec_splat(2.0 / 3)), series = exact_sum(s + s, second.high),
             whole = exact_sum(exponent * WIDE_LN2_HIGH, series.high);
    dvec slope = 1 + dvec_fma(square, square, square),
         small =
             dvec_fma(lost_of_s + lost_of_s, slope, dvec_fma(exponent, dvec_splat(WIDE_LN2_LOW), second.low)),
         rest = dvec_fma(wide_polynomial(square, terms, WK_COUNT_OF(terms)), square,
                         dvec_splat(lost_of_two_thirds));
    return exact_sum(whole.high, dvec_fma(rest, cube.high, small + (series.low + whole.low)));
}

/* To 55 bits before its one rounding, for an x below 708 in magnitude. */
WK_INLINE dvec wide_precise_exp(dvec_sum x) {
    dvec shifted = dvec_fma(x.high, dvec_splat(WIDE_LOG2_E), dvec_splat(WIDE_ROUNDER)),
         n = shifted - WIDE_ROUNDER;
    dvec_sum r = exact_sum(dvec_fma(n, dvec_splat(-WIDE_LN2_HIGH), x.high),
                           dvec_fma(n, dvec_splat(-WIDE_LN2_LOW), x.low)),
             line = exact_sum(dvec_splat(1), r.high);
    dvec small =
        dvec_fma(wide_exp_tail(r.high), wide_normal_square(r.high), dvec_fma(r.low, line.high, line.low));
    return (line.high + small) * wide_power_of_two((qvec)shifted, 0);
}

/* A power that is a float64 comes out exactly. The C library has the special values and the ends of the
 * range. */
WK_INLINE dvec dvec_pow(dvec x, dvec y) {
#if defined(WK_BUILD_PORTABLE)
    dvec result = x;
    wide_mask is_hard = ~(wide_mask){0};
#else
    dvec magnitude = dvec_abs(x), shifted = y + WIDE_ROUNDER;
    dvec_sum logarithm = precise_product(wide_precise_log(magnitude), y);
    dvec result = dvec_with_sign(wide_precise_exp(logarithm), (dvec)((qvec)shifted << 63 & (qvec)x));
    wide_mask is_hard =
        ~((magnitude >= 0x1p-1022) & (magnitude < INFINITY) & (dvec_abs(logarithm.high) < 708) &
          (dvec_abs(y) < 0x1p51) & ((x > 0) | (shifted - WIDE_ROUNDER == y)));
#endif
    if (__builtin_expect(!vec_any((ivec)is_hard), 1)) return result;
    for (int i = 0; i < WIDE_LANES; i++) result[i] = is_hard[i] ? pow(x[i], y[i]) : result[i];
    return result;
}

/* sin(x + quarter_turns * pi / 2) for 0 <= x < 2^20. The first two parts of pi / 2 have 33 bits each. */
WK_INLINE dvec wide_shifted_sin(dvec x, unsigned quarter_turns) {
    static const double odd[] = {-0.16666666666666666,   0.008333333333330946,    -0.000198412698367542,
                                 2.7557316100283695e-06, -2.5051131372218632e-08, 1.5918095236696272e-10};
    static const double even[] = {0.041666666666666664,    -0.0013888888888887395, 2.480158729876295e-05,
                                  -2.7557317270310505e-07, 2.087614597263484e-09,  -1.1382611119011385e-11};
    dvec shifted = dvec_fma(x, dvec_splat(2 / PI), dvec_splat(WIDE_ROUNDER)), n = shifted - WIDE_ROUNDER;
    dvec r = x - n * 0x1.921fb544p0 - n * 0x1.0b4611a6p-34 - n * 0x1.3198a2e037073p-69;
    dvec square = wide_normal_square(r), cube = square * dvec_keep(square > 0x1p-120, r);
    dvec sine = dvec_fma(wide_polynomial(square, odd, WK_COUNT_OF(odd)), cube, r);
    dvec cosine =
        1 + square * dvec_fma(wide_polynomial(square, even, WK_COUNT_OF(even)), square, dvec_splat(-0.5));
    qvec quadrant = (qvec)shifted + quarter_turns;
    return (dvec)((qvec)dvec_select((wide_mask)((quadrant & 1) - 1), sine, cosine) ^ ((quadrant & 2) << 62));
}

WK_INLINE dvec with_huge_wide_angles(dvec result, dvec x, double (*function)(double)) {
    wide_mask huge = dvec_abs(x) >= 0x1p20;
    if (__builtin_expect(!vec_any((ivec)huge), 1)) return result;
    for (int i = 0; i < WIDE_LANES; i++) result[i] = huge[i] ? function(x[i]) : result[i];
    return result;
}

WK_INLINE dvec dvec_sin(dvec x) {
    return with_huge_wide_angles((dvec)((qvec)wide_shifted_sin(dvec_abs(x), 0) ^ ((qvec)x & WIDE_SIGN_BIT)),
                                 x, sin);
}

WK_INLINE dvec dvec_cos(dvec x) { return with_huge_wide_angles(wide_shifted_sin(dvec_abs(x), 1), x, cos); }

WK_INLINE dvec dvec_atan2(dvec y, dvec x) {
    static const double terms[] = {-0.3333333333333333,    0.19999999999999554,   -0.14285714285648404,
                                   0.11111111107234799,    -0.09090908969557403,  0.07692305354678655,
                                   -0.06666636435777692,   0.05882074956371294,   -0.05261265735709454,
                                   0.04752086773576656,    -0.04308119655330471,  0.03872640214042632,
                                   -0.033750132001619734,  0.027567942297344678,  -0.020238706986393514,
                                   0.012756172907694298,   -0.006575683344151699, 0.002622977891906089,
                                   -0.0007518472526973822, 0.0001368724853148122, -1.1832505417555692e-05};
    dvec rise = dvec_abs(y), run = dvec_abs(x);
    wide_mask is_steep = rise > run;
    dvec ratio = dvec_select(is_steep, run, rise) / dvec_select(is_steep, rise, run);
    dvec square = wide_normal_square(ratio);
    dvec angle = dvec_fma(wide_polynomial(square, terms, WK_COUNT_OF(terms)) * square, ratio, ratio);
    angle = dvec_select(rise == run, dvec_keep(run > 0, dvec_splat(PI / 4)), dvec_at_most(angle, PI / 4));
    angle = dvec_select(is_steep, PI / 2 - angle, angle);
    return dvec_with_sign(dvec_select(-(wide_mask)((qvec)x >> 63), PI - angle, angle), y);
}

WK_INLINE dvec dvec_rem(dvec x, dvec y) {
    dvec a = dvec_abs(x), b = dvec_abs(y), quotient = a / b;
    dvec rest = dvec_fma(WIDE_ROUNDER - (quotient + WIDE_ROUNDER), b, a);
    dvec result = dvec_with_sign(rest + dvec_keep(rest < 0, b), x);
#if defined(WK_BUILD_PORTABLE)
    wide_mask is_hard = ~(wide_mask){0};
#else
    wide_mask is_hard = ~((quotient < 0x1p50) & (b < INFINITY));
#endif
    if (__builtin_expect(!vec_any((ivec)is_hard), 1)) return result;
    for (int i = 0; i < WIDE_LANES; i++) result[i] = is_hard[i] ? fmod(x[i], y[i]) : result[i];
    return result;
}

#endif
