#include "kernels/gemm/isa/direct_plan.h"
#include "base/team/shares.h"
#include <math.h>

enum {
    BLOCK_FLOATS = L2_FLOATS / 4,        /* of weights; the next block arrives beside it */
    SMALL_WEIGHT_FLOATS = L2_FLOATS / 2, /* stays in L2 as a whole, so a worker packs it only once */
    LIST_TAPS = 4096,                    /* bounds a task's list of tiles */
};

/* Costs, in scalar FMAs. */
enum {
    SOURCE_COST = 3,    /* of fetching one float */
    WEIGHT_COST = 6,    /* of fetching and packing one */
    CACHED_COST = 1,    /* of one that the worker has packed already */
    CROSSING_COST = 16, /* of one that moves between two cores' caches */
    TASK_COST = 10000,
    HANDOVER_COST = 100000,
};

static bool has_small_weight(const wk_product *product) {
    return packed_floats(product) <= SMALL_WEIGHT_FLOATS;
}

static int64_t most_cells(const wk_product *product) {
    if (copies_source(product)) return 240; /* bounds the copy to about half a megabyte */
    int64_t entries = wk_max(wk_product_taps(product) / merged_taps(product), product_phases(product));
    int64_t listed = wk_max(8, LIST_TAPS / entries) * TILE_ROWS;
    /* Tall tasks pay less often for packing their weights or for a band's margins. */
    return wk_min(listed, has_small_weight(product) && !product->few_channels ? 192 : 1024);
}

static bool packs_first(const wk_product *product, const direct_plan *plan, int threads) {
    return has_small_weight(product) && plan->sheets * plan->cells.parts > threads;
}

static double elapsed_cost(const wk_product *product, const direct_plan *plan, int threads) {
    double tasks = (double)task_count(plan), strips = (double)(plan->sheets * plan->cells.parts);
    double cells = (double)(plan->sheets * plan->cells.total), columns = (double)product->columns;
    double passes = packs_first(product, plan, threads) ? WEIGHT_COST * threads + CACHED_COST * strips
                                                        : WEIGHT_COST * strips;
    double group = (cells + passes) * columns + SOURCE_COST * cells * (double)plan->columns.parts;
    group *= (double)(wk_product_taps(product) * channel_rows(product, product->channels));
    /* The steps before and after this one give each thread a range of pixels. */
    if (strips < threads && tasks > strips)
        group += CROSSING_COST * cells * (columns + (double)product->channels);
    double total = group * (double)product->groups + TASK_COST * tasks;
    if (tasks == 1) return total;
    /* Threads run at uneven speeds, so the last one is expected to end some part of a task after the others.
     */
    return total / (tasks < threads ? tasks : threads) + 0.4 * total / tasks + HANDOVER_COST;
}

/* Divides a plan further, into about a multiple of `tasks` tasks, shaped to fetch the least. */
static direct_plan divide(const wk_product *product, direct_plan plan, int64_t tasks) {
    /* The groups of a convolution share cache lines and a list of tiles; those of a GEMM share nothing. */
    plan.groups.parts =
        wk_min(product->groups, product->epilogue_group ? wk_ceil_div(tasks, plan.cells.parts) : tasks);
    tasks = wk_ceil_div(tasks, plan.sheets * plan.groups.parts);
    double ideal =
        sqrt((double)(tasks * plan.columns.total) * (has_small_weight(product) ? CACHED_COST : WEIGHT_COST) /
             (double)(SOURCE_COST * plan.cells.total));
    int64_t panels = division_units(plan.columns),
            across = wk_min(tasks / plan.cells.parts, (int64_t)(1.4 * ideal));
    across = wk_max(1, wk_min(across, panels));
    while (tasks % across) across--;
    plan.cells.parts = wk_min(wk_round_up(plan.cells.parts, tasks / across), division_units(plan.cells));
    plan.columns.parts = wk_min(wk_max(across, tasks / plan.cells.parts), panels);
    return plan;
}

/* With one task or a few for each thread, the largest task sets the pace, so cells are shared out one by one.
 */
static direct_plan grid_of(direct_plan plan, int64_t threads, int64_t across) {
    const int64_t panels = division_units(plan.columns);
    plan.columns.parts = wk_ceil_div(panels, wk_ceil_div(panels, across));
    const int64_t down = wk_round_up(plan.cells.parts, threads / plan.columns.parts);
    plan.cells = (division){plan.cells.total, 1, wk_min(down, wk_ceil_div(plan.cells.total, TILE_ROWS / 2))};
    return plan;
}

static int64_t longest_share(const wk_product *product, const direct_plan *plan, int64_t threads) {
    const int64_t cells = largest_part(plan->cells), columns = largest_part(plan->columns);
    const int64_t terms = wk_product_taps(product) * channel_rows(product, product->channels);
    /* A tile of few rows waits for its sums. */
    const int64_t task =
        terms * ((wk_max(cells, TILE_ROWS - 1) + WEIGHT_COST) * columns + SOURCE_COST * cells);
    return wk_ceil_div(task_count(plan), threads) * (task + TASK_COST);
}

