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

#endif
