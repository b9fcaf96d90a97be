/* The one description of the float64 functions that the CPU's interpreter and the CUDA target share, by the
 * methods of their float32 namesakes. As in float_ops.h, each step is a call, which dvec_math.h defines to
 * compute and cuda/functions.c to emit an instruction. The polynomials are Chebyshev fits, lowest power
 * first. */
#ifndef WK_KERNELS_DOUBLE_OPS_H
#define WK_KERNELS_DOUBLE_OPS_H

#include "base/numbers.h"
#include <math.h>

/* The ops of ops.def with one operand that are a dvec_ function here. */
/* clang-format off */
#define WK_DOUBLE_OPS(X) \
    X(exp) X(exp2) X(expm1) X(log) X(log2) X(log10) X(log1p) X(erf) X(erfc) X(tanh) \
    X(sigmoid) X(silu) X(gelu) X(gelu_tanh)
/* clang-format on */

#define PI 3.141592653589793
#define LN2 0.6931471805599453
#define WIDE_SIGN_BIT (UINT64_C(1) << 63)
/* Adding this rounds a number below 2^51 to an integer, which then stands in the sum's low bits. */
#define WIDE_ROUNDER 0x1.8p52
#define WIDE_LN2_HIGH 0x1.62e42feep-1
#define WIDE_LN2_LOW 0x1.a39ef35793c76p-33
#define WIDE_LOG2_E 1.4426950408889634

WK_INLINE dvec dvec_plus(dvec x, double addend) { return dvec_add(x, dvec_splat(addend)); }
WK_INLINE dvec dvec_times(dvec x, double factor) { return dvec_mul(x, dvec_splat(factor)); }
WK_INLINE dvec dvec_from(double minuend, dvec x) { return dvec_sub(dvec_splat(minuend), x); }
WK_INLINE wide_mask dvec_is_below(dvec x, double bound) { return dvec_lt(x, dvec_splat(bound)); }
WK_INLINE wide_mask dvec_is_above(dvec x, double bound) { return dvec_lt(dvec_splat(bound), x); }
WK_INLINE dvec dvec_abs(dvec x) { return dvec_and(x, dvec_bits(~WIDE_SIGN_BIT)); }
WK_INLINE dvec dvec_sign_of(dvec x) { return dvec_and(x, dvec_bits(WIDE_SIGN_BIT)); }
WK_INLINE dvec dvec_with_sign(dvec magnitude, dvec sign) { return dvec_or(magnitude, dvec_sign_of(sign)); }
/* Both leave NaN. */
WK_INLINE dvec dvec_at_most(dvec x, double high) {
    return dvec_select(dvec_is_above(x, high), dvec_splat(high), x);
}
WK_INLINE dvec dvec_between(dvec x, double low, double high) {
    return dvec_at_most(dvec_select(dvec_is_below(x, low), dvec_splat(low), x), high);
}

WK_INLINE dvec wide_normal_square(dvec x) {
    x = dvec_plus(x, 0x1p-120);
    return dvec_mul(x, x);
}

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
    dvec r = dvec_add(high, low);
    return dvec_add(high, dvec_fma(wide_exp_tail(r), wide_normal_square(r), low));
}

/* The integer nearest to x times the factor. `shifted` is that plus WIDE_ROUNDER. */
WK_INLINE dvec wide_nearest(dvec x, double factor, dvec *shifted) {
    *shifted = dvec_fma(x, dvec_splat(factor), dvec_splat(WIDE_ROUNDER));
    return dvec_plus(*shifted, -WIDE_ROUNDER);
}

/* exp(x) = 2^n (1 + excess). Returns the excess; `shifted` is n + WIDE_ROUNDER. */
WK_INLINE dvec wide_excess(dvec x, dvec *shifted) {
    dvec n = wide_nearest(x, WIDE_LOG2_E, shifted);
    return wide_expm1_near_zero(dvec_fma(n, dvec_splat(-WIDE_LN2_HIGH), x), dvec_times(n, -WIDE_LN2_LOW));
}

