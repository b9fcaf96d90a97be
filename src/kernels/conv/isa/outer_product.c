/* Sums of outer products for weight gradients, and the copies before and after; weight_grad.h has the
 * layouts. */
#include "kernels/conv/weight_grad.h"
#include "kernels/gemm/isa/microkernel.h"

/* Weights that are located at a time: enough to fill whole cache lines of each output channel. */
enum { BATCH = 128 };

WK_INLINE void pack_panels(wk_pixels pixels, float *panels, int64_t panel_step, int vectors) {
    const int64_t width = vectors * LANES, whole = pixels.channels / width * width;
    for (int64_t i = 0; i < pixels.count; i++, panels += width) {
        const float *from = pixels.first + i * pixels.step;
        float *to = panels;
        for (int64_t channel = 0; channel < whole; channel += width, to += panel_step) {
            WK_UNROLL for (int v = 0; v < vectors; v++) {
                vec_store(to + v * LANES, vec_load(from + channel + v * LANES));
            }
        }
        for (int64_t channel = whole; channel < pixels.channels; channel += LANES, to += LANES)
            vec_store(to, vec_load_first(from + channel, (int)wk_min(LANES, pixels.channels - channel)));
    }
}

static void pack_left(wk_pixels pixels, float *panels, int64_t panel_step) {
    if (pixels.first) {
        pack_panels(pixels, panels, panel_step, 1);
        return;
    }
    for (int64_t i = 0; i < pixels.count; i++)
        for (int64_t panel = 0; panel * LANES < pixels.channels; panel++)
            vec_store(panels + panel * panel_step + i * LANES, vec_zero());
}

static void pack_right(wk_pixels pixels, float *panels, int64_t panel_step) {
    pack_panels(pixels, panels, panel_step, TILE_VECTORS);
}

/* Hands out a list of lines evenly to the tiles. */
typedef struct {
    const uintptr_t *next, *end;
    int64_t share;
} line_queue;

WK_INLINE void multiply_tile(const wk_outer_products *products, line_queue *ahead, int64_t row,
                             const float *right, float *to, int rows, int vectors) {
    const float *left[TILE_ROWS];
    vec sums[TILE_ROWS * TILE_VECTORS];
    WK_UNROLL for (int i = 0; i < rows; i++) {
        left[i] = products->left + products->row_offsets[row + i];
        /* Hiding the common base keeps the rows in registers, so that addressing costs no instruction. */
        __asm__("" : "+r"(left[i]));
        WK_UNROLL for (int v = 0; v < vectors; v++) sums[i * vectors + v] = vec_zero();
    }
    const int32_t *offset = products->depth_offsets, *const end = offset + products->depth;
    const uintptr_t *line = ahead->next, *const last = line + wk_min(ahead->share, ahead->end - line),
                    shift = products->ahead.shift;
    const int64_t step = products->right.step;
    ahead->next = last;
    for (; line < last; line++, offset += 2, right += 2 * step) {
        prefetch_address((intptr_t)(*line + shift));
        tile_step(rows, vectors, sums, left, offset[0], right);
        tile_step(rows, vectors, sums, left, offset[1], right + step);
    }
    for (; offset + 1 < end; offset += 2, right += 2 * step) {
        tile_step(rows, vectors, sums, left, offset[0], right);
        tile_step(rows, vectors, sums, left, offset[1], right + step);
    }
    if (offset < end) tile_step(rows, vectors, sums, left, offset[0], right);
    const bool accumulates = products->accumulates;
    WK_UNROLL for (int i = 0; i < rows * vectors; i++) {
        float *place = to + i / vectors * TILE_COLUMNS + i % vectors * LANES;
        vec_store(place, accumulates ? vec_load(place) + sums[i] : sums[i]);
    }
}

WK_INLINE void multiply_panel(const wk_outer_products *products, line_queue *ahead, const float *right,
                              float *to, int vectors) {
    int64_t row = 0, rows = products->rows;
    for (; rows - row >= TILE_ROWS && rows - row != 8; row += TILE_ROWS)
        multiply_tile(products, ahead, row, right, to + row * TILE_COLUMNS, TILE_ROWS, vectors);
    for (; row < rows; row += 4)
        multiply_tile(products, ahead, row, right, to + row * TILE_COLUMNS, 4, vectors);
}

