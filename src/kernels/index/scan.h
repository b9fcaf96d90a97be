/* Running sums, products and extremes. Each line is folded in order, floats in float64, as in PyTorch. */
#ifndef WK_KERNELS_SCAN_H
#define WK_KERNELS_SCAN_H

#include "kernels/index/along.h"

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

#endif
