/* What each op of a loop means, one element at a time and with no thought for speed. */
#ifndef WK_TESTS_LOOP_REFERENCE_H
#define WK_TESTS_LOOP_REFERENCE_H

#include "base/dtype.h"
#include "check.h"
#include "loops/loop.h"
#include <math.h>

/* A float of any width is in `real`; everything else is in `integer`. */
typedef union {
    int64_t integer;
    double real;
} scalar;

static inline scalar real(double value) { return (scalar){.real = value}; }
static inline scalar integer(int64_t value) { return (scalar){.integer = value}; }

/* Rounds to `digits` binary digits, where normal numbers run from 2^(1 - top) to below 2^(top + 1). */
static inline double round_to_format(double value, int digits, int top) {
    if (!isfinite(value) || value == 0) return value;
    int unit = (int)wk_max(ilogb(value), 1 - top) - digits + 1;
    double rounded = ldexp(nearbyint(ldexp(value, -unit)), unit);
    return fabs(rounded) < ldexp(1, top + 1) ? rounded : copysign(INFINITY, value);
}

/* Rounds or wraps a value of the dtype's kind to the dtype. */
static inline scalar fit(wk_dtype dtype, scalar value) {
    switch (dtype) {
    case WK_BOOL: return integer(value.integer & 1);
    case WK_U8: return integer((uint8_t)value.integer);
    case WK_I8: return integer((int8_t)value.integer);
    case WK_I16: return integer((int16_t)value.integer);
    case WK_I32: return integer((int32_t)value.integer);
    case WK_F16: return real(round_to_format((float)value.real, 11, 15));
    case WK_BF16: return real(round_to_format((float)value.real, 8, 127));
    case WK_F32: return real((float)value.real);
    default: return value;
    }
}

static inline double decode_f16(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double magnitude = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
    if (exponent == 31) magnitude = fraction ? NAN : INFINITY;
    return bits >> 15 ? -magnitude : magnitude;
}

static inline scalar read_element(wk_dtype dtype, const void *array, int64_t index) {
    union {
        int64_t integer;
        double wide;
        float narrow;
    } element = {0};
    memcpy(&element, (const char *)array + index * wk_dtype_size(dtype), (size_t)wk_dtype_size(dtype));
    if (dtype == WK_F16) return real(decode_f16((uint16_t)element.integer));
    if (dtype == WK_BF16) element.integer <<= 16;
    if (dtype == WK_BF16 || dtype == WK_F32) return real(element.narrow);
    return dtype == WK_F64 ? real(element.wide)
                           : fit(dtype == WK_BOOL ? WK_U8 : dtype, integer(element.integer));
}

static inline scalar reference_cast(wk_dtype from, wk_dtype to, scalar value) {
    bool is_real = wk_dtype_is_float(from);
    if (to == WK_BOOL) return integer(is_real ? value.real != 0 : value.integer != 0);
    if (is_real == wk_dtype_is_float(to)) return fit(to, value);
    if (!is_real) return fit(to, real(to == WK_F64 ? (double)value.integer : (float)value.integer));
    double limit = to == WK_I64 || to == WK_U8 ? 0x1p63 : 0x1p31;
    return fit(to, integer((int64_t)(fabs(value.real) < limit ? value.real : -limit)));
}

static inline void reference_philox_block(uint32_t words[4], uint32_t first_key, uint32_t second_key) {
    for (int round = 0; round < 10; round++, first_key += 0x9e3779b9, second_key += 0xbb67ae85) {
        uint64_t first = (uint64_t)words[0] * 0xd2511f53, second = (uint64_t)words[2] * 0xcd9e8d57;
        words[0] = (uint32_t)(second >> 32) ^ words[1] ^ first_key;
        words[2] = (uint32_t)(first >> 32) ^ words[3] ^ second_key;
        words[1] = (uint32_t)second;
        words[3] = (uint32_t)first;
    }
}

static inline int32_t reference_philox(uint64_t seed, uint64_t counter) {
    uint32_t words[4] = {(uint32_t)(counter >> 2), (uint32_t)(counter >> 34)};
    reference_philox_block(words, (uint32_t)seed, (uint32_t)(seed >> 32));
    return (int32_t)words[counter & 3];
}

static inline int64_t reference_power(int64_t base, int64_t exponent) {
    if (exponent < 0) return base == 1 ? 1 : base == -1 ? (exponent % 2 ? -1 : 1) : 0;
    if (exponent == 0) return 1;
    uint64_t root = (uint64_t)reference_power(base, exponent / 2);
    return (int64_t)(root * root * (uint64_t)(exponent % 2 ? base : 1));
}

static inline uint64_t reference_gcd(uint64_t a, uint64_t b) { return b ? reference_gcd(b, a % b) : a; }

