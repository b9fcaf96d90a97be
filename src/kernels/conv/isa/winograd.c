/* Schedules Winograd's method in one of two ways, which give the same bits.
 *
 * Many patches and a small weight: the weight is transformed once, and each task takes a batch of patches
 * through all the steps within its own cache.
 *
 * Otherwise: the sources of some batches are transformed into shared memory, and each task then multiplies
 * one batch by one panel, transforming the weights just before it uses them. Transformed weights are four
 * times as large, and this way they never leave the cache. Where the threads would leave too few patches in a
 * batch, they share its rows of positions, and the last to finish a panel transforms its sums.
 *
 * A few threads work on data of their own, even if that takes more transforms: lines that one core writes and
 * another reads are slow where the two share no cache.
 *
 * The guards' verdicts are on one patch, one panel or one patch in one panel, so no schedule changes them.
 *
 * No transformed weight is kept between calls. A patch that overhangs the image skips the products that only
 * its missing results need. */
#include "base/team/shares.h"
#include "kernels/conv/isa/winograd_steps.h"
#include "kernels/gemm/isa/methods.h"
#include <stdatomic.h>

enum {
    SMALL_WEIGHT_FLOATS = 640 << 10,        /* transformed */
    OWN_SOURCE_FLOATS = L2_FLOATS * 7 / 16, /* a task's transformed sources, to stay in L2 */
    SHARED_SOURCE_FLOATS = 1024 << 10,      /* to stay in L3 */
    FEWEST_PATCHES = 12,                    /* that repay transforming a panel */
};

static int64_t patch_count(const wk_product *product) {
    return product->images * axis_patches(&product->y) * axis_patches(&product->x);
}

static bool axis_suits(const wk_product_axis *axis) {
    return axis->taps == 3 && axis->source_step == 1 && axis->result_step == 1;
}

static double axis_positions(const wk_product_axis *axis) {
    int64_t spare = wk_min(4 * axis_patches(axis) - axis->result_size, 2 * wk_abs(axis->dilation));
    return (double)(6 * axis_patches(axis) - spare);
}

/* The direct method skips most of the padding that a dilation brings. */
static double axis_taps(const wk_product_axis *axis) {
    if (wk_abs(axis->dilation) == 1) return 3 * (double)axis->result_size;
    int64_t count = 0;
    for (int64_t tap = 0, shift = axis->origin; tap < 3; tap++, shift += axis->dilation)
        count += wk_max(0, wk_min(axis->result_size, axis->source_size - shift) - wk_max(0, -shift));
    return (double)count;
}

/* Compares the two methods' costs, in vector FMAs. */
static bool winograd_suits(const wk_product *product) {
    if (product->avoids_winograd || !axis_suits(&product->y) || !axis_suits(&product->x) ||
        product->groups > 1 || product->channels < 16)
        return false;
    double images = (double)product->images, channels = (double)product->channels;
    double vectors = (double)wk_ceil_div(product->columns, LANES);
    double direct = images * axis_taps(&product->y) * axis_taps(&product->x);
    double products = 1.25 * images * axis_positions(&product->y) * axis_positions(&product->x) + 150;
    double transforms = (double)patch_count(product) * 300 * (channels / LANES + vectors);
    return products * channels * vectors + transforms <
           (product->pairs ? 0.45 : 0.9) * direct * channels * vectors;
}

/* One slice of one panel of a weight that was transformed ahead. */
typedef struct {
    _Alignas(WK_LINE_BYTES) float rows[6][6 * WEIGHT_POSITION_FLOATS];
    bool suits; /* if not, the rows hold nothing */
} transformed_block;

typedef struct {
    patch_marks marks;
    float values[];
} transformed_sources;

/* Of one batch and panel, if tasks share its rows. */
typedef struct {
    _Alignas(WK_LINE_BYTES) atomic_int finished_parts;
    _Alignas(WK_LINE_BYTES) float values[];
} shared_sums;

typedef struct {
    winograd_problem problem;
    const wk_workspace *workspace;
    bool transforms_first; /* the weight */
    int64_t patches, batch, batches, panels, slices;
    int64_t zero_floats, weight_floats, source_floats; /* sources: of one batch */
    int64_t weight_copies;
    int64_t round, round_first, source_parts; /* batches whose sources are shared at one time */
    int row_parts;
} winograd_call;

