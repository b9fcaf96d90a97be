/* The steps of float_ops.h and double_ops.h, as instructions: calling one of their functions writes its code,
 * which gives the bits that a CPU does. What a CPU leaves to its C library is written out here. The float32
 * functions that float_ops.h lacks go through float64. */
#include "cuda/ops.h"
#include <math.h>

#define WK_INLINE static inline
#define WK_UNROLL

typedef wk_term vec, ivec, dvec, wide_mask;

/* An instruction on bits takes no float as a literal. */
static wk_term as_bits(wk_term x) { return x.ptx ? x : wk_integer((int64_t)x.bits); }

/* Not all operands are literals. */
static wk_term step(const char *name, wk_term_kind kind, wk_term a, wk_term b) {
    return wk_ptx_get(a.ptx ? a.ptx : b.ptx, kind, "# =, $, $", name, a, b);
}

#define ARITHMETIC(v, n, name)                                                                               \
    static inline v v##_##name(v a, v b) { return step(#name ".rn.f" #n, WK_BITS##n, a, b); }
#define COMPARISON(v, n, name, how)                                                                          \
    static inline wk_term v##_##name(v a, v b) { return step("setp." #how ".f" #n, WK_PREDICATE, a, b); }
#define ON_BITS(v, n, name, how)                                                                             \
    static inline v v##_##name(v a, v b) { return step(#how #n, WK_BITS##n, as_bits(a), as_bits(b)); }
#define SHIFT(v, n, name, how)                                                                               \
    static inline v v##_shift_##name(v a, int count) {                                                       \
        return step(#how #n, WK_BITS##n, a, wk_integer(count));                                              \
    }
/* clang-format off */
#define STEPS(v, n) \
    ARITHMETIC(v, n, add) ARITHMETIC(v, n, sub) ARITHMETIC(v, n, mul) ARITHMETIC(v, n, div) \
    COMPARISON(v, n, eq, eq) COMPARISON(v, n, ne, neu) COMPARISON(v, n, lt, lt) COMPARISON(v, n, le, le) \
    ON_BITS(v, n, and, and.b) ON_BITS(v, n, or, or.b) ON_BITS(v, n, xor, xor.b) \
    ON_BITS(v, n, add_bits, add.u) ON_BITS(v, n, sub_bits, sub.u) \
    SHIFT(v, n, left, shl.b) SHIFT(v, n, right, shr.u) SHIFT(v, n, signed, shr.s) \
    static inline v v##_bits(uint64_t bits) { return wk_integer((int64_t)bits); } \
    static inline v v##_splat(double number) { return wk_real(WK_F##n, number); } \
    static inline v v##_fma(v a, v b, v c) { \
        return wk_ptx_get(a.ptx ? a.ptx : b.ptx, WK_BITS##n, "fma.rn.f" #n " =, $, $, $", a, b, c); \
    } \
    static inline v v##_select(wk_term mask, v yes, v no) { \
        return wk_ptx_get(mask.ptx, WK_BITS##n, "selp.b" #n " =, $, $, $", as_bits(yes), as_bits(no), mask); \
    } \
    static inline v v##_keep(wk_term mask, v x) { return v##_select(mask, x, v##_bits(0)); } \
    static inline v v##_nan_where(wk_term mask, v x) { return v##_select(mask, v##_splat(NAN), x); }

STEPS(vec, 32)
STEPS(dvec, 64)
/* clang-format on */

static vec vec_greater(vec a, vec b) { return vec_select(vec_lt(b, a), a, b); }
static vec vec_lesser(vec a, vec b) { return vec_select(vec_lt(a, b), a, b); }
static vec vec_clamp(vec x, vec low, vec high) { return vec_lesser(high, vec_greater(low, x)); }
static vec vec_from_integer(vec a) { return wk_ptx_cast(a, WK_I32, WK_F32); }
static dvec dvec_neg(dvec x) { return wk_ptx_get(x.ptx, WK_BITS64, "neg.f64 =, $", x); }
static wide_mask dvec_is_negative(dvec x) { return step("setp.lt.s64", WK_PREDICATE, x, wk_integer(0)); }
static bool dvec_may_hold(wide_mask mask) { return mask.kind; }

