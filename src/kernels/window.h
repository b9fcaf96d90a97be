/* Which positions a sliding window pairs, one axis at a time. Padding is never visited. */
#ifndef WK_KERNELS_WINDOW_H
#define WK_KERNELS_WINDOW_H

#include "base/numbers.h"

/* Tap k of output o reads input o * stride - padding + k * dilation. */
typedef struct {
    int64_t in_size, out_size, kernel, stride, padding, dilation;
} wk_axis;

/* One axis of a wk_conv or a wk_pool. */
#define WK_AXIS_OF(geometry, axis)                                                                           \
    ((wk_axis){(geometry)->in_size[axis], (geometry)->out_size[axis], (geometry)->kernel[axis],              \
               (geometry)->stride[axis], (geometry)->padding[axis], (geometry)->dilation[axis]})

/* Step i of `count` meets position + i * step through tap + i * tap_step. Positions ascend. */
typedef struct {
    int64_t count, position, step, tap, tap_step;
} wk_walk;

/* For a dividend that is not negative. Strides and dilations are nearly always 1 or 2, and a division
 * costs as much as a pixel. */
static inline int64_t wk_quick_div(int64_t dividend, int64_t divisor) {
    return divisor <= 2 ? dividend >> (divisor - 1) : dividend / divisor;
}

/* How many of 0, step, 2 * step, ... lie below `limit`. */
static inline int64_t wk_steps_below(int64_t limit, int64_t step) {
    return limit > 0 ? wk_quick_div(limit - 1, step) + 1 : 0;
}

/* The inputs that `output` reads. */
static inline wk_walk wk_walk_inputs(const wk_axis *axis, int64_t output) {
    int64_t origin = output * axis->stride - axis->padding;
    int64_t first = wk_steps_below(-origin, axis->dilation);
    int64_t end = wk_min(axis->kernel, wk_steps_below(axis->in_size - origin, axis->dilation));
    return (wk_walk){wk_max(end - first, 0), origin + first * axis->dilation, axis->dilation, first, 1};
}

/* The outputs that read `input`. */
static inline wk_walk wk_walk_outputs(const wk_axis *axis, int64_t input) {
    int64_t padded = input + axis->padding, stride = axis->stride, dilation = axis->dilation;
    int64_t first = wk_steps_below(padded - (axis->kernel - 1) * dilation, stride);
    int64_t end = wk_min(axis->out_size, wk_steps_below(padded + 1, stride));
    if (dilation == 1) return (wk_walk){wk_max(end - first, 0), first, 1, padded - first * stride, -stride};

    while (first < end && (padded - first * stride) % dilation != 0) first++;
    int64_t step = 1;
    while (first + step < end && step * stride % dilation != 0) step++;
    return (wk_walk){wk_steps_below(end - first, step), first, step, (padded - first * stride) / dilation,
                     -step * stride / dilation};
}

#endif
