/* Depthwise convolution, one tile at a time; depthwise_tiles.h has the layouts.
 *
 * For the usual kernel widths and strides, a tile's sums and one row of taps stay in registers while the
 * source's pixels slide past, so each is loaded once a row. Borders cost nothing: rows outside the image
 * are left out of a loop, and columns are branched around. Other geometries go pixel by pixel. */
#include "kernels/depthwise_tiles.h"
#include "kernels/isa/finish.h"

#define TILE WK_DEPTHWISE_TILE
#define WIDEST 7
#define PIXEL_BLOCKS 4

typedef struct {
    const wk_depthwise *plan;
    const wk_kernel_operands *operands;
    const float *source; /* the image that the windows slide over */
    float *sums;         /* of the weight's gradient */
    wk_walk rows;
    int64_t source_width;
    int64_t column;  /* of the tile's first pixel */
    int64_t element; /* where that pixel starts in its array */
    int first, end;  /* the pixels that lie in the image */
} tile;

/* The source columns that a tile's windows span: those from `first` to `end` exist. */
typedef struct {
    const float *start; /* column `first` in the first row */
    int64_t first, end;
} span;

typedef void tile_function(const tile *at);

WK_INLINE int64_t block_start(int64_t block, int64_t channels) {
    return wk_max(wk_min(block * LANES, channels - LANES), 0);
}

/* Steps a pointer without letting the compiler see how. It would otherwise keep every multiple of the step,
 * more than there are registers for. */
WK_INLINE const float *advance(const float *pointer, int64_t step) {
    pointer += step;
    __asm__("" : "+r"(pointer));
    return pointer;
}

/* Applies the epilogue to pixels `first` to `end` of `count`, and stores them. */
WK_INLINE void finish(const wk_kernel_operands *operands, vec *sums, int count, int first, int end,
                      int64_t element, int64_t channel, int64_t channels, int lanes) {
    const wk_epilogue *epilogue = &operands->epilogue;
    if (epilogue->bias) {
        vec bias = load_lanes(epilogue->bias + channel, lanes);
        WK_UNROLL for (int t = 0; t < count; t++) sums[t] += bias;
    }
    if (epilogue->scale) {
        vec scale = load_lanes(epilogue->scale + channel, lanes);
        vec shift = load_lanes(epilogue->shift + channel, lanes);
        WK_UNROLL for (int t = 0; t < count; t++) sums[t] = vec_fma(sums[t], scale, shift);
    }
    element += first * channels + channel;
    if (epilogue->residual) {
        const float *from = epilogue->residual + element;
        WK_UNROLL for (int t = 0; t < count; t++) {
            if (t >= end) break;
            if (t == 0 && first > 0) continue;
            sums[t] += load_lanes(from, lanes);
            from = advance(from, channels);
        }
    }
    if (epilogue->clamps) {
        vec low = vec_splat(epilogue->low), high = vec_splat(epilogue->high);
        WK_UNROLL for (int t = 0; t < count; t++) sums[t] = vec_clamp(sums[t], low, high);
    }
    float *to = operands->result + element;
    WK_UNROLL for (int t = 0; t < count; t++) {
        if (t >= end) break;
        if (t == 0 && first > 0) continue;
        store_lanes(to, sums[t], lanes);
        to = (float *)advance(to, channels);
    }
}

WK_INLINE span span_from(const tile *at, int64_t origin, int64_t length) {
    int64_t first = wk_max(-origin, 0), pixel = at->rows.position * at->source_width + origin + first;
    return (span){at->source + pixel * at->plan->channels, first, wk_min(length, at->source_width - origin)};
}

/* Adds one source row to a tile's sums. Fewer than `width` columns are missing on the left. */
WK_INLINE void slide(vec sums[TILE], const float *from, int64_t channels, span columns, const float *weights,
                     int width, int stride, bool transposed) {
    const int reach = (width - 1) / stride;
    const int length = transposed ? reach + (TILE - 1) / stride + 1 : (TILE - 1) * stride + width;
    vec taps[WIDEST];
    WK_UNROLL for (int k = 0; k < width; k++) taps[k] = vec_load(weights + k * LANES);
    WK_UNROLL for (int j = 0; j < length; j++) {
        if (j >= columns.end) break;
        if (j < width - 1 && j < columns.first) continue;
        vec value = vec_load(from);
        from = advance(from, channels);
        WK_UNROLL for (int t = 0; t < TILE; t++) {
            int k = transposed ? t - (j - reach) * stride : j - t * stride;
            if (k >= 0 && k < width) sums[t] = vec_fma(value, taps[k], sums[t]);
        }
    }
}