#include "kernels/math/double_ops.h"
#include "kernels/math/float_ops.h"

static wide_mask both(wide_mask a, wide_mask b) { return step("and.pred", WK_PREDICATE, a, b); }
static wide_mask either(wide_mask a, wide_mask b) { return step("or.pred", WK_PREDICATE, a, b); }
static wide_mask is_exactly(dvec x, double number) { return dvec_eq(x, dvec_splat(number)); }
static dvec truncated(dvec x) { return wk_ptx_get(x.ptx, WK_BITS64, "cvt.rzi.f64.f64 =, $", x); }
static dvec copy_of(dvec x) { return wk_ptx_get(x.ptx, WK_BITS64, "mov.b64 =, $", x); }
static void assign(dvec variable, dvec x) { wk_ptx_do(variable.ptx, "mov.b64 $, $", variable, x); }

/* The binary digits of 2 / pi, after 64 zeros. */
const char wk_ptx_tables[] =
    ".global .align 8 .b64 two_over_pi[20] = {"
    "0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041,"
    "0xfe5163abdebbc561, 0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e,"
    "0xe88235f52ebb4484, 0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b,"
    "0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d,"
    "0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab};\n";

/* Payne and Hanek's reduction, for a finite x from 2^20 on. The digits of 2 / pi before a window of 192 add
 * whole turns, and those after it nothing that a float64 could show. */
static dvec reduced_huge_angle(dvec x, dvec *quadrant) {
    wk_ptx *ptx = x.ptx;
    const dvec mantissa =
        dvec_or(dvec_and(x, dvec_bits((UINT64_C(1) << 52) - 1)), dvec_bits(UINT64_C(1) << 52));
    const vec first = vec_sub_bits(wk_ptx_cast(dvec_shift_right(x, 52), WK_I64, WK_I32), vec_bits(1013));
    const vec left = vec_and(first, vec_bits(63)), right = vec_sub_bits(vec_bits(64), left);
    const dvec table = wk_ptx_get(ptx, WK_BITS64, "mov.u64 =, two_over_pi");
    const dvec address =
        wk_ptx_get(ptx, WK_BITS64, "mad.wide.u32 =, $, 8, $", vec_shift_right(first, 6), table);
    dvec words[4];
    for (int i = 0; i < 4; i++)
        words[i] = wk_ptx_get(ptx, WK_BITS64, "ld.global.b64 =, [$+&]", address, 8 * i);
    for (int i = 0; i < 3; i++)
        words[i] = dvec_or(step("shl.b64", WK_BITS64, words[i], left),
                           step("shr.u64", WK_BITS64, words[i + 1], right));
    const dvec carried = step("mul.hi.u64", WK_BITS64, mantissa, words[2]);
    const dvec low = dvec_add_bits(step("mul.lo.u64", WK_BITS64, mantissa, words[1]), carried);
    const dvec carry = dvec_keep(step("setp.lt.u64", WK_PREDICATE, low, carried), dvec_bits(1));
    const dvec partial = dvec_add_bits(step("mul.hi.u64", WK_BITS64, mantissa, words[1]), carry);
    const dvec high = dvec_add_bits(step("mul.lo.u64", WK_BITS64, mantissa, words[0]), partial);
    *quadrant = dvec_shift_right(dvec_add_bits(high, dvec_bits(UINT64_C(1) << 61)), 62);
    const dvec fraction =
        wk_ptx_cast(dvec_or(dvec_shift_left(high, 2), dvec_shift_right(low, 62)), WK_I64, WK_F64);
    const dvec rest = wk_ptx_get(ptx, WK_BITS64, "cvt.rn.f64.u64 =, $", dvec_shift_left(low, 2));
    return dvec_times(dvec_fma(rest, dvec_splat(0x1p-64), fraction), 0x1p-65 * PI);
}

