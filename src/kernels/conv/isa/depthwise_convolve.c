/* One tile of a depthwise convolution's output, or of its input's gradient. */
#include "kernels/conv/isa/depthwise_sliding.h"

/* Blocks that the kernel for any geometry sums at once. */
enum { PIXEL_BLOCKS = 4 };

/* Adds one source row to a tile's sums. */
WK_INLINE void slide(vec sums[TILE], const float *from, int64_t pitch, span columns, const float *weights,
                     form shape) {
    enum { HELD_TAPS = VEC_REGISTERS - TILE - 2 }; /* The others are read from memory at each use. */
    vec taps[WIDEST];
    WK_UNROLL for (int k = 0; k < shape.width; k++) taps[k] = vec_load(weights + k * LANES);
    WK_UNROLL for (int j = 0; j < span_length(shape, TILE); j++) {
        if (is_after(j, columns, shape)) break;
        if (is_before(j, columns, shape)) continue;
        vec value = vec_load(from);
        from = advance(from, pitch);
        WK_UNROLL for (int t = 0; t < TILE; t++) {
            int k = shape.transposed ? t - (j - reach(shape)) * shape.stride : j - t * shape.stride;
            if (k < 0 || k >= shape.width) continue;
            if (shape.width <= HELD_TAPS)
                sums[t] = vec_fma(value, taps[k], sums[t]);
            else if (k < HELD_TAPS)
                accumulate(&sums[t], value, taps[k]);
            else
                accumulate_from(&sums[t], value, weights + k * LANES);
        }
    }
}

WK_INLINE void store_pixels(float *to, const vec sums[TILE], int first, int end, int64_t pitch) {
    WK_UNROLL for (int t = 0; t < TILE; t++) {
        if (t >= end) break;
        if (t == 0 && first > 0) continue;
        vec_store(to, sums[t]);
        to = (float *)advance(to, pitch);
    }
}

/* Adds all rows, for those taps of one block that `weights` starts at. */
WK_INLINE void slide_rows(vec sums[TILE], const tile *at, span columns, int64_t channel, const float *weights,
                          form shape) {
    const int64_t width = shape.partial ? at->plan->horizontal.kernel : shape.width, pitch = at->source_pitch;
    const int64_t row_step = at->rows.step * at->source_width * at->plan->source_pixel,
                  tap_step = at->rows.tap_step * width * LANES;
    const float *from = columns.start + channel;
    for (int64_t i = at->rows.count; i > 0; i--, from += row_step, weights += tap_step)
        slide(sums, from, pitch, columns, weights, shape);
}

WK_INLINE void slide_in_parts(vec sums[TILE], const tile *at, column_set all, int64_t channel,
                              const float *weights, form shape) {
    int64_t tap = 0;
#define SLIDE_PARTS(taps)                                                                                    \
    for (shape.width = (taps); tap + (taps) <= at->plan->horizontal.kernel; tap += (taps))                   \
        slide_rows(sums, at, span_of(at, all, shape, tap), channel, weights + tap * LANES, shape);
    PART_WIDTHS(SLIDE_PARTS)
}

WK_INLINE void convolve_blocks(const tile *given, form shape, column_set all) {
    /* Copies, which no store to the result can change. */
    const wk_depthwise plan = *given->plan;
    tile copy = *given;
    const tile *at = &copy;
    copy.plan = &plan;
    const span columns = span_of(at, all, shape, 0);
    const float *weights = at->operands->packed + at->rows.tap * plan.horizontal.kernel * LANES;
    const int first = shape.transposed && shape.stride > 1 ? at->first : 0;
    const int end = shape.wide ? TILE - (at->end < TILE) : at->end;
    /* Pixels outside the image read the residual of one inside. */
    int64_t offsets[TILE];
    for (int t = 0; at->operands->epilogue.residual && t < TILE; t++)
        offsets[t] = wk_max(wk_min(t, end - 1), first) * at->pitch;
    weights += plan.first_block * plan.taps * LANES;
    for (int64_t block = plan.first_block; block < plan.blocks; block++, weights += plan.taps * LANES) {
        int64_t channel = wk_min(block * LANES, plan.channels - LANES);
        vec sums[TILE];
        WK_UNROLL for (int t = 0; t < TILE; t++) sums[t] = vec_zero();
        fetch_ahead(at, block);
        if (shape.partial)
            slide_in_parts(sums, at, all, channel, weights, shape);
        else
            slide_rows(sums, at, columns, channel, weights, shape);
        finish_sums(sums, &at->operands->epilogue,
                    (sum_places){TILE, 1, LANES, channel, at->element + channel, .offsets = offsets});
        store_pixels(at->operands->result + (at->element + first * at->pitch + channel), sums, first, end,
                     at->pitch);
    }
}

