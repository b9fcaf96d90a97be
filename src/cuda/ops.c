#include "cuda/ops.h"
#include <math.h>

static wk_term unary(const char *name, const char *type, wk_term x) {
    return wk_ptx_get(x.ptx, x.kind, "#.# =, $", name, type, x);
}

static wk_term binary(const char *name, const char *type, wk_term x, wk_term y) {
    return wk_ptx_get(x.ptx, x.kind, "#.# =, $, $", name, type, x, y);
}

static wk_term compare(const char *how, const char *type, wk_term x, wk_term y) {
    return wk_ptx_get(x.ptx, WK_PREDICATE, "setp.#.# =, $, $", how, type, x, y);
}

static wk_term choose(wk_term_kind kind, wk_term condition, wk_term yes, wk_term no) {
    if (kind != WK_PREDICATE)
        return wk_ptx_get(condition.ptx, kind, "selp.# =, $, $, $", wk_bits_type(kind), yes, no, condition);
    const wk_term otherwise = binary("and", "pred", unary("not", "pred", condition), no);
    return binary("or", "pred", binary("and", "pred", condition, yes), otherwise);
}

static const char *unsigned_type(wk_term x) { return x.kind == WK_BITS64 ? "u64" : "u32"; }

/* The dtype that casts from and to this one go through, as in PyTorch. */
static wk_dtype widened(wk_dtype dtype) {
    return dtype == WK_F16 || dtype == WK_BF16 ? WK_F32 : dtype < WK_I32 ? WK_I32 : dtype;
}

static wk_term widen(wk_term x, wk_dtype from) {
    if (from == WK_BOOL) return choose(WK_BITS32, x, wk_integer(1), wk_integer(0));
    if (from == WK_BF16) return binary("shl", "b32", x, wk_integer(16));
    return from == WK_F16 ? unary("cvt.f32", "f16", x) : x;
}

/* Processors before sm_80 have no instruction for it. */
static wk_term to_bfloat16(wk_term x) {
    const wk_term is_odd = wk_ptx_get(x.ptx, WK_BITS32, "bfe.u32 =, $, 16, 1", x);
    const wk_term raised = binary("add", "u32", binary("add", "u32", x, is_odd), wk_integer(0x7fff));
    return choose(WK_BITS32, compare("nan", "f32", x, x), wk_integer(0x7fc0),
                  binary("shr", "u32", raised, wk_integer(16)));
}

static wk_term narrow(wk_term x, wk_dtype to) {
    if (to == WK_BF16) return to_bfloat16(x);
    if (to == WK_F16) return unary("cvt.rn.f16", "f32", x);
    if (to >= WK_I32) return x;
    return wk_ptx_get(x.ptx, WK_BITS32, "bfe.# =, $, 0, &", to == WK_U8 ? "u32" : "s32", x,
                      8 * wk_dtype_size(to));
}

/* Among i32, i64, f32 and f64. */
static wk_term convert(wk_term x, wk_dtype from, wk_dtype to) {
    if (from == to) return x;
    const bool truncates = wk_dtype_is_float(from) && !wk_dtype_is_float(to);
    const bool rounds = wk_dtype_is_float(to) && from != WK_F32;
    const char *mode = truncates ? ".rzi" : rounds ? ".rn" : "", *source = wk_ptx_type(from);
    const wk_term result =
        wk_ptx_get(x.ptx, wk_kind_of(to), "cvt#.#.# =, $", mode, wk_ptx_type(to), source, x);
    if (!truncates) return result;
    const int bits = 8 * wk_dtype_size(to) - 1;
    const wk_term fits = compare("lt", source, unary("abs", source, x), wk_real(from, ldexp(1, bits)));
    return choose(result.kind, fits, result, wk_integer((int64_t)(UINT64_C(1) << bits)));
}

wk_term wk_ptx_cast(wk_term x, wk_dtype from, wk_dtype to) {
    if (from == to) return x;
    x = widen(x, from);
    from = widened(from);
    if (to == WK_BOOL)
        return wk_dtype_is_float(from) ? compare("neu", wk_ptx_type(from), x, wk_real(from, 0))
                                       : compare("ne", wk_ptx_type(from), x, wk_integer(0));
    const wk_dtype middle = from == WK_F64 && to == WK_U8 ? WK_I64 : from;
    return narrow(convert(convert(x, from, middle), middle, widened(to)), to);
}

