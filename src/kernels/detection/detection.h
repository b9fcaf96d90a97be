/* The kernels of object detectors, as ir/ops.def defines them. `dtype` is f32 or f64. */
#ifndef WK_KERNELS_DETECTION_H
#define WK_KERNELS_DETECTION_H

#include "base/team.h"

/* For one run of row-major boxes. The scratch has five numbers for each, and for WK_SPARE_BOXES more. */
typedef struct {
    void (*suppress)(const void *boxes, int64_t count, const void *threshold, uint8_t *stays, void *scratch);
} wk_nms_kernel;

enum { WK_SPARE_BOXES = 16 };

WK_DECLARE_PER_ISA(wk_nms_kernel, wk_nms_f32)
WK_DECLARE_PER_ISA(wk_nms_kernel, wk_nms_f64)

typedef struct {
    wk_dtype dtype;
    int64_t batch, channels, size[2], regions, bins[2], samples;
    bool is_aligned, is_gradient;
} wk_roi_align;

typedef struct {
    const wk_roi_align *align;
    const void *source; /* the images, or the regions' gradient; channels-last, as is the result */
    const int64_t *items;
    const void *boxes; /* row-major */
    void *result;
} wk_roi_align_job;

enum { WK_CHANNELS_A_TASK = 64 };

/* Tasks for wk_parallel, whose context is a job. One of `pool` is a region. Regions overlap, so one of
 * `spread` takes them all in order, for some channels of one image. */
typedef struct {
    void (*pool)(void *job, int64_t task, int worker);
    void (*spread)(void *job, int64_t task, int worker);
} wk_roi_align_kernels;

WK_DECLARE_PER_ISA(wk_roi_align_kernels, wk_roi_align_f32)
WK_DECLARE_PER_ISA(wk_roi_align_kernels, wk_roi_align_f64)

#endif
