/* Where subnormal numbers are taken for zero; docs/numerics.md has the reason and the bound. */
#ifndef WK_IR_SUBNORMALS_H
#define WK_IR_SUBNORMALS_H

#include "ir/graph.h"

/* A product of floats over a batch of matrices, as attention has them. It takes no epilogue, since that would
 * be flushed too. */
static inline bool wk_flushes_subnormals(const wk_node *node) {
    return node->op == WK_OP_matmul && !node->attribute_count && node->shape.rank == 3 &&
           node->shape.sizes[0] > 1;
}

#endif
