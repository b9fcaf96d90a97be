/* Pooling and its gradients, a few vectors of channels at a time. Windows are visited in row-major order,
 * as PyTorch visits them, which settles ties, NaNs and rounding alike. */
#include "kernels/pool/pool.h"
#include "kernels/vec/finish.h"
#include "kernels/window.h"
#include <math.h>

enum { MOST_VECTORS = 4 };

/* One pixel of the result, and the source pixels that it depends on. */
typedef struct {
    const wk_pool *pool;
    const float *source; /* at the start of the image, as is `index` */
    const float *index;  /* int32s, moved as floats */
    int64_t source_width, channels;
    wk_walk rows, columns;
    int32_t position; /* h * W + w */
    float divisor;
    float *result;
} pixel;

/* What a window has seen so far. `mark` is the maximum's position, or for WK_POOL_MAX a mask of NaNs. */
typedef struct {
    vec value;
    ivec mark;
} summary;

WK_INLINE int64_t counted_taps(const wk_pool *pool, int dimension, int64_t output) {
    wk_axis axis = WK_AXIS_OF(pool, dimension);
    if (pool->counts_padding) {
        axis.in_size += 2 * axis.padding;
        axis.padding = 0;
    }
    int64_t origin = output * axis.stride - axis.padding;
    if (origin >= 0 && origin + (axis.kernel - 1) * axis.dilation < axis.in_size) return axis.kernel;
    return wk_walk_inputs(&axis, output).count;
}

WK_INLINE float divisor_at(const wk_pool *pool, int64_t row, int64_t column) {
    if (pool->divisor) return (float)pool->divisor;
    return (float)wk_max(counted_taps(pool, 0, row) * counted_taps(pool, 1, column), 1);
}

WK_INLINE summary empty_summary(wk_pool_kind kind, const pixel *at) {
    summary seen = {kind == WK_POOL_MAX || kind == WK_POOL_MAX_INDEX ? vec_splat(-INFINITY) : vec_zero(),
                    {0}};
    if (kind == WK_POOL_MAX_INDEX)
        seen.mark += (int32_t)(at->rows.position * at->source_width + at->columns.position);
    return seen;
}

WK_INLINE summary include(wk_pool_kind kind, summary seen, const pixel *at, int64_t position, int64_t channel,
                          int lanes, float divisor) {
    int64_t element = position * at->channels + channel;
    vec value = load_lanes(at->source + element, lanes);
    switch (kind) {
    case WK_POOL_MAX: return (summary){vec_greater(value, seen.value), seen.mark | (value != value)};
    case WK_POOL_MAX_INDEX: {
        /* Once the maximum is NaN, only a later NaN replaces it. */
        ivec is_nan = value != value, wins = (value > seen.value) | is_nan;
        return (summary){(vec)((ivec)vec_greater(value, seen.value) | is_nan),
                         (wins & (int32_t)position) | (~wins & seen.mark)};
    }
    case WK_POOL_AVG: seen.value += value; break;
    case WK_POOL_MAX_GRAD:
        seen.value += (vec)(((ivec)load_lanes(at->index + element, lanes) == at->position) & (ivec)value);
        break;
    case WK_POOL_AVG_GRAD: seen.value += value / divisor; break;
    }
    return seen;
}

WK_INLINE vec conclude(wk_pool_kind kind, summary seen, const pixel *at) {
    switch (kind) {
    case WK_POOL_MAX: return vec_select(seen.mark, vec_splat(NAN), seen.value);
    case WK_POOL_MAX_INDEX: return (vec)seen.mark;
    case WK_POOL_AVG: return seen.value / at->divisor;
    default: return seen.value;
    }
}

WK_INLINE void fill_channels(wk_pool_kind kind, const pixel *at, int64_t channel, int vectors, int lanes) {
    summary seen[MOST_VECTORS];
    WK_UNROLL for (int v = 0; v < vectors; v++) seen[v] = empty_summary(kind, at);
    for (int64_t i = 0, row = at->rows.position; i < at->rows.count; i++, row += at->rows.step) {
        for (int64_t j = 0, column = at->columns.position; j < at->columns.count;
             j++, column += at->columns.step) {
            float divisor = kind == WK_POOL_AVG_GRAD ? divisor_at(at->pool, row, column) : 1;
            int64_t position = row * at->source_width + column;
            WK_UNROLL for (int v = 0; v < vectors; v++) {
                seen[v] = include(kind, seen[v], at, position, channel + v * LANES, lanes, divisor);
            }
        }
    }
    WK_UNROLL for (int v = 0; v < vectors; v++) {
        store_lanes(at->result + channel + v * LANES, conclude(kind, seen[v], at), lanes);
    }
}

WK_INLINE void fill_pixel(wk_pool_kind kind, const pixel *at) {
    int64_t channel = 0;
    for (; channel + MOST_VECTORS * LANES <= at->channels; channel += MOST_VECTORS * LANES)
        fill_channels(kind, at, channel, MOST_VECTORS, LANES);
    for (; channel + LANES <= at->channels; channel += LANES) fill_channels(kind, at, channel, 1, LANES);
    if (channel < at->channels) fill_channels(kind, at, channel, 1, (int)(at->channels - channel));
}

WK_INLINE void fill_row_as(wk_pool_kind kind, const wk_pool_job *job, int64_t batch_row) {
    const wk_pool *pool = job->pool;
    const bool is_grad = wk_pool_is_grad(kind);
    const int64_t *size = is_grad ? pool->in_size : pool->out_size;
    const int64_t *source_size = is_grad ? pool->out_size : pool->in_size;
    const wk_axis vertical = WK_AXIS_OF(pool, 0), horizontal = WK_AXIS_OF(pool, 1);
    const int64_t row = batch_row % size[0], width = size[1];
    const int64_t image_start = batch_row / size[0] * source_size[0] * source_size[1] * pool->channels;
    pixel at = {
        .pool = pool,
        .source = job->source + image_start,
        .index = kind == WK_POOL_MAX_GRAD ? (const float *)(job->index + image_start) : NULL,
        .source_width = source_size[1],
        .channels = pool->channels,
        .rows = is_grad ? wk_walk_outputs(&vertical, row) : wk_walk_inputs(&vertical, row),
        .result = (float *)job->result + batch_row * width * pool->channels,
    };
    for (int64_t column = 0; column < width; column++, at.result += at.channels) {
        at.columns = is_grad ? wk_walk_outputs(&horizontal, column) : wk_walk_inputs(&horizontal, column);
        at.position = (int32_t)(row * width + column);
        if (kind == WK_POOL_AVG) at.divisor = divisor_at(pool, row, column);
        fill_pixel(kind, &at);
    }
}

static void fill_row(const wk_pool_job *job, int64_t row) {
    switch (job->kind) {
    case WK_POOL_MAX: fill_row_as(WK_POOL_MAX, job, row); break;
    case WK_POOL_MAX_INDEX: fill_row_as(WK_POOL_MAX_INDEX, job, row); break;
    case WK_POOL_AVG: fill_row_as(WK_POOL_AVG, job, row); break;
    case WK_POOL_MAX_GRAD: fill_row_as(WK_POOL_MAX_GRAD, job, row); break;
    case WK_POOL_AVG_GRAD: fill_row_as(WK_POOL_AVG_GRAD, job, row); break;
    }
}

const wk_pool_kernels WK_PER_ISA(wk_pool_rows) = {fill_row};