WK_INLINE void convolve_sliding(const tile *at, int width, int stride, bool transposed) {
    const wk_depthwise *plan = at->plan;
    const int64_t channels = plan->channels, padding = plan->horizontal.padding, reach = (width - 1) / stride;
    const span columns =
        transposed
            ? span_from(at, (at->column + padding) / stride - reach, reach + (at->end - 1) / stride + 1)
            : span_from(at, at->column * stride - padding, (at->end - 1) * stride + width);
    const int64_t row_step = at->rows.step * at->source_width * channels;
    const int64_t tap_step = at->rows.tap_step * width * LANES;
    for (int64_t block = 0; block < plan->blocks; block++) {
        int64_t channel = wk_min(block * LANES, channels - LANES);
        const float *from = columns.start + channel;
        const float *weights = at->operands->packed + (block * plan->taps + at->rows.tap * width) * LANES;
        vec sums[TILE];
        WK_UNROLL for (int t = 0; t < TILE; t++) sums[t] = vec_zero();
        for (int64_t i = at->rows.count; i > 0; i--, from += row_step, weights += tap_step)
            slide(sums, from, channels, columns, weights, width, stride, transposed);
        finish(at->operands, sums, TILE, transposed ? at->first : 0, at->end, at->element, channel, channels,
               LANES);
    }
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
            const float *from = at->source + pixel * plan->channels;
            WK_UNROLL for (int v = 0; v < PIXEL_BLOCKS; v++) {
                sums[v] = vec_fma(load_lanes(from + channel[v], lanes), vec_load(weights[v] + tap * LANES),
                                  sums[v]);
            }
        }
    }
    WK_UNROLL for (int v = 0; v < PIXEL_BLOCKS; v++) {
        if (block + v < plan->blocks) finish(at->operands, &sums[v], 1, 0, 1, element, channel[v], 0, lanes);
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
        for (int64_t block = 0; block < plan->blocks; block += PIXEL_BLOCKS)
            convolve_pixel(at, &columns, element, block, LANES);
    }
}

/* Adds the products of a tile's gradient and one input row to that row's taps. */
WK_INLINE void correlate_row(float *sums, const float *gradient, int count, const float *from,
                             int64_t channels, span columns, int width, int stride) {
    vec taps[WIDEST], window[(TILE - 1) * 2 + WIDEST];
    WK_UNROLL for (int k = 0; k < width; k++) taps[k] = vec_zero();
    WK_UNROLL for (int t = 0; t < TILE; t++) {
        if (t >= count) break;
        WK_UNROLL for (int j = t == 0 ? 0 : (t - 1) * stride + width; j < t * stride + width; j++) {
            window[j] = vec_zero();
            if (j >= columns.end || (j < width - 1 && j < columns.first)) continue;
            window[j] = vec_load(from);
            from = advance(from, channels);
        }
        vec value = vec_load(gradient);
        gradient = advance(gradient, channels);
        WK_UNROLL for (int k = 0; k < width; k++) taps[k] = vec_fma(value, window[t * stride + k], taps[k]);
    }
    WK_UNROLL for (int k = 0; k < width; k++)
        vec_store(sums + k * LANES, vec_load(sums + k * LANES) + taps[k]);
}

