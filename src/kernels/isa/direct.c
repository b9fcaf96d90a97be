/* Computes a product as it is defined. A task owns some cells by some columns of some groups, and passes its
 * tiles over one block of weights after another; the block stays in L2 and a tile's sources in L1. */
#include "kernels/isa/methods.h"
#include "kernels/isa/panels.h"
#include "kernels/isa/windows.h"

enum {
    BLOCK_FLOATS = 32 << 10,        /* of weights: a quarter of a small L2, which also holds the next block */
    SMALL_WEIGHT_FLOATS = 64 << 10, /* stays in L2 as a whole, so is packed once for all tasks */
    LIST_TAPS = 4096,               /* bounds a task's list of tiles */
    TASK_FMAS = 1 << 17,            /* less is not worth another thread */
};

/* `total` items in `parts` nearly equal parts that start at multiples of `unit`. */
typedef struct {
    int64_t total, unit, parts;
} division;

typedef struct {
    int64_t first, end;
} range;

static int64_t division_units(division whole) { return wk_ceil_div(whole.total, whole.unit); }
static int64_t largest_part(division whole) {
    return wk_ceil_div(division_units(whole), whole.parts) * whole.unit;
}

static range part_of(division whole, int64_t part) {
    if (whole.parts == 1) return (range){0, whole.total};
    int64_t units = division_units(whole);
    return (range){units * part / whole.parts * whole.unit,
                   wk_min(whole.total, units * (part + 1) / whole.parts * whole.unit)};
}

typedef struct {
    int64_t sheets; /* ranges of cells that no task crosses: the images, where bands are copied */
    division groups, cells, columns;
    int64_t slice, block_columns;
    bool packs_first;
    int64_t zero_floats, list_bytes, block_floats, copy_stride;
} direct_plan;

static int64_t task_count(const direct_plan *plan) {
    return plan->sheets * plan->groups.parts * plan->cells.parts * plan->columns.parts;
}

/* Whether the channels of a source row are apart in memory, so that they must be copied together. */
static bool copies_source(const wk_product *product) { return product->source.channel != 1; }

/* The time that the slowest thread takes, in FMAs for each channel. Besides its products, a task pays for
 * fetching its weights and its sources. */
static int64_t split_cost(const direct_plan *plan, int threads) {
    int64_t cells = wk_min(largest_part(plan->cells), plan->cells.total),
            columns = largest_part(plan->columns);
    int64_t task = cells * columns + (plan->packs_first ? 2 : 10) * columns + 6 * cells;
    return wk_ceil_div(task_count(plan), threads) * task * largest_part(plan->groups);
}

/* Tries the divisions into about `wanted` tasks, of which `plan` has the coarsest that is allowed. */
static void choose_split(direct_plan *plan, int64_t wanted, int threads) {
    direct_plan trial = *plan;
    int64_t fewest = plan->cells.parts, best = INT64_MAX;
    wanted = wk_ceil_div(wanted, plan->sheets * plan->groups.parts);
    for (int64_t parts = 1; parts <= wk_min(wk_max(wanted, threads), division_units(plan->columns));
         parts += 1 + parts / 8) {
        trial.columns.parts = parts;
        int64_t across = trial.sheets * trial.groups.parts * parts,
                cell_parts = wk_max(fewest, wk_ceil_div(wanted, parts));
        if (wanted > 1 || fewest > 1) cell_parts = wk_round_up(cell_parts * across, threads) / across;
        trial.cells.parts = wk_min(cell_parts, division_units(trial.cells));
        int64_t cost = split_cost(&trial, threads);
        if (cost < best) best = cost, *plan = trial;
        if (wanted == 1) break;
    }
}

