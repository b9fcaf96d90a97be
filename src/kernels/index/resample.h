/* Windows that are given as tables, along one axis. Interpolation, grid sampling, embedding bags and all
 * pooling but the fixed one in two dimensions are made of these. The dtype is i64, f32 or f64. */
#ifndef WK_KERNELS_RESAMPLE_H
#define WK_KERNELS_RESAMPLE_H

#include "kernels/index/along.h"

/* In the order of their ops in ops.def. */
typedef enum {
    WK_RESAMPLE_SUM,    /* each window's weighted sum, in the order of its taps */
    WK_RESAMPLE_SPREAD, /* the transpose of that: the operand has the windows, and the taps point into the
                           result */
    WK_RESAMPLE_MAX,
    WK_RESAMPLE_ARGMAX, /* as i32: the first largest tap, or the last NaN; -1 if there is no tap */
} wk_resample_kind;

/* Taps and weights are [groups][tap_count][windows]; each group serves an equal share of `outer`. A tap is a
 * position along the axis, and one outside the axis is skipped. */
typedef struct {
    wk_along along;
    wk_resample_kind kind;
    int64_t groups, tap_count;
} wk_resampling;

typedef struct {
    const void *operand, *weights;
    const int32_t *taps;
    const int32_t *offsets; /* bags only */
    void *result;
} wk_resample_arrays;

void wk_resample(const wk_resampling *resampling, const wk_resample_arrays *arrays,
                 const wk_workspace *workspace);
/* Weighted sums over windows of any size, with `outer` 1: bag i has the taps from offsets[i] to
 * offsets[i + 1], as far as those are among the `tap_count`. */
void wk_sum_bags(const wk_resampling *resampling, const wk_resample_arrays *arrays,
                 const wk_workspace *workspace);

/* The windows of one group, or one of them. */
typedef struct {
    const int32_t *taps;
    const void *weights;
    int64_t count, step; /* of a window's taps */
    int64_t limit;       /* of the positions */
} wk_windows;

/* Rows of `width` columns, `pitch` elements apart, for so many `windows` in a row. */
typedef struct {
    int64_t width, pitch, windows;
} wk_columns;

/* Each `columns` routine does windows for many columns, and each `line` routine `count` windows of one line.
 * To spread, they add to `to`. */
typedef struct {
    void (*columns)(const wk_windows *window, const void *from, void *to, wk_columns columns);
    void (*line)(const wk_windows *windows, const void *from, void *to, int64_t count);
} wk_resample_routines;

typedef struct {
    wk_resample_routines of[WK_F64 + 1][WK_RESAMPLE_ARGMAX + 1];
} wk_resample_table;
WK_DECLARE_PER_ISA(wk_resample_table, wk_resamplers)

#endif