WK_INLINE dvec wide_power_of_two(dvec n, int bias) {
    return dvec_shift_left(dvec_add_bits(n, dvec_bits(1023 + (uint64_t)bias)), 52);
}

WK_INLINE dvec wide_scaled_exp(dvec excess, dvec shifted, wide_mask nonzero) {
    dvec half = dvec_shift_right(shifted, 1);
    dvec first = wide_power_of_two(half, 0), second = wide_power_of_two(dvec_sub_bits(shifted, half), 0);
    return dvec_mul(dvec_fma(excess, first, first), dvec_keep(nonzero, second));
}

WK_INLINE dvec dvec_exp(dvec x) {
    dvec shifted, excess = wide_excess(dvec_between(x, -746, 710), &shifted);
    return wide_scaled_exp(excess, shifted, dvec_is_above(x, -746));
}

WK_INLINE dvec dvec_exp2(dvec x) {
    dvec bounded = dvec_between(x, -1076, 1025), shifted = dvec_plus(bounded, WIDE_ROUNDER);
    dvec fraction = dvec_sub(bounded, dvec_plus(shifted, -WIDE_ROUNDER));
    dvec excess = wide_expm1_near_zero(dvec_times(fraction, LN2), dvec_splat(0));
    return wide_scaled_exp(excess, shifted, dvec_is_above(x, -1076));
}

WK_INLINE dvec wide_scaled_expm1(dvec x, int bias) {
    dvec shifted, excess = wide_excess(x, &shifted), scale = wide_power_of_two(shifted, bias);
    return dvec_fma(excess, scale, dvec_plus(scale, -ldexp(1, bias)));
}

WK_INLINE dvec wide_unless_tiny(dvec x, dvec value) {
    return dvec_select(dvec_is_below(dvec_abs(x), 0x1p-54), x, value);
}

WK_INLINE dvec dvec_expm1(dvec x) {
    return wide_unless_tiny(x, dvec_times(wide_scaled_expm1(dvec_between(x, -40, 710), -1), 2));
}

WK_INLINE dvec dvec_tanh(dvec x) {
    dvec magnitude = dvec_abs(x),
         grown = wide_scaled_expm1(dvec_times(dvec_between(magnitude, 1e-8, 20), 2), 0);
    dvec quotient = dvec_div(grown, dvec_plus(grown, 2));
    return dvec_with_sign(dvec_select(dvec_lt(quotient, magnitude), quotient, magnitude), x);
}

WK_INLINE dvec dvec_sigmoid(dvec x) { return dvec_div(dvec_splat(1), dvec_plus(dvec_exp(dvec_neg(x)), 1)); }
WK_INLINE dvec dvec_silu(dvec x) { return dvec_div(x, dvec_plus(dvec_exp(dvec_neg(x)), 1)); }
WK_INLINE dvec dvec_gelu_tanh(dvec x) {
    dvec cubic = dvec_fma(dvec_times(wide_normal_square(x), 0.044715), x, x);
    return dvec_div(x, dvec_plus(dvec_exp(dvec_times(cubic, -1.5957691216057308)), 1));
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
    dvec sum = wide_polynomial(dvec_div(dvec_plus(a, -4), dvec_plus(a, 4)), terms, WK_COUNT_OF(terms));
    return dvec_div(dvec_plus(sum, 1), dvec_plus(dvec_times(a, 2), 1));
}

WK_INLINE dvec dvec_erfc(dvec x) {
    dvec a = dvec_between(dvec_abs(x), 0x1p-60, 27.5), high = dvec_and(a, dvec_bits(UINT64_MAX << 27));
    dvec excess = dvec_mul(dvec_sub(high, a), dvec_add(a, high)), scaled = wide_scaled_tail(a);
    dvec correction =
        dvec_mul(excess, dvec_plus(dvec_mul(excess, dvec_plus(dvec_times(excess, 1.0 / 6), 0.5)), 1));
    dvec tail = dvec_mul(dvec_fma(correction, scaled, scaled), dvec_exp(dvec_mul(dvec_neg(high), high)));
    return dvec_select(dvec_is_below(x, 0), dvec_from(2, tail), tail);
}