static void plan_batches(winograd_call *call, int threads) {
    int64_t patch_floats = POSITIONS * call->slices * call->problem.slot_floats;
    int64_t most = SHARED_SOURCE_FLOATS / patch_floats, together = wk_ceil_div(threads, call->panels);
    if (call->transforms_first)
        most = OWN_SOURCE_FLOATS / patch_floats, together = threads;
    else if (threads <= WK_FEW_THREADS && 6 * call->patches >= threads * call->problem.product->columns)
        most /= threads, together = threads;
    else if (threads > WK_FEW_THREADS)
        while (together > 1 && call->patches < together * FEWEST_PATCHES && call->row_parts < 6) {
            call->row_parts = call->row_parts < 3 ? call->row_parts + 1 : 6;
            together = wk_max(1, threads / (call->panels * call->row_parts));
        }
    most = wk_max(2, wk_min(most, MOST_PATCHES) / TILE_ROWS) * TILE_ROWS;
    call->batch = wk_ceil_div(call->patches, wk_round_up(wk_ceil_div(call->patches, most), together));
    if (call->patches > together * most) call->batch = wk_round_up(call->batch, TILE_ROWS);
    call->batches = wk_ceil_div(call->patches, call->batch);
    call->round = wk_min(call->batches, together);
    call->source_parts = wk_min(call->batch, wk_ceil_div(2 * (int64_t)threads, call->round));
}

static winograd_call make_plan(const wk_product *product, int threads) {
    int64_t slice = slice_channels(product);
    winograd_call call = {
        .problem = {.product = product, .slice = slice, .slot_floats = wk_round_up(slice, WK_LINE_FLOATS)},
        .patches = patch_count(product),
        .panels = wk_ceil_div(product->columns, TILE_COLUMNS),
        .slices = wk_ceil_div(product->channels, slice),
        .zero_floats = wk_round_up(product->channels, WK_LINE_FLOATS),
        .weight_copies = threads <= WK_FEW_THREADS ? threads : 1,
        .row_parts = 1,
    };
    call.weight_floats = call.panels * call.slices * (int64_t)(sizeof(transformed_block) / sizeof(float));
    call.transforms_first = call.weight_floats <= SMALL_WEIGHT_FLOATS &&
                            call.patches >= wk_max(2 * MOST_PATCHES, 12 * (int64_t)threads);
    plan_batches(&call, threads);
    call.problem.source_position_floats = wk_odd_lines(call.batch * call.problem.slot_floats);
    call.problem.sum_position_floats = wk_odd_lines(call.batch * TILE_COLUMNS);
    call.source_floats = (int64_t)(sizeof(transformed_sources) / sizeof(float)) +
                         call.slices * POSITIONS * call.problem.source_position_floats;
    return call;
}

/* A worker's scratch: two panels, the sums of a batch, and then its sources or a row of transformed weights.
 */
static int64_t panel_floats(const winograd_call *call) {
    return 2 * buffer_floats(call->problem.product, TILE_COLUMNS);
}
static int64_t sum_floats(const winograd_call *call) { return POSITIONS * call->problem.sum_position_floats; }

static int64_t shared_sum_floats(const winograd_call *call) {
    return call->row_parts > 1 ? (int64_t)(sizeof(shared_sums) / sizeof(float)) + sum_floats(call) : 0;
}

static wk_scratch winograd_scratch(const wk_product *product, int threads) {
    winograd_call call = make_plan(product, threads);
    int64_t shared =
        call.zero_floats + (call.transforms_first
                                ? call.weight_copies * call.weight_floats
                                : call.round * (call.source_floats + call.panels * shared_sum_floats(&call)));
    int64_t own = panel_floats(&call) + sum_floats(&call) +
                  (call.transforms_first ? call.source_floats : 6 * WEIGHT_POSITION_FLOATS);
    return (wk_scratch){sizeof(float) * (size_t)shared, sizeof(float) * (size_t)own};
}

static float *shared_floats(const winograd_call *call) {
    return (float *)call->workspace->shared + call->zero_floats;
}

static void list_batch(const winograd_call *call, int64_t index, patch_batch *batch) {
    int64_t first = index * call->batch;
    wk_list_patches(call->problem.product, first, (int)wk_min(call->batch, call->patches - first), batch);
}

