/* The steps of Winograd's method that touch the images. */
#include "kernels/conv/isa/winograd_guards.h"
#include "kernels/conv/isa/winograd_steps.h"
#include "kernels/conv/isa/winograd_transforms.h"
#include "kernels/gemm/isa/tiles.h"
#include "kernels/vec/finish.h"

static int64_t patch_start(const wk_product_axis *axis, int64_t index) {
    int64_t spacing = wk_abs(axis->dilation);
    return index % spacing + (index / spacing * 4 - axis_overhang(axis)) * spacing;
}

static bool needs_kind(const wk_product_axis *axis, int64_t start, int kind) {
    return kind == 0 ? start >= 0 : kind == 1 || start + 3 * wk_abs(axis->dilation) < axis->result_size;
}

void wk_list_patches(const wk_product *product, int64_t first, int count, patch_batch *batch) {
    int64_t down = axis_patches(&product->y), across = axis_patches(&product->x);
    batch->count = count;
    memset(batch->rows, 0, sizeof batch->rows);
    for (int i = 0; i < count; i++) {
        patch *at = &batch->patches[i];
        int64_t line = (first + i) / across;
        at->image = line / down;
        at->y = patch_start(&product->y, line % down);
        at->x = patch_start(&product->x, (first + i) % across);
        WK_UNROLL for (int y = 0; y < 3; y++) {
            WK_UNROLL for (int x = 0; x < 3; x++) {
                bool needed = needs_kind(&product->y, at->y, y) && needs_kind(&product->x, at->x, x);
                at->slots[y][x] =
                    (uint8_t)(needed ? batch->rows[y][x]++ : count - 1 - (i - batch->rows[y][x]));
            }
        }
    }
}

WK_INLINE void position_offsets(const patch *at, int64_t position_floats, int64_t slot_floats,
                                int64_t offsets[POSITIONS]) {
    WK_UNROLL for (int i = 0; i < POSITIONS; i++) offsets[i] =
        i * position_floats + at->slots[position_kind(i / 6)][position_kind(i % 6)] * slot_floats;
}

static void find_source_pixels(const winograd_problem *problem, const patch *at,
                               const float *pixels[POSITIONS]) {
    const wk_product *product = problem->product;
    const wk_product_axis *y = &product->y, *x = &product->x;
    int64_t row = at->y + y->origin + wk_min(0, 2 * y->dilation),
            left = at->x + x->origin + wk_min(0, 2 * x->dilation);
    int64_t stride = product->source.pixel, spacing = wk_abs(x->dilation);
    for (int i = 0; i < 6; i++, row += wk_abs(y->dilation)) {
        int64_t line = (at->image * y->source_size + row) * x->source_size;
        uint64_t width = (uint64_t)row < (uint64_t)y->source_size ? (uint64_t)x->source_size : 0;
        WK_UNROLL for (int j = 0; j < 6; j++) {
            int64_t column = left + j * spacing;
            pixels[i * 6 + j] = (uint64_t)column < width ? problem->operands->first + (line + column) * stride
                                                         : problem->zeros;
        }
    }
}

/* Each result's first element, or -1 outside the image. Returns whether all are inside. */
static bool find_results(const wk_product *product, const patch *at, int64_t offsets[16]) {
    const wk_product_axis *y = &product->y, *x = &product->x;
    int64_t row = at->y, stride = product->result.pixel, spacing = wk_abs(x->dilation);
    for (int i = 0; i < 4; i++, row += wk_abs(y->dilation)) {
        int64_t line = (at->image * y->result_size + row) * x->result_size;
        uint64_t width = (uint64_t)row < (uint64_t)y->result_size ? (uint64_t)x->result_size : 0;
        WK_UNROLL for (int j = 0; j < 4; j++) {
            int64_t column = at->x + j * spacing;
            offsets[i * 4 + j] = (uint64_t)column < width ? (line + column) * stride : -1;
        }
    }
    return offsets[0] >= 0 && offsets[15] >= 0;
}

