/* Products with a quantized weight, and its columns as floats. A task rounds some rows of the other operand,
 * and passes them over some strips. */
#include "base/team/shares.h"
#include "base/team/streams.h"
#include "kernels/gemm/isa/methods.h"
#include "kernels/vec/finish.h"
#include "kernels/weights/isa/byte_products.h"
#include "kernels/weights/isa/integer_tiles.h"

enum {
    SOURCE_BYTES = L2_FLOATS, /* of a task's rows: a quarter of L2 */
    TASK_PRODUCTS = 64 << 10, /* fewer are not worth another task */
    LONG_TASK = 16,           /* times that, for one row: its streams take a while to start */
    MANY_ROWS = 24,           /* repay unpacking a strip once for all of them */
};

static int64_t row_bytes(const wk_quantized_product *product) {
    return wk_run_count(product->type) * (int64_t)sizeof(source_run);
}

/* Of the tiles that the source is laid out for. */
static int64_t tile_rows(const wk_quantized_product *product) {
    return product->rows >= MANY_ROWS ? MOST_ROWS : wk_min(product->rows, PACKED_ROWS);
}

static int64_t most_task_rows(const wk_quantized_product *product) {
    const int64_t each = tile_rows(product);
    return wk_min(wk_ceil_div(product->rows, each), wk_max(1, SOURCE_BYTES / row_bytes(product) / each)) *
           each;
}

static int64_t unpacked_bytes(const wk_quantized_product *product) {
    const bool unpacks = product->rows >= MANY_ROWS && is_packed(product->type.format);
    return unpacks ? wk_run_count(product->type) * (int64_t)sizeof(unpacked_run) : 0;
}

/* An unpacked strip, and then the source. */
static wk_scratch product_scratch(const wk_quantized_product *product) {
    return (wk_scratch){0, (size_t)(unpacked_bytes(product) + most_task_rows(product) * row_bytes(product))};
}

static int64_t stream_count(const wk_quantized_product *product) { return product->rows == 1 ? STREAMS : 1; }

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

/* Rows from `first` on, counted over the batch, and the strips from `start` to `end`. */
typedef struct {
    const wk_quantized_product *product;
    const wk_kernel_operands *operands;
    int64_t first, rows, start, end;
    const char *strips; /* the weight's first */
    int64_t strip_bytes;
    unpacked_run *unpacked; /* or NULL */
    source_run *source;     /* [tile][run][row] */
} product_task;

/* Finishes a strip's sums for some rows of a tile. */
static void deliver(const product_task *task, const source_run *source, vec *sums, int64_t top, int64_t rows,
                    int64_t strip) {
    const wk_weight_type type = task->product->type;
    const wk_epilogue epilogue = task->operands->epilogue;
    for (int64_t v = 0; wk_formats[type.format].scaling == WK_BY_COLUMN && v < STRIP_VECTORS; v++) {
        const vec factor = load_halves(WK_BF16, task->strips + strip * task->strip_bytes, v);
        for (int64_t r = 0; r < rows; r++)
            sums[r * STRIP_VECTORS + v] =
                vec_fma(sums[r * STRIP_VECTORS + v], factor,
                        vec_select(factor != 0, vec_splat(source[r].sum), vec_zero()));
    }
    const int64_t column = strip * WK_STRIP_COLUMNS, zero = 0;
    float *result = task->operands->result;
    for (int64_t row = task->first + top; row < task->first + top + rows; row++, sums += STRIP_VECTORS) {
        sum_places at = {1, STRIP_VECTORS, LANES, column, row * type.columns + column, .offsets = &zero};
        if (column + WK_STRIP_COLUMNS <= type.columns) {
            finish_sums(sums, &epilogue, at);
            store_elements(sums, result, at);
            continue;
        }
        at.vectors = 1;
        for (int64_t v = 0; at.channel < type.columns; v++, at.channel += LANES, at.first += LANES) {
            at.lanes = (int)wk_min(LANES, type.columns - at.channel);
            finish_sums(sums + v, &epilogue, at);
            store_elements(sums + v, result, at);
        }
    }
}

static void multiply_strips(const product_task *task) {
    const wk_quantized_product *product = task->product;
    const tile_kernel *kernel = &wk_integer_tiles[product->type.format];
    const int64_t length = product->rows == 1 ? (task->end - task->start) / STREAMS : 0;
    vec sums[MOST_SUMS];
    integer_tile tile = {
        task->source,          wk_run_count(product->type), tile_rows(product),
        product->has_byte_dot, .unpacked = task->unpacked,  .apart = length * task->strip_bytes,
        .sums = sums};
    for (int64_t strip = task->start; strip < task->start + length; strip++) {
        tile.strip = task->strips + strip * task->strip_bytes;
        kernel->multiply(1, &tile);
        for (int64_t s = 0; s < STREAMS; s++)
            deliver(task, task->source, sums + s * STRIP_VECTORS, 0, 1, strip + s * length);
    }
    /* The tiles of one strip share the fetching of the next. */
    tile.apart = 0;
    tile.pace = wk_ceil_div(WK_LINE_BYTES, wk_max(1, task->rows / tile.pitch));
    for (int64_t strip = task->start + STREAMS * length; strip < task->end; strip++) {
        tile.strip = task->strips + strip * task->strip_bytes;
        tile.ahead = (intptr_t)tile.strip + task->strip_bytes;
        if (task->unpacked) kernel->unpack(tile.strip, tile.runs, task->unpacked);
        for (int64_t top = 0; top < task->rows; top += tile.pitch) {
            const int64_t rows = wk_min(tile.pitch, task->rows - top);
            for (int64_t row = 0; row < rows; row += kernel->multiply(rows - row, &tile)) {
                tile.source = task->source + top * tile.runs + row;
                tile.sums = sums + row * STRIP_VECTORS;
            }
            deliver(task, task->source + top * tile.runs, sums, top, rows, strip);
        }
    }
}

