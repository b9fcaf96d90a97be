/* The steps of Winograd's method that touch the images. */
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

/* Also asks for what follows: the pixels `next` bytes on, and the lines to be written soon. */
WK_INLINE void transform_source(const float *const *pixels, int64_t channel, int lanes, int64_t next,
                                float *to, const int64_t *offsets) {
    vec halfway[6][6], in[6], out[6];
    WK_UNROLL for (int y = 0; y < 6; y++) {
        WK_UNROLL for (int x = 0; x < 6; x++) {
            in[x] = load_lanes(pixels[y * 6 + x] + channel, lanes);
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
                          float *sources) {
    int64_t channels = problem->product->channels, offsets[POSITIONS];
    const float *pixels[POSITIONS];
    int64_t next = (int64_t)sizeof(float) * next_patch(problem->product, problem->product->source.pixel);
    for (const patch *at = batch->patches + first; at < batch->patches + end; at++) {
        find_source_pixels(problem, at, pixels);
        position_offsets(at, problem->source_position_floats, problem->slot_floats, offsets);
        float *slice = sources;
        for (int64_t channel = 0, within = 0; channel < channels; channel += LANES, within += LANES) {
            if (within == problem->slice) within = 0, slice += POSITIONS * problem->source_position_floats;
            if (channel + LANES <= channels)
                transform_source(pixels, channel, LANES, next, slice + within, offsets);
            else
                transform_source(pixels, channel, (int)(channels - channel), next, slice + within, offsets);
        }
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

/* Returns the sum of the results before the epilogue, which is finite only if they all are. */
WK_INLINE vec deliver(const wk_kernel_operands *operands, vec *results, sum_places at) {
    vec total = results[0];
    WK_UNROLL for (int i = 1; i < at.rows; i++) total += results[i];
    finish_sums(results, &operands->epilogue, at);
    store_elements(results, operands->result, at);
    return total;
}

static bool all_finite(vec values) {
    vec zeros = values * vec_zero();
    float total = 0;
    WK_UNROLL for (int i = 0; i < LANES; i++) total += zeros[i];
    return total == 0;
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

/* The transforms spread an infinity or a NaN over the whole patch, and may overflow where the plain sums
 * don't. Such a patch is computed again as the convolution is defined. */
static __attribute__((noinline)) void recompute(const winograd_problem *problem, const patch *at,
                                                const int64_t *results, int64_t column, float *buffer) {
    const wk_product *product = problem->product;
    const float *pixels[POSITIONS];
    find_source_pixels(problem, at, pixels);
    pixel_tile tiles[3];
    tile_tap taps[3][9];
    int inside = 0;
    for (int i = 0; i < 16; i++) {
        if (results[i] < 0) continue;
        int tile = inside / TILE_ROWS, row = inside++ % TILE_ROWS;
        if (row == 0) tiles[tile] = (pixel_tile){.tap_count = 9, .taps = taps[tile]};
        tiles[tile].offsets[tiles[tile].rows++] = results[i];
        for (int tap = 0; tap < 9; tap++) {
            taps[tile][tap].rows[row] = pixels[(i / 4 + tap / 3) * 6 + i % 4 + tap % 3];
            taps[tile][tap].tap = tap;
        }
    }
    wk_epilogue epilogue = problem->operands->epilogue;
    epilogue.activation = NULL;
    for (int64_t channel = 0; channel < product->channels; channel += problem->slice) {
        weight_block block = panel_block(product, problem->slice, channel, column);
        tile_job job = block_job(product, &block, fetch_by_tap(problem, &block, buffer),
                                 problem->operands->result, &epilogue);
        wk_multiply_tiles(&job, tiles, wk_ceil_div(inside, TILE_ROWS));
    }
}

void wk_transform_sums(const winograd_problem *problem, const patch_batch *batch, int64_t first,
                       const float *sums, float *buffer) {
    int64_t end = wk_min(problem->product->columns, first + TILE_COLUMNS), offsets[POSITIONS], places[16];
    int64_t next = next_patch(problem->product, problem->product->result.pixel);
    const float *residual = problem->operands->epilogue.residual;
    for (const patch *at = batch->patches; at < batch->patches + batch->count; at++) {
        bool inside = find_results(problem->product, at, places);
        position_offsets(at, problem->sum_position_floats, TILE_COLUMNS, offsets);
        sum_places upcoming = {16, TILE_VECTORS, .first = first + next, .offsets = places};
        prefetch_elements(problem->operands->result, upcoming, true);
        if (residual) prefetch_elements(residual, upcoming, false);
        vec total = vec_zero(), results[16];
        for (int64_t column = first; column < end; column += LANES) {
            transform_sum(sums + (column - first), offsets, results);
            int lanes = (int)wk_min(LANES, end - column);
            if (inside && lanes == LANES) {
                WK_UNROLL for (int i = 0; i < 16; i += 8) total += deliver(
                    problem->operands, results + i, (sum_places){8, 1, LANES, column, column, places + i});
                continue;
            }
            for (int i = 0; i < 16; i++) {
                if (places[i] >= 0)
                    total += deliver(problem->operands, results + i,
                                     (sum_places){1, 1, lanes, column, column, places + i});
            }
        }
        if (!all_finite(total)) recompute(problem, at, places, first, buffer);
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
