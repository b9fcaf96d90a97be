/* Connectionist temporal classification, as ir/ops.def defines it. */
#ifndef WK_KERNELS_CTC_H
#define WK_KERNELS_CTC_H

#include "base/team.h"

typedef struct {
    wk_dtype dtype; /* f32 or f64 */
    int64_t steps, batch, classes, blank;
    int64_t labels, longest; /* in all targets, and the most that one may have */
    int64_t target_stride;   /* 0 if each target follows the last */
    int64_t strides[3];      /* of the scores */
} wk_ctc;

/* All but the scores are row-major. A result that is not wanted is NULL. */
typedef struct {
    const void *scores;
    const int64_t *labels, *input_lengths, *target_lengths;
    void *losses, *shares;
} wk_ctc_arrays;

typedef struct {
    wk_scratch (*scratch)(const wk_ctc *ctc);
    void (*run)(const wk_ctc *ctc, const wk_ctc_arrays *arrays, const wk_workspace *workspace);
} wk_ctc_kernel;

WK_DECLARE_PER_ISA(wk_ctc_kernel, wk_ctc_kernels)

#endif