/* How far the pixels of the next patch mostly lie. */
static int64_t next_patch(const wk_product *product, int64_t pixel_stride) {
    return 4 * wk_abs(product->x.dilation) * pixel_stride;
}

/* Sums of squares: of a patch's four central pixels, and of each of its columns' other pixels. */
typedef struct {
    vec centre[4], columns[6];
} patch_squares;

WK_INLINE patch_squares no_squares(void) {
    patch_squares squares;
    WK_UNROLL for (int i = 0; i < 4; i++) squares.centre[i] = vec_splat(WINDOW_FLOOR);
    WK_UNROLL for (int x = 0; x < 6; x++) squares.columns[x] = vec_splat(PATCH_FLOOR);
    return squares;
}

WK_INLINE void add_square(patch_squares *squares, int y, int x, vec values) {
    vec *sum = y / 2 == 1 && x / 2 == 1 ? &squares->centre[y % 2 * 2 + x % 2] : &squares->columns[x];
    *sum = vec_fma(values, values, *sum);
}

/* Each window holds one of the central pixels, so this spares most patches a look at their windows. */
WK_INLINE bool centre_covers(const patch_squares *squares) {
    vec all = squares->columns[0];
    WK_UNROLL for (int x = 1; x < 6; x++) all += squares->columns[x];
    WK_UNROLL for (int i = 0; i < 4; i++) all += squares->centre[i];
    float total = lane_total(all);
    bool covers = true;
    WK_UNROLL for (int i = 0; i < 4; i++) covers &= window_covers(lane_total(squares->centre[i]), total);
    return covers;
}

static __attribute__((noinline)) bool windows_cover(const wk_product *product, const patch *at,
                                                    const float *const *pixels) {
    int64_t results[16];
    find_results(product, at, results);
    return wk_patch_suits(pixels, product->channels, results);
}

/* Also asks for what follows: the pixels `next` bytes on, and the lines to be written soon. */
WK_INLINE void transform_source(const float *const *pixels, int64_t channel, int lanes, int64_t next,
                                float *to, const int64_t *offsets, patch_squares *squares) {
    vec halfway[6][6], in[6], out[6];
    WK_UNROLL for (int y = 0; y < 6; y++) {
        WK_UNROLL for (int x = 0; x < 6; x++) {
            in[x] = load_lanes(pixels[y * 6 + x] + channel, lanes);
            add_square(squares, y, x, in[x]);
            if (x >= 2) prefetch_address((intptr_t)(pixels[y * 6 + x] + channel) + next);
        }
        winograd_input(in, out);
        WK_UNROLL for (int x = 0; x < 6; x++) halfway[x][y] = out[x];
    }
    WK_UNROLL for (int x = 0; x < 6; x++) {
        winograd_input(halfway[x], out);
        WK_UNROLL for (int y = 0; y < 6; y++) {
            float *at = to + offsets[y * 6 + x];
            vec_store(at, out[y]);
            prefetch_to_write((intptr_t)at + 2 * WK_LINE_BYTES);
        }
    }
}

void wk_transform_sources(const winograd_problem *problem, const patch_batch *batch, int first, int end,
                          float *sources, patch_marks *marks) {
    int64_t channels = problem->product->channels, offsets[POSITIONS];
    const float *pixels[POSITIONS];
    int64_t next = (int64_t)sizeof(float) * next_patch(problem->product, problem->product->source.pixel);
    for (const patch *at = batch->patches + first; at < batch->patches + end; at++) {
        find_source_pixels(problem, at, pixels);
        position_offsets(at, problem->source_position_floats, problem->slot_floats, offsets);
        float *slice = sources;
        patch_squares squares = no_squares();
        for (int64_t channel = 0, within = 0; channel < channels; channel += LANES, within += LANES) {
            if (within == problem->slice) within = 0, slice += POSITIONS * problem->source_position_floats;
            if (channel + LANES <= channels)
                transform_source(pixels, channel, LANES, next, slice + within, offsets, &squares);
            else
                transform_source(pixels, channel, (int)(channels - channel), next, slice + within, offsets,
                                 &squares);
        }
        marks->is_direct[at - batch->patches] =
            !centre_covers(&squares) && !windows_cover(problem->product, at, pixels);
    }
}

