/* The typing rules of the graph IR, and what they and the kernel families' are written with. */
#ifndef WK_IR_TYPING_H
#define WK_IR_TYPING_H

#include "base/error.h"
#include "ir/graph.h"

/* Checks the node's operands, which are in `graph`, and its attributes; sets its dtype and shape. */
wk_status wk_infer(const wk_graph *graph, wk_node *node, wk_error *error);

wk_status wk_check_output(const wk_graph *graph, const wk_graph_output *output, wk_error *error);

/* Checks a whole graph, as a pass left it. */
wk_status wk_verify(const wk_graph *graph, wk_error *error);

/* Keeps every product of a size and an attribute far from overflow. */
#define WK_MAX_EXTENT (((int64_t)1 << 31) - 1)

/* One node being typed. */
typedef struct {
    wk_node *node;
    const wk_node *operands[WK_MAX_OPERANDS];
    int result; /* which of several the node is to get the type of */
    const char *name;
    wk_error *error;
} wk_typing;

/* Gives the node the dtype that its operands share, but for those in the mask `fixed`, which have `dtype`. */
wk_status wk_unify_dtypes(const wk_typing *typing, unsigned fixed, wk_dtype dtype);
wk_status wk_expect_attributes(const wk_typing *typing, int count);
/* Of `count` attributes from `first` on. */
wk_status wk_expect_at_least(const wk_typing *typing, const char *what, int first, int count, int64_t least);
/* Of one attribute, which must not be negative either. */
wk_status wk_expect_below(const wk_typing *typing, const char *what, int attribute, int64_t end);
wk_status wk_expect_shape(const wk_typing *typing, int operand, wk_shape shape);
wk_status wk_expect_images(const wk_typing *typing);
wk_status wk_mismatch(const wk_typing *typing, const wk_shape *a, const wk_shape *b, const char *problem);
/* The rule of gather and scatter, which move elements as views and updates do. */
wk_status wk_infer_indexing(const wk_typing *typing);

#endif
