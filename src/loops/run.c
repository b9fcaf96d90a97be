/* The tile interpreter: shares out the tiles, and walks each task's. */
#include "base/numbers.h"
#include "loops/cursor.h"
#include <limits.h>
#include <string.h>

#define NO_FAULT INT_MAX

typedef struct {
    const wk_tiled_loop *loop;
    void *const *addresses;
    const wk_workspace *workspace;
} run;

static void set_index(wk_cursor *c, int axis, int64_t index) {
    const wk_tiled_loop *loop = c->loop;
    const wk_tile *tile = index == loop->axes[axis].count - 1 ? &loop->last_tile : &loop->tile;
    c->indices[axis] = index;
    if (loop->axes[axis].dimension == 0) c->tile.columns = tile->columns;
    if (loop->axes[axis].dimension == 1) c->tile.rows = tile->rows;
    if (loop->axes[axis].dimension == 2) c->tile.layers = tile->layers;
}

static void start_at(wk_cursor *c, const run *r, int worker, int64_t tile) {
    const wk_tiled_loop *loop = c->loop = r->loop;
    c->addresses = r->addresses;
    c->scratch = wk_worker_scratch(r->workspace, worker);
    c->places = (char **)c->scratch;
    c->offsets = (uint64_t *)(c->scratch + loop->offsets_at);
    c->totals = c->scratch + loop->totals_at;
    c->tile = loop->tile;
    memset(c->offsets, 0, sizeof *c->offsets * (size_t)loop->access_count);
    memset(c->indices, 0, sizeof c->indices);
    for (int axis = 0; tile; tile /= loop->axes[axis++].count) {
        set_index(c, axis, tile % loop->axes[axis].count);
        for (int i = 0; i < loop->access_count; i++)
            c->offsets[i] += loop->axes[axis].strides[i] * (uint64_t)c->indices[axis];
    }
}

/* Moves to the next tile, which must exist. Returns whether it starts another plane. */
static bool advance(wk_cursor *c) {
    const wk_grid_axis *axes = c->loop->axes;
    int axis = 0;
    for (; c->indices[axis] == axes[axis].count - 1; axis++) set_index(c, axis, 0);
    set_index(c, axis, c->indices[axis] + 1);
    for (int i = 0; i < c->loop->access_count; i++) c->offsets[i] += axes[axis].carries[i];
    return axis > 0 || axes[0].dimension != c->loop->advancing;
}

static char *partial_totals(const run *r, int64_t chunk) {
    const wk_tiled_loop *loop = r->loop;
    return r->workspace->shared + loop->partials_at +
           (size_t)(chunk * loop->reduction_count) * loop->totals_bytes;
}

static int64_t first_tile(const wk_tiled_loop *loop, int64_t chunk) {
    return loop->chunks == 1 ? chunk * loop->span : chunk * loop->span / loop->chunks;
}

static void run_chunks(const run *r, int64_t task, int worker, int64_t first_chunk, int64_t end_chunk) {
    const wk_tiled_loop *loop = r->loop;
    wk_cursor c;
    int64_t tile = first_tile(loop, first_chunk);
    start_at(&c, r, worker, tile);
    c.fault = (wk_loop_fault){NO_FAULT, 0};
    wk_cursor_prepare(&c);
    for (int64_t chunk = first_chunk; chunk < end_chunk; chunk++) {
        bool new_plane = chunk == first_chunk || advance(&c);
        if (loop->chunks > 1) c.totals = partial_totals(r, chunk);
        if (loop->reduction_count) wk_cursor_clear_totals(&c);
        wk_cursor_run_tile(&c, new_plane);
        for (int64_t end = first_tile(loop, chunk + 1); ++tile < end;) wk_cursor_run_tile(&c, advance(&c));
        if (loop->chunks == 1 && loop->reduction_count) wk_cursor_store_totals(&c);
    }
    if (loop->code.checks) ((wk_loop_fault *)r->workspace->shared)[task] = c.fault;
}

static void run_task(void *context, int64_t task, int worker) {
    const run *r = context;
    int64_t chunks = r->loop->groups * r->loop->chunks, tasks = r->loop->tasks;
    run_chunks(r, task, worker, chunks * task / tasks, chunks * (task + 1) / tasks);
}

static void merge_chunks(const run *r, int64_t group) {
    const wk_tiled_loop *loop = r->loop;
    wk_cursor c;
    start_at(&c, r, 0, group * loop->span);
    c.totals = partial_totals(r, group * loop->chunks);
    for (int64_t chunk = 1; chunk < loop->chunks; chunk++)
        wk_cursor_merge_totals(&c, partial_totals(r, group * loop->chunks + chunk));
    wk_cursor_store_totals(&c);
}

static bool find_fault(const run *r, wk_loop_fault *fault) {
    const wk_loop_fault *faults = (const wk_loop_fault *)r->workspace->shared, *first = faults;
    for (int64_t task = 1; task < r->loop->tasks; task++) {
        if (faults[task].instruction < first->instruction) first = &faults[task];
    }
    if (first->instruction == NO_FAULT) return false;
    *fault = *first;
    return true;
}

bool wk_loop_run(const wk_tiled_loop *loop, void *const *addresses, const wk_workspace *workspace,
                 wk_loop_fault *fault) {
    run r = {loop, addresses, workspace};
    if (loop->tasks == 1)
        run_chunks(&r, 0, 0, 0, loop->groups * loop->chunks);
    else
        wk_parallel(workspace->team, loop->tasks, run_task, &r);
    for (int64_t group = 0; loop->chunks > 1 && group < loop->groups; group++) merge_chunks(&r, group);
    return !(loop->code.checks && find_fault(&r, fault));
}

void wk_loop_run_part(const wk_tiled_loop *loop, void *const *addresses, const wk_workspace *workspace,
                      int64_t part, int64_t parts, int worker) {
    const int64_t first = wk_ceil_div(loop->tasks * part, parts),
                  end = wk_ceil_div(loop->tasks * (part + 1), parts);
    if (first < end)
        run_chunks(&(run){loop, addresses, workspace}, 0, worker, loop->groups * first / loop->tasks,
                   loop->groups * end / loop->tasks);
}
