/* A band as one step: each task runs all of its loops on one block of rows. The step's places are those of
 * the loops, one after the other. */
#include "base/memory.h"
#include "base/numbers.h"
#include "jit/jit.h"
#include "runtime/step.h"
#include <string.h>

struct wk_banded_loops {
    int loop_count;
    const wk_tiled_loop **loops, **last_loops; /* for the last block */
    int *place_counts;
    int64_t *advances;        /* by place: bytes from block to block */
    int64_t *private_offsets; /* by place, as in wk_band */
    int64_t block_count;
    /* A worker's scratch holds its addresses, the private arrays, the loops' shared scratch, and their own.
     */
    size_t private_at, shared_at, own_at;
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
        addresses[i] = band->private_offsets[i] == WK_NOT_PRIVATE
                           ? (char *)self->call->addresses[i] + block * band->advances[i]
                           : scratch + band->private_at + band->private_offsets[i];
    const wk_tiled_loop **loops = block + 1 < band->block_count ? band->loops : band->last_loops;
    wk_loop_fault no_checks;
    for (int i = 0; i < band->loop_count; addresses += band->place_counts[i++])
        wk_loop_run(loops[i], addresses, &alone, &no_checks);
}

static bool run_band(const wk_step *step, const wk_call *call) {
    wk_parallel(call->workspace.team, step->band->block_count, run_block, &(job){step, call});
    return true;
}

/* Plans the loops for a block of `rows`, and widens `needs` to their scratch. */
static const wk_tiled_loop **plan_block(const struct wk_banded_loops *band, const wk_task *first,
                                        int64_t rows, wk_isa isa, wk_scratch *needs, wk_arena *arena) {
    const wk_tiled_loop **loops = WK_NEW(arena, const wk_tiled_loop *, band->loop_count);
    int64_t *advances = band->advances;
    for (int i = 0; i < band->loop_count; advances += band->place_counts[i++]) {
        wk_loop loop = wk_block_loop(&first[i], rows, advances, arena);
        loops[i] = wk_loop_plan(&loop, (wk_target){isa, 1}, wk_jit(isa), arena);
        *needs = wk_scratch_max(*needs, wk_loop_scratch(loops[i]));
    }
    return loops;
}

void wk_prepare_band(wk_step *step, const wk_task *first, wk_isa isa, wk_arena *arena) {
    const wk_band *from = first->band;
    struct wk_banded_loops *band = WK_NEW(arena, struct wk_banded_loops, 1);
    band->loop_count = from->last - from->first + 1;
    band->place_counts = WK_NEW(arena, int, band->loop_count);
    for (int i = 0; i < band->loop_count; i++) band->place_counts[i] = first[i].reference_count;
    band->advances = WK_NEW(arena, int64_t, step->place_count);
    band->private_offsets = WK_NEW(arena, int64_t, step->place_count);
    memcpy(band->private_offsets, from->private_offsets, sizeof(int64_t) * (size_t)step->place_count);
    band->block_count = wk_ceil_div(from->rows, from->block_rows);

    wk_scratch needs = {0};
    int64_t rest = from->rows % from->block_rows;
    band->loops = plan_block(band, first, from->block_rows, isa, &needs, arena);
    band->last_loops = rest ? plan_block(band, first, rest, isa, &needs, arena) : band->loops;
    band->private_at = (size_t)wk_round_up((int64_t)sizeof(void *) * step->place_count, WK_ALIGNMENT);
    band->shared_at = band->private_at + (size_t)from->private_bytes;
    band->own_at = band->shared_at + (size_t)wk_round_up((int64_t)needs.shared, WK_ALIGNMENT);
    step->needs.scratch.per_worker = band->own_at + needs.per_worker;
    step->band = band;
    step->run = run_band;
}
