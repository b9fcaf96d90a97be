/* Softmax and layer norm are several loops, since each needs a whole row of the one before. Where
 * neighbouring loops share data only within rows, they can all run on a few rows at a time, which stay in the
 * cache.
 *
 * So do the updates that put margins around an image, which would each take a cache line for a few elements.
 *
 * Rows that interleave finely, as channels-last groups do, are left to whole loops. */
#include "base/numbers.h"
#include "base/team/shares.h"
#include "passes/schedule.h"

enum { FEWEST_TILES_A_THREAD = 2, MOST_LOOPS = 12, SHORTEST_RUN = 64 };

/* How many leading dimensions of the loop make up `rows`, none of them reduced; 0 if none do. */
static int row_rank(const wk_loop *loop, int64_t rows) {
    int64_t product = 1;
    for (int d = 0; d < loop->shape.rank && (loop->shape.sizes[d] == 1 || !(loop->reduced >> d & 1)); d++) {
        product *= loop->shape.sizes[d];
        if (product == rows) return d + 1;
    }
    return 0;
}

/* The loop's space with one dimension, of `size`, for its rows. */
static wk_shape row_space(const wk_loop *loop, int rank, int64_t size) {
    wk_shape space = loop->shape;
    for (int d = 0; d < rank; d++) space.sizes[d] = d ? 1 : size;
    return space;
}

/* The reference's stride from row to row, if it steps evenly. */
static bool row_stride(const wk_task *task, int i, int64_t rows, int64_t *stride) {
    const int64_t *sizes = task->loop.shape.sizes, *strides = task->references[i].map.strides;
    int64_t count = 1;
    for (int d = row_rank(&task->loop, rows); d-- > 0; count *= sizes[d]) {
        if (count == 1) *stride = strides[d];
        if (sizes[d] > 1 && strides[d] != *stride * count) return false;
    }
    return count > 1;
}

static const wk_buffer *buffer_of(const wk_schedule *schedule, const wk_reference *reference) {
    return reference->value == WK_NO_VALUE ? NULL : schedule->buffers[reference->value];
}

/* The bytes from row to row, if each row of the loop keeps to its own stretch of the buffer; else 0. */
static int64_t own_row_bytes(const wk_task *task, int i, int64_t rows) {
    wk_shape row = row_space(&task->loop, row_rank(&task->loop, rows), 1);
    int64_t stride, lowest, highest;
    if (!row_stride(task, i, rows, &stride)) return 0;
    wk_map_range(&row, &task->references[i].map, &lowest, &highest);
    return highest < stride ? stride * wk_dtype_size(task->accesses[i].dtype) : 0;
}

static bool all_agree_on(const wk_schedule *schedule, const wk_task_group *group, const wk_buffer *buffer,
                         int64_t row_bytes) {
    for (const wk_task *task = &schedule->tasks[group->first]; task <= &schedule->tasks[group->last]; task++)
        for (int i = 0; i < task->reference_count; i++)
            if (buffer_of(schedule, &task->references[i]) == buffer &&
                own_row_bytes(task, i, group->rows) != row_bytes)
                return false;
    return row_bytes > 0;
}

static bool is_update(const wk_schedule *schedule, int t) {
    return wk_task_node(schedule, t)->op == WK_OP_update;
}

static bool has_rows(const wk_schedule *schedule, const wk_task *task, int64_t rows) {
    wk_op op = schedule->graph->nodes[task->node].op;
    if (!task->is_loop || task->gathers || task->copies_base || op == WK_OP_require) return false;
    for (int i = 0; i < task->reference_count; i++) {
        int64_t stride;
        /* An iota has no address to move. */
        if (!row_stride(task, i, rows, &stride) || (task->references[i].value == WK_NO_VALUE && stride))
            return false;
    }
    return true;
}

static bool is_valid(const wk_schedule *schedule, wk_task_group group) {
    if (group.first < 0 || group.last >= schedule->task_count || group.last - group.first >= MOST_LOOPS)
        return false;
    for (int t = group.first; t <= group.last; t++)
        if (schedule->tasks[t].group || is_update(schedule, t) != is_update(schedule, group.first) ||
            !has_rows(schedule, &schedule->tasks[t], group.rows))
            return false;
    for (const wk_task *task = &schedule->tasks[group.first]; task <= &schedule->tasks[group.last]; task++)
        for (int i = 0; i < task->reference_count; i++)
            if (task->references[i].writes &&
                !all_agree_on(schedule, &group, buffer_of(schedule, &task->references[i]),
                              own_row_bytes(task, i, group.rows)))
                return false;
    return true;
}

/* Whether some array's rows are interleaved, as the channels of a channels-last image are, so finely that a
 * tile would get only short runs of it. Whole loops take such an array in the order of its memory. */
static bool breaks_runs(const wk_schedule *schedule, const wk_task_group *group, int64_t tile) {
    for (const wk_task *task = &schedule->tasks[group->first]; task <= &schedule->tasks[group->last];
         task++) {
        for (int i = 0; i < task->reference_count; i++) {
            int64_t stride = 0;
            row_stride(task, i, group->rows, &stride);
            if (stride && wk_abs(stride) * tile < SHORTEST_RUN && !own_row_bytes(task, i, group->rows))
                return true;
        }
    }
    return false;
}