static dvec shifted_sin(dvec x, unsigned quarter_turns) {
    const dvec magnitude = dvec_abs(x);
    dvec quadrant, r = wide_reduced_angle(magnitude, &quadrant), huge_quadrant;
    const int done = wk_ptx_reserve_label(x.ptx);
    wk_ptx_do(x.ptx, "@!$ bra L&",
              both(dvec_le(dvec_splat(0x1p20), magnitude), dvec_is_below(magnitude, INFINITY)), done);
    assign(r, reduced_huge_angle(magnitude, &huge_quadrant));
    assign(quadrant, huge_quadrant);
    wk_ptx_place_label(x.ptx, done);
    return wide_shifted_sin(r, quadrant, quarter_turns);
}

/* With the special values of C's pow. */
static dvec power(dvec x, dvec y) {
    const dvec magnitude = dvec_abs(x), half_of_y = dvec_times(y, 0.5);
    dvec exponent, f = wide_split_any_exponent(magnitude, &exponent), shifted;
    dvec_sum logarithm = precise_product(wide_precise_log(f, exponent), y);
    logarithm.low = dvec_keep(dvec_is_below(dvec_abs(logarithm.high), 746), logarithm.low);
    logarithm.high = dvec_between(logarithm.high, -746, 710);
    const dvec scaled = wide_precise_exp(logarithm, &shifted), half = dvec_shift_right(shifted, 1);
    const dvec raised = dvec_mul(scaled, wide_power_of_two(half, 0));
    dvec result = dvec_mul(raised, wide_power_of_two(dvec_sub_bits(shifted, half), 0));

    const wide_mask is_zero = is_exactly(x, 0), is_extreme = either(is_zero, is_exactly(magnitude, INFINITY));
    const wide_mask grows = step("xor.pred", WK_PREDICATE, is_zero, dvec_is_above(y, 0));
    result = dvec_select(is_extreme, dvec_keep(grows, dvec_splat(INFINITY)), result);
    result = dvec_select(is_exactly(magnitude, 1), magnitude, result);
    const wide_mask is_odd = both(dvec_eq(truncated(y), y), dvec_ne(truncated(half_of_y), half_of_y));
    result = dvec_with_sign(result, dvec_keep(is_odd, x));
    const wide_mask is_complex =
        both(both(dvec_is_below(x, 0), dvec_is_above(x, -INFINITY)), dvec_ne(truncated(y), y));
    result = dvec_nan_where(either(is_complex, step("setp.nan.f64", WK_PREDICATE, x, y)), result);
    return dvec_select(either(is_exactly(y, 0), is_exactly(x, 1)), dvec_splat(1), result);
}

/* C's fmod. Where the quotient is large, multiples of the divisor go first. */
static dvec remainder_of(dvec x, dvec y) {
    wk_ptx *ptx = x.ptx;
    const dvec a = dvec_abs(x), b = dvec_abs(y), divisor = copy_of(b);
    const wide_mask is_defined = both(dvec_is_below(a, INFINITY), dvec_is_above(b, 0));
    const int done = wk_ptx_reserve_label(ptx), again = wk_ptx_label(ptx);
    wk_ptx_do(ptx, "@!$ bra L&", both(is_defined, dvec_le(b, a)), done);
    const dvec quotient = dvec_div(a, divisor);
    const wide_mask is_exact = dvec_is_below(quotient, 0x1p50);
    assign(a, dvec_select(is_exact, wide_remainder(a, divisor, quotient), a));
    assign(divisor, dvec_select(is_exact, b, dvec_times(divisor, 0x1p48)));
    wk_ptx_do(ptx, "bra L&", again);
    wk_ptx_place_label(ptx, done);
    return dvec_select(is_defined, dvec_with_sign(dvec_abs(a), x), dvec_splat(NAN));
}

