/* The part of pooling that is built per instruction set: whole rows of a result. */
#ifndef WK_KERNELS_POOL_ROWS_H
#define WK_KERNELS_POOL_ROWS_H

#include "kernels/pool/pool.h"

typedef enum { WK_POOL_MAX, WK_POOL_MAX_INDEX, WK_POOL_AVG, WK_POOL_MAX_GRAD, WK_POOL_AVG_GRAD } wk_pool_role;

typedef struct {
    const wk_pool *pool;
    wk_pool_role role;
    const float *source;  /* the input, or the output's gradient */
    const int32_t *index; /* WK_POOL_MAX_GRAD only */
    void *result;
} wk_pool_job;

typedef struct {
    /* Rows are counted through the whole batch. */
    void (*fill_row)(const wk_pool_job *job, int64_t row);
} wk_pool_kernels;

WK_DECLARE_PER_ISA(wk_pool_kernels, wk_pool_rows)

static inline bool wk_pool_is_grad(wk_pool_role role) {
    return role == WK_POOL_MAX_GRAD || role == WK_POOL_AVG_GRAD;
}

#endif
