/* The tile interpreter: walks a task's tiles and calls the plan's steps on each. */
#include "codegen/tiled.h"
#include <limits.h>
#include <string.h>

#define NO_FAULT INT_MAX

typedef struct {
    const wk_tiled_loop *loop;
    void *const *addresses;
    const wk_workspace *workspace;
} run;

/* One worker's position in the grid of tiles. */
typedef struct {
    const wk_tiled_loop *loop;
    void *const *addresses;
    char *scratch;
    char **places;
    uint64_t *offsets; /* for each access, from its address to the tile */
    char *totals;
    wk_loop_fault *fault;
    int64_t indices[WK_MAX_RANK]; /* for each axis */
    wk_extent tile;
} cursor;

static const wk_extent one_granule = {1, WK_GRANULE};
static const wk_pitch no_pitch = {0, 0};

static wk_pitch dense_pitch(wk_extent extent) { return (wk_pitch){extent.columns, 1}; }
static char *address_of(const cursor *c, int access) {
    return (char *)c->addresses[access] + (int64_t)c->offsets[access];
}

static void set_index(cursor *c, int axis, int64_t index) {
    const wk_tiled_loop *loop = c->loop;
    const wk_extent *tile = index == loop->axes[axis].count - 1 ? &loop->last_tile : &loop->tile;
    c->indices[axis] = index;
    if (loop->axes[axis].dimension == 0) c->tile.columns = tile->columns;
    if (loop->axes[axis].dimension == 1) c->tile.rows = tile->rows;
}

