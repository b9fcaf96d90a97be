/* Winograd's transforms for a weight gradient, F(3x3, 4x4). The input's is that of the forward convolution;
 * the other two are the transposes of its output's and its weight's. */
#include "kernels/conv/isa/weight_grad_guards.h"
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

/* The bits of a 6x6 tile's central 4x4 pixels, which no other tile has at its centre. */
#define CENTRAL_PIXELS 003636363600ull

/* The element need not exist. */
WK_INLINE void prefetch_float(const float *array, int64_t element) {
    prefetch_soon((intptr_t)array + element * (int64_t)sizeof(float));
}

/* Transforms a vector of channels of the input's 6x6 tile or the gradient's 4x4. Prefetches what the next
 * tile reads and writes, as there are too many streams for the hardware to follow. */
WK_INLINE void transform_vector(int size, const wk_tile_pair *pair, int64_t channel, int lanes,
                                wk_channel_squares squares, float *to, int64_t point_step) {
    const wk_image_tile *tile = size == 6 ? &pair->input : &pair->gradient;
    const int64_t step = tile->pixel_step, row_step = tile->row_step;
    uint64_t present = tile->present, interior = pair->interior & CENTRAL_PIXELS;
    int64_t element = tile->corner + channel;
    vec half[6][6], all[3], inner[2] = {vec_splat(WINDOW_FLOOR), vec_splat(WINDOW_FLOOR)};
    WK_UNROLL for (int i = 0; i < 3; i++) all[i] = vec_splat(PATCH_FLOOR);
    for (int y = 0; y < size; y++, element += row_step, present >>= 6, interior >>= 6) {
        vec row[6];
        WK_UNROLL for (int x = 0; x < size; x++) {
            row[x] = present >> x & 1 ? load_lanes(tile->image + element + x * step, lanes) : vec_zero();
            all[x % 3] = vec_fma(row[x], row[x], all[x % 3]);
            if (x > 0 && x < 5 && interior >> x & 1) inner[x % 2] = vec_fma(row[x], row[x], inner[x % 2]);
        }
        WK_UNROLL for (int x = size; x < size + 4; x++) prefetch_float(tile->image, element + x * step);
        spread(size, row, half[y]);
    }
    if (size == 6) {
        vec_store(squares.all + channel, vec_load(squares.all + channel) + all[0] + all[1] + all[2]);
        vec_store(squares.interior + channel, vec_load(squares.interior + channel) + inner[0] + inner[1]);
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

WK_INLINE void transform_channels(int size, const wk_round *round, int64_t slot, int64_t count,
                                  const wk_point_panels *to) {
    const wk_tile_pair pair = round->tiles[slot];
    float *panel = to->first + slot * to->width;
    for (int64_t done = 0, lane = 0; done < count; done += LANES) {
        if (count - done >= LANES)
            transform_vector(size, &pair, done, LANES, round->squares, panel + lane, to->point_step);
        else
            transform_vector(size, &pair, done, (int)(count - done), round->squares, panel + lane,
                             to->point_step);
        lane += LANES;
        if (lane == to->width) {
            lane = 0;
            panel += to->panel_step;
        }
    }
}

static void transform_tile(const wk_round *round, int64_t slot, const wk_point_panels *left,
                           const wk_point_panels *right) {
    transform_channels(6, round, slot, round->region.in_count, left);
    transform_channels(4, round, slot, round->region.out_count, right);
}

/* The same sum as winograd_taps, with magnitudes, and with the largest factor that any tap gives a point. */
WK_INLINE vec reach_of(const vec magnitudes[6]) {
    vec ends = add_scaled(magnitudes[5], 1.14, magnitudes[0]);
    return add_scaled(add_scaled(ends, 0.69, magnitudes[1] + magnitudes[2]), 0.27,
                      magnitudes[3] + magnitudes[4]);
}

/* Points are numbered column by column, as transform_vector stores them, and taps row by row. Returns the
 * taps' reach. */
WK_INLINE vec gather_taps(const float *points, int64_t point_step, vec taps[9]) {
    vec half[6][3], reach[6];
    WK_UNROLL for (int x = 0; x < 6; x++) {
        vec column[6], magnitudes[6];
        WK_UNROLL for (int y = 0; y < 6; y++, points += point_step) {
            column[y] = vec_load(points);
            magnitudes[y] = vec_abs(column[y]);
        }
        winograd_taps(column, half[x]);
        reach[x] = reach_of(magnitudes);
    }
    WK_UNROLL for (int64_t y = 0; y < 3; y++) {
        vec row[6];
        WK_UNROLL for (int x = 0; x < 6; x++) row[x] = half[x][y];
        winograd_taps(row, taps + 3 * y);
    }
    return reach_of(reach);
}

WK_INLINE int settle_taps(const wk_round *round, int64_t input, int64_t output, vec reach, vec taps[9]) {
    const wk_tap_marks marks = round->marks[input];
    vec least = vec_abs(taps[0]), copies[9];
    WK_UNROLL for (int tap = 1; tap < 9; tap++) least = vec_lesser(vec_abs(taps[tap]), least);
    if (__builtin_expect(!(marks.empty | marks.uncovered) && !vec_any(is_in_doubt(least, reach)), 1))
        return 0;
    /* The copies let the usual case stay in registers. */
    WK_UNROLL for (int tap = 0; tap < 9; tap++) copies[tap] = taps[tap];
    int doubts = wk_settle_taps(round, input, output, reach, copies);
    WK_UNROLL for (int tap = 0; tap < 9; tap++) taps[tap] = copies[tap];
    return doubts;
}

static int64_t transform_taps(const wk_round *round, const wk_weight_block *block, const float *points,
                              int64_t point_step, bool accumulates, float *taps) {
    const int64_t tap_step = block->in_count * TILE_COLUMNS;
    const int64_t first_input = block->in_channel - round->region.in_channel,
                  first_output = block->out_channel - round->region.out_channel;
    int64_t doubts = 0;
    for (int64_t column = 0; column < block->out_count; column += TILE_COLUMNS) {
        const float *from = points + column * wk_padded_rows(block->in_count);
        float *to = taps + column * wk_padded_rows(9 * block->in_count);
        const int64_t columns = wk_min(TILE_COLUMNS, block->out_count - column);
        for (int64_t row = 0; row < block->in_count; row++, from += TILE_COLUMNS, to += TILE_COLUMNS) {
            for (int64_t at = 0; at < columns; at += LANES) {
                vec sums[9], reach = gather_taps(from + at, point_step, sums);
                doubts += settle_taps(round, first_input + row, first_output + column + at, reach, sums);
                WK_UNROLL for (int tap = 0; tap < 9; tap++) {
                    float *place = to + at + tap * tap_step;
                    vec_store(place, accumulates ? vec_load(place) + sums[tap] : sums[tap]);
                }
            }
        }
    }
    return doubts;
}

const wk_weight_grad_transform_kernels WK_PER_ISA(wk_weight_grad_transforms) = {
    transform_tile, wk_guard_round, transform_taps};