/* A weight that was transformed ahead is [copy][panel][slice]. */
static transformed_block *block_ahead(const winograd_call *call, int64_t copy, const weight_block *block) {
    int64_t index = block->column / TILE_COLUMNS * call->slices + block->channel / call->problem.slice;
    return (transformed_block *)(shared_floats(call) + copy * call->weight_floats) + index;
}

static transformed_sources *shared_sources(const winograd_call *call, int64_t within) {
    return (transformed_sources *)(shared_floats(call) + within * call->source_floats);
}

static shared_sums *sums_of(const winograd_call *call, int64_t within, int64_t panel) {
    return (shared_sums *)(shared_floats(call) + call->round * call->source_floats +
                           (within * call->panels + panel) * shared_sum_floats(call));
}

static bool has_unmarked(const patch_batch *batch, const patch_marks *marks) {
    return memchr(marks->is_direct, false, (size_t)batch->count);
}

/* Stores a panel's results: from `sums`, and directly where marked. */
static void finish_panel(const winograd_problem *problem, const patch_batch *batch, int64_t column,
                         const float *sums, patch_marks marks, float *buffer) {
    wk_transform_sums(problem, batch, column, sums, &marks);
    wk_convolve_marked(problem, batch, column, &marks, buffer);
}

/* For a panel that has no sums: stores the results of one part of the patches. */
static void convolve_directly(const winograd_problem *problem, const patch_batch *batch, int64_t column,
                              int part, int parts, float *buffer) {
    patch_marks marks;
    for (int i = 0; i < MOST_PATCHES; i++) marks.is_direct[i] = i % parts == part;
    wk_convolve_marked(problem, batch, column, &marks, buffer);
}

static void weight_task(void *context, int64_t index, int worker) {
    const winograd_call *call = context;
    const winograd_problem *problem = &call->problem;
    weight_block block = panel_block(problem->product, problem->slice, index % call->slices * problem->slice,
                                     index / call->slices % call->panels * TILE_COLUMNS);
    const float *panel = wk_fetch_block(problem->product, BY_CHANNEL, problem->operands, &block,
                                        wk_worker_scratch(call->workspace, worker))
                             .first;
    transformed_block *to = block_ahead(call, index / call->slices / call->panels, &block);
    to->suits = wk_weights_suit(&block, panel);
    for (int row = 0; row < 6 && to->suits; row++)
        wk_transform_weights(&block, panel, row, to->rows[row], &(prefetcher){0});
}

static void batch_task(void *context, int64_t index, int worker) {
    const winograd_call *call = context;
    const winograd_problem *problem = &call->problem;
    const wk_product *product = problem->product;
    float *buffer = wk_worker_scratch(call->workspace, worker), *sums = buffer + panel_floats(call);
    transformed_sources *sources = (transformed_sources *)(sums + sum_floats(call));
    patch_batch batch;
    list_batch(call, index, &batch);
    wk_transform_sources(problem, &batch, 0, batch.count, sources->values, &sources->marks);
    for (int64_t column = 0; column < product->columns; column += TILE_COLUMNS) {
        bool suits = has_unmarked(&batch, &sources->marks);
        for (int64_t channel = 0; channel < product->channels && suits; channel += problem->slice) {
            weight_block block = panel_block(product, problem->slice, channel, column);
            const transformed_block *weights = block_ahead(call, worker % call->weight_copies, &block);
            suits = weights->suits;
            for (int row = 0; row < 6 && suits; row++)
                wk_multiply_positions(problem, &batch, &block, row, sources->values, weights->rows[row], sums,
                                      &(prefetcher){0});
        }
        if (suits)
            finish_panel(problem, &batch, column, sums, sources->marks, buffer);
        else
            convolve_directly(problem, &batch, column, 0, 1, buffer);
    }
    wk_activate_patches(problem, &batch, 0, product->columns);
}