WK_INLINE dvec dvec_erf(dvec x) {
    static const double terms[] = {0.12837916709551256,     -0.37612638903183543,   0.11283791670945006,
                                   -0.02686617064323777,    0.0052239776071164225,  -0.0008548325975389692,
                                   0.00012055294904839707,  -1.492473690741966e-05, 1.6447424703317362e-06,
                                   -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10};
    dvec a = dvec_at_most(dvec_abs(x), 6), square = wide_normal_square(a);
    dvec result = dvec_fma(wide_polynomial(square, terms, WK_COUNT_OF(terms)), a, a);
    wide_mask is_far = dvec_le(dvec_splat(1), a);
    if (dvec_may_hold(is_far)) {
        dvec shifted, excess = wide_excess(dvec_neg(square), &shifted);
        dvec scaled = dvec_mul(wide_scaled_tail(a), wide_power_of_two(shifted, 0));
        result = dvec_select(is_far, dvec_from(1, dvec_fma(excess, scaled, scaled)), result);
    }
    return dvec_with_sign(result, x);
}

WK_INLINE dvec dvec_gelu(dvec x) {
    return dvec_mul(dvec_times(x, 0.5), dvec_erfc(dvec_times(x, -0.7071067811865476)));
}

/* The f for which a normal x is 2^exponent (1 + f), with 1 + f between the roots of 1/2 and 2. */
WK_INLINE dvec wide_split_exponent(dvec x, dvec *exponent) {
    const uint64_t root_of_half = 0x3fe6a09e667f3bcd, one = 0x3ff0000000000000,
                   fraction = (UINT64_C(1) << 52) - 1;
    dvec bits = dvec_add_bits(x, dvec_bits(one - root_of_half));
    *exponent = dvec_plus(dvec_or(dvec_shift_right(bits, 52), dvec_splat(0x1p52)), -(0x1p52 + 1023));
    return dvec_plus(dvec_add_bits(dvec_and(bits, dvec_bits(fraction)), dvec_bits(root_of_half)), -1);
}

/* The same for any positive x. */
WK_INLINE dvec wide_split_any_exponent(dvec x, dvec *exponent) {
    wide_mask subnormal = dvec_is_below(x, 0x1p-1022);
    dvec f = wide_split_exponent(dvec_select(subnormal, dvec_times(x, 0x1p52), x), exponent);
    *exponent = dvec_sub(*exponent, dvec_keep(subnormal, dvec_splat(52)));
    return f;
}

/* (log(x) + correction) * per_nat, where high + low is that of 2. */
WK_INLINE dvec wide_log(dvec x, dvec correction, double high, double low, double per_nat) {
    static const double terms[] = {0.666666666666667,   0.3999999999989945,  0.28571428626001427,
                                   0.22222211130560726, 0.18182889433757515, 0.15331711346672997,
                                   0.14616576421644387};
    dvec exponent, f = wide_split_any_exponent(x, &exponent), s = dvec_div(f, dvec_plus(f, 2)),
                   square = dvec_mul(s, s);
    dvec rest = dvec_fma(s, dvec_fma(wide_polynomial(square, terms, WK_COUNT_OF(terms)), square, dvec_neg(f)),
                         correction);
    dvec small = dvec_fma(dvec_add(f, rest), dvec_splat(per_nat), dvec_times(exponent, low));
    dvec result = dvec_select(dvec_is_below(x, INFINITY), dvec_fma(exponent, dvec_splat(high), small), x);
    return dvec_select(dvec_eq(x, dvec_splat(0)), dvec_splat(-INFINITY),
                       dvec_nan_where(dvec_is_below(x, 0), result));
}

