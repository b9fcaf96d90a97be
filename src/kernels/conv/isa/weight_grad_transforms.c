/* Winograd's transforms for a weight gradient, F(3x3, 4x4). The input's is that of the forward convolution;
 * the other two are the transposes of its output's and its weight's. */
#include "kernels/conv/isa/winograd_transforms.h"
#include "kernels/conv/weight_grad.h"
#include "kernels/gemm/isa/microkernel.h"
#include "kernels/vec/finish.h"

WK_INLINE void winograd_gradient(const vec in[4], vec out[6]) {
    const double a = WINOGRAD_NEAR, b = WINOGRAD_FAR, aa = a * a, bb = b * b;
    vec near_even = add_scaled(in[0], aa, in[2]), near_odd = add_scaled(in[1], aa, in[3]);
    vec far_even = add_scaled(in[0], bb, in[2]), far_odd = add_scaled(in[1], bb, in[3]);
    out[0] = in[0];
    out[1] = add_scaled(near_even, a, near_odd);
    out[2] = add_scaled(near_even, -a, near_odd);
    out[3] = add_scaled(far_even, b, far_odd);
    out[4] = add_scaled(far_even, -b, far_odd);
    out[5] = in[3];
}

/* Does all the dividing, once for the sum of all tiles. */
WK_INLINE void winograd_taps(const vec in[6], vec out[3]) {
    const double a = WINOGRAD_NEAR, b = WINOGRAD_FAR, aa = a * a, bb = b * b;
    const double near = 1 / (2 * aa * (aa - bb)), far = 1 / (2 * bb * (bb - aa));
    vec near_even = in[1] + in[2], far_even = in[3] + in[4];
    out[0] = add_scaled(add_scaled(scaled(far, far_even), near, near_even), 1 / (aa * bb), in[0]);
    out[1] = add_scaled(scaled(far * b, in[3] - in[4]), near * a, in[1] - in[2]);
    out[2] = add_scaled(add_scaled(in[5], near * aa, near_even), far * bb, far_even);
}

WK_INLINE void spread(int size, const vec *in, vec out[6]) {
    if (size == 6)
        winograd_input(in, out);
    else
        winograd_gradient(in, out);
}

/* The element need not exist. */
WK_INLINE void prefetch_float(const float *array, int64_t element) {
    prefetch_soon((intptr_t)array + element * (int64_t)sizeof(float));
}

/* `present` has a bit for each pixel of the size x size tile that lies in the image. Prefetches what the next
 * tile reads and writes, as there are too many streams for the hardware to follow. */
WK_INLINE void transform_vector(int size, const wk_image_tile *tile, uint64_t present, int64_t element,
                                int lanes, float *to, int64_t point_step) {
    const int64_t step = tile->pixel_step, row_step = tile->width * step;
    vec half[6][6];
    for (int y = 0; y < size; y++, element += row_step, present >>= size) {
        vec row[6];
        WK_UNROLL for (int x = 0; x < size; x++) {
            row[x] = present >> x & 1 ? load_lanes(tile->image + element + x * step, lanes) : vec_zero();
        }
        WK_UNROLL for (int x = size; x < size + 4; x++) prefetch_float(tile->image, element + x * step);
        spread(size, row, half[y]);
    }
    for (int x = 0; x < 6; x++) {
        vec column[6], points[6];
        WK_UNROLL for (int y = 0; y < size; y++) column[y] = half[y][x];
        spread(size, column, points);
        WK_UNROLL for (int y = 0; y < 6; y++, to += point_step) {
            vec_store(to, points[y]);
            prefetch_float(to, TILE_COLUMNS);
        }
    }
}

WK_INLINE void transform_tile(int size, const wk_image_tile *tile, int64_t count, const wk_point_panels *to,
                              int64_t slot) {
    uint64_t columns = 0, present = 0;
    for (int i = 0; i < size; i++)
        columns |= (uint64_t)(tile->column + i >= 0 && tile->column + i < tile->width) << i;
    for (int i = 0; i < size; i++)
        if (tile->row + i >= 0 && tile->row + i < tile->height) present |= columns << i * size;
    const int64_t corner = (tile->row * tile->width + tile->column) * tile->pixel_step;
    float *panel = to->first + slot * to->width;
    for (int64_t done = 0, lane = 0; done < count; done += LANES) {
        if (count - done >= LANES)
            transform_vector(size, tile, present, corner + done, LANES, panel + lane, to->point_step);
        else
            transform_vector(size, tile, present, corner + done, (int)(count - done), panel + lane,
                             to->point_step);
        lane += LANES;
        if (lane == to->width) {
            lane = 0;
            panel += to->panel_step;
        }
    }
}

static void transform_input(const wk_image_tile *tile, int64_t count, const wk_point_panels *to,
                            int64_t slot) {
    transform_tile(6, tile, count, to, slot);
}

static void transform_gradient(const wk_image_tile *tile, int64_t count, const wk_point_panels *to,
                               int64_t slot) {
    transform_tile(4, tile, count, to, slot);
}

/* Points are numbered column by column, as transform_vector stores them, and taps row by row. */
WK_INLINE vec gather_taps(const float *points, int64_t point_step, bool accumulates, float *taps,
                          int64_t tap_step) {
    vec half[6][3], total = vec_zero();
    for (int x = 0; x < 6; x++) {
        vec column[6];
        WK_UNROLL for (int y = 0; y < 6; y++, points += point_step) column[y] = vec_load(points);
        winograd_taps(column, half[x]);
    }
    WK_UNROLL for (int y = 0; y < 3; y++) {
        vec row[6], sums[3];
        WK_UNROLL for (int x = 0; x < 6; x++) row[x] = half[x][y];
        winograd_taps(row, sums);
        WK_UNROLL for (int x = 0; x < 3; x++, taps += tap_step) {
            vec_store(taps, accumulates ? vec_load(taps) + sums[x] : sums[x]);
        }
        total += sums[0] + sums[1] + sums[2];
    }
    return total;
}

static bool transform_taps(const wk_weight_block *block, const float *points, int64_t point_step,
                           bool accumulates, float *taps) {
    const int64_t tap_step = block->in_count * TILE_COLUMNS;
    vec zero_if_finite = vec_zero();
    for (int64_t column = 0; column < block->out_count; column += TILE_COLUMNS) {
        const float *from = points + column * wk_padded_rows(block->in_count);
        float *to = taps + column * wk_padded_rows(9 * block->in_count);
        const int64_t columns = wk_min(TILE_COLUMNS, block->out_count - column);
        for (int64_t row = 0; row < tap_step; row += TILE_COLUMNS)
            for (int64_t at = row; at < row + columns; at += LANES)
                zero_if_finite += gather_taps(from + at, point_step, accumulates, to + at, tap_step) * 0;
    }
    for (int lane = 0; lane < LANES; lane++)
        if (zero_if_finite[lane] != 0) return false;
    return true;
}

const wk_weight_grad_transform_kernels WK_PER_ISA(wk_weight_grad_transforms) = {
    transform_input, transform_gradient, transform_taps};
