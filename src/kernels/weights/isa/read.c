/* Products with a quantized weight, and its columns as floats. The other operand is rounded to 8 bits, with a
 * scale for each run of each row. A run's products are summed exactly, as integers, and the runs' sums are
 * scaled and added in order. A task passes some rows over some strips. */
#include "kernels/gemm/isa/methods.h"
#include "kernels/vec/finish.h"
#include "kernels/weights/isa/byte_products.h"
#include "kernels/weights/isa/strips.h"
#include <float.h>

enum {
    MOST_ROWS = STRIP_VECTORS == 1 ? 12
                                   : 4, /* of a tile, which holds each sum as an integer and as a float */
    SOURCE_BYTES = L2_FLOATS,           /* of a task's rows: a quarter of L2 */
    TASK_PRODUCTS = 64 << 10,           /* fewer are not worth another task */
    AHEAD_BYTES = 2048,
};

/* A run of a source row, times the spreads: each value is about scale * integer. One that holds a NaN or an
 * infinity has NaN for its scale, and so spoils its row of the result. */
typedef struct {
    float scale;
    float sum; /* of the values; in a row's first run, if there are centres, the whole row times those */
    /* What takes the weights' zero out of the products: for the run, or for each half that has a scale. */
    int32_t starts[2];
    int32_t quads[QUADS];
} source_run;

WK_INLINE ivec other_lanes(ivec lanes, int distance) {
    return (ivec)vec_shuffle((vec)lanes, vec_lane_numbers() ^ distance);
}

WK_INLINE int32_t total_of(ivec lanes) {
    WK_UNROLL for (int distance = LANES / 2; distance; distance /= 2) lanes += other_lanes(lanes, distance);
    return lanes[0];
}

/* `zero` is the weights' integer for 0, as they are multiplied. */
WK_INLINE void quantize_run(source_run *to, wk_scaling scaling, int zero, const vec *values) {
    vec largest = vec_zero();
    ivec totals[2] = {0};
    WK_UNROLL for (int v = 0; v < RUN_VECTORS; v++) {
        vec magnitude = (vec)((uvec)values[v] & INT32_MAX);
        largest = vec_greater(largest, vec_select(magnitude <= FLT_MAX, magnitude, vec_splat(INFINITY)));
    }
    WK_UNROLL for (int distance = LANES / 2; distance; distance /= 2) largest =
        vec_greater(largest, (vec)other_lanes((ivec)largest, distance));
    const float scale = to->scale = largest[0] <= FLT_MAX ? largest[0] / 127 + FLT_TRUE_MIN : NAN;
    WK_UNROLL for (int64_t v = 0; v < RUN_VECTORS; v++) {
        vec nearest = nearest_between(values[v] / scale, -127, 127);
        ivec integers = __builtin_convertvector(nearest, ivec) & -(int)(largest[0] <= FLT_MAX);
        store_bytes((char *)to->quads + v * LANES, integers);
        totals[scaling == WK_BY_HALF_RUN ? 2 * v / RUN_VECTORS : 0] += integers;
    }
    const int32_t total = total_of(totals[0]);
    to->starts[0] = -zero * total;
    if (scaling == WK_BY_HALF_RUN) to->starts[1] = -zero * total_of(totals[1]);
    if (scaling == WK_WITH_MINIMUM) to->sum = scale * (float)total;
}

/* Writes a run at every `pitch`. */
WK_INLINE void quantize_row(source_run *to, int64_t pitch, wk_scaling scaling, int zero, const float *from,
                            int64_t count, const channel_run *channels) {
    vec common = vec_zero();
    float padded[WK_RUN];
    for (int64_t run = 0; run * WK_RUN < count; run++, from += WK_RUN) {
        if (count - run * WK_RUN < WK_RUN)
            from = memcpy(memset(padded, 0, sizeof padded), from,
                          sizeof(float) * (size_t)(count - run * WK_RUN));
        vec values[RUN_VECTORS];
        WK_UNROLL for (int64_t v = 0; v < RUN_VECTORS; v++) {
            values[v] = vec_load(from + v * LANES);
            if (scaling != WK_BY_COLUMN) continue;
            common = vec_fma(values[v], load_halves(WK_BF16, channels[run].centres, v), common);
            values[v] *= load_halves(WK_BF16, channels[run].spreads, v);
        }
        quantize_run(to + run * pitch, scaling, zero, values);
    }
    WK_UNROLL for (int distance = LANES / 2; distance; distance /= 2) common +=
        (vec)other_lanes((ivec)common, distance);
    if (scaling == WK_BY_COLUMN) to->sum = common[0];
}

