/* Pooling: shares the rows of a result among the threads. A gradient gathers from the windows that cover
 * each pixel, so no two rows write to one place.
 *
 * Windows are visited in row-major order, as in PyTorch. A window of only -inf gives the index of its first
 * pixel that is not padding. The part of a window beyond the padding (ceil_mode) never counts in an average.
 */
#include "kernels/pool/pool.h"
#include "base/numbers.h"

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

static int64_t row_count(const wk_pool *pool, wk_pool_kind kind) {
    return pool->batch * (wk_pool_is_grad(kind) ? pool->in_size[0] : pool->out_size[0]);
}

int64_t wk_pool_tasks(const wk_pool *pool, wk_pool_kind kind) {
    const int64_t elements = pool->batch * pool->in_size[0] * pool->in_size[1] * pool->channels;
    return wk_min(row_count(pool, kind), elements / TASK_SIZE + 1);
}

void wk_pool_run(wk_pool_job job, const wk_workspace *workspace) {
    pooling run = {job, wk_pool_rows(workspace->target.isa), row_count(job.pool, job.kind),
                   wk_pool_tasks(job.pool, job.kind)};
    wk_parallel(workspace->team, run.tasks, fill_rows, &run);
}
