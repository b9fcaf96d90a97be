/* Products in groups whose sizes are data, as a mixture of experts has them; ops.def defines
 * grouped_matmul. */
#ifndef WK_KERNELS_GROUPED_H
#define WK_KERNELS_GROUPED_H

#include "kernels/gemm/gemm.h"

typedef struct {
    wk_gemm whole; /* one product over all groups; b_strides[0] leads from a group's matrix to the next */
    int64_t groups;
    bool cuts_channels; /* and not rows, so that each group has a result of its own */
} wk_grouped_gemm;

wk_scratch wk_grouped_gemm_scratch(const wk_grouped_gemm *grouped, wk_target target);
void wk_grouped_gemm_run(const wk_grouped_gemm *grouped, const void *a, const void *b, const int32_t *ends,
                         float *result, const wk_workspace *workspace);

#endif
