/* The part of pooling that is built per instruction set: whole rows of a result. */
#ifndef WK_KERNELS_POOL_ROWS_H
#define WK_KERNELS_POOL_ROWS_H

#include "kernels/pool/pool.h"

typedef struct {
    /* Rows are counted through the whole batch. */
    void (*fill_row)(const wk_pool_job *job, int64_t row);
} wk_pool_kernels;

WK_DECLARE_PER_ISA(wk_pool_kernels, wk_pool_rows)

static inline bool wk_pool_is_grad(wk_pool_kind kind) {
    return kind == WK_POOL_MAX_GRAD || kind == WK_POOL_AVG_GRAD;
}

#endif
