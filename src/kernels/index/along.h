/* Kernels that turn each line of an array, along one axis, into a line of the result. */
#ifndef WK_KERNELS_ALONG_H
#define WK_KERNELS_ALONG_H

#include "base/team.h"

/* The operand is dense [outer][length][inner], and the result [outer][result_length][inner]. None is 0. */
typedef struct {
    wk_dtype dtype; /* the operand's: i32, i64, f32 or f64 */
    int64_t outer, length, inner, result_length;
} wk_along;

/* Calls body(context, first, end, worker) on stretches that cover `count` units of about `cost` elements. */
void wk_share_units(const wk_workspace *workspace, int64_t count, int64_t cost,
                    void (*body)(const void *context, int64_t first, int64_t end, int worker),
                    const void *context);

/* Running sums, products and extremes. Each line is folded in order, floats in float64, as in PyTorch. */

/* In the order of their ops in ops.def. The last two give i64 positions: the latest of equal extremes or
 * NaNs. */
typedef enum {
    WK_SCAN_SUM,
    WK_SCAN_PRODUCT,
    WK_SCAN_LOG_SUM_EXP, /* floats only */
    WK_SCAN_MAX,
    WK_SCAN_MIN,
    WK_SCAN_ARGMAX,
    WK_SCAN_ARGMIN,
} wk_scan_kind;

void wk_scan(const wk_along *along, wk_scan_kind kind, const void *operand, void *result,
             const wk_workspace *workspace);

/* Order statistics along an axis, and binary search. All give i64 positions, with PyTorch's choice among
 * ties. NaN is larger than any number, and the two zeros are equal. */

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

/* The first `result_length` positions at which one line of bools is true, and -1 for those that it lacks. */
void wk_find_hits(const wk_along *along, const uint8_t *mask, int64_t *positions);

#endif
