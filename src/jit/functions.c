/* The float32 functions of kernels/math/vec_math.h, which explains them, with the same roundings. */
#include "base/numbers.h"
#include "ir/ops.h"
#include "jit/section.h"
#include "kernels/math/math_constants.h"
#include <math.h>

#define OP(name, a, b) wk_vector_op(d, WK_V_##name, a, b, 0)
#define FMA(a, b, c) wk_vector_op(d, WK_V_FMA, a, b, c)
#define SELECT(mask, yes, no) wk_vector_op(d, WK_V_SELECT, mask, yes, no)
#define REAL(number) wk_vector_real(d, number)
#define BITS(bits) wk_vector_bits(d, bits)
#define POLYNOMIAL(x, terms) polynomial(d, x, terms, WK_COUNT_OF(terms))

static int magnitude_of(wk_draft *d, int x) { return OP(AND, x, BITS(~SIGN_BIT)); }
static int with_sign(wk_draft *d, int magnitude, int x) {
    return OP(OR, magnitude, OP(AND, x, BITS(SIGN_BIT)));
}

static int between(wk_draft *d, int x, float low, float high) {
    return OP(LESSER, REAL(high), OP(GREATER, REAL(low), x));
}

static int polynomial(wk_draft *d, int x, const float *coefficients, int count) {
    int sum = REAL(coefficients[count - 1]);
    for (int i = count - 2; i >= 0; i--) sum = FMA(sum, x, REAL(coefficients[i]));
    return sum;
}

/* exp(x) = 2^n (1 + excess), where `shifted` is n + ROUNDER. */
typedef struct {
    int shifted, excess;
} exponential;

static exponential split_exp(wk_draft *d, int x) {
    int shifted = FMA(x, REAL(LOG2_E), REAL(ROUNDER)), n = OP(SUB, shifted, REAL(ROUNDER));
    int r = FMA(n, REAL(-LN2_LOW), FMA(n, REAL(-LN2_HIGH), x)), sum = POLYNOMIAL(r, expm1_terms);
    return (exponential){shifted, FMA(sum, OP(MUL, r, r), r)};
}

static int power_of_two(wk_draft *d, int n, int bias) {
    return wk_vector_shift(d, WK_V_SHIFT_LEFT, OP(I_ADD, n, BITS((uint32_t)(127 + bias))), 23);
}

static int exp_of(wk_draft *d, int x) {
    exponential e = split_exp(d, between(d, x, -104, 89));
    int half = wk_vector_shift(d, WK_V_SHIFT_RIGHT, e.shifted, 1), rest = OP(I_SUB, e.shifted, half);
    int first = power_of_two(d, half, 0), scaled = FMA(e.excess, first, first),
        second = power_of_two(d, rest, 0);
    return OP(MUL, scaled, OP(AND, second, OP(LT, REAL(-104), x)));
}

static int exp_in_range(wk_draft *d, int x) {
    exponential e = split_exp(d, x);
    int scale = power_of_two(d, e.shifted, 0);
    return FMA(e.excess, scale, scale);
}

static int scaled_expm1(wk_draft *d, int x, int bias) {
    exponential e = split_exp(d, x);
    int scale = power_of_two(d, e.shifted, bias);
    return FMA(e.excess, scale, OP(SUB, scale, REAL(ldexpf(1, bias))));
}

static int unless_tiny(wk_draft *d, int x, int value) {
    return SELECT(OP(LT, magnitude_of(d, x), REAL(0x1p-25f)), x, value);
}

static int expm1_of(wk_draft *d, int x) {
    return unless_tiny(d, x, OP(MUL, scaled_expm1(d, between(d, x, -20, 89), -1), REAL(2)));
}

static int tanh_of(wk_draft *d, int x) {
    int grown = scaled_expm1(d, OP(MUL, OP(LESSER, REAL(10), magnitude_of(d, x)), REAL(2)), 0);
    return with_sign(d, OP(DIV, grown, OP(ADD, grown, REAL(2))), x);
}

static int logistic_divisor(wk_draft *d, int x) {
    x = between(d, x, -89, 20);
    int shifted = FMA(x, REAL(-LOG2_E), REAL(BIASED_ROUNDER)), n = OP(SUB, shifted, REAL(BIASED_ROUNDER));
    int r = FMA(n, REAL(LN2_LOW), FMA(n, REAL(LN2_HIGH), x)), decay = POLYNOMIAL(r, decay_terms);
    return FMA(decay, wk_vector_shift(d, WK_V_SHIFT_LEFT, shifted, 23), REAL(1));
}

