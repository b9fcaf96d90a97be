#include "kernels/index/along.h"
#include "base/numbers.h"

enum { TASK_ELEMENTS = 16384 };

typedef struct {
    void (*body)(const void *context, int64_t first, int64_t end, int worker);
    const void *context;
    int64_t count, share;
} sharing;

static void run_stretch(void *context, int64_t task, int worker) {
    const sharing *job = context;
    job->body(job->context, task * job->share, wk_min((task + 1) * job->share, job->count), worker);
}

void wk_share_units(const wk_workspace *workspace, int64_t count, int64_t cost,
                    void (*body)(const void *context, int64_t first, int64_t end, int worker),
                    const void *context) {
    sharing job = {body, context, count, wk_ceil_div(TASK_ELEMENTS, wk_max(cost, 1))};
    wk_parallel(workspace->team, wk_ceil_div(count, job.share), run_stretch, &job);
}
