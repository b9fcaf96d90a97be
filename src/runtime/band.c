/* A band as one step: each task runs all of its loops on one block of rows. The step's places are those of
 * the loops, one after the other. */
#include "base/memory.h"
#include "base/numbers.h"
#include "runtime/step.h"

struct wk_banded_loops {
    int loop_count;
    const wk_tiled_loop **loops;
    int *place_counts;
    int64_t *advances; /* by place: bytes from block to block */
    int64_t block_count;
    /* A worker's scratch holds its addresses, then the loops' shared scratch, then their own. */
    size_t shared_at, own_at;
};

typedef struct {
    const wk_step *step;
    const wk_call *call;
} job;

static void run_block(void *context, int64_t block, int worker) {
    const job *self = context;
    const struct wk_banded_loops *band = self->step->band;
    char *scratch = wk_worker_scratch(&self->call->workspace, worker);
    wk_workspace alone = {
        {self->call->workspace.target.isa, 1}, NULL, scratch + band->shared_at, scratch + band->own_at, 0};
    void **addresses = (void **)scratch;
    for (int i = 0; i < self->step->place_count; i++)
        addresses[i] = (char *)self->call->addresses[i] + block * band->advances[i];
    wk_loop_fault no_checks;
    for (int i = 0; i < band->loop_count; addresses += band->place_counts[i++])
        wk_loop_run(band->loops[i], addresses, &alone, &no_checks);
}

static bool run_band(const wk_step *step, const wk_call *call) {
    wk_parallel(call->workspace.team, step->band->block_count, run_block, &(job){step, call});
    return true;
}

void wk_prepare_band(wk_step *step, const wk_task *first, wk_isa isa, wk_arena *arena) {
    struct wk_banded_loops *band = WK_NEW(arena, struct wk_banded_loops, 1);
    band->loop_count = first->band->last - first->band->first + 1;
    band->loops = WK_NEW(arena, const wk_tiled_loop *, band->loop_count);
    band->place_counts = WK_NEW(arena, int, band->loop_count);
    band->advances = WK_NEW(arena, int64_t, step->place_count);
    band->block_count = first->band->rows / first->band->block_rows;
    int64_t shared = 0, own = 0, *advances = band->advances;
    for (int i = 0; i < band->loop_count; advances += band->place_counts[i++]) {
        wk_loop loop = wk_block_loop(&first[i], advances, arena);
        band->loops[i] = wk_loop_plan(&loop, (wk_target){isa, 1}, arena);
        band->place_counts[i] = loop.access_count;
        wk_scratch scratch = wk_loop_scratch(band->loops[i]);
        shared = wk_max(shared, (int64_t)scratch.shared);
        own = wk_max(own, (int64_t)scratch.per_worker);
    }
    band->shared_at = (size_t)wk_round_up((int64_t)sizeof(void *) * step->place_count, WK_ALIGNMENT);
    band->own_at = band->shared_at + (size_t)wk_round_up(shared, WK_ALIGNMENT);
    step->needs.scratch.per_worker = band->own_at + (size_t)own;
    step->band = band;
    step->run = run_band;
}
