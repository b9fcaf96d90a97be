/* Runs chains. Each link is one jump and a few vector instructions, with no store unless it asks for one. */
#include "codegen/primitives.h"
#include "kernels/vec_math.h"

/* Vectors in the carry: enough to hide a link's jump and the latency of its op. */
#define WIDTH (LANES == 4 && VEC_REGISTERS == 32 ? 16 : 8)
#define BLOCK (WIDTH * LANES)

WK_INLINE vec apply(wk_op op, vec x, vec y, vec z) {
    switch (op) {
    case WK_OP_input: return y;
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

/* Everything but `carry`, `link` and the block's position is a constant here, so this comes to `width`
 * instructions, or a few times that; an operand that the op lacks is never loaded. */
WK_INLINE void run_link(vec carry[WIDTH], const wk_link *link, block at, wk_op op, int carried, int scalars) {
    const float *first = (const float *)at.places[link->places[0]],
                *second = (const float *)at.places[link->places[1]];
    WK_UNROLL for (int i = 0; i < at.width; i++) {
        vec a = scalars & 1 ? vec_splat(*first) : vec_load(first + at.start + i * LANES);
        vec b = scalars & 2 ? vec_splat(*second) : vec_load(second + at.start + i * LANES);
        carry[i] = carried == 0   ? apply(op, carry[i], a, b)
                   : carried == 1 ? apply(op, a, carry[i], b)
                                  : apply(op, a, b, carry[i]);
    }
}

#define FORM(op, carried, scalars)                                                                           \
    case WK_LINK_CODE(WK_OP_##op, carried, scalars):                                                         \
        run_link(carry, link, at, WK_OP_##op, carried, scalars);                                             \
        break
#define FORMS_2(op, carried)                                                                                 \
    FORM(op, carried, 0);                                                                                    \
    FORM(op, carried, 1)
#define FORMS_3(op, carried)                                                                                 \
    FORMS_2(op, carried);                                                                                    \
    FORM(op, carried, 2);                                                                                    \
    FORM(op, carried, 3)
#define BINARY(op)                                                                                           \
    FORMS_2(op, 0);                                                                                          \
    FORMS_2(op, 1)
#define TERNARY(op)                                                                                          \
    FORMS_3(op, 0);                                                                                          \
    FORMS_3(op, 1);                                                                                          \
    FORMS_3(op, 2)

WK_INLINE void run_block(const wk_link *link, block at) {
    vec carry[WIDTH];
    WK_UNROLL for (int i = 0; i < at.width; i++) carry[i] = vec_zero();
    for (;; link++) {
        switch (link->code) {
            FORMS_2(input, 0);
            FORM(neg, 0, 0);
            FORM(abs, 0, 0);
            FORM(not, 0, 0);
            FORM(sqrt, 0, 0);
            BINARY(add);
            BINARY(sub);
            BINARY(mul);
            BINARY(div);
            BINARY(maximum);
            BINARY(minimum);
            BINARY(and);
            BINARY(or);
            BINARY(xor);
            BINARY(eq);
            BINARY(ne);
            BINARY(lt);
            BINARY(le);
            TERNARY(fma);
            TERNARY(clamp);
            TERNARY(select);
        case WK_LINK_CODE(WK_OP_mul, WK_BOTH_CARRIED, 0):
            WK_UNROLL for (int i = 0; i < at.width; i++) carry[i] *= carry[i];
            break;
        case WK_LINK_CODE(WK_OP_update, 0, 0): {
            float *to = (float *)at.places[link->places[0]] + at.start;
            WK_UNROLL for (int i = 0; i < at.width; i++) vec_store(to + i * LANES, carry[i]);
            break;
        }
        case WK_LAST_LINK: return;
        default: __builtin_unreachable();
        }
    }
}

static void run_chain(const wk_link *links, char *const *places, int64_t count) {
    int64_t start = 0;
    for (; start + BLOCK - WK_GRANULE < count; start += BLOCK)
        run_block(links, (block){places, start, WIDTH});
    for (; start < count; start += WK_GRANULE) run_block(links, (block){places, start, WK_GRANULE / LANES});
}

const wk_chain_runner WK_PER_ISA(wk_chains) = {run_chain, BLOCK};
