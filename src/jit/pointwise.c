/* Element-wise ops and casts as vector instructions. What is neither here nor in float_ops.c stays with the
 * interpreter. */
#include "jit/section.h"
#include "loops/primitives.h"

#define OP(name, a, b) wk_vector_op(d, WK_V_##name, a, b, 0)
#define SELECT(mask, yes, no) wk_vector_op(d, WK_V_SELECT, mask, yes, no)
#define SHIFT(name, value, count) wk_vector_shift(d, WK_V_SHIFT_##name, value, count)
#define REAL(number) wk_vector_real(d, number)
#define BITS(bits) wk_vector_bits(d, bits)
#define PATTERN(bits) wk_vector_pattern(d, bits)
#define SIGN_BIT 0x80000000u
#define WIDE_SIGN ((uint64_t)SIGN_BIT << 32)

/* One instruction, or a formula of x, y and z. Either serves both halves of 64-bit elements in turn. */
typedef struct {
    wk_machine_op instruction;
    int (*formula)(wk_draft *d, int x, int y, int z);
} rule;

#define FORMULA(name, expression)                                                                            \
    static int name(wk_draft *d, int x, int y, int z) { return (void)x, (void)y, (void)z, expression; }

FORMULA(invert, OP(XOR, x, BITS(~0u)))
FORMULA(neg_f64, OP(XOR, x, PATTERN(WIDE_SIGN)))
FORMULA(neg_i32, OP(I_SUB, BITS(0), x))
FORMULA(neg_i64, OP(L_SUB, BITS(0), x))
FORMULA(abs_f64, OP(AND, x, PATTERN(~WIDE_SIGN)))
FORMULA(abs_i32, OP(I_MAX, x, neg_i32(d, x, 0, 0)))
FORMULA(ne_i32, invert(d, OP(I_EQ, x, y), 0, 0))
FORMULA(ne_i64, invert(d, OP(L_EQ, x, y), 0, 0))
FORMULA(lt_i32, OP(I_GT, y, x))
FORMULA(lt_i64, OP(L_GT, y, x))
FORMULA(le_i32, invert(d, OP(I_GT, x, y), 0, 0))
FORMULA(le_i64, invert(d, OP(L_GT, x, y), 0, 0))
FORMULA(clamp_i32, OP(I_MIN, OP(I_MAX, x, y), z))
FORMULA(at_least, OP(GREATER, y, x))

#define ONE(name) {WK_V_##name, NULL}
#define BY(name) {WK_V_NONE, name}
#define ROW(op, ...) [WK_OP_##op] = {__VA_ARGS__}
#define NO ONE(NONE)

enum { I32, F64, I64, COLUMNS };

static const rule rules[WK_OP_COUNT][COLUMNS] = {
    ROW(neg, BY(neg_i32), BY(neg_f64), BY(neg_i64)),
    ROW(abs, BY(abs_i32), BY(abs_f64), NO),
    ROW(not, BY(invert), NO, BY(invert)),
    ROW(sqrt, NO, ONE(D_SQRT), NO),
    ROW(add, ONE(I_ADD), ONE(D_ADD), ONE(L_ADD)),
    ROW(sub, ONE(I_SUB), ONE(D_SUB), ONE(L_SUB)),
    ROW(mul, ONE(I_MUL), ONE(D_MUL), NO),
    ROW(div, NO, ONE(D_DIV), NO),
    ROW(maximum, ONE(I_MAX), NO, NO),
    ROW(minimum, ONE(I_MIN), NO, NO),
    ROW(and, ONE(AND), NO, ONE(AND)),
    ROW(or, ONE(OR), NO, ONE(OR)),
    ROW(xor, ONE(XOR), NO, ONE(XOR)),
    ROW(eq, ONE(I_EQ), ONE(D_EQ), ONE(L_EQ)),
    ROW(ne, BY(ne_i32), ONE(D_NE), BY(ne_i64)),
    ROW(lt, BY(lt_i32), ONE(D_LT), BY(lt_i64)),
    ROW(le, BY(le_i32), ONE(D_LE), BY(le_i64)),
    ROW(fma, NO, ONE(D_FMA), NO),
    ROW(clamp, BY(clamp_i32), NO, NO),
};

FORMULA(nonzero_i32, ne_i32(d, x, BITS(0), 0))
FORMULA(nonzero_i64, ne_i64(d, x, BITS(0), 0))
FORMULA(nonzero_f32, OP(NE, x, REAL(0)))
FORMULA(nonzero_f64, OP(D_NE, x, BITS(0)))
FORMULA(lowest_bit, OP(AND, x, BITS(1)))
FORMULA(lowest_byte, OP(AND, x, BITS(0xff)))
FORMULA(lowest_word, OP(AND, x, BITS(0xffff)))
FORMULA(mask_to_f32, OP(AND, x, REAL(1)))
FORMULA(i8_to_i32, SHIFT(SIGNED, SHIFT(LEFT, x, 24), 24))
FORMULA(i16_to_i32, SHIFT(SIGNED, SHIFT(LEFT, x, 16), 16))
FORMULA(bf16_to_f32, SHIFT(LEFT, x, 16))
FORMULA(f32_to_i32,
        SELECT(OP(LT, OP(AND, x, BITS(~SIGN_BIT)), REAL(0x1p31f)), OP(TO_INTEGER, x, 0), BITS(SIGN_BIT)))