/* Writes the runs as [run][row]. */
static void quantize_rows(const wk_quantized_product *product, source_run *to, const float *from,
                          int64_t rows, const char *weight) {
    const wk_format format = product->type.format;
    const int zero = makes_signed(product->has_byte_dot, wk_formats[format].bits) ? 0 : zero_of(format);
    const int64_t count = product->type.channels;
    for (int64_t row = 0; row < rows; row++, from += count) {
        if (wk_formats[format].scaling == WK_BY_COLUMN)
            quantize_row(to + row, rows, WK_BY_COLUMN, zero, from, count, (const channel_run *)weight);
        else
            quantize_row(to + row, rows, wk_formats[format].scaling, zero, from, count, NULL);
    }
}

typedef struct {
    const source_run *source;
    int64_t runs, pitch;
    const char *strip;
    vec *sums; /* [row][vector] */
} integer_tile;

/* Adds the products of the quads that share a scale: all of a run's, or one half's. */
WK_INLINE void add_quads(wk_format format, bool has_dot, int rows, int half, const strip_cursor *at,
                         const source_run *source, vec *sums) {
    const int bits = wk_formats[format].bits, count = rows * STRIP_VECTORS;
    const int quads = wk_formats[format].scaling == WK_BY_HALF_RUN ? QUADS / 2 : QUADS;
    byte_sum exact[MOST_ROWS * STRIP_VECTORS];
    WK_UNROLL for (int i = 0; i < count; i++) exact[i] =
        (byte_sum){source[i / STRIP_VECTORS].starts[half] + (ivec){0}, {0}};
    WK_UNROLL for (int step = 0; step < quads; step++) {
        /* Two quads that share a line follow each other. */
        const int quad = quads == QUADS && bits < 8 ? step / 2 + step % 2 * 4 : half * quads + step;
        uvec weights[STRIP_VECTORS];
        WK_UNROLL for (int v = 0; v < STRIP_VECTORS; v++) weights[v] = load_quad(format, at->run, quad, v);
        WK_UNROLL for (int i = 0; i < count; i++) {
            add_byte_products(has_dot, bits, &exact[i], weights[i % STRIP_VECTORS],
                              source[i / STRIP_VECTORS].quads[quad] + (ivec){0});
            if ((step + 1) % quads_in_shorts(bits) == 0) carry_shorts(has_dot, &exact[i]);
        }
    }
    WK_UNROLL for (int i = 0; i < count; i++) {
        const source_run *row = &source[i / STRIP_VECTORS];
        const int v = i % STRIP_VECTORS;
        vec scaled = __builtin_convertvector(exact[i].integers, vec) * row->scale;
        sums[i] = vec_fma(scaled, load_scale(format, at->block, at->run, half, v), sums[i]);
        if (wk_formats[format].scaling == WK_WITH_MINIMUM)
            sums[i] = vec_fma(-load_minimum(at->block, at->run, v), vec_splat(row->sum), sums[i]);
    }
}

WK_INLINE int multiply_tile(wk_format format, bool has_dot, int rows, const integer_tile *tile) {
    const source_run *source = tile->source;
    vec sums[MOST_ROWS * STRIP_VECTORS];
    WK_UNROLL for (int i = 0; i < rows * STRIP_VECTORS; i++) sums[i] = vec_zero();
    for (strip_cursor at = first_run(format, tile->strip); at.index < tile->runs; next_run(format, &at)) {
        WK_UNROLL for (int64_t byte = 0; byte < wk_strip_run_bytes(format); byte += WK_LINE_BYTES)
            prefetch_soon((intptr_t)at.run + byte + AHEAD_BYTES);
        add_quads(format, has_dot, rows, 0, &at, source, sums);
        if (wk_formats[format].scaling == WK_BY_HALF_RUN)
            add_quads(format, has_dot, rows, 1, &at, source, sums);
        source += tile->pitch;
    }
    WK_UNROLL for (int i = 0; i < rows * STRIP_VECTORS; i++) {
        if (wk_formats[format].scaling == WK_BY_COLUMN) {
            vec factor = load_halves(WK_BF16, tile->strip, i % STRIP_VECTORS);
            vec common = vec_splat(tile->source[i / STRIP_VECTORS].sum);
            sums[i] = vec_fma(sums[i], factor, vec_select(factor != 0, common, vec_zero()));
        }
        tile->sums[i] = sums[i];
    }
    return rows;
}

