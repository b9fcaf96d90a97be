/* The two kernels of object detectors, as ir/ops.def defines them. `dtype` is f32 or f64. */
#ifndef WK_KERNELS_DETECTION_H
#define WK_KERNELS_DETECTION_H

#include "base/team.h"

typedef struct {
    wk_dtype dtype;
    int64_t count;
} wk_nms;

wk_scratch wk_nms_scratch(const wk_nms *nms);
/* `boxes` is row-major. */
void wk_nms_run(const wk_nms *nms, const void *boxes, const int64_t *groups, const void *threshold,
                uint8_t *stays, const wk_workspace *workspace);

typedef struct {
    wk_dtype dtype;
    int64_t batch, channels, size[2], regions, bins[2], samples;
    bool is_aligned;
} wk_roi_align;

typedef struct {
    const void *images; /* channels-last, as is the result */
    const int64_t *items;
    const void *boxes; /* row-major */
    void *result;
} wk_roi_align_arrays;

void wk_roi_align_run(const wk_roi_align *align, wk_roi_align_arrays arrays, const wk_workspace *workspace);

#endif