/* The instruction leaves division by 0, and that of the lowest integer by -1, unspecified. */
static wk_term divide(wk_op op, const char *type, wk_term x, wk_term y) {
    const wk_term zero = wk_integer(0), one = wk_integer(1);
    const wk_term is_small = compare("le", unsigned_type(x), binary("add", type, y, one), one);
    const wk_term result = binary(op == WK_OP_div ? "div" : "rem", type, x, choose(x.kind, is_small, one, y));
    return op == WK_OP_div ? choose(x.kind, is_small, binary("mul.lo", type, x, y), result)
                           : choose(x.kind, is_small, zero, result);
}

/* By squaring. A negative exponent gives the truncated reciprocal. */
static wk_term integer_power(const char *type, wk_term base, wk_term exponent) {
    wk_ptx *ptx = base.ptx;
    const wk_term zero = wk_integer(0), one = wk_integer(1),
                  is_negative = compare("lt", type, exponent, zero);
    const char *bits = wk_bits_type(base.kind);
    const wk_term left = choose(base.kind, is_negative, binary("and", bits, exponent, one), exponent),
                  square = unary("mov", bits, base), result = wk_ptx_get(ptx, base.kind, "mov.# =, 1", bits);
    const int again = wk_ptx_label(ptx);
    wk_ptx_do(ptx, "?mul.lo.# $, $, $", compare("ne", bits, binary("and", bits, left, one), zero), type,
              result, result, square);
    wk_ptx_do(ptx, "mul.lo.# $, $, $", type, square, square, square);
    wk_ptx_do(ptx, "shr.# $, $, 1", type, left, left);
    wk_ptx_do(ptx, "?bra L&", compare("ne", bits, left, zero), again);
    const wk_term vanishes =
        binary("and", "pred", is_negative, compare("ne", type, unary("abs", type, base), one));
    return choose(base.kind, vanishes, zero, result);
}

static wk_term common_divisor(const char *type, wk_term x, wk_term y) {
    wk_ptx *ptx = x.ptx;
    const char *bits = wk_bits_type(x.kind);
    const wk_term a = unary("abs", type, x), b = unary("abs", type, y);
    const int done = wk_ptx_reserve_label(ptx), again = wk_ptx_label(ptx);
    wk_ptx_do(ptx, "?bra L&", compare("eq", bits, b, wk_integer(0)), done);
    const wk_term rest = binary("rem", unsigned_type(x), a, b);
    wk_ptx_do(ptx, "mov.# $, $", bits, a, b);
    wk_ptx_do(ptx, "mov.# $, $", bits, b, rest);
    wk_ptx_do(ptx, "bra L&", again);
    wk_ptx_place_label(ptx, done);
    return a;
}

/* The instructions shift everything out for a large count, but take only 32 bits of it. */
static wk_term shift_count(wk_term count) {
    return count.kind == WK_BITS32 ? count
                                   : convert(binary("min", "u64", count, wk_integer(64)), WK_I64, WK_I32);
}

static void split(wk_term whole, wk_term *halves) {
    halves[1] = wk_ptx_register(whole.ptx, WK_BITS32);
    halves[0] = wk_ptx_get(whole.ptx, WK_BITS32, "mov.b64 {=, $}, $", halves[1], whole);
}

/* As kernels/math/vec_philox.h. */
static wk_term philox(wk_term seed, wk_term counter) {
    static const uint32_t multipliers[] = {0xcd9e8d57, 0xd2511f53}, key_steps[] = {0x9e3779b9, 0xbb67ae85};
    wk_term keys[2], words[4] = {[2] = wk_ptx_get(seed.ptx, WK_BITS32, "mov.b32 =, 0")};
    words[3] = words[2];
    split(seed, keys);
    split(binary("shr", "u64", counter, wk_integer(2)), words);
    for (int round = 0; round < 10; round++) {
        const wk_term factors[] = {words[2], words[0]};
        for (size_t i = 0; i < 2; i++) {
            const wk_term high = binary("mul.hi", "u32", factors[i], wk_integer(multipliers[i]));
            words[2 * i] = binary("xor", "b32", binary("xor", "b32", high, words[2 * i + 1]), keys[i]);
            words[2 * i + 1] = binary("mul.lo", "u32", factors[i], wk_integer(multipliers[i]));
            keys[i] = binary("add", "u32", keys[i], wk_integer(key_steps[i]));
        }
    }
    for (int distance = 2; distance > 0; distance--) {
        const wk_term is_later =
            compare("ne", "b64", binary("and", "b64", counter, wk_integer(distance)), wk_integer(0));
        for (int i = 0; i < distance; i++)
            words[i] = choose(WK_BITS32, is_later, words[i + distance], words[i]);
    }
    return words[0];
}

