/* Batched matrix multiplication in float32; kernel.h has the contract. */
#ifndef WK_KERNELS_GEMM_H
#define WK_KERNELS_GEMM_H

#include "kernels/kernel.h"

/* result[batch][m][n] = a[batch][m][k] x b[batch][k][n]. The result is dense; the operands' strides are
 * anything, zero and negative included. */
typedef struct {
    int64_t batch, m, n, k;
    int64_t a_strides[3], b_strides[3];
    wk_dtype half; /* WK_F16 or WK_BF16 if `b` holds that in place of floats; else 0 */
    bool half_a;   /* `a` does too */
    wk_bytes bytes;
    wk_precision precision;
    wk_dtype dtype; /* only for wide_gemm.h: i32, i64 or f64 */
    wk_task_grid grid;
} wk_gemm;

wk_kernel_needs wk_gemm_needs(const wk_gemm *gemm, wk_target target);
void wk_gemm_pack(const wk_gemm *gemm, const float *b, float *packed, const wk_workspace *workspace);
/* For products that will run together: as wk_product_kernel's `plan`. */
int64_t wk_gemm_plan(int count, wk_gemm *gemms, wk_target target);
/* Products whose results are apart from all operands, handed to the threads at once. A float32 result of one
 * slice may be its own residual, though. The scratch is the largest that one of them needs. */
void wk_gemm_run(int count, const wk_gemm *gemms, const wk_kernel_operands *operands,
                 const wk_workspace *workspace);

#endif