static void multiply(const wk_outer_products *products) {
    const wk_line_list *list = &products->ahead;
    int64_t tiles = wk_ceil_div(products->rows, TILE_ROWS) * wk_ceil_div(products->columns, TILE_COLUMNS);
    line_queue ahead = {list->lines, list->lines + list->count,
                        wk_min(wk_ceil_div(list->count, tiles), products->depth / 2)};
    for (int64_t panel = 0; panel * TILE_COLUMNS < products->columns; panel++) {
        const float *right = products->right.first + panel * products->right.panel_step;
        float *to = products->sums + panel * products->rows * TILE_COLUMNS;
        int64_t vectors = wk_min(wk_ceil_div(products->columns - panel * TILE_COLUMNS, LANES), TILE_VECTORS);
        WK_UNROLL for (int count = 1; count <= TILE_VECTORS; count++) {
            if (vectors == count) multiply_panel(products, &ahead, right, to, count);
        }
    }
}

static void add_up(float *panels, int64_t count, int64_t step, int64_t rows, int64_t columns) {
    for (int64_t part = 1; part < count; part++)
        for (int64_t row = 0; row < rows * TILE_COLUMNS; row += TILE_COLUMNS)
            for (int64_t i = row; i < row + columns; i += LANES)
                vec_store(panels + i, vec_load(panels + i) + vec_load(panels + part * step + i));
}

/* Where some weights of an output channel lie in a panel of sums, and in that channel's part of the weight.
 */
typedef struct {
    int count;
    int64_t sources[BATCH], targets[BATCH];
    bool is_dense[BATCH / LANES]; /* whether a vector's worth of targets follow one another */
} places;

/* Locates a block's weights from the `first`, in the order in which they lie in memory. */
static void locate(const wk_conv *conv, const wk_weight_block *block, int64_t first, places *found) {
    const int64_t *strides = conv->weight_strides, width = conv->kernel[1], taps = conv->kernel[0] * width;
    const bool channels_last = strides[1] == 1;
    int64_t channel = channels_last ? first % block->in_count : first / taps;
    int64_t tap = channels_last ? first / block->in_count : first % taps, y = tap / width, x = tap % width;
    found->count = (int)wk_min(BATCH, block->in_count * taps - first);
    for (int i = 0; i < found->count; i++) {
        found->sources[i] = ((y * width + x) * block->in_count + channel) * TILE_COLUMNS;
        found->targets[i] = (block->in_channel + channel) * strides[1] + y * strides[2] + x * strides[3];
        if (i % LANES == 0)
            found->is_dense[i / LANES] = i + LANES <= found->count;
        else
            found->is_dense[i / LANES] &= found->targets[i] == found->targets[i - 1] + 1;

        if (channels_last && ++channel < block->in_count) continue;
        if (channels_last) channel = 0;
        if (++x < width) continue;
        x = 0;
        if (++y < conv->kernel[0]) continue;
        y = 0;
        channel++;
    }
}

/* Writes located weights for one vector of output channels, of which `outputs` exist. */
WK_INLINE void write_vector(const places *at, const float *sums, int64_t outputs, bool accumulates,
                            float *weight, int64_t stride) {
    for (int first = 0; first < at->count; first += LANES) {
        if (at->is_dense[first / LANES] && outputs >= LANES) {
            vec square[LANES];
            WK_UNROLL for (int i = 0; i < LANES; i++) square[i] = vec_load(sums + at->sources[first + i]);
            vec_transpose(square);
            float *to = weight + at->targets[first];
            WK_UNROLL for (int i = 0; i < LANES; i++, to += stride) {
                vec_store(to, accumulates ? vec_load(to) + square[i] : square[i]);
            }
            continue;
        }
        for (int64_t output = 0; output < wk_min(outputs, LANES); output++) {
            for (int i = first; i < wk_min(first + LANES, at->count); i++) {
                float *to = weight + output * stride + at->targets[i], sum = sums[at->sources[i] + output];
                *to = accumulates ? *to + sum : sum;
            }
        }
    }
}

static void write_block(const wk_conv *conv, const wk_weight_block *block, const float *sums,
                        bool accumulates, float *weight) {
    const int64_t rows = block->in_count * conv->kernel[0] * conv->kernel[1],
                  stride = conv->weight_strides[0];
    places at;
    for (int64_t first = 0; first < rows; first += BATCH) {
        locate(conv, block, first, &at);
        for (int64_t output = 0; output < block->out_count; output += LANES) {
            const float *from =
                sums + output / TILE_COLUMNS * wk_padded_rows(rows) * TILE_COLUMNS + output % TILE_COLUMNS;
            float *to = weight + (block->out_channel + output) * stride;
            if (accumulates)
                write_vector(&at, from, block->out_count - output, true, to, stride);
            else
                write_vector(&at, from, block->out_count - output, false, to, stride);
        }
    }
}

const wk_outer_product_kernels WK_PER_ISA(wk_outer_product) = {
    LANES, TILE_COLUMNS, pack_left, pack_right, multiply, add_up, write_block,
};
