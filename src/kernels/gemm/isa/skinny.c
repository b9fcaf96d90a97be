/* Products with so few rows that reading the weight is all the work. The weight is multiplied where it lies,
 * in the order that it lies in, and the sums are those of the direct method.
 *
 * It serves up to 6 rows, or 12 with a row-major weight that is not packed ahead. A Linear weight is
 * transposed in registers, each lane reading a stream of its own. Threads share a large row-major one by
 * slices of rows. */
#include "base/team/shares.h"
#include "base/team/streams.h"
#include "kernels/gemm/isa/blocks.h"
#include "kernels/gemm/isa/methods.h"
#include "kernels/gemm/isa/tiles.h"
#include "kernels/vec/transpose.h"

enum {
    STRIP = 16, /* columns */
    STRIP_VECTORS = STRIP / LANES,
    NARROW_STRIP = LANES > 8 ? LANES : 8,
    CACHED_FLOATS = 512 << 10, /* a weight of this size is likely to be in a cache */
    SUM_FLOATS = 4096,         /* stay in L1 */
    STREAMS = 8,               /* rows of a weight that are read side by side */
    SPREAD_COLUMNS = 512,      /* bounds the columns that a strip's lanes are spread over */
    AHEAD_BYTES = 512,         /* in each stream */
    TASK_FLOATS = 32 << 10,    /* of weights; fewer are not worth another thread */
};

/* A Linear's weight: each column's channels are contiguous. */
static bool is_transposed(const wk_product *product) { return product->weight.column != 1; }

static bool skinny_suits(const wk_product *product) {
    if (!wk_product_is_pointwise(product) || product->source.channel != 1) return false;
    if (is_transposed(product)) return product->weight.channel == 1 && wk_product_rows(product) <= TILE_ROWS;
    return wk_product_rows(product) <= 2 * TILE_ROWS;
}

/* One slice of the channels, for some strips. Sums are [row][column], and are added to. */
typedef struct {
    const float *source;
    const void *weight;
    int64_t source_stride, weight_stride, depth, columns;
    float *sums;
    int64_t sum_stride;
    wk_dtype dtype; /* of the weight */
    int64_t slice;  /* a transposed float32 weight may have several, and its sums are overwritten */
} skinny_job;

WK_INLINE void move_sums(int rows, int vectors, vec *sums, float *memory, int64_t stride, bool stores) {
    WK_UNROLL for (int i = 0; i < rows * vectors; i++) {
        float *at = memory + i / vectors * stride + (int64_t)(i % vectors) * LANES;
        if (stores)
            vec_store(at, sums[i]);
        else
            sums[i] = vec_load(at);
    }
}

WK_INLINE void multiply_plain(wk_dtype dtype, int rows, skinny_job job) {
    const float *sources[TILE_ROWS];
    WK_UNROLL for (int r = 0; r < rows; r++) sources[r] = job.source + r * job.source_stride;
    const int64_t size = dtype == WK_F32 ? 4 : 2, lead = wk_min(AHEAD_BYTES / size, job.columns);
    for (int64_t column = 0; column < job.columns; column += STRIP) {
        /* Past the end of these rows come the next. */
        const int64_t ahead =
            size * (lead + (column + lead < job.columns ? 0 : STREAMS * job.weight_stride - job.columns));
        vec sums[TILE_ROWS * STRIP_VECTORS];
        move_sums(rows, STRIP_VECTORS, sums, job.sums + column, job.sum_stride, false);
        for (int64_t k = 0; k < job.depth; k++) {
            const void *weights = element_at(dtype, job.weight, k * job.weight_stride + column);
            prefetch_address((intptr_t)weights + ahead);
            WK_UNROLL for (int64_t v = 0; v < STRIP_VECTORS; v++) {
                vec weight = vec_load_as(dtype, element_at(dtype, weights, v * LANES));
                WK_UNROLL for (int64_t r = 0; r < rows; r++)
                    accumulate(&sums[r * STRIP_VECTORS + v], vec_splat(sources[r][k]), weight);
            }
        }
        move_sums(rows, STRIP_VECTORS, sums, job.sums + column, job.sum_stride, true);
    }
}

