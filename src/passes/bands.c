/* Softmax and layer norm are several loops, since each needs a whole row of the one before. Where
 * neighbouring loops share data only within rows, they can all run on a few rows at a time, which stay in the
 * cache. */
#include "base/memory.h"
#include "base/numbers.h"
#include "passes/schedule.h"

/* In elements. A block fits the second-level cache with room to spare, and outweighs starting its loops. */
enum { LARGEST_BLOCK = 16384, SMALLEST_BLOCK = 2048, FEWEST_BLOCKS_A_THREAD = 2, MOST_LOOPS = 12 };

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

/* The reference's map over the row space, if it steps evenly from row to row. */
static bool by_rows(const wk_task *task, int i, int64_t rows, wk_map *map) {
    wk_shape space = row_space(&task->loop, row_rank(&task->loop, rows), rows);
    wk_map reshape = wk_map_row_major(&space);
    return wk_map_compose(&space, &reshape, &task->loop.shape, &task->references[i].map, map);
}

static const wk_buffer *buffer_of(const wk_schedule *schedule, const wk_reference *reference) {
    return reference->value == WK_NO_VALUE ? NULL : schedule->buffers[reference->value];
}

/* The bytes from row to row, if each row of the loop keeps to its own stretch of the buffer; else 0. */
static int64_t own_row_bytes(const wk_task *task, int i, int64_t rows) {
    wk_map map;
    wk_shape row = row_space(&task->loop, row_rank(&task->loop, rows), 1);
    int64_t lowest, highest;
    if (!by_rows(task, i, rows, &map)) return 0;
    wk_map_range(&row, &map, &lowest, &highest);
    return highest < map.strides[0] ? map.strides[0] * wk_dtype_size(task->accesses[i].dtype) : 0;
}

static bool all_agree_on(const wk_schedule *schedule, const wk_band *band, const wk_buffer *buffer,
                         int64_t row_bytes) {
    for (const wk_task *task = &schedule->tasks[band->first]; task <= &schedule->tasks[band->last]; task++)
        for (int i = 0; i < task->reference_count; i++)
            if (buffer_of(schedule, &task->references[i]) == buffer &&
                own_row_bytes(task, i, band->rows) != row_bytes)
                return false;
    return row_bytes > 0;
}

static bool has_rows(const wk_schedule *schedule, const wk_task *task, int64_t rows) {
    wk_op op = schedule->graph->nodes[task->node].op;
    if (!task->is_loop || task->gathers || op == WK_OP_require || op == WK_OP_update ||
        !row_rank(&task->loop, rows))
        return false;
    for (int i = 0; i < task->reference_count; i++) {
        wk_map map;
        /* An iota has no address to move. */
        if (!by_rows(task, i, rows, &map) || (task->references[i].value == WK_NO_VALUE && map.strides[0]))
            return false;
    }
    return true;
}

static bool is_valid(const wk_schedule *schedule, wk_band band) {
    if (band.first < 0 || band.last >= schedule->task_count || band.last - band.first >= MOST_LOOPS)
        return false;
    for (int t = band.first; t <= band.last; t++)
        if (schedule->tasks[t].band || !has_rows(schedule, &schedule->tasks[t], band.rows)) return false;
    for (const wk_task *task = &schedule->tasks[band.first]; task <= &schedule->tasks[band.last]; task++)
        for (int i = 0; i < task->reference_count; i++)
            if (task->references[i].writes &&
                !all_agree_on(schedule, &band, buffer_of(schedule, &task->references[i]),
                              own_row_bytes(task, i, band.rows)))
                return false;
    return true;
}

/* The rows in a block, or 0 if no number is good. With a divisor, one plan serves all blocks. */
static int64_t choose_block(const wk_schedule *schedule, const wk_band *band, int threads) {
    int64_t longest = 0, full_loops = 0;
    for (int t = band->first; t <= band->last; t++) {
        int64_t length = wk_shape_count(&schedule->tasks[t].loop.shape) / band->rows;
        longest = wk_max(longest, length);
        full_loops += length > 1;
    }
    int64_t block =
        wk_min(wk_max(LARGEST_BLOCK / wk_max(longest, 1), 1), band->rows / FEWEST_BLOCKS_A_THREAD / threads);
    if (full_loops < 2 || block * longest < SMALLEST_BLOCK) return 0;
    for (int64_t divisor = block; 2 * divisor > block && divisor * longest >= SMALLEST_BLOCK; divisor--)
        if (band->rows % divisor == 0) return divisor;
    return wk_ceil_div(band->rows, wk_round_up(wk_ceil_div(band->rows, block), threads));
}