static inline int64_t reference_integer(wk_op op, int bits, int64_t x, int64_t y, int64_t z) {
    uint64_t a = (uint64_t)x, b = (uint64_t)y;
    switch (op) {
    case WK_OP_neg: return (int64_t)-a;
    case WK_OP_abs: return x < 0 ? (int64_t)-a : x;
    case WK_OP_not: return ~x;
    case WK_OP_add:
    case WK_OP_sum: return (int64_t)(a + b);
    case WK_OP_sub: return (int64_t)(a - b);
    case WK_OP_mul:
    case WK_OP_prod: return (int64_t)(a * b);
    case WK_OP_div: return y == 0 ? 0 : y == -1 ? (int64_t)-a : x / y;
    case WK_OP_rem: return y == 0 || y == -1 ? 0 : x % y;
    case WK_OP_pow: return reference_power(x, y);
    case WK_OP_gcd: return (int64_t)reference_gcd(x < 0 ? -a : a, y < 0 ? -b : b);
    case WK_OP_maximum:
    case WK_OP_amax: return wk_max(x, y);
    case WK_OP_minimum:
    case WK_OP_amin: return wk_min(x, y);
    case WK_OP_and: return x & y;
    case WK_OP_or: return x | y;
    case WK_OP_xor: return x ^ y;
    case WK_OP_shl: return y < 0 || y >= bits ? 0 : (int64_t)(a << y);
    case WK_OP_shr: return y < 0 || y >= bits ? -(x < 0) : x >> y;
    case WK_OP_eq: return x == y;
    case WK_OP_ne: return x != y;
    case WK_OP_lt: return x < y;
    case WK_OP_le: return x <= y;
    case WK_OP_clamp: return wk_min(wk_max(x, y), z);
    case WK_OP_philox: return reference_philox(a, b);
    default: CHECK(false, "no integer reference for %s", wk_ops[op].name);
    }
}

static inline double reference_real(wk_op op, double x, double y, double z) {
    switch (op) {
    case WK_OP_neg: return -x;
    case WK_OP_abs: return fabs(x);
    case WK_OP_floor: return floor(x);
    case WK_OP_ceil: return ceil(x);
    case WK_OP_trunc: return trunc(x);
    case WK_OP_round: return nearbyint(x);
    case WK_OP_sqrt: return sqrt(x);
    case WK_OP_exp: return exp(x);
    case WK_OP_expm1: return expm1(x);
    case WK_OP_log: return log(x);
    case WK_OP_log1p: return log1p(x);
    case WK_OP_sin: return sin(x);
    case WK_OP_cos: return cos(x);
    case WK_OP_erf: return erf(x);
    case WK_OP_erfc: return erfc(x);
    case WK_OP_exp2: return exp2(x);
    case WK_OP_log2: return log2(x);
    case WK_OP_log10: return log10(x);
    case WK_OP_lgamma: return lgamma(x);
    case WK_OP_atan2: return atan2(x, y);
    case WK_OP_tanh: return tanh(x);
    case WK_OP_sigmoid: return 1 / (1 + exp(-x));
    case WK_OP_silu: return x / (1 + exp(-x));
    case WK_OP_gelu: return x / 2 * erfc(-x / sqrt(2));
    case WK_OP_gelu_tanh: return x / (1 + exp(-sqrt(8 / acos(-1)) * (x + 0.044715 * x * x * x)));
    case WK_OP_hardswish: return x * fmin(fmax(x + 3, 0), 6) / 6;
    case WK_OP_add:
    case WK_OP_sum:
    case WK_OP_dot: return x + y;
    case WK_OP_sub: return x - y;
    case WK_OP_mul:
    case WK_OP_prod: return x * y;
    case WK_OP_div: return x / y;
    case WK_OP_rem: return fmod(x, y);
    case WK_OP_pow: return pow(x, y);
    case WK_OP_maximum:
    case WK_OP_amax: return x > y || isnan(x) ? x : y;
    case WK_OP_minimum:
    case WK_OP_amin: return x < y || isnan(x) ? x : y;
    case WK_OP_eq: return x == y;
    case WK_OP_ne: return x != y;
    case WK_OP_lt: return x < y;
    case WK_OP_le: return x <= y;
    case WK_OP_clamp: return (x < y ? y : x) > z ? z : x < y ? y : x;
    default: CHECK(false, "no float reference for %s", wk_ops[op].name);
    }
}

static inline double reference_fma(wk_isa isa, wk_dtype dtype, double x, double y, double z) {
    if (isa == WK_PORTABLE) return fit(dtype, real(x * y)).real + z;
    return dtype == WK_F32 ? fmaf((float)x, (float)y, (float)z) : fma(x, y, z);
}

/* An element-wise op whose first operand has dtype `from`. */
static inline scalar reference_op(wk_isa isa, wk_op op, wk_dtype from, wk_dtype to, scalar x, scalar y,
                                  scalar z) {
    if (op == WK_OP_copy || op == WK_OP_require) return x;
    if (op == WK_OP_cast) return reference_cast(from, to, x);
    if (op == WK_OP_select) return x.integer ? y : z;
    if (op == WK_OP_fma) return fit(to, real(reference_fma(isa, to, x.real, y.real, z.real)));
    if (!wk_dtype_is_float(from))
        return fit(to,
                   integer(reference_integer(op, 8 * wk_dtype_size(from), x.integer, y.integer, z.integer)));
    double value = reference_real(op, x.real, y.real, z.real);
    return fit(to, to == WK_BOOL ? integer((int64_t)value) : real(value));
}

/* Equal bits, but any NaN is as good as another. */
static inline bool same_scalar(wk_dtype dtype, scalar a, scalar b) {
    return a.integer == b.integer || (wk_dtype_is_float(dtype) && isnan(a.real) && isnan(b.real));
}

#endif