/* `vectors` vectors of columns, a whole number of lines deep. Each line is used up before the next is
 * touched, because all the columns' lines may share one set of the cache. The source is interleaved. */
WK_INLINE void multiply_transposed(int rows, int vectors, skinny_job job) {
    vec sums[TILE_ROWS * STRIP_VECTORS], totals[TILE_ROWS * STRIP_VECTORS], weights[ACROSS];
    for (int64_t start = 0; start < job.depth; start += job.slice) {
        WK_UNROLL for (int i = 0; i < rows * vectors; i++) sums[i] = vec_zero();
        for (int64_t line = start, end = wk_min(job.depth, start + job.slice); line < end;
             line += WK_LINE_FLOATS) {
            WK_UNROLL for (int64_t v = 0; v < vectors; v++) {
                const float *first = (const float *)job.weight + v * LANES * job.weight_stride + line;
                WK_UNROLL for (int64_t i = 0; i < LANES; i++)
                    prefetch_address((intptr_t)(first + i * job.weight_stride) + AHEAD_BYTES);
                WK_UNROLL for (int k = 0; k < WK_LINE_FLOATS; k++) {
                    if (k % ACROSS == 0) load_across(weights, first + k, job.weight_stride);
                    WK_UNROLL for (int64_t r = 0; r < rows; r++) accumulate(
                        &sums[r * vectors + v], vec_splat(job.source[line * rows + r * WK_LINE_FLOATS + k]),
                        weights[k % ACROSS]);
                }
            }
        }
        if (start) {
            move_sums(rows, vectors, totals, job.sums, job.sum_stride, false);
            WK_UNROLL for (int i = 0; i < rows * vectors; i++) sums[i] += totals[i];
        }
        move_sums(rows, vectors, sums, job.sums, job.sum_stride, true);
    }
}

/* A transposition of 16 by 16 is too much code to repeat for each dtype and number of rows. */
#if ACROSS > 4
static __attribute__((noinline)) void load_words(vec words[ACROSS], const float *from, int64_t stride) {
    load_across(words, from, stride);
}
#else
#define load_words load_across
#endif

/* The same for halves, which are transposed in pairs. A line of them meets two lines of the source. */
WK_INLINE void multiply_transposed_halves(wk_dtype dtype, int rows, int vectors, skinny_job job) {
    const int64_t stride = job.weight_stride / 2;
    vec sums[TILE_ROWS * STRIP_VECTORS], words[ACROSS], pair[2];
    move_sums(rows, vectors, sums, job.sums, job.sum_stride, false);
    for (int64_t word = 0; 2 * word < job.depth; word += ACROSS) {
        const float *first = (const float *)job.weight + word;
        const float *source =
            job.source + 2 * word / WK_LINE_FLOATS * WK_LINE_FLOATS * rows + 2 * word % WK_LINE_FLOATS;
        /* Each step asks for its share of the columns' later lines. */
        const int64_t columns = (int64_t)vectors * LANES, share = columns * ACROSS / WK_LINE_FLOATS;
        intptr_t ahead = (intptr_t)(first + word % WK_LINE_FLOATS / ACROSS * share * stride) + AHEAD_BYTES;
        WK_UNROLL for (int64_t i = 0; i < share; i++) prefetch_address(ahead + 4 * i * stride);
        WK_UNROLL for (int64_t v = 0; v < vectors; v++) {
            load_words(words, first + v * LANES * stride, stride);
#pragma GCC unroll 8
            for (int64_t k = 0; k < 2 * (int64_t)ACROSS; k++) {
                if (k % 2 == 0) widen_pairs(dtype, words[k / 2], pair);
                WK_UNROLL for (int64_t r = 0; r < rows; r++) accumulate(
                    &sums[r * vectors + v],
                    vec_splat(source[(k / WK_LINE_FLOATS * rows + r) * WK_LINE_FLOATS + k % WK_LINE_FLOATS]),
                    pair[k % 2]);
            }
        }
    }
    move_sums(rows, vectors, sums, job.sums, job.sum_stride, true);
}

