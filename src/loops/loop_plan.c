/* Plans a loop: the shape of its tiles, the order they are visited in, and how threads share them.
 *
 * Tiles that fold into the same totals form a group. Few groups are cut into chunks, whose totals are added
 * in order. Loops of up to 2,048 elements, and larger cheap ones, stay on the calling thread. */
#include "base/memory.h"
#include "base/numbers.h"
#include "base/team/shares.h"
#include "loops/tiled.h"

/* In elements. The largest hides the cost of starting a tile; the smallest still repays a step's call. */
#define LARGEST_TILE 4096
#define SMALLEST_TILE 128
/* The part of the L1 cache that a tile's values may take. */
#define CACHE_BYTES (20 << 10)
/* A transposing tile gains more from long runs in both directions, and lives in L2. */
#define TRANSPOSING_BYTES (160 << 10)
/* A column's totals are loaded and stored for each tile; with fewer rows, that costs more than using L2. */
#define FEWEST_SUMMED_ROWS 4
/* Arrays pass through the cache, and push slots out; only the latest few need to stay. */
#define STREAM_BYTES 12

/* A smaller loop would not repay a page of code. */
#define SMALLEST_NATIVE_LOOP 128

/* A task repays its hand-over from this much work, in the units of a node's cost. */
#define TASK_COST 150000
#define TASKS_PER_THREAD 4
#define LARGEST_SERIAL_LOOP 2048

/* A reduction with few groups is cut into about this many chunks in all, */
#define CHUNKS 32
/* if each keeps this many elements, and this many for each total. */
#define CHUNK_ELEMENTS 16384
#define CHUNK_DEPTH 48

static int64_t streamed_bytes(const wk_tile_routine *routine) {
    int64_t bytes = 0;
    for (const wk_statement *s = routine->source.statements;
         s < routine->source.statements + routine->source.statement_count; s++)
        if (s->motion == WK_BY_COLUMN && routine->ports[s->port].kind == WK_PORT_ACCESS)
            bytes += routine->ports[s->port].size;
    return bytes;
}

/* Cache that each element of a tile needs. A single step reads nothing twice, so its arrays need none. */
static int64_t bytes_per_element(const wk_tile_code *code) {
    int64_t streams = 0;
    for (int i = 0; i < code->binding_count; i++) streams += code->bindings[i].size;
    int steps = code->phase_starts[WK_PHASE_COUNT] - code->phase_starts[WK_PHASE_TILE];
    if (steps <= 1 && !code->footprint) return 1;
    /* A lone routine has slots only for planes, which must outlast what it streams. */
    const wk_tile_step *first = &code->steps[code->phase_starts[WK_PHASE_TILE]];
    if (steps == 1 && first->kind == WK_STEP_ROUTINE) streams += streamed_bytes(first->routine);
    return wk_max(1, code->footprint + wk_min(streams, STREAM_BYTES));
}

/* A fold sees a tile as a matrix, so the rows must go with the columns or with the layers. */
static void plan_folds(wk_tiled_loop *plan, unsigned reduced) {
    plan->reduced = reduced & (WK_COLUMNS | WK_ROWS);
    if (reduced & (plan->tile.layers > 1 ? WK_LAYERS : WK_ROWS)) plan->reduced |= WK_LAYERS;
    plan->folded = plan->reduced == (WK_COLUMNS | WK_LAYERS) ? WK_LAYERS : plan->reduced;
}

static void plan_body(wk_tiled_loop *plan, wk_tiling *tiling, bool natively) {
    plan->tile = tiling->tile;
    plan_folds(plan, tiling->space->reduced);
    tiling->folded = plan->folded;
    wk_tile_body body = wk_tile_translate(tiling);
    if (natively) wk_tile_choose_native(tiling, &body);
    plan->code = wk_tile_assign(tiling, &body);
    plan->reductions = body.reductions;
    plan->reduction_count = body.reduction_count;
}

