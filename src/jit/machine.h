/* The instructions of an abstract vector machine, and the encoders that turn each into a few real ones. */
#ifndef WK_JIT_MACHINE_H
#define WK_JIT_MACHINE_H

#include <stdbool.h>
#include <stdint.h>

#define WK_UNUSED (-1)
/* No instruction's code is longer, in bytes. */
#define WK_LONGEST_CODE 64

/* X(name, sources, whether the first two commute). Lanes are floats, or for I_ 32-bit integers, for D_
 * doubles and for L_ 64-bit integers. A comparison gives lanes of 0 and -1. */
#define WK_VECTOR_OPS(X)                                                                                     \
    X(MOVE, 1, false)                                                                                        \
    X(SQRT, 1, false)                                                                                        \
    X(D_SQRT, 1, false)                                                                                      \
    X(NEAREST, 1, false)                                                                                     \
    X(FLOOR, 1, false)                                                                                       \
    X(CEIL, 1, false)                                                                                        \
    X(TRUNC, 1, false)                                                                                       \
    X(FROM_INTEGER, 1, false)                                                                                \
    X(TO_INTEGER, 1, false) /* truncates; anything if out of range */                                        \
    X(FROM_HALF, 1, false)  /* a float16 is the low half of a lane, whose high half is 0 */                  \
    X(TO_HALF, 1, false)                                                                                     \
    X(SHIFT_LEFT, 1, false) /* by the immediate, from 1 to 31 */                                             \
    X(SHIFT_RIGHT, 1, false)                                                                                 \
    X(SHIFT_SIGNED, 1, false)                                                                                \
    X(SWAP_4, 1, false) /* exchanges neighbouring blocks of this many bytes */                               \
    X(SWAP_8, 1, false)                                                                                      \
    X(SWAP_16, 1, false)                                                                                     \
    X(SWAP_32, 1, false)                                                                                     \
    X(D_FROM_LOW, 1, false) /* widens one half of the lanes */                                               \
    X(D_FROM_HIGH, 1, false)                                                                                 \
    X(L_FROM_LOW, 1, false)                                                                                  \
    X(L_FROM_HIGH, 1, false)                                                                                 \
    X(D_NARROW, 2, false) /* joins the halves again */                                                       \
    X(L_NARROW, 2, false)                                                                                    \
    X(ADD, 2, true)                                                                                          \
    X(SUB, 2, false)                                                                                         \
    X(MUL, 2, true)                                                                                          \
    X(DIV, 2, false)                                                                                         \
    X(GREATER, 2, false) /* a > b ? a : b */                                                                 \
    X(LESSER, 2, false)                                                                                      \
    X(EQ, 2, true)                                                                                           \
    X(NE, 2, true)                                                                                           \
    X(LT, 2, false)                                                                                          \
    X(LE, 2, false)                                                                                          \
    X(AND, 2, true)                                                                                          \
    X(OR, 2, true)                                                                                           \
    X(XOR, 2, true)                                                                                          \
    X(I_ADD, 2, true)                                                                                        \
    X(I_SUB, 2, false)                                                                                       \
    X(I_MUL, 2, true)                                                                                        \
    X(I_MAX, 2, true)                                                                                        \
    X(I_MIN, 2, true)                                                                                        \
    X(I_MIN_UNSIGNED, 2, true)                                                                               \
    X(I_EQ, 2, true)                                                                                         \
    X(I_GT, 2, false)                                                                                        \
    X(D_ADD, 2, true)                                                                                        \
    X(D_SUB, 2, false)                                                                                       \
    X(D_MUL, 2, true)                                                                                        \
    X(D_DIV, 2, false)                                                                                       \
    X(D_EQ, 2, true)                                                                                         \
    X(D_NE, 2, true)                                                                                         \
    X(D_LT, 2, false)                                                                                        \
    X(D_LE, 2, false)                                                                                        \
    X(L_ADD, 2, true)                                                                                        \
    X(L_SUB, 2, false)                                                                                       \
    X(L_EQ, 2, true)                                                                                         \
    X(L_GT, 2, false)                                                                                        \
    X(FMA, 3, true)                                                                                          \
    X(D_FMA, 3, true)                                                                                        \
    X(SELECT, 3, false) /* (mask, yes, no) */                                                                \
    /* These have an address, and elements of `size` bytes. Those of 1 or 2 have a 32-bit lane each, whose   \
     * other bits are 0. */                                                                                  \
    X(LOAD, 0, false)                                                                                        \
    X(BROADCAST, 0, false) /* fills all bytes with copies of one element */                                  \
    X(GATHER, 1, false)    /* 32-bit elements, at indices that are not negative */                           \
    X(STORE, 1, false)                                                                                       \
    X(STORE_FIRST, 1, false)                                                                                 \
    X(LOAD_HALVES, 0, false) /* LOAD and FROM_HALF in one, of all lanes */                                   \
    X(STORE_HALVES, 1, false)

typedef enum {
    WK_V_NONE,
#define WK_VECTOR_OP(name, sources, commutes) WK_V_##name,
    WK_VECTOR_OPS(WK_VECTOR_OP)
#undef WK_VECTOR_OP
        WK_VECTOR_OP_END,
    /* The rest work on general registers. */
    WK_G_ENTER = WK_VECTOR_OP_END,
    WK_G_LEAVE,
    WK_G_LOAD,
    WK_G_STORE,
    WK_G_CLEAR,
    WK_G_ADD,      /* adds the source to the result */
    WK_G_INCREASE, /* adds the immediate, which is below 4096 in magnitude */
    WK_G_IF_BELOW, /* if the source is below the immediate, jumps `address.offset` bytes from its own start */
    WK_G_UNLESS_BELOW,
    WK_G_SET_MASKS, /* from two 16-bit words at the address, for the masked instructions that follow */
} wk_machine_op;

/* The general registers. The first two arrive as arguments. */
enum { WK_FRAME, WK_POOL, WK_COLUMN, WK_LEFT, WK_TEMPORARY, WK_FIRST_POINTER };

/* base + index * scale + offset. A vector's offset is not negative, and a multiple of what it moves. */
typedef struct {
    int base, index, scale, offset;
} wk_memory_operand;

/* Which lanes a load or store touches: all, or those of a row's tail. 64-bit elements take two vectors. */
typedef enum { WK_ALL_LANES, WK_TAIL_LANES, WK_HIGH_TAIL_LANES } wk_lanes;

typedef struct {
    wk_machine_op op;
    int result, sources[3]; /* registers; a source that is WK_UNUSED lies at the address */
    wk_memory_operand address;
    int immediate; /* for a masked load or store, where in the frame the mask lies as a vector */
    int size;
    wk_lanes lanes;
} wk_machine_instruction;

typedef struct {
    unsigned in_memory; /* bit i: source i may lie in memory, if no other does */
    unsigned shared;    /* bit i: the result may take source i's register */
} wk_freedom;

typedef struct {
    int vector_bytes;
    int registers, pointers; /* vector registers, and general ones from WK_FIRST_POINTER on */
    unsigned masked_sizes;   /* the sum of the element sizes that have masked loads and stores */
    wk_freedom (*freedom)(wk_machine_op op);
    /* Returns the end of what it wrote. A jump's length does not depend on its distance. */
    uint8_t *(*encode)(uint8_t *to, const wk_machine_instruction *instruction);
    bool moves_halves; /* it has LOAD_HALVES and STORE_HALVES */
} wk_encoder;

extern const wk_encoder wk_avx2_encoder, wk_avx512_encoder, wk_neon_encoder;

#endif
