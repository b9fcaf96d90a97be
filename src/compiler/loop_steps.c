/* The work of a loop, and of a group whose loops all run on one tile of rows before the next. */
#include "base/memory.h"
#include "base/numbers.h"
#include "compiler/assemble.h"
#include "jit/jit.h"

static bool run_loop(const void *plan, wk_step_call *call) {
    wk_loop_fault fault;
    if (wk_loop_run(plan, call->addresses, &call->workspace, &fault)) return true;
    call->refused = fault.value;
    return false;
}

wk_work wk_prepare_loop(wk_program *program, const wk_loop *loop) {
    const wk_tiled_loop *plan =
        wk_loop_plan(loop, program->target, wk_jit(program->target.isa), &program->arena);
    program->is_parallel |= wk_loop_is_parallel(plan);
    return (wk_work){run_loop, plan, wk_loop_scratch(plan)};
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

typedef struct {
    const row_tiles *plan;
    const wk_step_call *call;
} job;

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

wk_work wk_prepare_row_tiles(wk_program *program, const wk_schedule *schedule, const wk_task_group *group,
                             wk_arena *arena) {
    const wk_task *tasks = &schedule->tasks[group->first];
    const wk_target alone = {program->target.isa, 1};
    wk_arena *lasting = &program->arena;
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
        member *made = &plan->loops[i];
        wk_loop loop = wk_loop_on_tile(&tasks[i], group->tile_rows, advances, arena);
        made->place_count = tasks[i].reference_count;
        made->whole = made->last = wk_loop_plan(&loop, alone, wk_jit(alone.isa), lasting);
        if (rest) {
            loop = wk_loop_on_tile(&tasks[i], rest, advances, arena);
            made->last = wk_loop_plan(&loop, alone, wk_jit(alone.isa), lasting);
        }
        needs =
            wk_scratch_max(needs, wk_scratch_max(wk_loop_scratch(made->whole), wk_loop_scratch(made->last)));
    }
    plan->shared_at = (size_t)place_private_buffers(plan, schedule, tasks);
    plan->own_at = plan->shared_at + (size_t)wk_round_up((int64_t)needs.shared, WK_ALIGNMENT);
    program->is_parallel = true;
    return (wk_work){run_tiles, plan, {.per_worker = plan->own_at + needs.per_worker}};
}
