/* The work of a loop, of independent loops in one job, and of loops that all run on one tile of rows before
 * the next. */
#include "base/memory.h"
#include "base/numbers.h"
#include "compiler/assemble.h"
#include "jit/jit.h"
#include "loops/tiled.h"
#include <string.h>

struct wk_planned_loop {
    wk_loop loop;
    int threads;
    const wk_tiled_loop *plan;
};

static bool are_equal(const wk_loop *a, const wk_loop *b) {
    bool equal = wk_shape_equal(&a->shape, &b->shape) && a->reduced == b->reduced &&
                 a->access_count == b->access_count && a->instruction_count == b->instruction_count;
    for (int i = 0; equal && i < a->access_count; i++) {
        const wk_access *x = &a->accesses[i], *y = &b->accesses[i];
        equal = x->dtype == y->dtype && x->overwrites == y->overwrites &&
                !memcmp(x->strides, y->strides, sizeof x->strides);
    }
    return equal &&
           !memcmp(a->instructions, b->instructions, sizeof(wk_instruction) * (size_t)a->instruction_count);
}

static const wk_tiled_loop *plan_loop(wk_loop_planner *self, const wk_loop *loop, int threads) {
    uint64_t hash = wk_hash(wk_hash(0, (uint64_t)wk_shape_count(&loop->shape)), (uint64_t)loop->access_count);
    for (int i = 0; i < loop->instruction_count; i++) hash = wk_hash(hash, loop->instructions[i].op);
    struct wk_planned_loop **known = &self->latest[hash % WK_COUNT_OF(self->latest)];
    if (*known && (*known)->threads == threads && are_equal(&(*known)->loop, loop)) return (*known)->plan;
    wk_target target = {self->program->target.isa, threads};
    const wk_tiled_loop *plan = wk_loop_plan(loop, target, wk_jit(target.isa), &self->program->arena);
    *known = WK_KEEP(self->arena, struct wk_planned_loop, {*loop, threads, plan});
    return plan;
}

static bool run_loop(const void *plan, wk_step_call *call) {
    wk_loop_fault fault;
    if (wk_loop_run(plan, call->addresses, &call->workspace, &fault)) return true;
    call->refused = fault.value;
    return false;
}

wk_work wk_prepare_loop(wk_loop_planner *planner, const wk_loop *loop) {
    const wk_tiled_loop *plan = plan_loop(planner, loop, planner->program->target.threads);
    planner->program->is_parallel |= wk_loop_is_parallel(plan);
    return (wk_work){run_loop, plan, wk_loop_scratch(plan)};
}

typedef struct {
    int count;
    int64_t parts;
    struct {
        const wk_tiled_loop *plan;
        int place_count;
    } loops[];
} joined_loops;

typedef struct {
    const void *plan;
    const wk_step_call *call;
} job;

/* Each loop starts at another part, so that those with few tasks go to different threads. */
static void run_part(void *context, int64_t part, int worker) {
    const joined_loops *plan = ((const job *)context)->plan;
    const wk_step_call *call = ((const job *)context)->call;
    void *const *addresses = call->addresses;
    for (int i = 0; i < plan->count; addresses += plan->loops[i++].place_count)
        wk_loop_run_part(plan->loops[i].plan, addresses, &call->workspace, (part + i) % plan->parts,
                         plan->parts, worker);
}

static bool run_joined(const void *plan, wk_step_call *call) {
    wk_parallel(call->workspace.team, ((const joined_loops *)plan)->parts, run_part, &(job){plan, call});
    return true;
}

wk_work wk_prepare_joined_loops(wk_loop_planner *planner, const wk_schedule *schedule,
                                const wk_task_group *group) {
    const int count = group->last - group->first + 1, threads = planner->program->target.threads;
    joined_loops *plan =
        wk_arena_alloc(&planner->program->arena, sizeof *plan + sizeof *plan->loops * (size_t)count);
    wk_scratch needs = {0};
    plan->count = count, plan->parts = threads;
    for (int i = 0; i < count; i++) {
        const wk_task *task = &schedule->tasks[group->first + i];
        plan->loops[i].plan = plan_loop(planner, &task->loop, threads);
        plan->loops[i].place_count = task->reference_count;
        needs = wk_scratch_max(needs, wk_loop_scratch(plan->loops[i].plan));
    }
    planner->program->is_parallel = true;
    return (wk_work){run_joined, plan, needs};
}

enum { NOT_PRIVATE = -1 };

typedef struct {
    const wk_tiled_loop *whole, *last; /* for a whole tile, and for the last one */
    int place_count;
} member;

