/* Computes a product as it is defined. A task owns some cells by some columns of some groups, and passes its
 * tiles over one block of weights after another; the block stays in L2 and a tile's sources in L1.
 *
 * Channels are summed in slices of at most 512 terms, or 576 for a 3x3 window: each in order from zero, and
 * then the slices in order. Taps that read only padding are skipped if the weights are finite. With up to
 * four input channels, a band of rows is copied with its padding, so that a window's row is one run. */
#include "base/team/streams.h"
#include "kernels/gemm/isa/direct_plan.h"
#include "kernels/gemm/isa/methods.h"
#include "kernels/gemm/isa/pairs.h"

static wk_scratch direct_scratch(const wk_product *product, int threads) {
    direct_plan plan = wk_plan_direct(product, threads);
    int64_t own = plan.zero_floats + plan.block_floats + plan.copy_stride * largest_part(plan.cells);
    return (wk_scratch){sizeof(float) * (size_t)plan.paired_floats,
                        (size_t)plan.list_bytes + sizeof(float) * (size_t)own};
}

wk_task_grid wk_direct_grid(const wk_product *product, int threads) {
    const direct_plan plan = wk_plan_direct(product, threads);
    const bool has_rows = plan.sheets == 1 && product_phases(product) == 1;
    return (wk_task_grid){plan.paired_floats ? 0 : task_count(&plan),
                          plan.cells.total,
                          plan.cells.unit,
                          plan.cells.parts,
                          plan.groups.parts,
                          plan.columns.parts,
                          has_rows ? product->x.result_size : 0,
                          plan.by_columns};
}

typedef struct {
    const wk_product *product;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
    direct_plan plan;
} direct_call;

typedef struct {
    direct_call calls[WK_MOST_PRODUCTS];
    int64_t tasks, ends[WK_MOST_PRODUCTS];
    uint8_t latest[WK_MAX_THREADS]; /* by worker: the call of its last task, plus one */
} direct_calls;

typedef struct {
    range groups, cells, columns;
} direct_task;

static direct_task task_at(const direct_call *call, int64_t index) {
    const direct_plan *plan = &call->plan;
    if (plan->by_columns) index = index % plan->cells.parts * plan->columns.parts + index / plan->cells.parts;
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

    if (block.group == task->groups.end) {
        if (index + 1 == task_count(&call->plan)) return (prefetcher){0};
        direct_task next = task_at(call, index + 1);
        block = block_at(call, &next, next.groups.first, 0, next.columns.first);
    }
    return wk_block_prefetcher(call->product, call->operands, &block);
}

static prefetcher prefetcher_for_next_step(void) {
    const wk_interval next = wk_next_stream();
    return prefetch_runs(next.first, 1, wk_min((next.end - next.first) / 4, L2_FLOATS / 4), 0);
}

/* A pointwise product needs no list of tiles. */
static void multiply_rows(const direct_call *call, const direct_task *task, const weight_block *block,
                          tile_job *job, float *copy) {
    const wk_product *product = call->product;
    int64_t first = task->cells.first, cells = task->cells.end - first, stride = product->source.pixel;
    typed_matrix rows = some_columns(source_rows(product, call->operands, block->group, first, cells),
                                     block->channel, block->channel + block->channels);
    const float *source = rows.first;
    if (copies_source(product)) {
        if (block->column == task->columns.first)
            (product->pairs ? wk_pair_columns : wk_widen_matrix)(copy, call->plan.copy_stride, &rows);
        source = copy;
        stride = call->plan.copy_stride;
    }
    row_matrix matrix = {source, stride, product->result.pixel};
    job->first += first * product->result.pixel;
    wk_multiply_rows(job, &matrix, cells);
}

