/* The ops that math.c lacks: integers, float64, selects, and the float32 functions that take an element at a
 * time. */
#include "kernels/math/transcendental.h"
#include "loops/isa/elementwise.h"
#include "loops/isa/vectorised.h"
#include <math.h>

#define UNARY(op, type, expression) WK_UNARY(op##_##type, type, type, expression)
#define BINARY(op, type, expression) WK_ELEMENTWISE(op##_##type, 2, type, type, type, expression)
#define TERNARY(op, type, expression) WK_ELEMENTWISE(op##_##type, 3, type, type, type, expression)
#define SLOW_1(op, type, expression) WK_SLOW(op##_##type, type, 1, expression)
#define SLOW_2(op, type, expression) WK_SLOW(op##_##type, type, 2, expression)
#define FUNCTION(op) WK_VECTORISED(op##_f64, 1, double, WIDE_LANES, dvec_##op(x))
#define SELECT(type) WK_ELEMENTWISE(select_##type, 3, type, i32, type, x ? y : z)

#define ORDERING(type)                                                                                       \
    WK_ELEMENTWISE(eq_##type, 2, i32, type, type, -(x == y))                                                 \
    WK_ELEMENTWISE(ne_##type, 2, i32, type, type, -(x != y))                                                 \
    WK_ELEMENTWISE(lt_##type, 2, i32, type, type, -(x < y))                                                  \
    WK_ELEMENTWISE(le_##type, 2, i32, type, type, -(x <= y))                                                 \
    TERNARY(clamp, type, (x < y ? y : x) > z ? z : x < y ? y : x)

/* Wraps, as PyTorch's does; a negative exponent gives the truncated reciprocal. */
static uint64_t integer_power(int64_t base, int64_t exponent) {
    if (exponent < 0) return base == 1 || base == -1 ? (uint64_t)(exponent & 1 ? base : 1) : 0;
    uint64_t result = 1;
    for (uint64_t square = (uint64_t)base; exponent; exponent >>= 1, square *= square)
        result *= exponent & 1 ? square : 1;
    return result;
}

/* Stein's algorithm, which needs no division. */
static uint64_t common_divisor(int64_t x, int64_t y) {
    uint64_t a = x < 0 ? -(uint64_t)x : (uint64_t)x, b = y < 0 ? -(uint64_t)y : (uint64_t)y;
    if (a == 0 || b == 0) return a | b;
    int twos = __builtin_ctzll(a | b);
    for (a >>= __builtin_ctzll(a); b;) {
        b >>= __builtin_ctzll(b);
        uint64_t smaller = a < b ? a : b;
        b = a < b ? b - a : a - b;
        a = smaller;
    }
    return a << twos;
}

/* Arithmetic is done in the unsigned type, which wraps. */
#define INTEGER(type, Unsigned, bits)                                                                        \
    ORDERING(type)                                                                                           \
    UNARY(neg, type, -(Unsigned)x)                                                                           \
    UNARY(abs, type, x < 0 ? -(Unsigned)x : (Unsigned)x)                                                     \
    UNARY(not, type, ~x)                                                                                     \
    BINARY(and, type, x &y)                                                                                  \
    BINARY(or, type, x | y)                                                                                  \
    BINARY(xor, type, x ^ y)                                                                                 \
    BINARY(add, type, (Unsigned)x + (Unsigned)y)                                                             \
    BINARY(sub, type, (Unsigned)x - (Unsigned)y)                                                             \
    BINARY(mul, type, (Unsigned)x *(Unsigned)y)                                                              \
    SLOW_2(pow, type, integer_power(x, y))                                                                   \
    SLOW_2(gcd, type, common_divisor(x, y))                                                                  \
    BINARY(maximum, type, x > y ? x : y)                                                                     \
    BINARY(minimum, type, x < y ? x : y)                                                                     \
    BINARY(shl, type, (Unsigned)y < (bits) ? (Unsigned)x << (Unsigned)y : 0)                                 \
    BINARY(shr, type, x >> ((Unsigned)y < (bits) ? (Unsigned)y : (bits) - 1))

INTEGER(i32, uint32_t, 32)
INTEGER(i64, uint64_t, 64)
WK_VECTORISED(div_i32, 2, int32_t, LANES, narrow_quotient(x, y))
WK_VECTORISED(div_i64, 2, int64_t, WIDE_LANES, wide_quotient(x, y))
WK_VECTORISED(rem_i32, 2, int32_t, LANES, ((uvec)x - (uvec)narrow_quotient(x, y) * (uvec)y) & (uvec)(y != 0))
WK_VECTORISED(rem_i64, 2, int64_t, WIDE_LANES,
              ((qvec)x - (qvec)wide_quotient(x, y) * (qvec)y) & (qvec)(y != 0))

SELECT(i8)
SELECT(i16)
SELECT(i32)
SELECT(i64)

SLOW_1(lgamma, f32, lgammaf_r(x, &(int){0}))
SLOW_1(lgamma, f64, lgamma_r(x, &(int){0}))

static int exponent_of(double x) {
    int exponent;
    return isfinite(frexp(x, &exponent)) ? exponent : 0;
}

#define DIGITS(type, suffix)                                                                                 \
    BINARY(copysign, type, copysign##suffix(x, y))                                                           \
    SLOW_2(nextafter, type, nextafter##suffix(x, y))                                                         \
    SLOW_1(mantissa, type, frexp(x, &(int){0}))                                                              \
    SLOW_1(exponent, type, exponent_of(x))

DIGITS(f32, f)
DIGITS(f64, )

#define TRANSCENDENTAL(type)                                                                                 \
    SLOW_2(zeta, type, wk_zeta(x, y))                                                                        \
    SLOW_2(igamma, type, wk_lower_gamma(x, y))                                                               \
    SLOW_2(igammac, type, wk_upper_gamma(x, y))                                                              \
    WK_SLOW(orthogonal_##type, type, 3, wk_orthogonal_polynomial(x, y, z))

TRANSCENDENTAL(f32)
TRANSCENDENTAL(f64)

static double hardswish(double x) {
    double shifted = x + 3;
    return x * (shifted < 0 ? 0 : shifted > 6 ? 6 : shifted) / 6;
}

#if defined(WK_BUILD_PORTABLE)
TERNARY(fma, f64, (x * y) + z)
#else
TERNARY(fma, f64, fma(x, y, z))
#endif
ORDERING(f64)
UNARY(neg, f64, -x)
UNARY(abs, f64, fabs(x))
UNARY(floor, f64, floor(x))
UNARY(ceil, f64, ceil(x))
UNARY(trunc, f64, trunc(x))
UNARY(round, f64, nearbyint(x))
UNARY(sqrt, f64, sqrt(x))
FUNCTION(exp)
FUNCTION(exp2)
FUNCTION(expm1)
FUNCTION(log)
FUNCTION(log2)
FUNCTION(log10)
FUNCTION(log1p)
FUNCTION(sin)
FUNCTION(cos)
FUNCTION(erf)
FUNCTION(erfc)
FUNCTION(tanh)
FUNCTION(sigmoid)
FUNCTION(silu)
FUNCTION(gelu)
FUNCTION(gelu_tanh)
UNARY(hardswish, f64, hardswish(x))
BINARY(add, f64, x + y)
BINARY(sub, f64, x - y)
BINARY(mul, f64, (x * y))
BINARY(div, f64, x / y)
WK_VECTORISED(rem_f64, 2, double, WIDE_LANES, dvec_rem(x, y))
WK_VECTORISED(atan2_f64, 2, double, WIDE_LANES, dvec_atan2(x, y))
SLOW_2(pow, f64, pow(x, y))
BINARY(maximum, f64, (x > y) | (isnan(x) != 0) ? x : y)
BINARY(minimum, f64, (x < y) | (isnan(x) != 0) ? x : y)

#define NUMBERS(op) [WK_OP_##op] = {[WK_I32] = op##_i32, [WK_I64] = op##_i64, [WK_F64] = op##_f64}
#define INTEGERS(op) [WK_OP_##op] = {[WK_I32] = op##_i32, [WK_I64] = op##_i64}
#define FLOATS(op) [WK_OP_##op] = {[WK_F64] = op##_f64}
#define BOTH_FLOATS(op) [WK_OP_##op] = {[WK_F32] = op##_f32, [WK_F64] = op##_f64}

const wk_arithmetic_table WK_PER_ISA(wk_arithmetic) = {{
    NUMBERS(neg),
    NUMBERS(abs),
    NUMBERS(add),
    NUMBERS(sub),
    NUMBERS(mul),
    NUMBERS(div),
    NUMBERS(pow),
    NUMBERS(maximum),
    NUMBERS(minimum),
    NUMBERS(eq),
    NUMBERS(ne),
    NUMBERS(lt),
    NUMBERS(le),
    NUMBERS(clamp),
    INTEGERS(shl),
    INTEGERS(shr),
    INTEGERS(gcd),
    BOTH_FLOATS(copysign),
    BOTH_FLOATS(nextafter),
    BOTH_FLOATS(mantissa),
    BOTH_FLOATS(exponent),
    BOTH_FLOATS(zeta),
    BOTH_FLOATS(igamma),
    BOTH_FLOATS(igammac),
    BOTH_FLOATS(orthogonal),
    INTEGERS(not),
    INTEGERS(and),
    INTEGERS(or),
    INTEGERS(xor),
    FLOATS(floor),
    FLOATS(ceil),
    FLOATS(trunc),
    FLOATS(round),
    FLOATS(sqrt),
    FLOATS(exp),
    FLOATS(expm1),
    FLOATS(log),
    FLOATS(log1p),
    FLOATS(sin),
    FLOATS(cos),
    FLOATS(erf),
    FLOATS(tanh),
    FLOATS(sigmoid),
    FLOATS(silu),
    FLOATS(gelu),
    FLOATS(gelu_tanh),
    FLOATS(hardswish),
    FLOATS(fma),
    FLOATS(exp2),
    FLOATS(log2),
    FLOATS(log10),
    FLOATS(erfc),
    FLOATS(atan2),
    BOTH_FLOATS(lgamma),
    NUMBERS(rem),
    [WK_OP_select] = {[WK_U8] = select_i8,
                      [WK_I8] = select_i8,
                      [WK_I16] = select_i16,
                      [WK_F16] = select_i16,
                      [WK_BF16] = select_i16,
                      [WK_I32] = select_i32,
                      [WK_F32] = select_i32,
                      [WK_I64] = select_i64,
                      [WK_F64] = select_i64},
}};