typedef struct {
    int loop_count, place_count;
    member *loops;
    /* By place: the bytes from tile to tile, and where in a worker's scratch it lies. */
    int64_t *advances, *private_offsets;
    int64_t tile_count;
    /* A worker's scratch holds its addresses, the private arrays, the loops' shared scratch, and their own.
     */
    size_t shared_at, own_at;
} row_tiles;

static void run_tile(void *context, int64_t tile, int worker) {
    const row_tiles *plan = ((const job *)context)->plan;
    const wk_step_call *call = ((const job *)context)->call;
    char *scratch = wk_worker_scratch(&call->workspace, worker);
    wk_workspace alone = {
        {call->workspace.target.isa, 1}, NULL, scratch + plan->shared_at, scratch + plan->own_at, 0};
    void **addresses = (void **)scratch;
    for (int i = 0; i < plan->place_count; i++)
        addresses[i] = plan->private_offsets[i] == NOT_PRIVATE
                           ? (char *)call->addresses[i] + tile * plan->advances[i]
                           : scratch + plan->private_offsets[i];
    wk_loop_fault no_checks;
    for (const member *loop = plan->loops; loop < plan->loops + plan->loop_count;
         addresses += loop++->place_count)
        wk_loop_run(tile + 1 < plan->tile_count ? loop->whole : loop->last, addresses, &alone, &no_checks);
}

static bool run_tiles(const void *plan, wk_step_call *call) {
    wk_parallel(call->workspace.team, ((const row_tiles *)plan)->tile_count, run_tile, &(job){plan, call});
    return true;
}

/* Gives each of the group's own buffers room for one tile, and returns where that ends. */
static int64_t place_private_buffers(row_tiles *plan, const wk_schedule *schedule, const wk_task *task) {
    int64_t end = wk_round_up((int64_t)sizeof(void *) * plan->place_count, WK_ALIGNMENT);
    for (int place = 0; place < plan->place_count; task++) {
        for (int i = 0; i < task->reference_count; i++, place++) {
            const wk_reference *reference = &task->references[i];
            wk_buffer *buffer = reference->value == WK_NO_VALUE ? NULL : schedule->buffers[reference->value];
            plan->private_offsets[place] = NOT_PRIVATE;
            if (!buffer || buffer->region != WK_IN_GROUP) continue;
            if (!buffer->offset) {
                buffer->offset = (size_t)end;
                end += wk_round_up(plan->advances[place], WK_ALIGNMENT);
            }
            plan->private_offsets[place] =
                (int64_t)buffer->offset + reference->map.offset * wk_dtype_size(task->accesses[i].dtype);
        }
    }
    return end;
}

wk_work wk_prepare_row_tiles(wk_loop_planner *planner, const wk_schedule *schedule,
                             const wk_task_group *group) {
    const wk_task *tasks = &schedule->tasks[group->first];
    wk_arena *lasting = &planner->program->arena;
    row_tiles *plan = WK_NEW(lasting, row_tiles, 1);
    plan->loop_count = group->last - group->first + 1;
    for (int i = 0; i < plan->loop_count; i++) plan->place_count += tasks[i].reference_count;
    plan->loops = WK_NEW(lasting, member, plan->loop_count);
    plan->advances = WK_NEW(lasting, int64_t, plan->place_count);
    plan->private_offsets = WK_NEW(lasting, int64_t, plan->place_count);
    plan->tile_count = wk_ceil_div(group->rows, group->tile_rows);

    wk_scratch needs = {0};
    int64_t rest = group->rows % group->tile_rows, *advances = plan->advances;
    for (int i = 0; i < plan->loop_count; advances += tasks[i++].reference_count) {
        wk_loop whole = wk_loop_on_tile(&tasks[i], advances, planner->arena), last = whole;
        if (rest) last.shape.sizes[0] = rest;
        member *made = &plan->loops[i];
        *made =
            (member){plan_loop(planner, &whole, 1), plan_loop(planner, &last, 1), tasks[i].reference_count};
        needs =
            wk_scratch_max(needs, wk_scratch_max(wk_loop_scratch(made->whole), wk_loop_scratch(made->last)));
    }
    plan->shared_at = (size_t)place_private_buffers(plan, schedule, tasks);
    plan->own_at = plan->shared_at + (size_t)wk_round_up((int64_t)needs.shared, WK_ALIGNMENT);
    planner->program->is_parallel = true;
    return (wk_work){run_tiles, plan, {.per_worker = plan->own_at + needs.per_worker}};
}

int64_t wk_loop_stage_tasks(const wk_work *work) {
    if (work->run == run_joined) return ((const joined_loops *)work->plan)->parts;
    if (work->run == run_tiles) return ((const row_tiles *)work->plan)->tile_count;
    const wk_tiled_loop *loop = work->plan;
    return loop->code.checks || (loop->tasks > 1 && loop->chunks > 1) ? 0 : loop->tasks;
}