FORMULA(rounded_up, OP(I_ADD, OP(I_ADD, x, BITS(0x7fff)), lowest_bit(d, SHIFT(RIGHT, x, 16), 0, 0)))
FORMULA(f32_to_bf16, SELECT(OP(NE, x, x), BITS(0x7fc0), SHIFT(RIGHT, rounded_up(d, x, 0, 0), 16)))

/* [from][to], before any change of width. */
static const rule casts[WK_MASK + 1][WK_MASK + 1] = {
    [WK_BOOL] = {[WK_MASK] = BY(nonzero_i32)},
    [WK_U8] = {[WK_I32] = ONE(MOVE)},
    [WK_I8] = {[WK_I32] = BY(i8_to_i32)},
    [WK_I16] = {[WK_I32] = BY(i16_to_i32)},
    [WK_F16] = {[WK_F32] = ONE(FROM_HALF)},
    [WK_BF16] = {[WK_F32] = BY(bf16_to_f32)},
    [WK_MASK] = {[WK_BOOL] = BY(lowest_bit),
                 [WK_I32] = BY(lowest_bit),
                 [WK_I64] = BY(lowest_bit),
                 [WK_F32] = BY(mask_to_f32),
                 [WK_F64] = BY(mask_to_f32)},
    [WK_I32] = {[WK_U8] = BY(lowest_byte),
                [WK_I8] = BY(lowest_byte),
                [WK_I16] = BY(lowest_word),
                [WK_MASK] = BY(nonzero_i32),
                [WK_I64] = ONE(MOVE),
                [WK_F32] = ONE(FROM_INTEGER)},
    [WK_I64] = {[WK_MASK] = BY(nonzero_i64), [WK_I32] = ONE(MOVE)},
    [WK_F32] = {[WK_F16] = ONE(TO_HALF),
                [WK_BF16] = BY(f32_to_bf16),
                [WK_MASK] = BY(nonzero_f32),
                [WK_I32] = BY(f32_to_i32),
                [WK_F64] = ONE(MOVE)},
    [WK_F64] = {[WK_MASK] = BY(nonzero_f64), [WK_F32] = ONE(MOVE)},
};

static rule rule_of(const wk_statement *statement) {
    if (statement->op == WK_OP_cast) return casts[statement->type][statement->result];
    if (statement->op == WK_OP_copy) return (rule)ONE(MOVE);
    if (statement->op == WK_OP_select) return (rule)ONE(SELECT);
    if (statement->op == WK_OP_at_least) return (rule)BY(at_least);
    if (wk_type_size(statement->type) < 4 || statement->type == WK_F32) return (rule)NO;
    static const int columns[WK_MASK + 1] = {[WK_I32] = I32, [WK_MASK] = I32, [WK_F64] = F64, [WK_I64] = I64};
    return rules[statement->op][columns[statement->type]];
}

static bool is_float_op(const wk_statement *statement) {
    return statement->type == WK_F32 && wk_is_float_op(statement->op);
}

bool wk_has_pointwise(const wk_statement *statement) {
    rule found = rule_of(statement);
    return found.instruction || found.formula || is_float_op(statement);
}

static wk_elements widened(wk_draft *d, int x, bool is_float) {
    int low = is_float ? OP(D_FROM_LOW, x, 0) : OP(L_FROM_LOW, x, 0);
    return (wk_elements){{low, is_float ? OP(D_FROM_HIGH, x, 0) : OP(L_FROM_HIGH, x, 0)}};
}

wk_elements wk_lower_pointwise(wk_draft *d, const wk_statement *statement, const wk_elements *operands) {
    wk_elements x = operands[0], y = operands[1], z = operands[2];
    if (is_float_op(statement))
        return (wk_elements){{wk_lower_float_op(d, statement->op, x.parts[0], y.parts[0], z.parts[0])}};
    bool is_wide = wk_type_size(statement->type) == 8, gives_wide = wk_type_size(statement->result) == 8;
    if (statement->op == WK_OP_select && is_wide) x = widened(d, x.parts[0], false);
    rule found = rule_of(statement);
    /* A move is kept where nothing else follows, since a loaded value may lose its home before this one dies.
     */
    bool skips = found.instruction == WK_V_MOVE && is_wide != gives_wide;
    for (int i = 0; i <= is_wide && !skips; i++)
        x.parts[i] = found.formula ? found.formula(d, x.parts[i], y.parts[i], z.parts[i])
                                   : wk_vector_op(d, found.instruction, x.parts[i], y.parts[i], z.parts[i]);
    if (is_wide == gives_wide) return x;
    if (gives_wide) return widened(d, x.parts[0], statement->result == WK_F64);
    wk_machine_op narrow = statement->result == WK_F32 ? WK_V_D_NARROW : WK_V_L_NARROW;
    return (wk_elements){{wk_vector_op(d, narrow, x.parts[0], x.parts[1], 0)}};
}