WK_INLINE void add_transposed_halves(wk_dtype dtype, int64_t rows, skinny_job job) {
    if (job.columns > NARROW_STRIP) {
        multiply_transposed_halves(dtype, 1, STRIP_VECTORS, job);
        return;
    }
    WK_UNROLL for (int constant = 1; constant <= TILE_ROWS; constant++) {
        if (rows == constant) multiply_transposed_halves(dtype, constant, NARROW_STRIP / LANES, job);
    }
}

/* STREAMS channels at a time, so that wide rows are read from end to end. */
static void add_plain(int64_t rows, skinny_job job) {
    int64_t step = job.columns > 4 * STRIP ? STREAMS : job.depth;
    for (int64_t k = 0; k < job.depth; k += step) {
        for (int64_t row = 0, count; row < rows; row += count) {
            skinny_job part = job;
            part.source += row * job.source_stride + k;
            part.weight = element_at(job.dtype, job.weight, k * job.weight_stride);
            part.sums += row * job.sum_stride;
            part.depth = wk_min(step, job.depth - k);
            count = next_tile_rows(rows - row);
            WK_UNROLL for (int constant = 1; constant <= TILE_ROWS; constant++) {
                if (count == constant)
                    WITH_CONSTANT_DTYPE(job.dtype, dtype, multiply_plain(dtype, constant, part));
            }
        }
    }
}

/* Memory is fastest with few streams, but one row of a cached weight needs more to hide the FMAs' latency. */
static void add_transposed(int64_t rows, skinny_job job) {
    if (job.dtype != WK_F32) {
        if (job.dtype == WK_F16)
            add_transposed_halves(WK_F16, rows, job);
        else
            add_transposed_halves(WK_BF16, rows, job);
        return;
    }
    if (job.columns > NARROW_STRIP) {
        multiply_transposed(1, STRIP_VECTORS, job);
        return;
    }
    WK_UNROLL for (int constant = 1; constant <= TILE_ROWS; constant++) {
        if (rows == constant) multiply_transposed(constant, NARROW_STRIP / LANES, job);
    }
}

typedef struct {
    const wk_product *product;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
    int64_t rows, slice, task_columns, parts;
    int64_t width; /* of a block */
    int64_t apart; /* how many slices are tasks of their own, or 1 */
} skinny_call;

typedef struct {
    skinny_call calls[WK_MOST_PRODUCTS];
    int64_t ends[WK_MOST_PRODUCTS];
} skinny_calls;

typedef struct {
    const float *first, *interleaved;
    int64_t stride;
} float_source;

/* Whatever doesn't fill a strip, or a line of one, is copied into a padded strip first. */
static void sum_block(const skinny_call *call, typed_matrix weight, int64_t channel,
                      const float_source *source, float *sums) {
    const wk_product *product = call->product;
    int64_t k = 0, column = 0;
    skinny_job job = {source->first + channel,
                      weight.first,
                      source->stride,
                      .sums = sums,
                      .sum_stride = wk_max(STRIP, call->width),
                      .dtype = weight.dtype,
                      .slice = call->slice};
    memset(sums, 0, sizeof(float) * (size_t)(call->rows * job.sum_stride));
    if (!is_transposed(product)) {
        job.weight_stride = weight.row_stride;
        job.depth = weight.rows;
        job.columns = column = weight.columns / STRIP * STRIP;
        add_plain(call->rows, job);
    } else if (weight.columns == call->width &&
               (!product->half || holds_words(weight.first, weight.column_stride))) {
        int64_t unit = product->half ? wk_max(WK_LINE_FLOATS, 2 * (int64_t)ACROSS) : WK_LINE_FLOATS;
        job.weight_stride = weight.column_stride;
        job.depth = k = weight.rows / unit * unit;
        job.columns = call->width;
        job.source = source->interleaved + channel * call->rows;
        add_transposed(call->rows, job);
    }
    if (k == weight.rows || column == weight.columns) return;
    float *strip = sums + SUM_FLOATS;
    weight = some_columns(some_rows(weight, k, weight.rows), column, weight.columns);
    if (weight.columns < STRIP) memset(strip, 0, sizeof(float) * STRIP * (size_t)weight.rows);
    wk_widen_matrix(strip, STRIP, &weight);
    add_plain(call->rows, (skinny_job){source->first + channel + k, strip, source->stride, STRIP, weight.rows,
                                       STRIP, sums + column, job.sum_stride, WK_F32, 0});
}