static void run_task(void *context, int64_t index, int worker) {
    direct_calls *all = context;
    const int64_t threads = all->calls->workspace->target.threads;
    const bool ends_share =
        all->tasks <= threads || index + 1 == wk_ceil_div(all->tasks * (worker + 1), threads);
    int which = find_product(all->ends, &index);
    const direct_call *call = &all->calls[which];
    const wk_product *product = call->product;
    direct_task task = task_at(call, index);
    int64_t cells = task.cells.end - task.cells.first;
    char *scratch = wk_worker_scratch(call->workspace, worker);
    float *zeros = (float *)(scratch + call->plan.list_bytes), *buffer = zeros + call->plan.zero_floats;
    const bool first_task = all->latest[worker] != which + 1;
    if (first_task) {
        all->latest[worker] = (uint8_t)(which + 1);
        memset(zeros, 0, sizeof(float) * (size_t)call->plan.zero_floats);
    }
    tile_list list = {0};
    if (!wk_product_is_pointwise(product))
        list = wk_list_windows(product, call->operands->first, zeros, task.cells.first, cells, scratch);

    wk_kernel_operands operands = *call->operands;
    if (call->plan.packs_first && !operands.packed) {
        if (first_task) wk_pack_weight(product, BY_TAP, operands.second, buffer, NULL);
        operands.packed = buffer;
    }
    bool prefetches = !call->plan.packs_first || (first_task && call->operands->packed);

    weight_block block = block_at(call, &task, task.groups.first, 0, task.columns.first);
    /* Nothing in this job prefetches a share's first block, so the share before it does, in an earlier step.
     */
    const bool streams = call->operands->packed && threads > 1;
    if (streams && first_task) {
        const prefetcher first = wk_block_prefetcher(product, call->operands, &block);
        wk_note_stream((const void *)first.next,
                       (size_t)first.length); /* NOLINT(performance-no-int-to-ptr) */
    }
    while (block.group < task.groups.end) {
        weight_block next = next_block(call, &task, &block);
        block_panels panels = wk_fetch_block(product, BY_TAP, &operands, &block, buffer);
        tile_job job = block_job(product, &block, panels, call->operands->result, &call->operands->epilogue);
        if (streams && ends_share && next.group == task.groups.end)
            job.ahead = prefetcher_for_next_step();
        else if (prefetches)
            job.ahead = prefetcher_for(call, &task, index, next);
        pace(&job.ahead, tile_steps(cells, job.taps * job.depth * block.columns));
        /* Looking at the weights costs about as much as one tile. */
        const bool must_skip = list.is_padded && skips_padding(product);
        job.skips_idle_taps = (must_skip || list.idle_taps > 2 * job.taps) && wk_weights_are_finite(&job);
        if (must_skip && !job.skips_idle_taps)
            wk_multiply_unpadded(&job, list.tiles, list.count, zeros, list.spare);
        else if (list.tiles)
            wk_multiply_tiles(&job, list.tiles, list.count);
        else
            multiply_rows(call, &task, &block, &job, buffer + call->plan.block_floats);
        block = next;
    }
}

/* A convolution's source, as one row for each pixel and group. */
typedef struct {
    typed_matrix from;
    float *to;
    int64_t words, task_rows;
} pairing;

static void pairing_task(void *context, int64_t index, int worker) {
    (void)worker;
    const pairing *job = context;
    int64_t first = index * job->task_rows;
    typed_matrix rows = some_rows(job->from, first, wk_min(job->from.rows, first + job->task_rows));
    wk_pair_columns(job->to + first * job->words, job->words, &rows);
}

/* Windows overlap, so their source is narrowed once. `product` and `operands` become the call's, on the copy.
 */
static void pair_source(direct_call *call, wk_product *product, wk_kernel_operands *operands) {
    *product = *call->product, *operands = *call->operands;
    int64_t words = channel_rows(product, product->channels), rows = call->plan.paired_floats / words;
    pairing job = {{operands->first, WK_F32, rows, product->channels, product->channels, 1},
                   (float *)call->workspace->shared,
                   words,
                   wk_ceil_div(4096, words)};
    wk_parallel(call->workspace->team, wk_ceil_div(rows, job.task_rows), pairing_task, &job);
    product->source.group = words, product->source.pixel = product->groups * words;
    operands->first = job.to;
    call->product = product, call->operands = operands;
}

/* Each slice of a packed weight is shared out by columns. */
static void place_weight(const direct_call *call, int64_t end, int64_t tasks) {
    const wk_product *product = call->product;
    const int64_t row_floats = wk_product_taps(product) * wk_round_up(product->columns, LANES);
    for (int64_t channel = 0; channel < product->channels; channel += call->plan.slice) {
        const int64_t rows = channel_rows(product, wk_min(call->plan.slice, product->channels - channel));
        wk_place_weight(
            call->workspace->team, call->operands->packed + channel_rows(product, channel) * row_floats,
            sizeof(float) * (size_t)(rows * row_floats), end - task_count(&call->plan), end, tasks);
    }
}

static void run_direct(int count, const wk_product *products, const wk_kernel_operands *operands,
                       const wk_workspace *workspace) {
    direct_calls all;
    memset(all.latest, 0, sizeof all.latest);
    int64_t tasks = 0;
    for (int i = 0; i < count; i++) {
        direct_plan plan = wk_plan_direct(&products[i], workspace->target.threads);
        all.calls[i] = (direct_call){&products[i], &operands[i], workspace, plan};
        all.ends[i] = tasks += task_count(&plan);
    }
    for (int i = 0; i < count && wk_places_weights(workspace->team); i++)
        if (all.calls[i].plan.by_columns && operands[i].packed)
            place_weight(&all.calls[i], all.ends[i], tasks);
    all.tasks = tasks;
    wk_product paired;
    wk_kernel_operands paired_operands;
    if (count == 1 && all.calls[0].plan.paired_floats) pair_source(&all.calls[0], &paired, &paired_operands);
    wk_parallel(workspace->team, tasks, run_task, &all);
}

/* Halves would double in size. */
static int64_t direct_packed_floats(const wk_product *product) {
    return product->half && !product->pairs ? 0 : packed_floats(product);
}

static void pack_by_tap(const wk_product *product, const float *weight, float *packed, wk_team *team) {
    wk_pack_weight(product, BY_TAP, weight, packed, team);
}

const product_method wk_direct_method = {NULL, direct_packed_floats, pack_by_tap, direct_scratch, run_direct};
