/* The ops that math.c lacks: integers, float64, selects, and the float32 functions that take an element at a
 * time. */
#include "kernels/math/transcendental.h"
#include "loops/isa/elementwise.h"
#include "loops/isa/vectorised.h"
#include <math.h>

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

static int exponent_of(double x) {
    int exponent;
    return isfinite(frexp(x, &exponent)) ? exponent : 0;
}

static double hardswish(double x) {
    double shifted = x + 3;
    return x * (shifted < 0 ? 0 : shifted > 6 ? 6 : shifted) / 6;
}

#if defined(WK_BUILD_PORTABLE)
#define FUSED(x, y, z) ((x) * (y) + (z))
#else
#define FUSED fma
#endif

/* The ways to define a routine from an expression of x, y and z. */
#define UNARY(name, type, expression) WK_UNARY(name, type, type, expression)
#define BINARY(name, type, expression) WK_ELEMENTWISE(name, 2, type, type, type, expression)
#define TERNARY(name, type, expression) WK_ELEMENTWISE(name, 3, type, type, type, expression)
#define COMPARE(name, type, expression) WK_ELEMENTWISE(name, 2, I32, type, type, -(expression))
#define SELECT(name, type, expression) WK_ELEMENTWISE(name, 3, type, I32, type, expression)
#define SLOW_1(name, type, expression) WK_SLOW(name, type, 1, expression)
#define SLOW_2(name, type, expression) WK_SLOW(name, type, 2, expression)
#define SLOW_3(name, type, expression) WK_SLOW(name, type, 3, expression)
#define VECTOR_1(name, type, expression) WK_VECTORISED(name, 1, type, sizeof(vec) / sizeof(type), expression)
#define VECTOR_2(name, type, expression) WK_VECTORISED(name, 2, type, sizeof(vec) / sizeof(type), expression)

/* X(op, type, way, expression), from which come both the routines and the table. */
#define ORDERING(X, type)                                                                                    \
    X(eq, type, COMPARE, x == y)                                                                             \
    X(ne, type, COMPARE, x != y)                                                                             \
    X(lt, type, COMPARE, x < y)                                                                              \
    X(le, type, COMPARE, x <= y)                                                                             \
    X(clamp, type, TERNARY, (x < y ? y : x) > z ? z : x < y ? y : x)

/* Arithmetic is done in the unsigned type, which wraps. */
#define INTEGER(X, type, Unsigned, bits)                                                                     \
    ORDERING(X, type)                                                                                        \
    X(neg, type, UNARY, -(Unsigned)x)                                                                        \
    X(abs, type, UNARY, x < 0 ? -(Unsigned)x : (Unsigned)x)                                                  \
    X(not, type, UNARY, ~x)                                                                                  \
    X(and, type, BINARY, x &y)                                                                               \
    X(or, type, BINARY, x | y)                                                                               \
    X(xor, type, BINARY, x ^ y)                                                                              \
    X(add, type, BINARY, (Unsigned)x + (Unsigned)y)                                                          \
    X(sub, type, BINARY, (Unsigned)x - (Unsigned)y)                                                          \
    X(mul, type, BINARY, (Unsigned)x *(Unsigned)y)                                                           \
    X(pow, type, SLOW_2, integer_power(x, y))                                                                \
    X(gcd, type, SLOW_2, common_divisor(x, y))                                                               \
    X(maximum, type, BINARY, x > y ? x : y)                                                                  \
    X(minimum, type, BINARY, x < y ? x : y)                                                                  \
    X(shl, type, BINARY, (Unsigned)y < (bits) ? (Unsigned)x << (Unsigned)y : 0)                              \
    X(shr, type, BINARY, x >> ((Unsigned)y < (bits) ? (Unsigned)y : (bits) - 1))

