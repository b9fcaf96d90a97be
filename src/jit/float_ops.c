/* The steps of kernels/math/float_ops.h, as instructions: calling one of its functions writes its code. */
#include "jit/section.h"
#include <string.h>

#define WK_INLINE static inline
#define WK_UNROLL

/* A value of the draft; or, without one, a constant, which the first step to use it puts in the pool. */
typedef struct {
    wk_draft *draft;
    int value;
    uint32_t bits;
} vec, ivec;

static vec vec_bits(uint32_t bits) { return (vec){.bits = bits}; }

static vec vec_splat(float number) {
    vec constant = {0};
    memcpy(&constant.bits, &number, sizeof number);
    return constant;
}

/* Not all sources are constants. */
static vec step(wk_machine_op op, const vec sources[3], int immediate) {
    wk_draft *draft = sources[0].draft   ? sources[0].draft
                      : sources[1].draft ? sources[1].draft
                                         : sources[2].draft;
    wk_vector made = {op, .immediate = immediate, .fixed = WK_UNUSED};
    for (int i = 0; i < wk_vector_sources(op); i++)
        made.sources[i] = sources[i].draft ? sources[i].value : wk_vector_bits(draft, sources[i].bits);
    return (vec){draft, .value = wk_vector_add(draft, made)};
}

#define UNARY(name, op)                                                                                      \
    static vec vec_##name(vec a) { return step(WK_V_##op, (vec[3]){a}, 0); }
#define BINARY(name, op)                                                                                     \
    static vec vec_##name(vec a, vec b) { return step(WK_V_##op, (vec[3]){a, b}, 0); }
#define TERNARY(name, op)                                                                                    \
    static vec vec_##name(vec a, vec b, vec c) { return step(WK_V_##op, (vec[3]){a, b, c}, 0); }
#define SHIFT(name, op)                                                                                      \
    static vec vec_##name(vec a, int count) { return step(WK_V_##op, (vec[3]){a}, count); }

UNARY(floor, FLOOR)
UNARY(ceil, CEIL)
UNARY(trunc, TRUNC)
UNARY(round, NEAREST)
UNARY(sqrt, SQRT)
UNARY(from_integer, FROM_INTEGER)
BINARY(add, ADD)
BINARY(sub, SUB)
BINARY(mul, MUL)
BINARY(div, DIV)
BINARY(greater, GREATER)
BINARY(lesser, LESSER)
BINARY(eq, EQ)
BINARY(ne, NE)
BINARY(lt, LT)
BINARY(le, LE)
BINARY(and, AND)
BINARY(or, OR)
BINARY(xor, XOR)
BINARY(keep, AND)
BINARY(nan_where, OR)
BINARY(add_bits, I_ADD)
BINARY(sub_bits, I_SUB)
TERNARY(fma, FMA)
TERNARY(select, SELECT)
SHIFT(shift_left, SHIFT_LEFT)
SHIFT(shift_right, SHIFT_RIGHT)
SHIFT(shift_signed, SHIFT_SIGNED)

static vec vec_clamp(vec x, vec low, vec high) { return vec_lesser(high, vec_greater(low, x)); }

#include "kernels/math/float_ops.h"

bool wk_is_float_op(int op) {
#define LISTED(name) [WK_OP_##name] = true,
    static const bool listed[WK_OP_COUNT] = {WK_FLOAT_OPS(LISTED, LISTED, LISTED)};
    return op < WK_OP_COUNT && listed[op];
}

int wk_lower_float_op(wk_draft *draft, int op, int first, int second, int third) {
    vec x = {draft, .value = first}, y = {draft, .value = second}, z = {draft, .value = third};
#define OF_ONE(name)                                                                                         \
    case WK_OP_##name: return vec_##name(x).value;
#define OF_TWO(name)                                                                                         \
    case WK_OP_##name: return vec_##name(x, y).value;
#define OF_THREE(name)                                                                                       \
    case WK_OP_##name: return vec_##name(x, y, z).value;
    switch (op) {
        WK_FLOAT_OPS(OF_ONE, OF_TWO, OF_THREE)
    default: return WK_UNUSED;
    }
}