static direct_plan make_plan(const wk_product *product, int threads) {
    int64_t taps = wk_product_taps(product), cells = product_cells(product);
    direct_plan plan = {.sheets = product->few_channels ? product->images : 1,
                        .slice = slice_channels(product)};
    plan.packs_first = packed_floats(product) <= SMALL_WEIGHT_FLOATS && cells >= 256;
    int64_t most_cells = copies_source(product)                       ? 240
                         : plan.packs_first && !product->few_channels ? 192
                                                                      : 1024;
    most_cells = wk_min(most_cells,
                        wk_max(8 * (int64_t)TILE_ROWS, LIST_TAPS / taps * merged_taps(product) * TILE_ROWS));
    cells /= plan.sheets;
    plan.cells = (division){cells, TILE_ROWS, wk_ceil_div(cells, most_cells)};
    plan.columns = (division){product->columns, TILE_COLUMNS, 1};

    double fmas = (double)(plan.sheets * cells + 8) * (double)(product->groups * product->columns) *
                  (double)(taps * product->channels);
    int64_t wanted = threads == 1                        ? 1
                     : fmas >= 2.0 * threads * TASK_FMAS ? 2 * (int64_t)threads
                                                         : 1 + (int64_t)(fmas / TASK_FMAS / 2);
    /* The groups of a convolution share cache lines and a list of tiles; those of a GEMM share nothing. */
    int64_t group_parts = product->epilogue_group ? wk_ceil_div(wanted, plan.cells.parts)
                          : wanted > 1            ? 8 * wanted
                                                  : 1;
    plan.groups = (division){product->groups, 1, wk_min(product->groups, group_parts)};
    if (threads > 1) choose_split(&plan, wanted, threads);

    int64_t columns = largest_part(plan.columns), panel_floats = taps * plan.slice * TILE_COLUMNS;
    int64_t most_panels = wk_max(1, (cells < 128 ? BLOCK_FLOATS / 2 : BLOCK_FLOATS) / panel_floats);
    plan.block_columns =
        largest_part((division){columns, TILE_COLUMNS, wk_ceil_div(columns, most_panels * TILE_COLUMNS)});
    plan.block_floats = plan.packs_first ? 0 : buffer_floats(product, plan.block_columns);
    plan.list_bytes =
        wk_product_is_pointwise(product) ? 0 : wk_window_bytes(product, largest_part(plan.cells));
    plan.zero_floats = wk_product_is_pointwise(product) ? 0 : wk_round_up(product->source.pixel, LINE_FLOATS);
    plan.copy_stride = copies_source(product) ? odd_lines(plan.slice) : 0;
    return plan;
}

static wk_scratch direct_scratch(const wk_product *product, int threads) {
    direct_plan plan = make_plan(product, threads);
    int64_t shared = plan.zero_floats + (plan.packs_first ? packed_floats(product) : 0);
    int64_t own = plan.block_floats + plan.copy_stride * largest_part(plan.cells);
    return (wk_scratch){sizeof(float) * (size_t)shared,
                        (size_t)plan.list_bytes + sizeof(float) * (size_t)own};
}

typedef struct {
    const wk_product *product;
    wk_kernel_operands operands;
    const wk_workspace *workspace;
    direct_plan plan;
} direct_call;

typedef struct {
    range groups, cells, columns;
} direct_task;

static direct_task task_at(const direct_call *call, int64_t index) {
    const direct_plan *plan = &call->plan;
    int64_t rest = index / plan->columns.parts, sheet = rest / plan->cells.parts % plan->sheets;
    range cells = part_of(plan->cells, rest % plan->cells.parts);
    return (direct_task){part_of(plan->groups, rest / plan->cells.parts / plan->sheets),
                         {sheet * plan->cells.total + cells.first, sheet * plan->cells.total + cells.end},
                         part_of(plan->columns, index % plan->columns.parts)};
}

static weight_block block_at(const direct_call *call, const direct_task *task, int64_t group, int64_t channel,
                             int64_t column) {
    return (weight_block){group, channel, wk_min(call->plan.slice, call->product->channels - channel), column,
                          wk_min(call->plan.block_columns, task->columns.end - column)};
}