/* A group's source as floats. Its whole lines are also laid out as [line][row][channel], so that one pointer
 * walks all rows. */
static float_source prepare_source(const skinny_call *call, int64_t group, float *scratch) {
    const wk_product *product = call->product;
    typed_matrix rows = source_rows(product, call->operands, group, 0, call->rows);
    float_source source = {rows.first, NULL, rows.row_stride};
    if (product->half_source) {
        source = (float_source){scratch, NULL, wk_round_up(product->channels, WK_LINE_FLOATS)};
        wk_widen_matrix(scratch, source.stride, &rows);
        scratch += call->rows * source.stride;
    }
    source.interleaved = call->rows > 1 && is_transposed(product) ? scratch : source.first;
    for (int64_t row = 0; source.interleaved != source.first && row < call->rows; row++)
        wk_copy_matrix(scratch + row * WK_LINE_FLOATS, call->rows * WK_LINE_FLOATS,
                       source.first + row * source.stride, product->channels / WK_LINE_FLOATS, WK_LINE_FLOATS,
                       WK_LINE_FLOATS, 1);
    return source;
}

static weight_block slice_block(const skinny_call *call, weight_block whole, int64_t channel) {
    whole.channel = channel, whole.channels = wk_min(call->slice, call->product->channels - channel);
    return whole;
}

static void deliver(const skinny_call *call, const weight_block *block, const float *sums, int64_t stride) {
    const wk_product *product = call->product;
    tile_job job =
        block_job(product, block, (block_panels){0}, call->operands->result, &call->operands->epilogue);
    for (int64_t row = 0; row < call->rows; row++)
        wk_deliver_row(&job, sums + row * stride, row * product->result.pixel, 0);
}

static void sum_slices(const skinny_call *call, typed_matrix weight, const float_source *source, float *sums,
                       float *totals) {
    for (int64_t channel = 0; channel < weight.rows; channel += call->slice) {
        sum_block(call, some_rows(weight, channel, wk_min(weight.rows, channel + call->slice)), channel,
                  source, sums);
        for (int64_t i = 0; i < call->rows * STRIP; i += LANES)
            vec_store(totals + i, channel ? vec_load(sums + i) + vec_load(totals + i) : vec_load(sums + i));
    }
}

/* Some whole strips of a transposed weight, or one that is not whole. Neighbouring lanes take columns that
 * lie apart, so that each reads one long stream: memory then delivers a quarter more. Nothing waits for a
 * strip's sums until all strips are done, so that the streams do not pause. */
static void multiply_spread(const skinny_call *call, weight_block block, const float_source *source,
                            float *sums) {
    const int64_t strips = wk_ceil_div(block.columns, call->width), lanes = block.columns / strips;
    const int64_t strip_floats = call->rows * STRIP;
    float *by_strip = sums + TILE_ROWS * STRIP, totals[SPREAD_COLUMNS];
    const typed_matrix whole = block_matrix(call->product, call->operands->second, &block);
    const bool has_whole_lines =
        whole.dtype == WK_F32 && lanes == call->width && whole.rows % WK_LINE_FLOATS == 0;
    for (int64_t strip = 0; strip < strips; strip++) {
        typed_matrix weight = some_columns(whole, strip, strip + lanes);
        weight.column_stride *= strips;
        float *own = by_strip + strip * strip_floats;
        if (has_whole_lines)
            add_transposed(call->rows,
                           (skinny_job){source->interleaved, weight.first, 0, weight.column_stride,
                                        weight.rows, lanes, own, STRIP, WK_F32, call->slice});
        else
            sum_slices(call, weight, source, sums, own);
    }
    const wk_product *product = call->product;
    tile_job job =
        block_job(product, &block, (block_panels){0}, call->operands->result, &call->operands->epilogue);
    for (int64_t row = 0; row < call->rows; row++) {
        for (int64_t lane = 0; lane < lanes; lane++)
            for (int64_t strip = 0; strip < strips; strip++)
                totals[lane * strips + strip] = by_strip[strip * strip_floats + row * STRIP + lane];
        wk_deliver_row(&job, totals, row * product->result.pixel, 0);
    }
}

