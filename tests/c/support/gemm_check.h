/* A GEMM as the problem of a product_case. */
#ifndef WK_TESTS_GEMM_CHECK_H
#define WK_TESTS_GEMM_CHECK_H

#include "kernels/gemm/gemm.h"

static inline wk_kernel_needs gemm_needs(const void *gemm, wk_target target) {
    return wk_gemm_needs(gemm, target);
}

static inline void gemm_pack(const void *gemm, const float *b, float *packed, const wk_workspace *workspace) {
    wk_gemm_pack(gemm, b, packed, workspace);
}

static inline void gemm_run(const void *gemm, const wk_kernel_operands *operands,
                            const wk_workspace *workspace) {
    wk_gemm_run(1, gemm, operands, workspace);
}

#endif