/* Columns vary fastest, then slices, then groups. */
static weight_block next_block(const direct_call *call, const direct_task *task, const weight_block *block) {
    int64_t column = block->column + block->columns, channel = block->channel + block->channels;
    if (column < task->columns.end) return block_at(call, task, block->group, block->channel, column);
    if (channel < call->product->channels)
        return block_at(call, task, block->group, channel, task->columns.first);
    return block_at(call, task, block->group + 1, 0, task->columns.first);
}

/* After a task's last block comes the first of the next task, which the same worker most likely runs. */
static prefetcher prefetcher_for(const direct_call *call, const direct_task *task, int64_t index,
                                 weight_block block) {
    if (call->plan.packs_first && index % 8) return (prefetcher){0};
    if (block.group == task->groups.end) {
        if (index + 1 == task_count(&call->plan)) return (prefetcher){0};
        direct_task next = task_at(call, index + 1);
        block = block_at(call, &next, next.groups.first, 0, next.columns.first);
    }
    return wk_block_prefetcher(call->product, &call->operands, &block);
}

/* A pointwise product needs no list of tiles. */
static void multiply_rows(const direct_call *call, const direct_task *task, const weight_block *block,
                          tile_job *job, float *copy) {
    const wk_product *product = call->product;
    int64_t first = task->cells.first, cells = task->cells.end - first, stride = product->source.pixel;
    const float *source = call->operands.first + first * stride + job->source_offset;
    if (copies_source(product)) {
        if (block->column == task->columns.first)
            wk_copy_matrix(copy, call->plan.copy_stride, source, cells, block->channels, stride,
                           product->source.channel);
        source = copy;
        stride = call->plan.copy_stride;
    }
    row_matrix matrix = spaced_rows(source, stride, product->result.pixel);
    job->first += first * product->result.pixel;
    wk_multiply_rows(job, &matrix, cells);
}

static void run_task(void *context, int64_t index, int worker) {
    const direct_call *call = context;
    const wk_product *product = call->product;
    direct_task task = task_at(call, index);
    int64_t cells = task.cells.end - task.cells.first;
    char *scratch = wk_worker_scratch(call->workspace, worker);
    float *buffer = (float *)(scratch + call->plan.list_bytes);
    tile_list list = {0};
    if (!wk_product_is_pointwise(product))
        list = wk_list_windows(product, call->operands.first, (const float *)call->workspace->shared,
                               task.cells.first, cells, scratch);

    weight_block block = block_at(call, &task, task.groups.first, 0, task.columns.first);
    while (block.group < task.groups.end) {
        weight_block next = next_block(call, &task, &block);
        block_panels panels = wk_fetch_block(product, BY_TAP, &call->operands, &block, buffer);
        tile_job job = block_job(product, &block, panels, call->operands.result, &call->operands.epilogue);
        job.ahead = prefetcher_for(call, &task, index, next);
        pace(&job.ahead, cells, job.taps * job.depth * block.columns);
        if (list.tiles)
            wk_multiply_tiles(&job, list.tiles, list.count);
        else
            multiply_rows(call, &task, &block, &job, buffer + call->plan.block_floats);
        block = next;
    }
}

static void run_direct(const wk_product *product, const wk_kernel_operands *operands,
                       const wk_workspace *workspace) {
    direct_call call = {product, *operands, workspace, make_plan(product, workspace->target.threads)};
    if (call.plan.zero_floats) memset(workspace->shared, 0, sizeof(float) * (size_t)call.plan.zero_floats);
    if (call.plan.packs_first && !operands->packed) {
        float *packed = (float *)workspace->shared + call.plan.zero_floats;
        wk_pack_weight(product, BY_TAP, operands->second, packed, workspace->team);
        call.operands.packed = packed;
    }
    wk_parallel(workspace->team, task_count(&call.plan), run_task, &call);
}

const product_method wk_direct_method = {NULL, BY_TAP, direct_scratch, run_direct};