/* One of the two results of C's frexp. */
static dvec part_of(wk_op op, dvec x) {
    const dvec magnitude = dvec_abs(x);
    dvec exponent, mantissa = dvec_plus(wide_split_any_exponent(magnitude, &exponent), 1);
    const wide_mask is_lower = dvec_is_below(mantissa, 1);
    const wide_mask has_parts = both(dvec_is_above(magnitude, 0), dvec_is_below(magnitude, INFINITY));
    if (op == WK_OP_exponent)
        return dvec_keep(has_parts, dvec_select(is_lower, exponent, dvec_plus(exponent, 1)));
    return dvec_select(has_parts,
                       dvec_with_sign(dvec_select(is_lower, mantissa, dvec_times(mantissa, 0.5)), x), x);
}

static wk_term next_after(wk_dtype dtype, wk_term x, wk_term y) {
    wk_ptx *ptx = x.ptx;
    const char *type = wk_ptx_type(dtype), *bits = wk_bits_type(x.kind),
               *integer = x.kind == WK_BITS64 ? "s64" : "s32";
    const wk_term zero = wk_real(dtype, 0), is_zero = wk_ptx_apply(WK_OP_eq, dtype, (wk_term[]){x, zero});
    const wk_term start =
        wk_ptx_get(ptx, x.kind, "selp.# =, $, $, $", bits,
                   wk_ptx_get(ptx, x.kind, "copysign.# =, $, $", type, y, zero), x, is_zero);
    const wk_term is_negative = wk_ptx_get(ptx, WK_PREDICATE, "setp.lt.# =, $, 0", integer, start);
    const wk_term grows =
        step("xor.pred", WK_PREDICATE, wk_ptx_apply(WK_OP_lt, dtype, (wk_term[]){x, y}), is_negative);
    const wk_term next = wk_ptx_get(ptx, x.kind, "add.# =, $, $", integer, start,
                                    wk_ptx_get(ptx, x.kind, "selp.# =, 1, -1, $", integer, grows));
    const wk_term stays = wk_ptx_get(ptx, WK_PREDICATE, "setp.equ.# =, $, $", type, x, y);
    const wk_term is_nan = wk_ptx_apply(WK_OP_ne, dtype, (wk_term[]){x, x});
    return wk_ptx_apply(
        WK_OP_select, dtype,
        (wk_term[]){is_nan, x, wk_ptx_apply(WK_OP_select, dtype, (wk_term[]){stays, y, next})});
}

static dvec wide_function(wk_op op, dvec x, dvec y) {
#define WIDE(name)                                                                                           \
    case WK_OP_##name: return dvec_##name(x);
    switch (op) {
        WK_DOUBLE_OPS(WIDE)
    case WK_OP_sin: return dvec_xor(shifted_sin(x, 0), dvec_sign_of(x));
    case WK_OP_cos: return shifted_sin(x, 1);
    case WK_OP_atan2: return dvec_atan2(x, y);
    case WK_OP_pow: return power(x, y);
    case WK_OP_rem: return remainder_of(x, y);
    case WK_OP_hardswish: return dvec_div(dvec_mul(x, dvec_between(dvec_plus(x, 3), 0, 6)), dvec_splat(6));
    default: return part_of(op, x);
    }
}

wk_term wk_ptx_function(wk_op op, wk_dtype dtype, const wk_term *operands) {
    const wk_term x = operands[0], y = operands[1];
    if (op == WK_OP_nextafter) return next_after(dtype, x, y);
    if (dtype == WK_F64) return wide_function(op, x, y);
#define NARROW(name)                                                                                         \
    case WK_OP_##name: return vec_##name(x);
    switch (op) {
        WK_FLOAT_FUNCTIONS(NARROW)
    default: break;
    }
    const dvec first = wk_ptx_cast(x, dtype, WK_F64);
    return wk_ptx_cast(wide_function(op, first, y.kind ? wk_ptx_cast(y, dtype, WK_F64) : y), WK_F64, dtype);
}