static direct_plan choose_grid(const wk_product *product, direct_plan coarsest, int threads) {
    direct_plan best = coarsest;
    int64_t least = INT64_MAX;
    for (int factor = 1; factor * factor <= threads; factor++) {
        for (int i = 0; i < 2 && threads % factor == 0; i++) {
            const direct_plan trial = grid_of(coarsest, threads, i ? factor : threads / factor);
            const int64_t cost = longest_share(product, &trial, threads);
            if (cost < least) least = cost, best = trial;
        }
    }
    best.by_columns = !has_small_weight(product);
    return best;
}

/* A large weight is packed again for each range of rows, while the source is read again for each block
 * however the tasks lie. So a tall GEMM has as few such ranges as it can, and its columns make the small
 * tasks. */
enum { TALL_ROWS = 192, NARROWEST_TASK = 64, MOST_TASKS_A_THREAD = 8 };

static bool is_tall_gemm(const wk_product *product, const direct_plan *plan, int threads) {
    return product->is_gemm && product->groups == 1 && !has_small_weight(product) &&
           !copies_source(product) && plan->cells.total > TALL_ROWS &&
           product->columns >= 2 * NARROWEST_TASK * (int64_t)threads;
}

static direct_plan divide_columns(direct_plan plan, int64_t threads) {
    const int64_t most = plan.columns.total / NARROWEST_TASK;
    if (plan.cells.total >= TALL_ROWS * threads || most < 4 * threads)
        plan.cells.parts = wk_round_up(plan.cells.parts, threads);
    plan.columns.parts = wk_min(most, wk_ceil_div(MOST_TASKS_A_THREAD * threads, plan.cells.parts));
    if (plan.cells.parts % threads) plan.columns.parts -= plan.columns.parts % threads;
    return plan;
}

/* Programs keep the result, so the search is compiled for size. */
static __attribute__((cold, noinline)) direct_plan choose_tasks(const wk_product *product,
                                                                direct_plan coarsest, int threads) {
    direct_plan best = coarsest;
    double least = elapsed_cost(product, &best, threads);
    if (least < 2 * HANDOVER_COST || task_count(&best) >= 8 * (int64_t)threads) return best;
    if (threads > WK_FEW_THREADS && coarsest.sheets * product->groups == 1)
        return choose_grid(product, coarsest, threads);
    if (is_tall_gemm(product, &coarsest, threads)) return divide_columns(coarsest, threads);
    direct_plan by_pixels = coarsest;
    by_pixels.cells.parts =
        wk_min(wk_round_up(coarsest.cells.parts, threads), division_units(coarsest.cells));
    for (int64_t tasks = threads; tasks <= 8 * (int64_t)threads; tasks *= 2) {
        for (int i = 0; i < (coarsest.sheets * coarsest.cells.parts < threads ? 2 : 1); i++) {
            direct_plan trial = divide(product, i ? by_pixels : coarsest, tasks);
            double cost = elapsed_cost(product, &trial, threads);
            if (cost < least) least = cost, best = trial;
        }
    }
    return best;
}

static int64_t block_columns(const wk_product *product, const direct_plan *plan) {
    /* With few cells the wait for the first block counts, and the source is in L2 however narrow a block is.
     */
    int64_t floats = plan->cells.total < 128 ? BLOCK_FLOATS / 2 : BLOCK_FLOATS;
    int64_t most =
        wk_max(1, floats / (wk_product_taps(product) * channel_rows(product, plan->slice) * TILE_COLUMNS)) *
        TILE_COLUMNS;
    int64_t columns = largest_part(plan->columns);
    return largest_part((division){columns, TILE_COLUMNS, wk_ceil_div(columns, most)});
}

direct_plan wk_plan_direct(const wk_product *product, int threads) {
    int64_t cells = product_cells(product), sheets = product_sheets(product);
    direct_plan plan = {
        .sheets = sheets,
        .groups = {product->groups, 1, 1},
        .columns = {product->columns, TILE_COLUMNS, 1},
        .slice = slice_channels(product),
    };
    const wk_task_grid *grid = &product->grid;
    if (grid->cells) {
        plan.cells = (division){grid->cells, grid->cell_unit, grid->cell_parts};
        plan.groups.parts = grid->group_parts, plan.columns.parts = grid->column_parts;
        plan.by_columns = grid->by_columns;
    } else {
        plan.cells = (division){cells / sheets, TILE_ROWS, wk_ceil_div(cells / sheets, most_cells(product))};
        if (threads > 1) plan = choose_tasks(product, plan, threads);
    }
    plan.block_columns = block_columns(product, &plan);
    plan.packs_first = packs_first(product, &plan, threads);
    plan.block_floats = plan.packs_first ? wk_round_up(packed_floats(product), WK_LINE_FLOATS)
                                         : buffer_floats(product, plan.block_columns);
    if (copies_source(product)) plan.copy_stride = wk_odd_lines(channel_rows(product, plan.slice));
    if (!wk_product_is_pointwise(product)) {
        plan.list_bytes = wk_window_bytes(product, largest_part(plan.cells));
        plan.zero_floats = wk_round_up(product->source.pixel, WK_LINE_FLOATS);
        plan.paired_floats = product->pairs * product->images * product->y.source_size *
                             product->x.source_size * product->groups *
                             channel_rows(product, product->channels);
    }
    return plan;
}