WK_INLINE void transform_sum(const float *sums, const int64_t *offsets, vec results[16]) {
    vec halfway[4][6], in[6], out[4];
    WK_UNROLL for (int x = 0; x < 6; x++) {
        WK_UNROLL for (int y = 0; y < 6; y++) in[y] = vec_load(sums + offsets[y * 6 + x]);
        winograd_output(in, out);
        WK_UNROLL for (int y = 0; y < 4; y++) halfway[y][x] = out[y];
    }
    WK_UNROLL for (int64_t y = 0; y < 4; y++) winograd_output(halfway[y], results + 4 * y);
}

/* Of the magnitudes of a patch's results, before the epilogue. */
typedef struct {
    vec total, least;
} result_range;

WK_INLINE void deliver(const wk_kernel_operands *operands, vec *results, sum_places at, result_range *range) {
    vec total = vec_abs(results[0]), least = total;
    WK_UNROLL for (int i = 1; i < at.rows; i++) {
        total += vec_abs(results[i]);
        least = vec_lesser(vec_abs(results[i]), least);
    }
    *range = (result_range){range->total + total, vec_lesser(least, range->least)};
    finish_sums(results, &operands->epilogue, at);
    store_elements(results, operands->result, at);
}

/* A column votes for the direct method with 1 if a result is tiny beside the others, and with NaN if one is
 * not finite: the transforms may overflow where plain sums don't. One column in 25 votes by chance. Most do
 * where a large value hides from the norms of the windows, in a channel of small values and large weights. */
WK_INLINE vec votes_of(result_range range) {
    return vec_keep(range.least * 4096 < range.total, vec_splat(1)) + range.total * 0;
}

void wk_transform_sums(const winograd_problem *problem, const patch_batch *batch, int64_t first,
                       const float *sums, patch_marks *marks) {
    int64_t end = wk_min(problem->product->columns, first + TILE_COLUMNS), offsets[POSITIONS], places[16];
    int64_t next = next_patch(problem->product, problem->product->result.pixel);
    const float *residual = problem->operands->epilogue.residual;
    for (int index = 0; index < batch->count; index++) {
        if (marks->is_direct[index]) continue;
        const patch *at = &batch->patches[index];
        bool inside = find_results(problem->product, at, places);
        position_offsets(at, problem->sum_position_floats, TILE_COLUMNS, offsets);
        sum_places upcoming = {16, TILE_VECTORS, .first = first + next, .offsets = places};
        prefetch_elements(problem->operands->result, upcoming, true);
        if (residual) prefetch_elements(residual, upcoming, false);
        vec votes = vec_zero(), results[16];
        for (int64_t column = first; column < end; column += LANES) {
            transform_sum(sums + (column - first), offsets, results);
            int lanes = (int)wk_min(LANES, end - column);
            result_range range = {vec_zero(), vec_splat(INFINITY)};
            if (inside && lanes == LANES) {
                WK_UNROLL for (int i = 0; i < 16; i += 8)
                    deliver(problem->operands, results + i,
                            (sum_places){8, 1, LANES, column, column, .offsets = places + i}, &range);
            } else {
                for (int i = 0; i < 16; i++) {
                    if (places[i] >= 0)
                        deliver(problem->operands, results + i,
                                (sum_places){1, 1, lanes, column, column, .offsets = places + i}, &range);
                }
            }
            votes += vec_keep(vec_lane_numbers() < lanes, votes_of(range));
        }
        marks->is_direct[index] = !(2 * lane_total(votes) <= (float)(end - first));
    }
}