/* All the channels of a part's columns. */
static weight_block part_block(const skinny_call *call, int64_t part) {
    int64_t first = part % call->parts * call->task_columns;
    return (weight_block){part / call->parts, 0, call->product->channels, first,
                          wk_min(call->task_columns, call->product->columns - first)};
}

static void activate(const skinny_call *call, const weight_block *block) {
    const wk_product *product = call->product;
    wk_activate(&call->operands->epilogue,
                call->operands->result + block->group * product->result.group + block->column, call->rows,
                block->columns, product->result.pixel);
}

/* Where a slice that is a task of its own leaves its sums. */
static float *kept_sums(const skinny_call *call, int64_t task) {
    return (float *)call->workspace->shared + task * call->rows * call->width;
}

static void run_task(void *context, int64_t index, int worker) {
    const skinny_calls *all = context;
    const skinny_call *call = &all->calls[find_product(all->ends, &index)];
    const wk_product *product = call->product;
    const weight_block whole = part_block(call, call->apart > 1 ? index % call->parts : index);
    float *sums = wk_worker_scratch(call->workspace, worker);
    float_source source = prepare_source(call, whole.group, sums + SUM_FLOATS + STRIP * call->slice);
    if (call->apart > 1) {
        weight_block block = slice_block(call, whole, index / call->parts * call->slice);
        sum_block(call, block_matrix(product, call->operands->second, &block), block.channel, &source, sums);
        memcpy(kept_sums(call, index), sums, sizeof(float) * (size_t)(call->rows * call->width));
        return;
    }
    if (is_transposed(product)) {
        if (product->weight.column == product->channels)
            wk_note_stream(block_matrix(product, call->operands->second, &whole).first,
                           (size_t)(whole.columns * product->channels) * (product->half ? 2 : 4));
        for (weight_block block = whole; block.column < whole.column + whole.columns;
             block.column += block.columns) {
            int64_t left = whole.column + whole.columns - block.column;
            int64_t room = (SUM_FLOATS / STRIP - TILE_ROWS) / call->rows;
            int64_t strips = wk_min(wk_min(SPREAD_COLUMNS, left) / call->width, room);
            /* With an odd number of strips, fewer streams share a set of the cache. */
            block.columns = strips ? ((strips - 1) | 1) * call->width : left;
            multiply_spread(call, block, &source, sums);
        }
    } else {
        for (int64_t channel = 0; channel < product->channels; channel += call->slice) {
            weight_block block = slice_block(call, whole, channel);
            sum_block(call, block_matrix(product, call->operands->second, &block), channel, &source, sums);
            deliver(call, &block, sums, call->width);
        }
    }
    activate(call, &whole);
}

static void add_slices_task(void *context, int64_t part, int worker) {
    (void)worker;
    const skinny_call *call = context;
    const weight_block whole = part_block(call, part);
    for (int64_t slice = 0; slice < call->apart; slice++) {
        weight_block block = slice_block(call, whole, slice * call->slice);
        deliver(call, &block, kept_sums(call, slice * call->parts + part), call->width);
    }
    activate(call, &whole);
}

/* Threads share a large row-major weight by slices before they cut its rows, since whole rows stream faster.
 * That takes the shared scratch, which only a product that runs alone has. */
