/* Factorisations of small matrices, and solutions from their factors, as ir/ops.def defines them. */
#ifndef WK_KERNELS_LINALG_H
#define WK_KERNELS_LINALG_H

#include "base/team.h"

/* In the order of their ops. */
typedef enum { WK_CHOLESKY, WK_LU, WK_TRIANGULAR_SOLVE, WK_LU_SOLVE } wk_linalg_method;

typedef struct {
    wk_linalg_method method;
    wk_dtype dtype; /* f32 or f64 */
    int64_t batch, order;
    int64_t columns; /* of the right-hand sides, or 0 */
    bool is_upper, has_unit_diagonal, is_transposed;
    /* Anything, zero and negative included; a result's are free of overlap. */
    int64_t matrix_strides[3], side_strides[3], result_strides[3];
} wk_linalg;

/* A result that is not wanted is NULL. */
typedef struct {
    const void *matrices, *sides;
    void *result;
    int32_t *failures;
    int32_t *pivots; /* [batch][order]: written by WK_LU, and read by WK_LU_SOLVE */
} wk_linalg_arrays;

typedef struct {
    wk_scratch (*scratch)(const wk_linalg *problem);
    void (*run)(const wk_linalg *problem, const wk_linalg_arrays *arrays, const wk_workspace *workspace);
} wk_linalg_kernel;

WK_DECLARE_PER_ISA(wk_linalg_kernel, wk_linalg_kernels)

#endif