static void start_at(cursor *c, const run *r, int worker, int64_t tile) {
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

/* Moves to the next tile, which must exist. Returns whether anything but the rows changed. */
static bool advance(cursor *c) {
    const wk_grid_axis *axes = c->loop->axes;
    int axis = 0;
    for (; c->indices[axis] == axes[axis].count - 1; axis++) set_index(c, axis, 0);
    set_index(c, axis, c->indices[axis] + 1);
    for (int i = 0; i < c->loop->access_count; i++) c->offsets[i] += axes[axis].carries[i];
    return axis > 0 || axes[0].dimension != 1;
}

static int64_t reported_value(const char *element, wk_dtype dtype) {
    int64_t wide;
    if (wk_dtype_size(dtype) == sizeof wide) return memcpy(&wide, element, sizeof wide), wide;
    union {
        int32_t integer;
        float real;
    } narrow;
    memcpy(&narrow, element, sizeof narrow);
    if (dtype != WK_F32) return dtype == WK_BOOL ? -narrow.integer : narrow.integer;
    double real = narrow.real;
    memcpy(&wide, &real, sizeof wide);
    return wide;
}

/* Keeps the lowest instruction that fails and its first element, however the tiles are shared out. */
static void require(const cursor *c, const wk_tile_step *step, int64_t count) {
    if (step->check.instruction >= c->fault->instruction) return;
    const char *masks = c->places[step->operands[1]],
               *refused = memchr(masks, 0, sizeof(int32_t) * (size_t)count);
    if (!refused) return;
    int64_t index = step->scalars & 1 ? 0 : (refused - masks) / (int64_t)sizeof(int32_t);
    int size = wk_dtype_size(step->check.dtype) == 8 ? 8 : 4;
    c->fault->instruction = step->check.instruction;
    c->fault->value = reported_value(c->places[step->operands[0]] + index * size, step->check.dtype);
}

static char *totals_of(const wk_tiled_loop *loop, char *totals, int reduction) {
    return totals + (size_t)reduction * loop->totals_bytes;
}

static void fold(const cursor *c, const wk_tile_step *step, wk_extent extent) {
    const wk_tiled_loop *loop = c->loop;
    bool along_rows = loop->reduced & WK_COLUMNS, down_columns = loop->reduced & WK_ROWS;
    if (along_rows == down_columns) extent = (wk_extent){1, extent.rows * extent.columns};
    void *totals = totals_of(loop, c->totals, step->reductions[0]);
    const void *first = c->places[step->operands[0]], *second = c->places[step->operands[1]];
    if (step->kind == WK_STEP_SUM_AND_DOT) {
        const wk_fold_table *table = wk_reductions(loop->isa);
        void *dots = totals_of(loop, c->totals, step->reductions[1]);
        (along_rows ? table->pair_each_row : table->pair_each_column)(totals, dots, first, second, extent);
    } else {
        const wk_folds *folds = &loop->reductions[step->reductions[0]].folds;
        (along_rows ? folds->each_row : folds->each_column)(totals, first, second, extent);
    }
}

static void run_step(const cursor *c, const wk_tile_step *step, wk_extent extent, bool scalar) {
    const wk_tiled_loop *loop = c->loop;
    char *const *places = c->places;
    int64_t count = extent.rows * extent.columns;
    wk_pitch dense = dense_pitch(extent), source = step->scalars ? no_pitch : dense;
    switch (step->kind) {
    case WK_STEP_CHAIN: wk_chains(loop->isa)->run(step->links, places, count); break;
    case WK_STEP_POINTWISE: {
        const void *operands[3] = {places[step->operands[0]], places[step->operands[1]],
                                   places[step->operands[2]]};
        step->pointwise(places[step->result], operands, step->scalars, count);
        break;
    }
    case WK_STEP_LOAD:
        step->move(places[step->result], dense, address_of(c, step->access),
                   scalar ? no_pitch : loop->pitches[step->access], extent);
        break;
    case WK_STEP_STORE:
        step->move(address_of(c, step->access), loop->pitches[step->access], places[step->operands[0]],
                   source, extent);
        break;
    case WK_STEP_COPY:
        step->move(places[step->result], dense, places[step->operands[0]], source, extent);
        break;
    case WK_STEP_IOTA:
        wk_generators(loop->isa)->iota(places[step->result], step->immediate + c->offsets[step->access],
                                       loop->pitches[step->access], extent);
        break;
    case WK_STEP_REQUIRE: require(c, step, count); break;
    case WK_STEP_REDUCE:
    case WK_STEP_SUM_AND_DOT: fold(c, step, extent); break;
    case WK_STEP_CONSTANT: break;
    }
}

static inline void run_phase(const cursor *c, wk_phase phase) {
    const wk_tile_code *code = &c->loop->code;
    bool scalar = wk_phase_is_scalar(phase);
    for (int i = code->phase_starts[phase]; i < code->phase_starts[phase + 1]; i++)
        run_step(c, &code->steps[i], scalar ? one_granule : c->tile, scalar);
}

static void run_tile(const cursor *c, bool new_plane) {
    const wk_tile_code *code = &c->loop->code;
    const wk_binding *first = code->bindings, *end = first + code->binding_count;
    size_t count = (size_t)(c->tile.rows * c->tile.columns);
    bool ragged = count % WK_GRANULE;
    for (const wk_binding *binding = first; binding < end; binding++) {
        char *array = address_of(c, binding->access),
             *spare = c->scratch + c->loop->slots_at + binding->spare;
        c->places[binding->access] = ragged ? spare : array;
        if (ragged && !binding->written) memcpy(spare, array, count * (size_t)binding->size);
    }
    run_phase(c, WK_PHASE_SCALAR);
    if (new_plane) run_phase(c, WK_PHASE_PLANE);
    run_phase(c, WK_PHASE_TILE);
    for (const wk_binding *binding = first; ragged && binding < end; binding++) {
        if (binding->written)
            memcpy(address_of(c, binding->access), c->places[binding->access], count * (size_t)binding->size);
    }
}

static wk_extent flat_totals(const cursor *c) {
    wk_extent kept = wk_kept_extent(c->loop->reduced, c->tile);
    return (wk_extent){1, kept.rows * kept.columns};
}

static void clear_totals(const cursor *c) {
    for (int i = 0; i < c->loop->reduction_count; i++) {
        const wk_tile_reduction *reduction = &c->loop->reductions[i];
        reduction->fill(totals_of(c->loop, c->totals, i), (wk_pitch){0, 1}, &reduction->identity, no_pitch,
                        flat_totals(c));
    }
}

static void store_totals(const cursor *c) {
    const wk_tiled_loop *loop = c->loop;
    wk_extent kept = wk_kept_extent(loop->reduced, c->tile);
    char *cast = totals_of(loop, c->scratch + loop->totals_at, loop->reduction_count);
    for (int i = 0; i < loop->reduction_count; i++) {
        const wk_tile_reduction *reduction = &loop->reductions[i];
        const void *totals[3] = {totals_of(loop, c->totals, i)};
        if (reduction->finish) reduction->finish(cast, totals, 0, kept.rows * kept.columns);
        reduction->store(address_of(c, reduction->access), loop->pitches[reduction->access],
                         reduction->finish ? cast : totals[0], dense_pitch(kept), kept);
    }
}

static char *partial_totals(const run *r, int64_t chunk) {
    const wk_tiled_loop *loop = r->loop;
    return r->workspace->shared + loop->partials_at +
           (size_t)(chunk * loop->reduction_count) * loop->totals_bytes;
}

static int64_t first_tile(const wk_tiled_loop *loop, int64_t chunk) {
    return loop->chunks == 1 ? chunk * loop->span : chunk * loop->span / loop->chunks;
}

static void set_fixed_places(const cursor *c) {
    const wk_tile_code *code = &c->loop->code;
    char **place = c->places + c->loop->access_count;
    for (int i = 0; i < code->constant_count; i++) *place++ = code->constants[i];
    for (int i = 0; i < code->slot_count; i++) *place++ = c->scratch + c->loop->slots_at + code->slots[i];
}

static void run_chunks(const run *r, int64_t task, int worker, int64_t first_chunk, int64_t end_chunk) {
    const wk_tiled_loop *loop = r->loop;
    cursor c;
    int64_t tile = first_tile(loop, first_chunk);
    start_at(&c, r, worker, tile);
    c.fault = loop->code.checks ? (wk_loop_fault *)r->workspace->shared + task : NULL;
    if (c.fault) c.fault->instruction = NO_FAULT;
    set_fixed_places(&c);
    run_phase(&c, WK_PHASE_UNIFORM);
    for (int64_t chunk = first_chunk; chunk < end_chunk; chunk++) {
        bool new_plane = chunk == first_chunk || advance(&c);
        if (loop->chunks > 1) c.totals = partial_totals(r, chunk);
        clear_totals(&c);
        run_tile(&c, new_plane);
        for (int64_t end = first_tile(loop, chunk + 1); ++tile < end;) run_tile(&c, advance(&c));
        if (loop->chunks == 1 && loop->reduction_count) store_totals(&c);
    }
}

static void run_task(void *context, int64_t task, int worker) {
    const run *r = context;
    int64_t chunks = r->loop->groups * r->loop->chunks, tasks = r->loop->tasks;
    run_chunks(r, task, worker, chunks * task / tasks, chunks * (task + 1) / tasks);
}

static void merge_chunks(const run *r, int64_t group) {
    const wk_tiled_loop *loop = r->loop;
    cursor c;
    start_at(&c, r, 0, group * loop->span);
    c.totals = partial_totals(r, group * loop->chunks);
    for (int64_t chunk = 1; chunk < loop->chunks; chunk++) {
        for (int i = 0; i < loop->reduction_count; i++) {
            const char *partial = totals_of(loop, partial_totals(r, group * loop->chunks + chunk), i);
            loop->reductions[i].merge(totals_of(loop, c.totals, i), partial, partial, flat_totals(&c));
        }
    }
    store_totals(&c);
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
