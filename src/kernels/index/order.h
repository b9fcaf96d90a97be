/* Order statistics along an axis, and binary search. All give i64 positions, with PyTorch's choice among
 * ties. NaN is larger than any number, and the two zeros are equal. */
#ifndef WK_KERNELS_ORDER_H
#define WK_KERNELS_ORDER_H

#include "kernels/index/along.h"

/* In the order of their ops in ops.def. */
typedef enum { WK_ORDER_SORT, WK_ORDER_TOP, WK_ORDER_KTH, WK_ORDER_MEDIAN, WK_ORDER_MODE } wk_order_kind;

typedef struct {
    wk_order_kind kind;
    bool descends;   /* sort, top */
    bool is_stable;  /* sort */
    bool sorts;      /* top */
    bool skips_nans; /* median */
    int64_t rank;    /* kth, from 0 */
} wk_order;

wk_scratch wk_order_scratch(const wk_along *along, const wk_order *order);
void wk_find_order(const wk_along *along, const wk_order *order, const void *operand, int64_t *positions,
                   const wk_workspace *workspace);

/* For each value, how many of its row's sorted boundaries are below it, or with `right` not above it. The
 * boundaries are [outer][length] and the values [outer][result_length]. */
void wk_search(const wk_along *along, bool right, const void *boundaries, const void *values,
               int64_t *positions, const wk_workspace *workspace);

#endif