static void source_task(void *context, int64_t index, int worker) {
    (void)worker;
    const winograd_call *call = context;
    int64_t part = index % call->source_parts, within = index / call->source_parts;
    patch_batch batch;
    list_batch(call, call->round_first + within, &batch);
    for (int64_t panel = part; call->row_parts > 1 && panel < call->panels; panel += call->source_parts)
        atomic_init(&sums_of(call, within, panel)->finished_parts, 0);
    transformed_sources *sources = shared_sources(call, within);
    wk_transform_sources(&call->problem, &batch, (int)(batch.count * part / call->source_parts),
                         (int)(batch.count * (part + 1) / call->source_parts), sources->values,
                         &sources->marks);
}

/* The next slice, or else the first of the next panel, which the same worker most likely takes. */
static prefetcher prefetcher_after(const winograd_problem *problem, const weight_block *block) {
    int64_t channel = block->channel + block->channels, column = block->column;
    if (channel == problem->product->channels) channel = 0, column += TILE_COLUMNS;
    if (column >= problem->product->columns) return (prefetcher){0};
    weight_block next = panel_block(problem->product, problem->slice, channel, column);
    return wk_block_prefetcher(problem->product, problem->operands, &next);
}

static void panel_task(void *context, int64_t index, int worker) {
    const winograd_call *call = context;
    const winograd_problem *problem = &call->problem;
    const wk_product *product = problem->product;
    float *buffer = wk_worker_scratch(call->workspace, worker), *sums = buffer + panel_floats(call),
          *weights = sums + sum_floats(call);
    const int part = (int)(index % call->row_parts), rows = 6 / call->row_parts;
    index /= call->row_parts;
    int64_t column = index % call->panels * TILE_COLUMNS, within = index / call->panels;
    shared_sums *shared = call->row_parts > 1 ? sums_of(call, within, index % call->panels) : NULL;
    if (shared) sums = shared->values;
    const transformed_sources *sources = shared_sources(call, within);
    patch_batch batch;
    list_batch(call, call->round_first + within, &batch);
    bool suits = has_unmarked(&batch, &sources->marks);
    for (int64_t channel = 0; channel < product->channels && suits; channel += problem->slice) {
        weight_block block = panel_block(product, problem->slice, channel, column);
        const float *panel = wk_fetch_block(product, BY_CHANNEL, problem->operands, &block, buffer).first;
        suits = wk_weights_suit(&block, panel);
        prefetcher ahead = prefetcher_after(problem, &block);
        /* Most positions take every patch, and transforming a row takes one step for each channel. */
        pace(&ahead, (tile_steps(batch.count, 32 * block.channels * block.columns) + 6 * block.channels) /
                         call->row_parts);
        for (int row = part * rows; row < (part + 1) * rows && suits; row++) {
            wk_transform_weights(&block, panel, row, weights, &ahead);
            wk_multiply_positions(problem, &batch, &block, row, sources->values, weights, sums, &ahead);
        }
    }
    if (!suits) convolve_directly(problem, &batch, column, part, call->row_parts, buffer);
    if (shared && ++shared->finished_parts < call->row_parts) return;
    if (suits) finish_panel(problem, &batch, column, sums, sources->marks, buffer);
    wk_activate_patches(problem, &batch, column, wk_min(TILE_COLUMNS, product->columns - column));
}

static void run_winograd(int count, const wk_product *product, const wk_kernel_operands *operands,
                         const wk_workspace *workspace) {
    (void)count; /* only GEMMs come together */
    winograd_call call = make_plan(product, workspace->target.threads);
    call.workspace = workspace;
    call.problem.operands = operands;
    call.problem.zeros = memset(workspace->shared, 0, sizeof(float) * (size_t)call.zero_floats);
    if (call.transforms_first) {
        wk_parallel(workspace->team, call.weight_copies * call.panels * call.slices, weight_task, &call);
        wk_parallel(workspace->team, call.batches, batch_task, &call);
        return;
    }
    for (; call.round_first < call.batches; call.round_first += call.round) {
        int64_t batches = wk_min(call.round, call.batches - call.round_first);
        wk_parallel(workspace->team, batches * call.source_parts, source_task, &call);
        wk_parallel(workspace->team, batches * call.panels * call.row_parts, panel_task, &call);
    }
}

static void pack_by_channel(const wk_product *product, const float *weight, float *packed, wk_team *team) {
    wk_pack_weight(product, BY_CHANNEL, weight, packed, team);
}

const product_method wk_winograd_method = {winograd_suits, packed_floats, pack_by_channel, winograd_scratch,
                                           run_winograd};