static skinny_call plan_call(const wk_product *product, int64_t threads, bool is_alone) {
    skinny_call call = {product, .rows = wk_product_rows(product), .slice = slice_channels(product),
                        .apart = 1};
    const int64_t strips = wk_ceil_div(product->columns, STRIP),
                  floats = product->groups * product->columns * product->channels;
    int64_t parts = wk_ceil_div(is_transposed(product) ? 4 * threads : threads, product->groups);
    parts =
        wk_max(1, wk_min(parts, wk_tasks_worth(product->columns * product->channels, TASK_FLOATS, threads)));
    if (!is_transposed(product)) {
        if (is_alone && parts > 1 && product->groups == 1 && floats > CACHED_FLOATS) {
            int64_t wanted = parts;
            call.apart = wk_ceil_div(product->channels, call.slice);
            for (parts = 1; parts * call.apart % wanted;) parts++;
        }
        parts = wk_round_up(wk_ceil_div(strips, SUM_FLOATS / STRIP / call.rows), parts);
    }
    call.task_columns = call.width = wk_ceil_div(strips, parts) * STRIP;
    if (is_transposed(product)) {
        call.width = call.rows == 1 && (floats <= CACHED_FLOATS || product->half) ? STRIP : NARROW_STRIP;
        /* An odd number of strips is one block, but three for two would leave a third of the threads idle. */
        int64_t count = wk_ceil_div(product->columns, parts * call.width);
        call.task_columns = (count == 2 ? count : count | 1) * call.width;
    }
    call.parts = wk_ceil_div(product->columns, call.task_columns);
    return call;
}

static wk_scratch skinny_scratch(const wk_product *product, int threads) {
    const skinny_call call = plan_call(product, threads, true);
    int64_t copies = (is_transposed(product) + product->half_source) * call.rows *
                     wk_round_up(product->channels, WK_LINE_FLOATS);
    int64_t kept = call.apart > 1 ? call.apart * call.parts * call.rows * call.width : 0;
    return (wk_scratch){sizeof(float) * (size_t)kept,
                        sizeof(float) * (size_t)(SUM_FLOATS + STRIP * call.slice + copies)};
}

/* Returns whether they are worth a team. */
static bool plan_calls(skinny_calls *all, int count, const wk_product *products, int threads) {
    int64_t tasks = 0, floats = 0;
    for (int i = 0; i < count; i++) {
        const skinny_call call = all->calls[i] = plan_call(&products[i], threads, count == 1);
        all->ends[i] = tasks += products[i].groups * call.parts * call.apart;
        floats += products[i].groups * products[i].columns * products[i].channels;
    }
    return floats >= TASK_FLOATS;
}

int64_t wk_skinny_tasks(int count, const wk_product *products, int threads) {
    skinny_calls all;
    const bool is_shared = plan_calls(&all, count, products, threads);
    return all.calls[0].apart > 1 ? 0 : is_shared ? all.ends[count - 1] : 1;
}

static void run_skinny(int count, const wk_product *products, const wk_kernel_operands *operands,
                       const wk_workspace *workspace) {
    skinny_calls all;
    const bool is_shared = plan_calls(&all, count, products, workspace->target.threads);
    const int64_t tasks = all.ends[count - 1];
    for (int i = 0; i < count; i++) all.calls[i].operands = &operands[i], all.calls[i].workspace = workspace;
    for (int i = 0; i < count && wk_places_weights(workspace->team); i++) {
        const wk_product *product = &products[i];
        /* Tasks take a transposed weight by columns, and slices that are apart by rows. */
        const int64_t elements = is_transposed(product)   ? product->columns * product->weight.column
                                 : all.calls[i].apart > 1 ? product->channels * product->weight.channel
                                                          : 0;
        if (product->groups == 1 && elements == product->columns * product->channels)
            wk_place_weight(workspace->team, operands[i].second, (size_t)elements * (product->half ? 2 : 4),
                            i ? all.ends[i - 1] : 0, all.ends[i], tasks);
    }
    wk_parallel(is_shared ? workspace->team : NULL, tasks, run_task, &all);
    if (count == 1 && all.calls[0].apart > 1)
        wk_parallel(workspace->team, all.calls[0].parts, add_slices_task, all.calls);
}

const product_method wk_skinny_method = {skinny_suits, NULL, NULL, skinny_scratch, run_skinny};
