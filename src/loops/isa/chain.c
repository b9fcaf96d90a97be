/* Runs chains. Each link is a few branches and one vector instruction for each register of the carry.
 *
 * The build turns jump tables off for this file: some processors mispredict one indirect jump with many
 * targets on nearly every link, but learn a tree of conditional branches. */
#include "kernels/math/vec_math.h"
#include "loops/primitives.h"

/* Vectors in the carry: enough to hide a link's branches and the latency of its op. */
#define WIDTH (VEC_REGISTERS == 32 ? 16 : 12)
#define BLOCK (WIDTH * LANES)
/* What is left of a tile takes this many, and then a granule. */
#define NARROW 4

WK_INLINE vec apply(wk_op op, vec x, vec y, vec z) {
    switch ((int)op) {
    case WK_OP_neg: return -x;
    case WK_OP_abs: return vec_abs(x);
    case WK_OP_not: return (vec)(~(ivec)x);
    case WK_OP_sqrt: return vec_sqrt(x);
    case WK_OP_add: return x + y;
    case WK_OP_sub: return x - y;
    case WK_OP_mul: return x * y;
    case WK_OP_div: return x / y;
    case WK_OP_maximum: return vec_maximum(x, y);
    case WK_OP_minimum: return vec_minimum(x, y);
    case WK_OP_and: return (vec)((ivec)x & (ivec)y);
    case WK_OP_or: return (vec)((ivec)x | (ivec)y);
    case WK_OP_xor: return (vec)((ivec)x ^ (ivec)y);
    case WK_OP_eq: return (vec)(x == y);
    case WK_OP_ne: return (vec)(x != y);
    case WK_OP_lt: return (vec)(x < y);
    case WK_OP_le: return (vec)(x <= y);
    case WK_OP_mul_add: return x * y + z;
    case WK_OP_mul_sub: return x * y - z;
    case WK_OP_at_least: return vec_greater(y, x);
    case WK_OP_outside: return (vec)((x <= y) | (z <= x));
    case WK_OP_within: return (vec)((y <= x) & (x <= z));
    case WK_OP_fma: return vec_fma(x, y, z);
    case WK_OP_clamp: return vec_clamp(x, y, z);
    case WK_OP_select: return vec_select((ivec)x, y, z);
    default: __builtin_unreachable();
    }
}

/* The vectors that a chain is working on. */
typedef struct {
    char *const *places;
    int64_t start;
    int width;
} block;

/* The empty statement keeps the compiler from giving each vector's offset a register of its own. */
WK_INLINE float *vectors_at(block at, int place) {
    float *vectors = (float *)at.places[place] + at.start;
    __asm__("" : "+r"(vectors));
    return vectors;
}

WK_INLINE vec scalar_at(block at, int place) { return vec_splat(*(const float *)at.places[place]); }

/* An op's form is a constant wherever it is used, so that each case comes to straight vector code. */
typedef struct {
    wk_op op;
    int operand_count, carried, scalars;
} form;

/* Vector `index` of one of the operands besides the carry. */
WK_INLINE vec other_operand(const wk_link *link, block at, form f, int other, int index) {
    if (other >= f.operand_count - 1) return vec_zero();
    int place = link->operands[other];
    return f.scalars >> other & 1 ? scalar_at(at, place) : vec_load(vectors_at(at, place) + index * LANES);
}

WK_INLINE void run_op(vec carry[WIDTH], const wk_link *link, block at, form f) {
    WK_UNROLL for (int i = 0; i < at.width; i++) {
        vec a = other_operand(link, at, f, 0, i), b = other_operand(link, at, f, 1, i);
        carry[i] = apply(f.op, f.carried == 0 ? carry[i] : a,
                         f.carried == 1   ? carry[i]
                         : f.carried == 0 ? a
                                          : b,
                         f.carried == 2 ? carry[i] : b);
    }
}