#define FLOAT(X, type, suffix)                                                                               \
    X(lgamma, type, SLOW_1, lgamma##suffix##_r(x, &(int){0}))                                                \
    X(copysign, type, BINARY, copysign##suffix(x, y))                                                        \
    X(nextafter, type, SLOW_2, nextafter##suffix(x, y))                                                      \
    X(mantissa, type, SLOW_1, frexp(x, &(int){0}))                                                           \
    X(exponent, type, SLOW_1, exponent_of(x))                                                                \
    X(zeta, type, SLOW_2, wk_zeta(x, y))                                                                     \
    X(igamma, type, SLOW_2, wk_lower_gamma(x, y))                                                            \
    X(igammac, type, SLOW_2, wk_upper_gamma(x, y))                                                           \
    X(orthogonal, type, SLOW_3, wk_orthogonal_polynomial(x, y, z))

#define ROUTINES(X)                                                                                          \
    INTEGER(X, I32, uint32_t, 32)                                                                            \
    INTEGER(X, I64, uint64_t, 64)                                                                            \
    X(div, I32, VECTOR_2, narrow_quotient(x, y))                                                             \
    X(div, I64, VECTOR_2, wide_quotient(x, y))                                                               \
    X(rem, I32, VECTOR_2, ((uvec)x - (uvec)narrow_quotient(x, y) * (uvec)y) & (uvec)(y != 0))                \
    X(rem, I64, VECTOR_2, ((qvec)x - (qvec)wide_quotient(x, y) * (qvec)y) & (qvec)(y != 0))                  \
    X(select, I8, SELECT, x ? y : z)                                                                         \
    X(select, I16, SELECT, x ? y : z)                                                                        \
    X(select, I32, SELECT, x ? y : z)                                                                        \
    X(select, I64, SELECT, x ? y : z)                                                                        \
    FLOAT(X, F32, f)                                                                                         \
    FLOAT(X, F64, )                                                                                          \
    ORDERING(X, F64)                                                                                         \
    X(fma, F64, TERNARY, FUSED(x, y, z))                                                                     \
    X(neg, F64, UNARY, -x)                                                                                   \
    X(abs, F64, UNARY, fabs(x))                                                                              \
    X(floor, F64, UNARY, floor(x))                                                                           \
    X(ceil, F64, UNARY, ceil(x))                                                                             \
    X(trunc, F64, UNARY, trunc(x))                                                                           \
    X(round, F64, UNARY, nearbyint(x))                                                                       \
    X(sqrt, F64, UNARY, sqrt(x))                                                                             \
    X(hardswish, F64, UNARY, hardswish(x))                                                                   \
    X(add, F64, BINARY, x + y)                                                                               \
    X(sub, F64, BINARY, x - y)                                                                               \
    X(mul, F64, BINARY, (x * y))                                                                             \
    X(div, F64, BINARY, x / y)                                                                               \
    X(pow, F64, VECTOR_2, dvec_pow(x, y))                                                                    \
    X(maximum, F64, BINARY, (x > y) | (isnan(x) != 0) ? x : y)                                               \
    X(minimum, F64, BINARY, (x < y) | (isnan(x) != 0) ? x : y)                                               \
    X(exp, F64, VECTOR_1, dvec_exp(x))                                                                       \
    X(exp2, F64, VECTOR_1, dvec_exp2(x))                                                                     \
    X(expm1, F64, VECTOR_1, dvec_expm1(x))                                                                   \
    X(log, F64, VECTOR_1, dvec_log(x))                                                                       \
    X(log2, F64, VECTOR_1, dvec_log2(x))                                                                     \
    X(log10, F64, VECTOR_1, dvec_log10(x))                                                                   \
    X(log1p, F64, VECTOR_1, dvec_log1p(x))                                                                   \
    X(sin, F64, VECTOR_1, dvec_sin(x))                                                                       \
    X(cos, F64, VECTOR_1, dvec_cos(x))                                                                       \
    X(erf, F64, VECTOR_1, dvec_erf(x))                                                                       \
    X(erfc, F64, VECTOR_1, dvec_erfc(x))                                                                     \
    X(tanh, F64, VECTOR_1, dvec_tanh(x))                                                                     \
    X(sigmoid, F64, VECTOR_1, dvec_sigmoid(x))                                                               \
    X(silu, F64, VECTOR_1, dvec_silu(x))                                                                     \
    X(gelu, F64, VECTOR_1, dvec_gelu(x))                                                                     \
    X(gelu_tanh, F64, VECTOR_1, dvec_gelu_tanh(x))                                                           \
    X(rem, F64, VECTOR_2, dvec_rem(x, y))                                                                    \
    X(atan2, F64, VECTOR_2, dvec_atan2(x, y))

#define DEFINE(op, type, way, expression) way(op##_##type, type, expression)
ROUTINES(DEFINE)

/* A select only moves bits, so it serves all dtypes of its size. */
#define ENTRY(op, type, way, expression) [WK_OP_##op][WK_##type] = op##_##type,
const wk_arithmetic_table WK_PER_ISA(wk_arithmetic) = {{[WK_OP_select] = {[WK_U8] = select_I8,
                                                                          [WK_F16] = select_I16,
                                                                          [WK_BF16] = select_I16,
                                                                          [WK_F32] = select_I32,
                                                                          [WK_F64] = select_I64},
                                                        ROUTINES(ENTRY)}};