static int sigmoid_of(wk_draft *d, int x) { return OP(DIV, REAL(1), logistic_divisor(d, x)); }
static int silu_of(wk_draft *d, int x) { return OP(DIV, x, logistic_divisor(d, x)); }

static int gelu_tanh_of(wk_draft *d, int x) {
    return OP(DIV, x,
              logistic_divisor(d, OP(MUL, x, FMA(OP(MUL, x, x), REAL(GELU_CUBIC), REAL(GELU_LINEAR)))));
}

static int hardswish_of(wk_draft *d, int x) {
    return OP(DIV, OP(MUL, x, between(d, OP(ADD, x, REAL(3)), 0, 6)), REAL(6));
}

static int gelu_of(wk_draft *d, int x) {
    int magnitude = magnitude_of(d, x), exponent = POLYNOMIAL(OP(LESSER, REAL(6), magnitude), gelu_terms);
    int shifted = OP(ADD, exponent, REAL(BIASED_ROUNDER));
    int fraction = OP(SUB, exponent, OP(SUB, shifted, REAL(BIASED_ROUNDER)));
    int scale = wk_vector_shift(d, WK_V_SHIFT_LEFT, shifted, 23);
    scale = OP(AND, scale, OP(LT, magnitude, REAL(6)));
    int tail = OP(MUL, POLYNOMIAL(fraction, exp2_terms), scale);
    return OP(MUL, x, SELECT(OP(LT, REAL(0), x), OP(SUB, REAL(1), tail), tail));
}

static int erf_of(wk_draft *d, int x) {
    int magnitude = OP(LESSER, REAL(4), magnitude_of(d, x));
    int large = OP(SUB, REAL(1), exp_in_range(d, POLYNOMIAL(OP(SUB, magnitude, REAL(1)), erf_far_terms)));
    int small = FMA(POLYNOMIAL(OP(MUL, magnitude, magnitude), erf_near_terms), magnitude, magnitude);
    return with_sign(d, SELECT(OP(LT, magnitude, REAL(1)), small, large), x);
}

static int corrected_log(wk_draft *d, int x, int correction) {
    int subnormal = OP(LT, x, REAL(0x1p-126f));
    int bits = OP(I_SUB, SELECT(subnormal, OP(MUL, x, REAL(0x1p23f)), x), BITS(ROOT_OF_HALF_BITS));
    int whole = OP(I_SUB, wk_vector_shift(d, WK_V_SHIFT_SIGNED, bits, 23), OP(AND, subnormal, BITS(23)));
    int exponent = OP(FROM_INTEGER, whole, 0);
    int f = OP(SUB, OP(I_ADD, OP(AND, bits, BITS(FRACTION_BITS)), BITS(ROOT_OF_HALF_BITS)), REAL(1));
    int sum = POLYNOMIAL(f, log_terms),
        small = FMA(sum, OP(MUL, f, f), FMA(exponent, REAL(LN2_LOW), correction));
    int finite = FMA(exponent, REAL(LN2_HIGH), OP(ADD, f, small));
    int result = SELECT(OP(LT, x, REAL(INFINITY)), finite, x);
    result = OP(OR, result, OP(LT, x, REAL(0)));
    return SELECT(OP(EQ, x, REAL(0)), REAL(-INFINITY), result);
}

static int log_of(wk_draft *d, int x) { return corrected_log(d, x, REAL(0)); }

static int log1p_of(wk_draft *d, int x) {
    int sum = OP(ADD, x, REAL(1));
    return unless_tiny(d, x, corrected_log(d, sum, OP(DIV, OP(SUB, x, OP(SUB, sum, REAL(1))), sum)));
}

wk_function *wk_function_of(int op) {
#define FUNCTION(name) [WK_OP_##name] = name##_of
    static wk_function *const functions[WK_OP_COUNT] = {
        FUNCTION(exp),  FUNCTION(expm1),     FUNCTION(log),      FUNCTION(log1p),
        FUNCTION(erf),  FUNCTION(tanh),      FUNCTION(sigmoid),  FUNCTION(silu),
        FUNCTION(gelu), FUNCTION(gelu_tanh), FUNCTION(hardswish)};
    return op < WK_OP_COUNT ? functions[op] : NULL;
}
