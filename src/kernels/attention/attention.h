/* Scaled dot-product attention and its gradients, a few rows of scores at a time; docs/numerics.md has the
 * semantics. As kernel.h says, nothing is allocated, no dimension is empty, and the bits depend neither on
 * the threads nor on strides. Nor do they depend on which results are asked for. */
#ifndef WK_KERNELS_ATTENTION_H
#define WK_KERNELS_ATTENTION_H

#include "base/team.h"
#include "ir/attention.h"

/* Those of attention, and then of attention_grad. */
enum { WK_OUTPUT, WK_TOTALS, WK_QUERY_GRAD, WK_KEY_GRAD, WK_VALUE_GRAD, WK_ATTENTION_RESULTS };

typedef enum {
    WK_NO_MASK,
    WK_ADDED_MASK,   /* float32 */
    WK_SHOWING_MASK, /* bool: the fill, which follows the scale, replaces the score where it is false */
    WK_HIDING_MASK,  /* the same where it is true */
} wk_mask_kind;

typedef struct {
    int64_t batch, heads, key_heads, queries, keys, depth, value_depth;
    wk_dtype dtype; /* of the query, key and value: float32, float16 or bfloat16 */
    wk_mask_kind mask;
    int32_t kept;
    bool causal;
    bool divides;  /* by the scale; only if stepwise */
    bool stepwise; /* gives the output the bits of separate matmuls and softmax; has no dropout */
    bool biased;   /* only if stepwise */
    bool empty_rows_are_nan;
    bool may_round; /* the forward kernel may round the operands of its products to bfloat16; not if stepwise
                     */
    /* Over batch, head, row and column, in elements; zero where an operand broadcasts. */
    int64_t strides[WK_ATTENTION_OPERANDS][4];
} wk_attention;

/* A result's rows are dense. */
typedef struct {
    float *first; /* NULL if it is not wanted */
    int64_t strides[3];
} wk_attention_result;

typedef struct {
    const void *operands[WK_ATTENTION_OPERANDS];
    wk_attention_result results[WK_ATTENTION_RESULTS];
} wk_attention_arrays;

typedef struct {
    wk_scratch (*scratch)(const wk_attention *problem);
    void (*run)(const wk_attention *problem, const wk_attention_arrays *arrays,
                const wk_workspace *workspace);
} wk_attention_kernel;

/* Gives the output and the totals. */
WK_DECLARE_PER_ISA(wk_attention_kernel, wk_attention_forward)
/* Gives the three gradients. */
WK_DECLARE_PER_ISA(wk_attention_kernel, wk_attention_backward)

#endif