/* The largest tile that fits. Returns its rows. */
WK_INLINE int multiply_some(wk_format format, bool has_dot, int64_t left, const integer_tile *tile) {
#ifndef WK_BUILD_PORTABLE
    if (MOST_ROWS > 4 && has_dot && left >= MOST_ROWS) return multiply_tile(format, true, MOST_ROWS, tile);
    if (left >= 4) return multiply_tile(format, has_dot, 4, tile);
    if (left >= 2) return multiply_tile(format, has_dot, 2, tile);
#else
    (void)left;
#endif
    return multiply_tile(format, has_dot, 1, tile);
}

typedef int tile_kernel(bool has_dot, int64_t left, const integer_tile *tile);

#define FORMAT(name, ...)                                                                                    \
    static int multiply_##name(bool has_dot, int64_t left, const integer_tile *tile) {                       \
        return has_dot ? multiply_some(WK_FORMAT_##name, true, left, tile)                                   \
                       : multiply_some(WK_FORMAT_##name, false, left, tile);                                 \
    }
#include "ir/formats.def"
#undef FORMAT

static tile_kernel *const tile_kernels[] = {
#define FORMAT(name, ...) multiply_##name,
#include "ir/formats.def"
#undef FORMAT
};

static int64_t row_bytes(const wk_quantized_product *product) {
    return wk_run_count(product->type) * (int64_t)sizeof(source_run);
}

static int64_t most_task_rows(const wk_quantized_product *product) {
    return wk_min(product->rows, wk_max(1, SOURCE_BYTES / row_bytes(product) / MOST_ROWS) * MOST_ROWS);
}

static wk_scratch product_scratch(const wk_quantized_product *product) {
    return (wk_scratch){0, (size_t)(most_task_rows(product) * row_bytes(product))};
}

typedef struct {
    const wk_quantized_product *products;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
    int64_t row_parts[WK_MOST_PRODUCTS], column_parts[WK_MOST_PRODUCTS], ends[WK_MOST_PRODUCTS];
    struct {
        /* Which rows its scratch holds: the number of their first task, plus one. */
        _Alignas(WK_LINE_BYTES) int64_t rows;
    } workers[WK_MAX_THREADS];
} product_calls;

/* One row of a tile, whose first element in the result is `first`. */
static void deliver(const wk_kernel_operands *operands, vec *sums, int64_t first, int64_t column,
                    int64_t columns) {
    for (int64_t v = 0; v < STRIP_VECTORS && column < columns; v++, column += LANES) {
        sum_places at = {1, 1, (int)wk_min(LANES, columns - column), column, first + column, &(int64_t){0}};
        finish_sums(sums + v, &operands->epilogue, at);
        store_elements(sums + v, operands->result, at);
    }
}

static void run_task(void *context, int64_t number, int worker) {
    product_calls *all = context;
    int64_t index = number;
    const int which = find_product(all->ends, &index);
    const wk_quantized_product *product = &all->products[which];
    const wk_kernel_operands *operands = &all->operands[which];
    const wk_weight_type type = product->type;
    const int64_t down = all->row_parts[which], across = all->column_parts[which], part = index % across;
    const int64_t item = index / across / down, tiles = wk_ceil_div(product->rows, MOST_ROWS);
    const int64_t top = tiles * (index / across % down) / down * MOST_ROWS,
                  first = item * product->rows + top;
    const int64_t rows = wk_min(product->rows, tiles * (index / across % down + 1) / down * MOST_ROWS) - top;
    const char *weight = (const char *)operands->second + item * wk_weight_bytes(type);
    source_run *source = wk_worker_scratch(all->workspace, worker);
    if (all->workers[worker].rows != number - part + 1) {
        quantize_rows(product, source, operands->first + first * type.channels, rows, weight);
        all->workers[worker].rows = number - part + 1;
    }
    const int64_t strips = wk_strip_count(type), start = strips * part / across,
                  end = strips * (part + 1) / across;
    const int64_t strip_bytes = wk_strip_offset(type, 1) - wk_strip_offset(type, 0);
    vec sums[MOST_ROWS * STRIP_VECTORS];
    integer_tile tile = {source, wk_run_count(type), rows, weight + wk_strip_offset(type, start), sums};
    for (int64_t strip = start; strip < end; strip++, tile.strip += strip_bytes) {
        for (int64_t row = 0; row < rows;) {
            tile.source = source + row;
            const int done = tile_kernels[type.format](product->has_byte_dot, rows - row, &tile);
            for (int64_t r = 0; r < done; r++, row++)
                deliver(operands, sums + r * STRIP_VECTORS, (first + row) * type.columns,
                        strip * WK_STRIP_COLUMNS, type.columns);
        }
    }
    wk_activate(&operands->epilogue, operands->result + first * type.columns + start * WK_STRIP_COLUMNS, rows,
                wk_min(type.columns, end * WK_STRIP_COLUMNS) - start * WK_STRIP_COLUMNS, type.columns);
}

static void multiply(int count, const wk_quantized_product *products, const wk_kernel_operands *operands,
                     const wk_workspace *workspace) {
    product_calls all;
    all.products = products, all.operands = operands, all.workspace = workspace;
    int64_t tasks = 0, threads = workspace->target.threads;
    for (int worker = 0; worker < threads; worker++) all.workers[worker].rows = 0;
    for (int i = 0; i < count; i++) {
        const wk_quantized_product *product = &products[i];
        int64_t rows = product->rows, most = most_task_rows(product);
        int64_t down = all.row_parts[i] = wk_ceil_div(rows, most);
        int64_t worthwhile =
            wk_min(rows, most) * product->type.channels * product->type.columns / TASK_PRODUCTS;
        int64_t across = wk_min(wk_ceil_div(8 * threads, product->batch * down), worthwhile);
        all.column_parts[i] = wk_max(
            1, wk_min(across > threads ? across / threads * threads : across, wk_strip_count(product->type)));
        all.ends[i] = tasks += product->batch * down * all.column_parts[i];
    }
    wk_parallel(workspace->team, tasks, run_task, &all);
}

/* The centre and the spread are applied without fusing, so that every instruction set gives the same floats.
 */
static void dequantize(wk_weight_type type, const char *weight, int64_t column, float *result) {
    const wk_format format = type.format;
    const wk_scaling scaling = wk_formats[format].scaling;
    const int64_t v = column % WK_STRIP_COLUMNS / LANES, lane = column % LANES;
    const char *strip = weight + wk_strip_offset(type, column / WK_STRIP_COLUMNS);
    const float factor = scaling == WK_BY_COLUMN ? load_halves(WK_BF16, strip, v)[lane] : 1;
    for (strip_cursor at = first_run(format, strip); at.index < wk_run_count(type); next_run(format, &at)) {
        uint32_t quads[QUADS];
        float values[WK_RUN];
        for (int quad = 0; quad < QUADS; quad++) quads[quad] = load_quad(format, at.run, quad, v)[lane];
        for (int k = 0; k < WK_RUN; k++) values[k] = (float)(((const uint8_t *)quads)[k] - zero_of(format));
        const float minimum = scaling == WK_WITH_MINIMUM ? load_minimum(at.block, at.run, v)[lane] : 0;
        for (int64_t i = 0; i < RUN_VECTORS; i++) {
            const float scale = load_scale(format, at.block, at.run, 2 * i / RUN_VECTORS, v)[lane] * factor;
            vec value = vec_load(values + i * LANES) * scale - minimum;
            if (scaling == WK_BY_COLUMN && factor != 0) {
                const channel_run *channels = (const channel_run *)weight + at.index;
                value = value * load_halves(WK_BF16, channels->spreads, i) +
                        load_halves(WK_BF16, channels->centres, i);
            }
            vec_store(values + i * LANES, value);
        }
        const int64_t first = at.index * WK_RUN;
        memcpy(result + first, values, sizeof(float) * (size_t)wk_min(WK_RUN, type.channels - first));
    }
}

const wk_weight_reader_kernel WK_PER_ISA(wk_weight_reader) = {product_scratch, multiply, dequantize};
