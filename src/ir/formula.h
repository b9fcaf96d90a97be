/* Element-wise ops of any kind, which end a kernel's epilogue. */
#ifndef WK_IR_FORMULA_H
#define WK_IR_FORMULA_H

#include "ir/graph.h"

enum { WK_MOST_TERMS = 24 };

/* An element-wise op on earlier terms, a constant, or an input. The first input is the kernel's result so
 * far; the others are the node's last operands, in order: float32 scalars, or arrays that lie as the result
 * does. */
typedef struct {
    wk_op op;
    wk_dtype dtype; /* float32 or bool */
    int operands[3];
    int64_t immediate; /* a constant's value; for an input, whether it is a scalar */
} wk_term;

/* The last term is the node's value. */
struct wk_formula {
    int term_count, operand_count;
    wk_term terms[WK_MOST_TERMS];
};

#endif
