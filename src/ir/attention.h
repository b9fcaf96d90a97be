/* The attributes of the attention ops. Their operands are numbered in kernels/attention/attention.h. */
#ifndef WK_IR_ATTENTION_H
#define WK_IR_ATTENTION_H

#include "ir/graph.h"

/* `kept` is the chance to survive dropout, times 2^24. */
enum { WK_ATTENTION_FLAGS, WK_ATTENTION_KEPT, WK_ATTENTION_ATTRIBUTES };

enum {
    WK_CAUSAL = 1, /* query i sees keys 0 to i */
    WK_MASKED = 2, /* a float32 mask is added; a bool one puts a fill where it is false */
    /* The others are for the output of attention that a model spells out. So is a bool mask, with which
     * the scale is a pair: itself, and the fill. */
    WK_STEPWISE = 4,      /* the bits of separate matmuls and softmax */
    WK_DIVIDES = 8,       /* by the scale */
    WK_MASK_HIDES = 16,   /* a bool mask puts the fill where it is true */
    WK_NAN_IF_EMPTY = 32, /* where all of a row's scores are -inf; else it gives zeros */
    WK_ATTENTION_FLAGS_END = 64
};

static inline bool wk_is_attention(wk_op op) {
    return op >= WK_OP_attention && op <= WK_OP_attention_value_grad;
}

/* False for a mask or seeds that the attributes leave unused. */
static inline bool wk_attention_reads(const wk_node *node, int operand) {
    if (operand == 3) return node->attributes[WK_ATTENTION_FLAGS] & WK_MASKED;
    return operand != 5 || node->attributes[WK_ATTENTION_KEPT] < 1 << 24;
}

#endif