static block_panels fetch_by_tap(const winograd_problem *problem, const weight_block *block, float *buffer) {
    const float *panel = wk_fetch_block(problem->product, BY_CHANNEL, problem->operands, block, buffer).first;
    float *reordered = buffer + buffer_floats(problem->product, TILE_COLUMNS);
    int64_t width = wk_round_up(block->columns, LANES);
    for (int64_t tap = 0; tap < 9; tap++)
        wk_copy_matrix(reordered + tap * block->channels * width, width, panel + tap * width, block->channels,
                       width, 9 * width, 1);
    return (block_panels){reordered, block->channels};
}

/* The direct method's work on one block of weights. */
typedef struct {
    tile_job job;
    pixel_tile tile;
    const float *skipped; /* the padding, if it must not be multiplied */
} tile_feed;

static void empty_tile(tile_feed *feed) {
    tile_tap spare[9];
    if (feed->skipped)
        wk_multiply_unpadded(&feed->job, &feed->tile, 1, feed->skipped, spare);
    else if (feed->tile.rows)
        wk_multiply_tiles(&feed->job, &feed->tile, 1);
    feed->tile.rows = 0;
}

/* Adds a patch's results to the tile, which is multiplied and emptied whenever it is full. */
static void feed_tile(const winograd_problem *problem, const patch *at, tile_feed *feed) {
    pixel_tile *tile = &feed->tile;
    const float *pixels[POSITIONS];
    int64_t results[16];
    find_source_pixels(problem, at, pixels);
    find_results(problem->product, at, results);
    for (int i = 0; i < 16; i++) {
        if (results[i] < 0) continue;
        WK_UNROLL for (int tap = 0; tap < 9; tap++) tile->taps[tap].rows[tile->rows] =
            pixels[pixel_under_tap(i, tap)];
        tile->offsets[tile->rows++] = results[i];
        if (tile->rows == TILE_ROWS) empty_tile(feed);
    }
}

void wk_convolve_marked(const winograd_problem *problem, const patch_batch *batch, int64_t first,
                        const patch_marks *marks, float *buffer) {
    if (!memchr(marks->is_direct, true, (size_t)batch->count)) return;
    const wk_product *product = problem->product;
    tile_tap taps[9];
    for (int tap = 0; tap < 9; tap++) taps[tap].tap = tap;
    wk_epilogue epilogue = problem->operands->epilogue;
    epilogue.activation = NULL;
    for (int64_t channel = 0; channel < product->channels; channel += problem->slice) {
        weight_block block = panel_block(product, problem->slice, channel, first);
        tile_feed feed = {block_job(product, &block, fetch_by_tap(problem, &block, buffer),
                                    problem->operands->result, &epilogue),
                          .tile = {.tap_count = 9, .taps = taps}};
        if (skips_padding(product) && !wk_weights_are_finite(&feed.job)) feed.skipped = problem->zeros;
        for (int i = 0; i < batch->count; i++)
            if (marks->is_direct[i]) feed_tile(problem, &batch->patches[i], &feed);
        empty_tile(&feed);
    }
}

void wk_activate_patches(const winograd_problem *problem, const patch_batch *batch, int64_t column,
                         int64_t columns) {
    const wk_kernel_operands *operands = problem->operands;
    if (!operands->epilogue.activation) return;
    for (const patch *at = batch->patches; at < batch->patches + batch->count; at++) {
        int64_t places[16];
        find_results(problem->product, at, places);
        for (int i = 0, run; i < 16; i += run) {
            run = 1;
            if (places[i] < 0) continue;
            while (i + run < 16 && places[i + run] == places[i] + run * columns) run++;
            wk_activate(&operands->epilogue, operands->result + places[i] + column, 1, run * columns, 0);
        }
    }
}