/* How many slots the body needs depends a little on the tile, so a first plan sizes the second. */
static void plan_tile(wk_tiled_loop *plan, wk_tiling *tiling, bool natively) {
    /* In elements: multiples of these suit a routine's unrolled vectors. */
    static const int blocks[WK_ISA_COUNT] = {
        [WK_PORTABLE] = 48, [WK_AVX2] = 96, [WK_AVX512] = 256, [WK_NEON] = 64};
    int block = blocks[tiling->isa];
    tiling->tile = wk_space_tile(tiling->space, LARGEST_TILE, block, natively);
    plan_body(plan, tiling, natively);
    const int64_t room = tiling->space->transposes ? TRANSPOSING_BYTES : CACHE_BYTES;
    int64_t fitting = wk_max(SMALLEST_TILE, room / bytes_per_element(&plan->code));
    if ((tiling->space->reduced & (WK_ROWS | WK_COLUMNS)) == WK_ROWS)
        fitting = wk_max(fitting, FEWEST_SUMMED_ROWS * tiling->space->sizes[0]);
    /* A short but costly loop needs enough tiles to be shared. A sum's tile decides its bits, and stays. */
    int64_t elements = wk_shape_count(&tiling->loop->shape);
    if (!tiling->space->reduced && elements > LARGEST_SERIAL_LOOP && elements < 4 * (int64_t)LARGEST_TILE)
        fitting = wk_min(fitting, wk_max(SMALLEST_TILE, TASK_COST / wk_max(1, plan->code.cost)));
    if (fitting >= wk_min(LARGEST_TILE, wk_tile_count(plan->tile))) return;
    tiling->tile = wk_space_tile(tiling->space, fitting, block, natively);
    plan_body(plan, tiling, natively);
}

static bool find_code(const wk_tile_code *code, const wk_tiling *tiling) {
    for (const wk_tile_step *step = code->steps; step < code->steps + code->phase_starts[WK_PHASE_COUNT];
         step++) {
        if (step->kind != WK_STEP_ROUTINE) continue;
        step->routine->code = tiling->generator->get(&step->routine->source, tiling->arena);
        if (!step->routine->code) return false;
    }
    return true;
}

/* The tile decides the order of a sum, so it is the same whether or not the routines then get code. */
static void plan_steps(wk_tiled_loop *plan, wk_tiling *tiling) {
    bool natively = tiling->generator && wk_shape_count(&tiling->loop->shape) >= SMALLEST_NATIVE_LOOP;
    plan_tile(plan, tiling, natively);
    if (!natively || find_code(&plan->code, tiling)) return;
    if (tiling->space->reduced)
        plan_body(plan, tiling, false);
    else
        plan_tile(plan, tiling, false);
}

/* For each access, the bytes that a stride of 1 stands for. An iota counts in its own units. */
static const int *unit_sizes(const wk_loop *loop, wk_arena *arena) {
    int *sizes = WK_NEW(arena, int, loop->access_count);
    for (int i = 0; i < loop->access_count; i++) sizes[i] = wk_dtype_size(loop->accesses[i].dtype);
    for (int i = 0; i < loop->instruction_count; i++) {
        if (loop->instructions[i].op == WK_OP_iota) sizes[loop->instructions[i].access] = 1;
    }
    return sizes;
}

/* Returns the number of tiles along the dimension. */
static int64_t add_axis(wk_tiled_loop *plan, const wk_tiling *tiling, const int *units, int dimension) {
    int64_t thickness = (int64_t[WK_MAX_RANK]){
        plan->tile.columns, plan->tile.rows, plan->tile.layers, 1, 1, 1, 1, 1}[dimension];
    int64_t count = wk_ceil_div(tiling->space->sizes[dimension], thickness);
    if (count == 1) return 1;
    wk_grid_axis axis = {dimension, count, WK_NEW(tiling->arena, uint64_t, plan->access_count),
                         WK_NEW(tiling->arena, uint64_t, plan->access_count)};
    for (int i = 0; i < plan->access_count; i++) {
        axis.strides[i] = (uint64_t)tiling->space->strides[i][dimension] * (uint64_t)(thickness * units[i]);
        axis.carries[i] = axis.strides[i];
        for (int faster = 0; faster < plan->axis_count; faster++)
            axis.carries[i] -= plan->axes[faster].strides[i] * (uint64_t)(plan->axes[faster].count - 1);
    }
    plan->axes[plan->axis_count++] = axis;
    return count;
}