WK_INLINE void correlate_sliding(const tile *at, int width, int stride) {
    const wk_depthwise *plan = at->plan;
    const int64_t channels = plan->channels, row_step = at->rows.step * at->source_width * channels;
    const span columns =
        span_from(at, at->column * stride - plan->horizontal.padding, (at->end - 1) * stride + width);
    const int count = at->end;
    for (int64_t block = 0; block < plan->blocks; block++) {
        int64_t channel = wk_min(block * LANES, channels - LANES);
        const float *from = columns.start + channel, *gradient = at->operands->first + at->element + channel;
        float *sums = at->sums + (block * plan->taps + at->rows.tap * width) * LANES;
        for (int64_t i = at->rows.count; i > 0; i--, from += row_step, sums += width * LANES)
            correlate_row(sums, gradient, count, from, channels, columns, width, stride);
    }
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

#define SLIDING_GEOMETRIES(X) X(3, 1) X(3, 2) X(5, 1) X(5, 2) X(7, 1) X(7, 2)

#define DEFINE_SLIDING(width, stride)                                                                        \
    static void forward_##width##_##stride(const tile *at) { convolve_sliding(at, width, stride, false); }   \
    static void input_grad_##width##_##stride(const tile *at) { convolve_sliding(at, width, stride, true); } \
    static void weight_grad_##width##_##stride(const tile *at) { correlate_sliding(at, width, stride); }
SLIDING_GEOMETRIES(DEFINE_SLIDING)

typedef struct {
    int width, stride;
    tile_function *forward, *input_grad, *weight_grad;
} tile_functions;

static tile_functions choose_functions(const wk_depthwise *plan) {
#define LIST_SLIDING(width, stride)                                                                          \
    {width, stride, forward_##width##_##stride, input_grad_##width##_##stride,                               \
     weight_grad_##width##_##stride},
    static const tile_functions sliding[] = {SLIDING_GEOMETRIES(LIST_SLIDING)};
    const wk_axis *axis = &plan->horizontal;
    if (plan->channels >= LANES && axis->dilation == 1 && axis->padding < axis->kernel)
        for (int i = 0; i < WK_COUNT_OF(sliding); i++)
            if (sliding[i].width == axis->kernel && sliding[i].stride == axis->stride) return sliding[i];
    return (tile_functions){0, 0, convolve_any, convolve_any, correlate_any};
}

/* Calls `visit` for tiles `first` to `end`, sliding over the batch `images`. */
static void visit_tiles(tile at, const float *images, int64_t first, int64_t end, tile_function *visit) {
    const wk_depthwise *plan = at.plan;
    const wk_axis *vertical = &plan->vertical;
    const int64_t source_height = plan->transposed ? vertical->out_size : vertical->in_size;
    void (*const activation)(float *, int64_t) = at.sums ? NULL : at.operands->epilogue.activation;
    at.source_width = plan->transposed ? plan->horizontal.out_size : plan->horizontal.in_size;
    for (int64_t batch_row = first / plan->row_tiles; first < end; batch_row++) {
        int64_t row = batch_row % plan->height, row_start = batch_row * plan->row_tiles;
        at.source = images + batch_row / plan->height * source_height * at.source_width * plan->channels;
        at.rows = plan->transposed ? wk_walk_outputs(vertical, row) : wk_walk_inputs(vertical, row);
        for (; first < wk_min(end, row_start + plan->row_tiles); first++) {
            at.column = (first - row_start) * TILE - plan->lead;
            at.element = (batch_row * plan->width + at.column) * plan->channels;
            at.first = at.column < 0;
            at.end = (int)wk_min(TILE, plan->width - at.column);
            visit(&at);
            if (activation)
                activation(at.operands->result + (at.element + at.first * plan->channels),
                           (at.end - at.first) * plan->channels);
        }
    }
}

static void convolve(const wk_depthwise *plan, const wk_kernel_operands *operands, int64_t first,
                     int64_t end) {
    tile_functions functions = choose_functions(plan);
    visit_tiles((tile){.plan = plan, .operands = operands}, operands->first, first, end,
                plan->transposed ? functions.input_grad : functions.forward);
}

static void correlate(const wk_depthwise *plan, const wk_kernel_operands *operands, int64_t first,
                      int64_t end, float *sums) {
    visit_tiles((tile){.plan = plan, .operands = operands, .sums = sums}, operands->second, first, end,
                choose_functions(plan).weight_grad);
}

/* Copies a square of floats with rows and columns exchanged. */
WK_INLINE void copy_transposed(float *to, int64_t to_stride, const float *from, int64_t from_stride) {
    vec rows[LANES];
    WK_UNROLL for (int i = 0; i < LANES; i++) rows[i] = vec_load(from + i * from_stride);
    vec_transpose(rows);
    WK_UNROLL for (int i = 0; i < LANES; i++) vec_store(to + i * to_stride, rows[i]);
}

/* Moves weights to their packed places, or back. */
WK_INLINE void rearrange(const wk_conv *conv, float *weight, float *packed, bool packs) {
    const int64_t *strides = conv->weight_strides, width = conv->kernel[1], taps = conv->kernel[0] * width;
    const int lanes = (int)wk_min(conv->groups, LANES);
    const bool is_dense = (width == 1 || strides[3] == 1) && (taps == width || strides[2] == width);
    const int64_t squares_end = is_dense && lanes == LANES ? taps / LANES * LANES : 0;
    for (int64_t block = 0; block * LANES < conv->groups; block++, packed += taps * LANES) {
        float *rows = weight + block_start(block, conv->groups) * strides[0];
        for (int64_t tap = 0; tap < squares_end; tap += LANES) {
            if (packs)
                copy_transposed(packed + tap * LANES, LANES, rows + tap, strides[0]);
            else
                copy_transposed(rows + tap, strides[0], packed + tap * LANES, LANES);
        }
        for (int64_t tap = squares_end; tap < taps; tap++) {
            float *column = rows + (is_dense ? tap : tap / width * strides[2] + tap % width * strides[3]);
            WK_UNROLL for (int lane = 0; lane < LANES; lane++) {
                if (packs)
                    packed[tap * LANES + lane] = lane < lanes ? column[lane * strides[0]] : 0;
                else if (lane < lanes)
                    column[lane * strides[0]] = packed[tap * LANES + lane];
            }
        }
    }
}

static void pack(const wk_conv *conv, const float *weight, float *packed) {
    rearrange(conv, (float *)weight, packed, true);
}

static void unpack(const wk_conv *conv, float *packed, int64_t count, float *weight) {
    int64_t floats = wk_round_up(conv->groups, LANES) * conv->kernel[0] * conv->kernel[1];
    for (int64_t part = 1; part < count; part++)
        for (int64_t i = 0; i < floats; i += LANES)
            vec_store(packed + i, vec_load(packed + i) + vec_load(packed + part * floats + i));
    rearrange(conv, weight, packed, false);
}

const wk_depthwise_kernels WK_PER_ISA(wk_depthwise_tiles) = {LANES, pack, unpack, convolve, correlate};