#define FORM(op, operand_count, carried, scalars)                                                            \
    case WK_LINK_CODE(WK_OP_##op, carried, scalars):                                                         \
        run_op(carry, link, at, (form){WK_OP_##op, operand_count, carried, scalars});                        \
        break
#define UNARY(op) FORM(op, 1, 0, 0)
#define BINARY(op, carried)                                                                                  \
    FORM(op, 2, carried, 0);                                                                                 \
    FORM(op, 2, carried, 1)
#define WITH_A_TILE(op, carried)                                                                             \
    FORM(op, 3, carried, 0);                                                                                 \
    FORM(op, 3, carried, 1);                                                                                 \
    FORM(op, 3, carried, 2)
#define TERNARY(op, carried)                                                                                 \
    WITH_A_TILE(op, carried);                                                                                \
    FORM(op, 3, carried, 3)

/* Every form that has no shortcut. */
WK_INLINE void dispatch(vec carry[WIDTH], const wk_link *link, block at) {
    switch (link->code) {
        UNARY(neg);
        UNARY(abs);
        UNARY(not);
        UNARY(sqrt);

        BINARY(and, 0);
        BINARY(or, 0);
        BINARY(xor, 0);
        BINARY(eq, 0);
        BINARY(ne, 0);
        FORM(add, 2, 0, 0);
        FORM(mul, 2, 0, 0);
        FORM(sub, 2, 0, 0);
        BINARY(sub, 1);
        BINARY(div, 0);
        BINARY(div, 1);
        BINARY(maximum, 0);
        BINARY(maximum, 1);
        BINARY(minimum, 0);
        BINARY(minimum, 1);
        BINARY(lt, 0);
        BINARY(lt, 1);
        BINARY(le, 0);
        BINARY(le, 1);
        WITH_A_TILE(mul_add, 0);
        TERNARY(mul_sub, 0);
        FORM(outside, 3, 0, 3);
        FORM(within, 3, 0, 3);
        TERNARY(fma, 0);
        TERNARY(fma, 2);
        WITH_A_TILE(clamp, 0);
        TERNARY(clamp, 1);
        TERNARY(clamp, 2);
        TERNARY(select, 0);
        TERNARY(select, 1);
        TERNARY(select, 2);
    case WK_LINK_CODE(WK_OP_mul, WK_BOTH_CARRIED, 0):
        WK_UNROLL for (int i = 0; i < at.width; i++) carry[i] *= carry[i];
        break;
    default: __builtin_unreachable();
    }
}

/* An op on the carry and `count` scalars. */
#define SHORTCUT(test, op, count)                                                                            \
    test(link->code == WK_LINK_CODE(WK_OP_##op, 0, 2 * (count) - 1)) {                                       \
        run_op(carry, link, at, (form){WK_OP_##op, (count) + 1, 0, 2 * (count) - 1});                        \
        if (link->flags & WK_LINK_STORES) return link;                                                       \
        link++;                                                                                              \
    }

/* Runs links up to one that stores, and returns it. The commonest ops come in their usual order, ahead of the
 * tree: scaling, shifting and clamping then cost one branch each. */
WK_INLINE const wk_link *run_until_store(vec carry[WIDTH], const wk_link *link, block at) {
    for (;;) {
        const wk_link *first = link;
        SHORTCUT(while, mul_add, 2)
        SHORTCUT(if, mul, 1)
        SHORTCUT(if, add, 1)
        SHORTCUT(if, sub, 1)
        SHORTCUT(if, at_least, 1)
        SHORTCUT(if, clamp, 2)
        if (link != first) continue;
        dispatch(carry, link, at);
        if (link->flags & WK_LINK_STORES) return link;
        link++;
    }
}

WK_INLINE void run_block(const wk_link *link, block at) {
    for (;; link++) {
        vec carry[WIDTH];
        if (link->flags & WK_LINK_LOADS) {
            WK_UNROLL for (int i = 0; i < at.width; i++) carry[i] =
                vec_load(vectors_at(at, link->source) + i * LANES);
        } else {
            WK_UNROLL for (int i = 0; i < at.width; i++) carry[i] = scalar_at(at, link->source);
        }
        for (;; link++) {
            link = run_until_store(carry, link, at);
            float *to = vectors_at(at, link->destination);
            WK_UNROLL for (int i = 0; i < at.width; i++) vec_store(to + i * LANES, carry[i]);
            if (link->flags & WK_LINK_ENDS) return;
            if (link[1].flags & (WK_LINK_LOADS | WK_LINK_SPLATS)) break;
        }
    }
}

/* Takes blocks of `width` vectors from `start` on while the padded tile has one. Returns where they end. */
WK_INLINE int64_t run_blocks(const wk_link *links, char *const *places, int64_t start, int64_t count,
                             int width) {
    for (; start + width * LANES - WK_GRANULE < count; start += width * LANES)
        run_block(links, (block){places, start, width});
    return start;
}

static void run_chain(const wk_link *links, char *const *places, int64_t count) {
    int64_t start = run_blocks(links, places, 0, count, WIDTH);
    if (NARROW * LANES > WK_GRANULE) start = run_blocks(links, places, start, count, NARROW);
    run_blocks(links, places, start, count, WK_GRANULE / LANES);
}

const wk_chain_runner WK_PER_ISA(wk_chains) = {run_chain, BLOCK};
