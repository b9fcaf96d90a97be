/* Float32 pooling in two dimensions and its gradients, with PyTorch's results. No dimension is empty. */
#ifndef WK_KERNELS_POOL_H
#define WK_KERNELS_POOL_H

#include "base/team.h"

/* The forward pooling, also where a gradient is computed. Images are dense [N][H][W][C]; pairs are
 * {height, width}. The last window may reach past the padding, as with ceil_mode. */
typedef struct {
    int64_t batch, channels;
    int64_t in_size[2], out_size[2], kernel[2], stride[2], padding[2], dilation[2];
    bool counts_padding; /* averages: as count_include_pad */
    int64_t divisor;     /* averages: replaces the count, unless 0 */
} wk_pool;

/* In the order of their ops in ops.def, which says what each gives. */
typedef enum { WK_POOL_MAX, WK_POOL_MAX_INDEX, WK_POOL_MAX_GRAD, WK_POOL_AVG, WK_POOL_AVG_GRAD } wk_pool_kind;

typedef struct {
    const wk_pool *pool;
    wk_pool_kind kind;
    const float *source;  /* the input, or the output's gradient */
    const int32_t *index; /* WK_POOL_MAX_GRAD only; one outside its window adds to nothing */
    void *result;
} wk_pool_job;

int64_t wk_pool_tasks(const wk_pool *pool, wk_pool_kind kind);
void wk_pool_run(wk_pool_job job, const wk_workspace *workspace);

/* The part that is built per instruction set: whole rows of a result. */
typedef struct {
    /* Rows are counted through the whole batch. */
    void (*fill_row)(const wk_pool_job *job, int64_t row);
} wk_pool_kernels;

WK_DECLARE_PER_ISA(wk_pool_kernels, wk_pool_rows)

static inline bool wk_pool_is_grad(wk_pool_kind kind) {
    return kind == WK_POOL_MAX_GRAD || kind == WK_POOL_AVG_GRAD;
}

#endif