/* The rows in a tile, or 0 if no number is good. With a divisor, one plan serves all tiles. */
static int64_t choose_tile(const wk_schedule *schedule, const wk_task_group *group) {
    const int64_t threads = schedule->target.threads, smallest = schedule->backend->smallest_row_tile;
    int64_t longest = 0, full_loops = 0;
    for (int t = group->first; t <= group->last; t++) {
        int64_t length = wk_shape_count(&schedule->tasks[t].loop.shape) / group->rows;
        longest = wk_max(longest, length);
        full_loops += length > 1;
    }
    int64_t tile = wk_min(wk_max(schedule->backend->largest_row_tile / wk_max(longest, 1), 1),
                          group->rows / FEWEST_TILES_A_THREAD / threads);
    /* Rather fewer tiles than threads, than a hand-over for each loop. */
    if (threads > WK_FEW_THREADS && longest && tile * longest < smallest &&
        group->rows * longest >= FEWEST_TILES_A_THREAD * WK_FEW_THREADS * smallest)
        tile = wk_ceil_div(smallest, longest);
    if (full_loops < 2 || tile * longest < smallest || breaks_runs(schedule, group, tile)) return 0;
    for (int64_t divisor = tile; 2 * divisor > tile && divisor * longest >= smallest; divisor--)
        if (group->rows % divisor == 0) return divisor;
    return wk_ceil_div(group->rows, wk_round_up(wk_ceil_div(group->rows, tile), threads));
}

/* The updates of one array from task `first` on, if some are narrow. Their rows are what all have in common.
 * Returns the last. */
static int tile_updates(wk_schedule *schedule, int first, wk_arena *arena) {
    enum { NARROW = 16 };
    const wk_task *tasks = schedule->tasks;
    const wk_shape *shape = &tasks[first].loop.shape;
    wk_task_group group = {.first = first, .last = first, .is_tiled = true, .rows = 1};
    int rank = shape->rank;
    bool is_narrow = false;
    for (int t = first;
         t < schedule->task_count && is_update(schedule, t) && tasks[t].loop.shape.rank == shape->rank &&
         schedule->buffers[tasks[t].node] == schedule->buffers[tasks[first].node];
         group.last = t++) {
        const int64_t *sizes = tasks[t].loop.shape.sizes;
        for (int d = rank; d-- > 0;) rank = sizes[d] == shape->sizes[d] ? rank : d;
        is_narrow |= shape->rank && sizes[shape->rank - 1] < NARROW;
    }
    for (int d = 0; d < rank; d++) group.rows *= shape->sizes[d];
    const int64_t length = wk_shape_count(&wk_task_node(schedule, first)->shape) / group.rows;
    if (is_narrow && length <= schedule->backend->largest_row_tile && group.rows > 1 &&
        is_valid(schedule, group))
        group.tile_rows = choose_tile(schedule, &group);
    if (group.tile_rows) wk_add_group(schedule, group, arena);
    return group.last;
}

void wk_tile_rows(wk_schedule *schedule, wk_arena *arena) {
    for (int t = 0; t < schedule->task_count; t++) {
        if (is_update(schedule, t)) {
            t = tile_updates(schedule, t, arena);
            continue;
        }
        const wk_loop *loop = &schedule->tasks[t].loop;
        wk_task_group group = {.first = t, .last = t, .is_tiled = true, .rows = 1};
        for (int d = 0; loop->reduced && (loop->shape.sizes[d] == 1 || !(loop->reduced >> d & 1)); d++)
            group.rows *= loop->shape.sizes[d];
        if (group.rows == 1 || !is_valid(schedule, group)) continue;
        while (is_valid(schedule, (wk_task_group){group.first, group.last + 1, .rows = group.rows}))
            group.last++;
        while (is_valid(schedule, (wk_task_group){group.first - 1, group.last, .rows = group.rows}))
            group.first--;
        group.tile_rows = choose_tile(schedule, &group);
        if (group.tile_rows) wk_add_group(schedule, group, arena);
    }
}

wk_loop wk_loop_on_tile(const wk_task *task, int64_t *advances, wk_arena *arena) {
    const wk_task_group *group = task->group;
    int rank = row_rank(&task->loop, group->rows);
    wk_loop loop = task->loop;
    wk_access *accesses = WK_NEW(arena, wk_access, loop.access_count);
    loop.shape = row_space(&task->loop, rank, group->tile_rows);
    loop.reduced &= ~0u << rank;
    loop.accesses = accesses;
    for (int i = 0; i < loop.access_count; i++) {
        int64_t stride = 0;
        row_stride(task, i, group->rows, &stride);
        accesses[i] = task->accesses[i];
        for (int d = 0; d < rank; d++) accesses[i].strides[d] = d ? 0 : stride;
        advances[i] = stride * group->tile_rows * wk_dtype_size(accesses[i].dtype);
    }
    return loop;
}
