/* The one description of the float32 ops that the interpreter, the JIT and the CUDA target share. It has no
 * operator: each step is a call, which vec_math.h defines to compute, and jit/float_ops.c and
 * cuda/functions.c to emit an instruction. Include one of those. docs/numerics.md states the errors, which
 * hold with and without a fused multiply-add.
 *
 * The polynomials are weighted minimax fits, lowest power first; each coefficient was rounded to float32
 * before the higher ones were fitted again. */
#ifndef WK_KERNELS_FLOAT_OPS_H
#define WK_KERNELS_FLOAT_OPS_H

#include "base/numbers.h"
#include <math.h>

/* The ops of ops.def that are a vec_ function here or among the steps, by their number of operands. */
/* clang-format off */
#define WK_FLOAT_FUNCTIONS(UNARY) \
    UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(erf) UNARY(tanh) \
    UNARY(sigmoid) UNARY(silu) UNARY(gelu) UNARY(gelu_tanh) UNARY(hardswish)
#define WK_FLOAT_OPS(UNARY, BINARY, TERNARY) \
    UNARY(neg) UNARY(abs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(round) UNARY(sqrt) \
    WK_FLOAT_FUNCTIONS(UNARY) \
    BINARY(add) BINARY(sub) BINARY(mul) BINARY(div) BINARY(maximum) BINARY(minimum) \
    BINARY(eq) BINARY(ne) BINARY(lt) BINARY(le) \
    TERNARY(fma) TERNARY(clamp)
/* clang-format on */

#define SIGN_BIT 0x80000000u
/* Adding this rounds a number below 2^22 to an integer, which then stands in the sum's low bits. */
#define ROUNDER 0x1.8p23f
/* The same, with the bias of an exponent: those bits, shifted into its place, make a power of two. */
#define BIASED_ROUNDER (ROUNDER + 127)
#define LOG2_E 1.44269504f
/* ln 2 in two parts; the first is short enough for its product with an exponent to be exact. */
#define LN2_HIGH 0x1.62e4p-1f
#define LN2_LOW 1.42860677e-06f

WK_INLINE vec vec_neg(vec x) { return vec_xor(x, vec_bits(SIGN_BIT)); }
WK_INLINE vec vec_abs(vec x) { return vec_and(x, vec_bits(~SIGN_BIT)); }
WK_INLINE vec vec_with_sign(vec magnitude, vec sign) {
    return vec_or(magnitude, vec_and(sign, vec_bits(SIGN_BIT)));
}
WK_INLINE vec vec_between(vec x, float low, float high) {
    return vec_clamp(x, vec_splat(low), vec_splat(high));
}
WK_INLINE ivec vec_is_nan(vec x) { return vec_ne(x, x); }
WK_INLINE ivec vec_is_below(vec x, float bound) { return vec_lt(x, vec_splat(bound)); }

/* NaN if either operand is: the instruction passes on a NaN `b`. */
WK_INLINE vec vec_maximum(vec a, vec b) { return vec_nan_where(vec_is_nan(a), vec_greater(a, b)); }
WK_INLINE vec vec_minimum(vec a, vec b) { return vec_nan_where(vec_is_nan(a), vec_lesser(a, b)); }

/* x itself from 2^-25 on. A tinier x's square is then not subnormal, which some processors take very long
 * over. */
WK_INLINE vec nudged(vec x) { return vec_add(x, vec_splat(0x1p-50f)); }

/* For a term of higher order, which is lost where the nudge shows. */
WK_INLINE vec normal_square(vec x) {
    x = nudged(x);
    return vec_mul(x, x);
}

WK_INLINE vec polynomial(vec x, const float *coefficients, int count) {
    vec sum = vec_splat(coefficients[count - 1]);
    WK_UNROLL for (int i = count - 2; i >= 0; i--) sum = vec_fma(sum, x, vec_splat(coefficients[i]));
    return sum;
}

/* x = n ln 2 + r with |r| <= ln 2 / 2. Returns r; `shifted` is n + ROUNDER. */
WK_INLINE vec reduce_by_ln2(vec x, vec *shifted) {
    *shifted = vec_fma(x, vec_splat(LOG2_E), vec_splat(ROUNDER));
    vec n = vec_sub(*shifted, vec_splat(ROUNDER));
    return vec_fma(n, vec_splat(-LN2_LOW), vec_fma(n, vec_splat(-LN2_HIGH), x));
}

/* Of (exp(r) - 1 - r) / r^2. */
static const float expm1_terms[] = {0.49999997f, 0.166665465f, 0.0416674353f, 0.00836625881f, 0.00138706458f};

/* exp(r) - 1 for |r| <= ln 2 / 2. */
WK_INLINE vec expm1_near_zero(vec r) {
    vec sum = polynomial(r, expm1_terms, WK_COUNT_OF(expm1_terms));
    return vec_fma(sum, vec_mul(r, r), r);
}

/* 2^(n + bias), where n is an integer in the low bits; the result must be a normal number. */
WK_INLINE vec power_of_two(vec n, int bias) {
    return vec_shift_left(vec_add_bits(n, vec_bits((uint32_t)(127 + bias))), 23);
}

/* exp(r) * 2^n. Two factors reach subnormal results and infinity with one rounding. Where `argument` is not
 * above `lowest`, it gives 0 without an underflow. */
WK_INLINE vec scaled_exp(vec r, vec shifted, vec argument, float lowest) {
    vec excess = expm1_near_zero(nudged(r));
    vec half = vec_shift_right(shifted, 1), rest = vec_sub_bits(shifted, half);
    vec first = power_of_two(half, 0), scaled = vec_fma(excess, first, first), second = power_of_two(rest, 0);
    return vec_mul(scaled, vec_keep(vec_lt(vec_splat(lowest), argument), second));
}

WK_INLINE vec vec_exp(vec x) {
    vec shifted, r = reduce_by_ln2(vec_between(x, -104, 89), &shifted);
    return scaled_exp(r, shifted, x, -104);
}

/* exp(x) for -87 <= x <= 88. */
WK_INLINE vec exp_in_range(vec x) {
    vec shifted, excess = expm1_near_zero(reduce_by_ln2(x, &shifted)), scale = power_of_two(shifted, 0);
    return vec_fma(excess, scale, scale);
}

/* (exp(x) - 1) * 2^bias, where 2^bias * exp(x) is well inside the normal numbers. */
WK_INLINE vec scaled_expm1(vec x, int bias) {
    vec shifted, excess = expm1_near_zero(reduce_by_ln2(x, &shifted)), scale = power_of_two(shifted, bias);
    return vec_fma(excess, scale, vec_sub(scale, vec_splat(ldexpf(1, bias))));
}

WK_INLINE vec unless_tiny(vec x, vec value) {
    return vec_select(vec_is_below(vec_abs(x), 0x1p-25f), x, value);
}

WK_INLINE vec vec_expm1(vec x) {
    return unless_tiny(x, vec_mul(scaled_expm1(nudged(vec_between(x, -20, 89)), -1), vec_splat(2)));
}

/* The quotient's error could take it above the argument. Below 2^-12, the result is the argument. */
WK_INLINE vec vec_tanh(vec x) {
    vec magnitude = vec_abs(x), two = vec_splat(2);
    vec grown = scaled_expm1(vec_mul(vec_between(magnitude, 0x1p-12f, 10), two), 0);
    return vec_with_sign(vec_lesser(vec_div(grown, vec_add(grown, two)), magnitude), x);
}

/* 1 + exp(-x). Below -88.4 the power of two is infinite. */
WK_INLINE vec logistic_divisor(vec x) {
    static const float terms[] = {
        1, -1, 0.49999994f, -0.166665211f, 0.0416682772f, -0.00836868864f, 0.0013819884f};
    x = vec_between(x, -89, 20);
    vec shifted = vec_fma(x, vec_splat(-LOG2_E), vec_splat(BIASED_ROUNDER));
    vec n = vec_sub(shifted, vec_splat(BIASED_ROUNDER));
    vec r = vec_fma(n, vec_splat(LN2_LOW), vec_fma(n, vec_splat(LN2_HIGH), x));
    vec decay = polynomial(r, terms, WK_COUNT_OF(terms));
    return vec_fma(decay, vec_shift_left(shifted, 23), vec_splat(1));
}

WK_INLINE vec vec_sigmoid(vec x) { return vec_div(vec_splat(1), logistic_divisor(x)); }
WK_INLINE vec vec_silu(vec x) { return vec_div(x, logistic_divisor(x)); }

/* (1 + tanh u) / 2 is the sigmoid of 2u, and 2u = 2 sqrt(2 / pi) (x + 0.044715 x^3). */
WK_INLINE vec vec_gelu_tanh(vec x) {
    vec slope = vec_fma(normal_square(x), vec_splat(0.0713548163f), vec_splat(1.59576912f));
    return vec_div(x, logistic_divisor(vec_mul(x, slope)));
}

WK_INLINE vec vec_hardswish(vec x) {
    return vec_div(vec_mul(x, vec_between(vec_add(x, vec_splat(3)), 0, 6)), vec_splat(6));
}

/* x times the normal distribution function, whose tail beyond |x| is 2^polynomial. */
WK_INLINE vec vec_gelu(vec x) {
    static const float terms[] = {-1.0f,          -1.15110636f,     -0.459193915f,    -0.0525531061f,
                                  0.00716610672f, -0.000231808444f, -0.000139909869f, 2.81142002e-05f,
                                  -1.7629277e-06f};
    static const float exp2_terms[] = {
        1, 0.693147182f, 0.240226477f, 0.0555035993f, 0.00961850677f, 0.00133908086f, 0.000153260073f};
    vec magnitude = vec_abs(x);
    vec exponent = polynomial(vec_lesser(vec_splat(6), magnitude), terms, WK_COUNT_OF(terms));
    vec shifted = vec_add(exponent, vec_splat(BIASED_ROUNDER));
    vec fraction = vec_sub(exponent, vec_sub(shifted, vec_splat(BIASED_ROUNDER)));
    vec scale = vec_keep(vec_is_below(magnitude, 6), vec_shift_left(shifted, 23));
    vec tail = vec_mul(polynomial(fraction, exp2_terms, WK_COUNT_OF(exp2_terms)), scale);
    return vec_mul(x, vec_select(vec_lt(vec_splat(0), x), vec_sub(vec_splat(1), tail), tail));
}

/* Below 1, x + x * polynomial(x^2); from there, 1 - exp(polynomial(x - 1)), which rounds to 1 from 4 on. */
WK_INLINE vec vec_erf(vec x) {
    static const float near[] = {0.128379166f,   -0.376126289f,    0.112836182f,   -0.026855126f,
                                 0.00519073382f, -0.000803076138f, 7.92036808e-05f};
    static const float far[] = {-1.84960556f,   -2.63896298f,    -0.843168676f,  -0.0412792973f,
                                0.00948454533f, -0.00150614721f, 9.69771718e-05f};
    vec magnitude = vec_lesser(vec_splat(4), vec_abs(x)), one = vec_splat(1);
    vec large = vec_sub(one, exp_in_range(polynomial(vec_sub(magnitude, one), far, WK_COUNT_OF(far))));
    vec small = vec_fma(polynomial(normal_square(magnitude), near, WK_COUNT_OF(near)), magnitude, magnitude);
    return vec_with_sign(vec_select(vec_is_below(magnitude, 1), small, large), x);
}

/* A positive x = 2^exponent (1 + f) with sqrt(1/2) <= 1 + f < sqrt(2). Returns f. */
WK_INLINE vec split_exponent(vec x, vec *exponent) {
    const uint32_t root_of_half = 0x3f3504f3, fraction = 0x007fffff;
    ivec subnormal = vec_is_below(x, 0x1p-126f);
    vec bits = vec_sub_bits(vec_select(subnormal, vec_mul(x, vec_splat(0x1p23f)), x), vec_bits(root_of_half));
    *exponent = vec_from_integer(vec_sub_bits(vec_shift_signed(bits, 23), vec_keep(subnormal, vec_bits(23))));
    return vec_sub(vec_add_bits(vec_and(bits, vec_bits(fraction)), vec_bits(root_of_half)), vec_splat(1));
}

/* `logarithm`, but where x is not positive and finite. */
WK_INLINE vec with_special_logarithms(vec x, vec logarithm) {
    vec result = vec_select(vec_is_below(x, INFINITY), logarithm, x);
    result = vec_nan_where(vec_is_below(x, 0), result);
    return vec_select(vec_eq(x, vec_splat(0)), vec_splat(-INFINITY), result);
}

/* log(x) + correction, where the correction is far smaller than the result. */
WK_INLINE vec corrected_log(vec x, vec correction) {
    static const float terms[] = {-0.5f,        0.333333313f,  -0.250008225f, 0.200012505f,  -0.166233167f,
                                  0.142012626f, -0.131601483f, 0.12764892f,   -0.0763854906f};
    vec exponent, f = split_exponent(x, &exponent), sum = polynomial(f, terms, WK_COUNT_OF(terms));
    vec small = vec_fma(sum, vec_mul(f, f), vec_fma(exponent, vec_splat(LN2_LOW), correction));
    return with_special_logarithms(x, vec_fma(exponent, vec_splat(LN2_HIGH), vec_add(f, small)));
}

WK_INLINE vec vec_log(vec x) { return corrected_log(x, vec_splat(0)); }

/* The correction makes up for the rounding of 1 + x. */
WK_INLINE vec vec_log1p(vec x) {
    vec one = vec_splat(1), sum = vec_add(x, one);
    return unless_tiny(x, corrected_log(sum, vec_div(vec_sub(x, vec_sub(sum, one)), sum)));
}

#endif