/* A width of 0 stands for any. */
WK_INLINE void convolve_sliding(const tile *at, int width, int stride, bool transposed) {
    const form shape = {width, stride, transposed, false, width == 0};
    const column_set all = columns_of(at, stride, transposed);
    if (width && is_wide(at, shape, span_of(at, all, shape, 0)))
        convolve_blocks(at, (form){width, stride, transposed, true, false}, all);
    else
        convolve_blocks(at, shape, all);
}

/* One pixel's sums for a few blocks; past the last block, it is repeated. */
WK_INLINE void convolve_pixel(const tile *at, const wk_walk *columns, int64_t element, int64_t block,
                              int lanes) {
    const wk_depthwise *plan = at->plan;
    int64_t channel[PIXEL_BLOCKS];
    const float *weights[PIXEL_BLOCKS];
    vec sums[PIXEL_BLOCKS];
    WK_UNROLL for (int v = 0; v < PIXEL_BLOCKS; v++) {
        channel[v] = block_start(block + v, plan->channels);
        weights[v] = at->operands->packed + wk_min(block + v, plan->blocks - 1) * plan->taps * LANES;
        sums[v] = vec_zero();
    }
    for (int64_t i = 0; i < at->rows.count; i++) {
        int64_t pixel = (at->rows.position + i * at->rows.step) * at->source_width + columns->position;
        int64_t tap = (at->rows.tap + i * at->rows.tap_step) * plan->horizontal.kernel + columns->tap;
        for (int64_t j = 0; j < columns->count; j++, pixel += columns->step, tap += columns->tap_step) {
            const float *from = at->source + pixel * plan->source_pixel;
            WK_UNROLL for (int v = 0; v < PIXEL_BLOCKS; v++) {
                sums[v] = vec_fma(load_lanes(from + channel[v], lanes), vec_load(weights[v] + tap * LANES),
                                  sums[v]);
            }
        }
    }
    WK_UNROLL for (int v = 0; v < PIXEL_BLOCKS; v++) {
        if (block + v >= plan->blocks) break;
        const sum_places place = {
            1, 1, lanes, channel[v], element + channel[v], .offsets = (const int64_t[]){0}};
        finish_sums(&sums[v], &at->operands->epilogue, place);
        store_elements(&sums[v], at->operands->result, place);
    }
}

static void convolve_any(const tile *at) {
    const wk_depthwise *plan = at->plan;
    for (int t = at->first; t < at->end; t++) {
        wk_walk columns = plan->transposed ? wk_walk_outputs(&plan->horizontal, at->column + t)
                                           : wk_walk_inputs(&plan->horizontal, at->column + t);
        int64_t element = at->element + t * plan->channels;
        if (plan->channels < LANES) {
            convolve_pixel(at, &columns, element, 0, (int)plan->channels);
            continue;
        }
        for (int64_t block = plan->first_block; block < plan->blocks; block += PIXEL_BLOCKS)
            convolve_pixel(at, &columns, element, block, LANES);
    }
}

#define DEFINE_SLIDING(width, stride)                                                                        \
    static void forward_##width##_##stride(const tile *at) { convolve_sliding(at, width, stride, false); }   \
    static void input_grad_##width##_##stride(const tile *at) { convolve_sliding(at, width, stride, true); }
SLIDING_FUNCTIONS(DEFINE_SLIDING)

#define FORWARD(width, stride) forward_##width##_##stride,
#define INPUT_GRAD(width, stride) input_grad_##width##_##stride,
tile_function *const wk_depthwise_forward_tiles[] = {SLIDING_FUNCTIONS(FORWARD) convolve_any};
tile_function *const wk_depthwise_input_grad_tiles[] = {SLIDING_FUNCTIONS(INPUT_GRAD) convolve_any};
