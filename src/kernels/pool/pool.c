/* Pooling: shares the rows of a result among the threads. A gradient gathers from the windows that cover
 * each pixel, so no two rows write to one place. */
#include "base/numbers.h"
#include "kernels/pool/pool_rows.h"

/* In elements of the larger image. */
enum { TASK_SIZE = 8192 };

typedef struct {
    wk_pool_job job;
    const wk_pool_kernels *kernels;
    int64_t rows, tasks;
} pooling;

static void fill_rows(void *context, int64_t task, int worker) {
    (void)worker;
    const pooling *run = context;
    int64_t end = run->rows * (task + 1) / run->tasks;
    for (int64_t row = run->rows * task / run->tasks; row < end; row++)
        run->kernels->fill_row(&run->job, row);
}

static void run_pooling(wk_pool_job job, const wk_workspace *workspace) {
    const wk_pool *pool = job.pool;
    int64_t rows = pool->batch * (wk_pool_is_grad(job.role) ? pool->in_size[0] : pool->out_size[0]);
    int64_t elements = pool->batch * pool->in_size[0] * pool->in_size[1] * pool->channels;
    pooling run = {job, wk_pool_rows(workspace->target.isa), rows, wk_min(rows, elements / TASK_SIZE + 1)};
    wk_parallel(workspace->team, run.tasks, fill_rows, &run);
}

void wk_max_pool(const wk_pool *pool, const float *input, float *output, const wk_workspace *workspace) {
    run_pooling((wk_pool_job){pool, WK_POOL_MAX, input, NULL, output}, workspace);
}

void wk_max_pool_index(const wk_pool *pool, const float *input, int32_t *index,
                       const wk_workspace *workspace) {
    run_pooling((wk_pool_job){pool, WK_POOL_MAX_INDEX, input, NULL, index}, workspace);
}

void wk_max_pool_grad(const wk_pool *pool, const float *output_grad, const int32_t *index, float *input_grad,
                      const wk_workspace *workspace) {
    run_pooling((wk_pool_job){pool, WK_POOL_MAX_GRAD, output_grad, index, input_grad}, workspace);
}

void wk_avg_pool(const wk_pool *pool, const float *input, float *output, const wk_workspace *workspace) {
    run_pooling((wk_pool_job){pool, WK_POOL_AVG, input, NULL, output}, workspace);
}

void wk_avg_pool_grad(const wk_pool *pool, const float *output_grad, float *input_grad,
                      const wk_workspace *workspace) {
    run_pooling((wk_pool_job){pool, WK_POOL_AVG_GRAD, output_grad, NULL, input_grad}, workspace);
}