WK_INLINE dvec dvec_log(dvec x) { return wide_log(x, dvec_splat(0), WIDE_LN2_HIGH, WIDE_LN2_LOW, 1); }
WK_INLINE dvec dvec_log2(dvec x) { return wide_log(x, dvec_splat(0), 1, 0, WIDE_LOG2_E); }
WK_INLINE dvec dvec_log10(dvec x) {
    return wide_log(x, dvec_splat(0), 0x1.34413509f6p-2, 0x1.9fef311f12b36p-42, 0.4342944819032518);
}

WK_INLINE dvec dvec_log1p(dvec x) {
    dvec sum = dvec_plus(x, 1), correction = dvec_div(dvec_sub(x, dvec_plus(sum, -1)), sum);
    return wide_unless_tiny(x, wide_log(sum, correction, WIDE_LN2_HIGH, WIDE_LN2_LOW, 1));
}

/* A number as an unrounded sum, for more bits than a double has. */
typedef struct {
    dvec high, low;
} dvec_sum;

/* `larger` is so in magnitude, or 0. */
WK_INLINE dvec_sum exact_sum(dvec larger, dvec smaller) {
    dvec high = dvec_add(larger, smaller);
    return (dvec_sum){high, dvec_add(dvec_sub(larger, high), smaller)};
}

/* Needs an FMA that rounds once. */
WK_INLINE dvec_sum precise_product(dvec_sum x, dvec y) {
    dvec high = dvec_mul(x.high, y);
    return (dvec_sum){high, dvec_fma(x.low, y, dvec_fma(x.high, y, dvec_neg(high)))};
}

/* log(2^exponent (1 + f)) to 64 bits, by the series of 2 atanh(s) with s = f / (2 + f). */
WK_INLINE dvec_sum wide_precise_log(dvec f, dvec exponent) {
    static const double terms[] = {2.0 / 5,  2.0 / 7,  2.0 / 9,  2.0 / 11, 2.0 / 13, 2.0 / 15,
                                   2.0 / 17, 2.0 / 19, 2.0 / 21, 2.0 / 23, 2.0 / 25};
    const double lost_of_two_thirds = 0x1p-53 / 3;
    dvec_sum divisor = exact_sum(dvec_splat(2), f);
    dvec inverse = dvec_div(dvec_splat(1), divisor.high), s = dvec_mul(f, inverse), negated = dvec_neg(s);
    dvec lost_of_s = dvec_mul(dvec_fma(negated, divisor.low, dvec_fma(negated, divisor.high, f)), inverse);
    dvec square = dvec_mul(s, s);
    dvec_sum cube = precise_product((dvec_sum){square, dvec_fma(s, s, dvec_neg(square))}, s),
             second = precise_product(cube, dvec_splat(2.0 / 3)),
             series = exact_sum(dvec_add(s, s), second.high),
             whole = exact_sum(dvec_times(exponent, WIDE_LN2_HIGH), series.high);
    dvec slope = dvec_plus(dvec_fma(square, square, square), 1),
         small = dvec_fma(dvec_add(lost_of_s, lost_of_s), slope,
                          dvec_fma(exponent, dvec_splat(WIDE_LN2_LOW), second.low)),
         rest = dvec_fma(wide_polynomial(square, terms, WK_COUNT_OF(terms)), square,
                         dvec_splat(lost_of_two_thirds));
    return exact_sum(whole.high, dvec_fma(rest, cube.high, dvec_add(small, dvec_add(series.low, whole.low))));
}

/* exp(x) / 2^n, to 55 bits before its one rounding; `shifted` is n + WIDE_ROUNDER. */
WK_INLINE dvec wide_precise_exp(dvec_sum x, dvec *shifted) {
    dvec n = wide_nearest(x.high, WIDE_LOG2_E, shifted);
    dvec_sum r = exact_sum(dvec_fma(n, dvec_splat(-WIDE_LN2_HIGH), x.high),
                           dvec_fma(n, dvec_splat(-WIDE_LN2_LOW), x.low)),
             line = exact_sum(dvec_splat(1), r.high);
    dvec small =
        dvec_fma(wide_exp_tail(r.high), wide_normal_square(r.high), dvec_fma(r.low, line.high, line.low));
    return dvec_add(line.high, small);
}