void wk_run_together(wk_schedule *schedule, int first, int last) {
    for (const wk_task *task = &schedule->tasks[first]; task <= &schedule->tasks[last]; task++) {
        for (int i = 0; i < task->reference_count; i++) {
            if (task->references[i].value == WK_NO_VALUE) continue;
            wk_buffer *buffer = schedule->buffers[task->references[i].value];
            buffer->first = (int)wk_min(buffer->first, first);
            buffer->last = (int)wk_max(buffer->last, last);
        }
    }
}

/* Takes the temporaries that live and die within the band out of the arena. */
static void keep_private(wk_schedule *schedule, wk_band *band, wk_arena *arena) {
    const wk_task *first = &schedule->tasks[band->first], *last = &schedule->tasks[band->last];
    int count = 0;
    for (const wk_task *task = first; task <= last; task++) count += task->reference_count;
    int64_t *offset = WK_NEW(arena, int64_t, count);
    band->private_offsets = offset;
    for (const wk_task *task = first; task <= last; task++) {
        for (int i = 0; i < task->reference_count; i++, offset++) {
            const wk_reference *reference = &task->references[i];
            wk_buffer *buffer = reference->value == WK_NO_VALUE ? NULL : schedule->buffers[reference->value];
            *offset = WK_NOT_PRIVATE;
            if (!buffer || buffer->region != WK_IN_ARENA || buffer->first < band->first ||
                buffer->last > band->last)
                continue;
            if (buffer->bytes) {
                buffer->bytes = 0;
                buffer->offset = (size_t)band->private_bytes;
                band->private_bytes +=
                    wk_round_up(own_row_bytes(task, i, band->rows) * band->block_rows, WK_ALIGNMENT);
            }
            *offset =
                (int64_t)buffer->offset + reference->map.offset * wk_dtype_size(task->accesses[i].dtype);
        }
    }
}

void wk_form_bands(wk_schedule *schedule, int threads, wk_arena *arena) {
    for (int t = 0; t < schedule->task_count; t++) {
        const wk_loop *loop = &schedule->tasks[t].loop;
        wk_band band = {.first = t, .last = t, .rows = 1};
        for (int d = 0; loop->reduced && (loop->shape.sizes[d] == 1 || !(loop->reduced >> d & 1)); d++)
            band.rows *= loop->shape.sizes[d];
        if (band.rows == 1 || !is_valid(schedule, band)) continue;
        while (is_valid(schedule, (wk_band){band.first, band.last + 1, .rows = band.rows})) band.last++;
        while (is_valid(schedule, (wk_band){band.first - 1, band.last, .rows = band.rows})) band.first--;
        band.block_rows = choose_block(schedule, &band, threads);
        if (!band.block_rows) continue;
        wk_band *kept = WK_NEW(arena, wk_band, 1);
        *kept = band;
        keep_private(schedule, kept, arena);
        for (int member = band.first; member <= band.last; member++) schedule->tasks[member].band = kept;
        wk_run_together(schedule, band.first, band.last);
    }
}

wk_loop wk_block_loop(const wk_task *task, int64_t rows, int64_t *advances, wk_arena *arena) {
    const wk_band *band = task->band;
    int rank = row_rank(&task->loop, band->rows);
    wk_loop loop = task->loop;
    wk_access *accesses = WK_NEW(arena, wk_access, loop.access_count);
    loop.shape = row_space(&task->loop, rank, rows);
    loop.reduced &= ~0u << rank;
    loop.accesses = accesses;
    for (int i = 0; i < loop.access_count; i++) {
        wk_map map = {0};
        by_rows(task, i, band->rows, &map);
        accesses[i] = task->accesses[i];
        for (int d = 0; d < rank; d++) accesses[i].strides[d] = map.strides[d];
        advances[i] = map.strides[0] * band->block_rows * wk_dtype_size(accesses[i].dtype);
    }
    return loop;
}