static void round_rows(const product_task *task, const char *weight) {
    const wk_weight_type type = task->product->type;
    const int zero = makes_signed(wk_formats[type.format].bits) ? 0 : zero_of(type.format);
    /* The first weights arrive meanwhile. */
    const int64_t streams = stream_count(task->product), length = (task->end - task->start) / streams;
    for (int64_t byte = 0; byte < AHEAD_BYTES; byte += WK_LINE_BYTES)
        for (int64_t s = 0; s < streams; s++)
            prefetch_address((intptr_t)task->strips + (task->start + s * length) * task->strip_bytes + byte);
    const int64_t pitch = tile_rows(task->product);
    for (int64_t row = 0; row < task->rows; row++)
        wk_round_source(task->source + (row - row % pitch) * wk_run_count(type) + row % pitch, pitch,
                        task->operands->first + (task->first + row) * type.channels, type, zero, weight);
}

/* Where part `part` of `parts` starts, if `count` things are shared out in groups. */
static int64_t part_start(int64_t count, int64_t group, int64_t part, int64_t parts) {
    return wk_min(count, wk_ceil_div(count, group) * part / parts * group);
}

static void run_task(void *context, int64_t number, int worker) {
    product_calls *all = context;
    int64_t index = number;
    const int which = find_product(all->ends, &index);
    const wk_quantized_product *product = &all->products[which];
    const wk_kernel_operands *operands = &all->operands[which];
    const wk_weight_type type = product->type;
    const int64_t down = all->row_parts[which], across = all->column_parts[which], part = index % across;
    const int64_t item = index / across / down, band = index / across % down;
    const int64_t top = part_start(product->rows, tile_rows(product), band, down);
    const char *weight = (const char *)operands->second + item * wk_weight_bytes(type);
    char *scratch = wk_worker_scratch(all->workspace, worker);
    const product_task task = {product,
                               operands,
                               item * product->rows + top,
                               part_start(product->rows, tile_rows(product), band + 1, down) - top,
                               part_start(wk_strip_count(type), stream_count(product), part, across),
                               part_start(wk_strip_count(type), stream_count(product), part + 1, across),
                               weight + wk_strip_offset(type, 0),
                               wk_strip_offset(type, 1) - wk_strip_offset(type, 0),
                               unpacked_bytes(product) ? (unpacked_run *)scratch : NULL,
                               (source_run *)(scratch + unpacked_bytes(product))};
    if (all->workers[worker].rows != number - part + 1) round_rows(&task, weight);
    all->workers[worker].rows = number - part + 1;
    if (down == 1)
        wk_note_stream(weight + wk_strip_offset(type, task.start),
                       (size_t)(wk_strip_offset(type, task.end) - wk_strip_offset(type, task.start)));
    multiply_strips(&task);
    const int64_t column = task.start * WK_STRIP_COLUMNS;
    wk_activate(&operands->epilogue, operands->result + task.first * type.columns + column, task.rows,
                wk_min(type.columns, task.end * WK_STRIP_COLUMNS) - column, type.columns);
}

/* Returns the number of tasks. */
static __attribute__((noinline)) int64_t cut(product_calls *all, int count,
                                             const wk_quantized_product *products, int64_t threads) {
    int64_t tasks = 0;
    for (int i = 0; i < count; i++) {
        const wk_quantized_product *product = &products[i];
        int64_t rows = product->rows, most = most_task_rows(product);
        int64_t down = all->row_parts[i] = wk_ceil_div(rows, most);
        int64_t worthwhile = wk_tasks_worth(
            wk_min(rows, most) * product->type.channels * product->type.columns, TASK_PRODUCTS, threads);
        if (rows == 1) worthwhile = wk_min(worthwhile, wk_max(threads, worthwhile / LONG_TASK));
        int64_t across = wk_min(wk_ceil_div(8 * threads, product->batch * down), worthwhile);
        all->column_parts[i] = wk_max(1, wk_min(across > threads ? across / threads * threads : across,
                                                wk_strip_count(product->type) / stream_count(product)));
        all->ends[i] = tasks += product->batch * down * all->column_parts[i];
    }
    return tasks;
}

static int64_t count_tasks(int count, const wk_quantized_product *products, int threads) {
    product_calls all;
    return cut(&all, count, products, threads);
}

static void multiply(int count, const wk_quantized_product *products, const wk_kernel_operands *operands,
                     const wk_workspace *workspace) {
    product_calls all;
    all.products = products, all.operands = operands, all.workspace = workspace;
    const int64_t threads = workspace->target.threads, tasks = cut(&all, count, products, threads);
    for (int worker = 0; worker < threads; worker++) all.workers[worker].rows = 0;
    for (int i = 0; i < count && wk_places_weights(workspace->team); i++)
        if (products[i].batch * all.row_parts[i] == 1)
            wk_place_weight(workspace->team, operands[i].second, (size_t)wk_weight_bytes(products[i].type),
                            all.ends[i] - all.column_parts[i], all.ends[i], tasks);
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

const wk_weight_reader_kernel WK_PER_ISA(wk_weight_reader) = {product_scratch, count_tasks, multiply,
                                                              dequantize};