/* x - n pi / 2 for 0 <= x < 2^20, with the nearest n in the low bits of `quadrant`. The first two parts of
 * pi / 2 have 33 bits each. */
WK_INLINE dvec wide_reduced_angle(dvec x, dvec *quadrant) {
    dvec n = wide_nearest(x, 2 / PI, quadrant), r = dvec_sub(x, dvec_times(n, 0x1.921fb544p0));
    return dvec_sub(dvec_sub(r, dvec_times(n, 0x1.0b4611a6p-34)), dvec_times(n, 0x1.3198a2e037073p-69));
}

/* sin(r + (quadrant + quarter_turns) pi / 2), for such an r. */
WK_INLINE dvec wide_shifted_sin(dvec r, dvec quadrant, unsigned quarter_turns) {
    static const double odd[] = {-0.16666666666666666,   0.008333333333330946,    -0.000198412698367542,
                                 2.7557316100283695e-06, -2.5051131372218632e-08, 1.5918095236696272e-10};
    static const double even[] = {0.041666666666666664,    -0.0013888888888887395, 2.480158729876295e-05,
                                  -2.7557317270310505e-07, 2.087614597263484e-09,  -1.1382611119011385e-11};
    dvec square = wide_normal_square(r),
         cube = dvec_mul(square, dvec_keep(dvec_is_above(square, 0x1p-120), r));
    dvec sine = dvec_fma(wide_polynomial(square, odd, WK_COUNT_OF(odd)), cube, r);
    dvec curve = dvec_fma(wide_polynomial(square, even, WK_COUNT_OF(even)), square, dvec_splat(-0.5));
    quadrant = dvec_add_bits(quadrant, dvec_bits(quarter_turns));
    dvec value = dvec_select(dvec_is_negative(dvec_shift_left(quadrant, 63)),
                             dvec_plus(dvec_mul(square, curve), 1), sine);
    return dvec_xor(value, dvec_sign_of(dvec_shift_left(quadrant, 62)));
}

WK_INLINE dvec dvec_atan2(dvec y, dvec x) {
    static const double terms[] = {-0.3333333333333333,    0.19999999999999554,   -0.14285714285648404,
                                   0.11111111107234799,    -0.09090908969557403,  0.07692305354678655,
                                   -0.06666636435777692,   0.05882074956371294,   -0.05261265735709454,
                                   0.04752086773576656,    -0.04308119655330471,  0.03872640214042632,
                                   -0.033750132001619734,  0.027567942297344678,  -0.020238706986393514,
                                   0.012756172907694298,   -0.006575683344151699, 0.002622977891906089,
                                   -0.0007518472526973822, 0.0001368724853148122, -1.1832505417555692e-05};
    dvec rise = dvec_abs(y), run = dvec_abs(x);
    wide_mask is_steep = dvec_lt(run, rise);
    dvec ratio = dvec_div(dvec_select(is_steep, run, rise), dvec_select(is_steep, rise, run));
    dvec square = wide_normal_square(ratio);
    dvec angle = dvec_fma(dvec_mul(wide_polynomial(square, terms, WK_COUNT_OF(terms)), square), ratio, ratio);
    angle = dvec_select(dvec_eq(rise, run), dvec_keep(dvec_is_above(run, 0), dvec_splat(PI / 4)),
                        dvec_at_most(angle, PI / 4));
    angle = dvec_select(is_steep, dvec_from(PI / 2, angle), angle);
    return dvec_with_sign(dvec_select(dvec_is_negative(x), dvec_from(PI, angle), angle), y);
}

/* C's fmod of two magnitudes whose quotient is below 2^50. Needs an FMA that rounds once. */
WK_INLINE dvec wide_remainder(dvec a, dvec b, dvec quotient) {
    dvec rest = dvec_fma(dvec_from(WIDE_ROUNDER, dvec_plus(quotient, WIDE_ROUNDER)), b, a);
    return dvec_add(rest, dvec_keep(dvec_is_below(rest, 0), b));
}

#endif
