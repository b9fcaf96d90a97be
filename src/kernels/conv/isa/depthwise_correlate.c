/* What one tile of a depthwise convolution's output gradient adds to the weight's gradient. */
#include "kernels/conv/isa/depthwise_sliding.h"

/* Adds the products of a tile's gradient and one input row to that row's taps. */
WK_INLINE void correlate_row(float *sums, const vec gradient[TILE], int count, const float *from,
                             int64_t pitch, span columns, form shape) {
    /* Up to four sums do not hide the latency of an FMA, so odd pixels get their own. */
    const int sets = shape.width <= 4 ? 2 : 1;
    vec taps[2][WIDEST];
    WK_UNROLL for (int k = 0; k < shape.width; k++) { taps[0][k] = taps[1][k] = vec_zero(); }
    WK_UNROLL for (int j = 0; j < span_length(shape, TILE); j++) {
        if (is_after(j, columns, shape)) break;
        if (is_before(j, columns, shape)) continue;
        vec value = vec_load(from);
        from = advance(from, pitch);
        WK_UNROLL for (int t = 0; t < TILE; t++) {
            int k = j - t * shape.stride;
            if (k >= 0 && k < shape.width && t < count)
                taps[t % sets][k] = vec_fma(value, gradient[t], taps[t % sets][k]);
        }
    }
    WK_UNROLL for (int k = 0; k < shape.width; k++, sums += LANES) {
        vec_store(sums, vec_load(sums) + (sets == 2 ? taps[0][k] + taps[1][k] : taps[0][k]));
    }
}

WK_INLINE void correlate_blocks(const tile *at, form shape, span columns, int64_t tap) {
    const wk_depthwise *plan = at->plan;
    const int64_t pitch = at->pitch, width = shape.partial ? plan->horizontal.kernel : shape.width;
    const int64_t channels = plan->channels, row_step = at->rows.step * at->source_width * channels;
    const int count = shape.wide ? TILE - (at->end < TILE) : at->end;
    for (int64_t block = 0; block < plan->blocks; block++) {
        int64_t channel = wk_min(block * LANES, channels - LANES);
        const float *from = columns.start + channel, *pixel = at->operands->first + at->element + channel;
        vec gradient[TILE];
        WK_UNROLL for (int t = 0; t < TILE; t++) {
            gradient[t] = vec_load(pixel);
            if (t + 1 < count) pixel = advance(pixel, pitch);
        }
        float *sums = at->sums + (block * plan->taps + at->rows.tap * width + tap) * LANES;
        if (tap == 0) fetch_ahead(at, block);
        for (int64_t i = at->rows.count; i > 0; i--, from += row_step, sums += width * LANES)
            correlate_row(sums, gradient, count, from, pitch, columns, shape);
    }
}

WK_INLINE void correlate_in_parts(const tile *at, column_set all, form shape) {
    int64_t tap = 0;
#define CORRELATE_PARTS(taps)                                                                                \
    for (shape.width = (taps); tap + (taps) <= at->plan->horizontal.kernel; tap += (taps))                   \
        correlate_blocks(at, shape, span_of(at, all, shape, tap), tap);
    PART_WIDTHS(CORRELATE_PARTS)
}

/* A width of 0 stands for any. */
WK_INLINE void correlate_sliding(const tile *at, int width, int stride) {
    const form shape = {width, stride, false, false, width == 0};
    const column_set all = columns_of(at, stride, false);
    const span columns = span_of(at, all, shape, 0);
    if (shape.partial)
        correlate_in_parts(at, all, shape);
    else if (is_wide(at, shape, columns))
        correlate_blocks(at, (form){width, stride, false, true, false}, columns, 0);
    else
        correlate_blocks(at, shape, columns, 0);
}

/* Adds to one tap what pixels `first` to `end` give; `element` is where the first of them meets the input. */
static void correlate_tap(const tile *at, int64_t tap, int64_t first, int64_t end, int64_t element) {
    const wk_depthwise *plan = at->plan;
    const int64_t channels = plan->channels;
    const int lanes = (int)wk_min(channels, LANES);
    for (int64_t block = 0; block < plan->blocks; block++) {
        int64_t channel = block_start(block, channels), from = element + channel;
        vec sum = vec_zero();
        for (int64_t t = first; t < end; t++, from += plan->horizontal.stride * channels)
            sum = vec_fma(load_lanes(at->operands->first + at->element + t * channels + channel, lanes),
                          load_lanes(at->source + from, lanes), sum);
        float *sums = at->sums + (block * plan->taps + tap) * LANES;
        vec_store(sums, vec_load(sums) + sum);
    }
}

static void correlate_any(const tile *at) {
    const wk_axis *axis = &at->plan->horizontal;
    for (int64_t k = 0; k < axis->kernel; k++) {
        int64_t origin = at->column * axis->stride - axis->padding + k * axis->dilation;
        int64_t first = wk_steps_below(-origin, axis->stride);
        int64_t end = wk_min(at->end, wk_steps_below(axis->in_size - origin, axis->stride));
        for (int64_t i = 0; i < at->rows.count; i++) {
            int64_t pixel =
                (at->rows.position + i * at->rows.step) * axis->in_size + origin + first * axis->stride;
            correlate_tap(at, (at->rows.tap + i) * axis->kernel + k, first, end, pixel * at->plan->channels);
        }
    }
}

#define DEFINE_SLIDING(width, stride)                                                                        \
    static void correlate_##width##_##stride(const tile *at) { correlate_sliding(at, width, stride); }
SLIDING_FUNCTIONS(DEFINE_SLIDING)

#define CORRELATE(width, stride) correlate_##width##_##stride,
tile_function *const wk_depthwise_weight_grad_tiles[] = {SLIDING_FUNCTIONS(CORRELATE) correlate_any};