static wk_term on_integers(wk_op op, const char *type, wk_term x, wk_term y) {
    switch (op) {
    case WK_OP_not: return unary("not", wk_bits_type(x.kind), x);
    case WK_OP_and:
    case WK_OP_or:
    case WK_OP_xor: return binary(wk_ops[op].name, wk_bits_type(x.kind), x, y);
    case WK_OP_add:
    case WK_OP_sub: return binary(wk_ops[op].name, type, x, y);
    case WK_OP_mul: return binary("mul.lo", type, x, y);
    case WK_OP_div:
    case WK_OP_rem: return divide(op, type, x, y);
    case WK_OP_pow: return integer_power(type, x, y);
    case WK_OP_gcd: return common_divisor(type, x, y);
    case WK_OP_maximum: return binary("max", type, x, y);
    case WK_OP_minimum: return binary("min", type, x, y);
    case WK_OP_shl: return binary("shl", wk_bits_type(x.kind), x, shift_count(y));
    case WK_OP_shr: return binary("shr", type, x, shift_count(y));
    default: return philox(x, y);
    }
}

static wk_term on_floats(wk_op op, wk_dtype dtype, const wk_term *operands) {
    static const char *const roundings[] = {"cvt.rmi", "cvt.rpi", "cvt.rzi", "cvt.rni"};
    const wk_term x = operands[0], y = operands[1];
    const char *type = wk_ptx_type(dtype);
    switch (op) {
    case WK_OP_floor:
    case WK_OP_ceil:
    case WK_OP_trunc:
    case WK_OP_round:
        return wk_ptx_get(x.ptx, x.kind, "#.#.# =, $", roundings[op - WK_OP_floor], type, type, x);
    case WK_OP_sqrt: return unary("sqrt.rn", type, x);
    /* With a rounding mode, the assembler does not contract them. */
    case WK_OP_add:
    case WK_OP_sub:
    case WK_OP_mul:
    case WK_OP_div: return wk_ptx_get(x.ptx, x.kind, "#.rn.# =, $, $", wk_ops[op].name, type, x, y);
    case WK_OP_fma: return wk_ptx_get(x.ptx, x.kind, "fma.rn.# =, $, $, $", type, x, y, operands[2]);
    case WK_OP_copysign: return binary("copysign", type, y, x);
    case WK_OP_maximum:
    case WK_OP_minimum:
        return choose(x.kind, compare("nan", type, x, y), wk_real(dtype, NAN),
                      binary(op == WK_OP_maximum ? "max" : "min", type, x, y));
    default: return wk_ptx_function(op, dtype, operands);
    }
}

wk_term wk_ptx_apply(wk_op op, wk_dtype dtype, const wk_term *operands) {
    const wk_term x = operands[0], y = operands[1];
    if (dtype == WK_BOOL && wk_ops[op].flags & WK_COMPARES)
        return compare(wk_ops[op].name, "s32", widen(x, dtype), widen(y, dtype));
    const char *type = wk_ptx_type(dtype);
    const bool is_float = wk_dtype_is_float(dtype);
    switch (op) {
    case WK_OP_copy: return x;
    case WK_OP_select: return choose(wk_kind_of(dtype), x, y, operands[2]);
    case WK_OP_neg:
    case WK_OP_abs: return unary(wk_ops[op].name, type, x);
    case WK_OP_ne: return compare(is_float ? "neu" : "ne", type, x, y);
    case WK_OP_eq:
    case WK_OP_lt:
    case WK_OP_le: return compare(wk_ops[op].name, type, x, y);
    case WK_OP_clamp: {
        const wk_term raised = choose(x.kind, compare("lt", type, x, y), y, x);
        return choose(x.kind, compare("gt", type, raised, operands[2]), operands[2], raised);
    }
    default: return is_float ? on_floats(op, dtype, operands) : on_integers(op, type, x, y);
    }
}
