/* The operands and attributes of the attention ops. */
#ifndef WK_IR_ATTENTION_H
#define WK_IR_ATTENTION_H

#include "ir/ops.h"
#include <stdbool.h>

/* The last two are only for gradients. */
enum {
    WK_QUERY,
    WK_KEY,
    WK_VALUE,
    WK_SCORE_MASK,
    WK_SCALE,
    WK_SEEDS,
    WK_GRAD,
    WK_ROWS,
    WK_ATTENTION_OPERANDS,
    WK_SCORE_BIAS = WK_SEEDS /* of the stepwise form, which has no dropout */
};

enum { WK_ATTENTION_FLAGS, WK_ATTENTION_KEPT, WK_ATTENTION_ATTRIBUTES };

/* A weight survives dropout if 24 random bits make a number below `kept`. */
#define WK_KEEPS_ALL (1 << 24)

enum {
    WK_CAUSAL = 1, /* query i sees keys 0 to i */
    WK_MASKED = 2, /* a float32 mask is added; a bool one puts a fill where it is false */
    /* The others are for the output of attention that a model spells out. So is a bool mask, with which
     * the scale is a pair: itself, and the fill. Without one, each head may have its own scale. */
    WK_STEPWISE = 4,      /* the bits of separate matmuls and softmax */
    WK_DIVIDES = 8,       /* by the scale */
    WK_MASK_HIDES = 16,   /* a bool mask puts the fill where it is true */
    WK_NAN_IF_EMPTY = 32, /* where all of a row's scores are -inf; else it gives zeros */
    WK_BIASED = 64,       /* a float32 bias is added before the mask applies */
    WK_ATTENTION_FLAGS_END = 128
};

static inline bool wk_is_attention(wk_op op) { return op == WK_OP_attention || op == WK_OP_attention_grad; }

#endif