static void plan_grid(wk_tiled_loop *plan, const wk_tiling *tiling) {
    const wk_space *space = tiling->space;
    const int *units = unit_sizes(tiling->loop, tiling->arena);

    plan->span = plan->groups = 1;
    for (int d = 0; d < space->rank; d++) {
        if (space->reduced >> d & 1) plan->span *= add_axis(plan, tiling, units, d);
    }
    for (int d = 0; d < space->rank; d++) {
        if (!(space->reduced >> d & 1)) plan->groups *= add_axis(plan, tiling, units, d);
    }
    plan->last_tile.columns = (space->sizes[0] - 1) % plan->tile.columns + 1;
    plan->last_tile.rows = (space->sizes[1] - 1) % plan->tile.rows + 1;
    plan->last_tile.layers = (space->sizes[2] - 1) % plan->tile.layers + 1;
    plan->advancing = wk_space_advancing(space, plan->tile);

    wk_tile_pitch *pitches = WK_NEW(tiling->arena, wk_tile_pitch, plan->access_count);
    for (int i = 0; i < plan->access_count; i++)
        pitches[i] = (wk_tile_pitch){space->strides[i][2], space->strides[i][1], space->strides[i][0]};
    plan->pitches = pitches;
}

static int64_t totals_per_group(const wk_tiled_loop *plan) {
    return wk_tile_count(wk_tile_reduce(plan->tile, plan->folded));
}

static void plan_tasks(wk_tiled_loop *plan, int64_t elements, int threads) {
    int64_t smallest_chunk = wk_max(CHUNK_ELEMENTS, CHUNK_DEPTH * totals_per_group(plan));
    int64_t chunks =
        wk_min(wk_min(plan->span, CHUNKS / plan->groups), elements / plan->groups / smallest_chunk);
    plan->chunks = chunks > 1 ? chunks & ~(int64_t)1 : 1;

    int64_t worthwhile = wk_tasks_worth(elements, wk_max(1, TASK_COST / wk_max(1, plan->code.cost)), threads);
    int64_t tasks =
        wk_min(wk_min(worthwhile, plan->groups * plan->chunks), (int64_t)threads * TASKS_PER_THREAD);
    if (tasks > threads) tasks -= tasks % threads;
    plan->tasks = threads > 1 && elements > LARGEST_SERIAL_LOOP ? wk_max(tasks, 1) : 1;
}

static size_t aligned(size_t bytes) { return (size_t)wk_round_up((int64_t)bytes, WK_ALIGNMENT); }

static void plan_scratch(wk_tiled_loop *plan) {
    const wk_tile_code *code = &plan->code;
    size_t places = (size_t)plan->access_count + (size_t)code->constant_count + (size_t)code->slot_count;
    size_t reductions = (size_t)plan->reduction_count;
    plan->totals_bytes =
        reductions ? (size_t)wk_round_up(totals_per_group(plan), WK_GRANULE) * sizeof(double) : 0;
    plan->offsets_at = sizeof(char *) * places;
    plan->totals_at = aligned(plan->offsets_at + sizeof(uint64_t) * (size_t)plan->access_count);
    plan->slots_at = plan->totals_at + (reductions + 2) * plan->totals_bytes; /* two more, for finishing */
    plan->scratch.per_worker = plan->slots_at + code->slot_bytes;

    plan->partials_at = code->checks ? aligned(sizeof(wk_loop_fault) * (size_t)plan->tasks) : 0;
    size_t partials = plan->chunks > 1 ? (size_t)(plan->groups * plan->chunks) * reductions : 0;
    plan->scratch.shared = plan->partials_at + partials * plan->totals_bytes;
}

const wk_tiled_loop *wk_loop_plan(const wk_loop *loop, wk_target target, const wk_code_generator *generator,
                                  wk_arena *arena) {
    wk_tiled_loop *plan =
        WK_KEEP(arena, wk_tiled_loop, {target.isa, generator, .access_count = loop->access_count});
    wk_space space = wk_space_of(loop, arena);
    wk_tiling tiling = {
        .loop = loop, .space = &space, .isa = target.isa, .generator = generator, .arena = arena};
    plan_steps(plan, &tiling);
    plan_grid(plan, &tiling);
    plan_tasks(plan, wk_shape_count(&loop->shape), target.threads);
    plan_scratch(plan);
    return plan;
}

wk_scratch wk_loop_scratch(const wk_tiled_loop *loop) { return loop->scratch; }
bool wk_loop_is_parallel(const wk_tiled_loop *loop) { return loop->tasks > 1; }
