/* A float16 or bfloat16 weight is widened as each block is packed, and gives the bits of the widened weight.
 * It is never packed ahead, since that would double its size. */
#include "kernels/gemm/isa/panels.h"
#include "kernels/gemm/isa/pairs.h"
#include "kernels/vec/finish.h"
#include "kernels/vec/transpose.h"

/* to[i * to_stride + run] = from[run * stride + i], for LANES runs and each i below `length`. */
WK_INLINE void transpose_runs(float *to, int64_t to_stride, const float *from, int64_t stride,
                              int64_t length) {
    int64_t i = 0;
    for (; i + ACROSS <= length; i += ACROSS) {
        vec vectors[ACROSS];
        load_across(vectors, from + i, stride);
        WK_UNROLL for (int j = 0; j < ACROSS; j++) vec_store(to + (i + j) * to_stride, vectors[j]);
    }
    for (; i < length; i++) vec_store(to + i * to_stride, load_strided(from + i, stride));
}

/* The same for `count` runs, up to LANES. It is also the faster for runs that are short of one load across.
 */
static void transpose_ragged(float *to, int64_t to_stride, const float *from, int64_t stride, int64_t length,
                             int64_t count) {
    for (int64_t i = 0; i < length; i += LANES) {
        vec square[LANES];
        int lanes = (int)wk_min(LANES, length - i);
        WK_UNROLL for (int j = 0; j < LANES; j++) square[j] =
            j < count ? vec_load_first(from + j * stride + i, lanes) : vec_zero();
        vec_transpose(square);
        WK_UNROLL for (int j = 0; j < LANES; j++) {
            if (j < lanes) vec_store(to + (i + j) * to_stride, square[j]);
        }
    }
}

WK_INLINE void transpose_matrix(float *to, int64_t to_stride, const float *from, int64_t stride,
                                int64_t length, int64_t runs) {
    int64_t run = 0;
    for (; run + LANES <= runs && length >= ACROSS; run += LANES)
        transpose_runs(to + run, to_stride, from + run * stride, stride, length);
    for (; run < runs; run += LANES)
        transpose_ragged(to + run, to_stride, from + run * stride, stride, length, runs - run);
}

void wk_copy_matrix(float *to, int64_t to_stride, const float *from, int64_t rows, int64_t columns,
                    int64_t row_stride, int64_t column_stride) {
    if (column_stride != 1 && row_stride == 1) {
        transpose_matrix(to, to_stride, from, column_stride, rows, columns);
        return;
    }
    for (int64_t row = 0; row < rows; row++, to += to_stride) {
        const float *source = from + row * row_stride;
        int64_t column = 0;
        if (column_stride == 1) {
            for (; column + LANES <= columns; column += LANES)
                vec_store(to + column, vec_load(source + column));
            if (column < columns)
                vec_store(to + column, vec_load_first(source + column, (int)(columns - column)));
            continue;
        }
        if (columns % LANES) vec_store(to + columns / LANES * LANES, vec_zero());
        for (; column < columns; column++) to[column] = source[column * column_stride];
    }
}

static bool taps_are_contiguous(const wk_product *product) {
    return wk_product_taps(product) > 1 && (product->x.taps == 1 || product->weight.x == 1) &&
           (product->y.taps == 1 || product->weight.y == product->x.taps);
}

/* Where a panel's rows go, in floats. */
typedef struct {
    float *first;
    int64_t tap, channel;
} panel_places;

/* For a forward 3x3 weight in row-major order, whose runs are [channel][tap]. Returns how many channels it
 * packed. */
static int64_t pack_nine_taps(panel_places to, const float *from, int64_t stride, int64_t channels,
                              int64_t columns) {
    int64_t whole = channels / ACROSS * ACROSS;
    for (int64_t column = 0; column < columns; column += LANES) {
        for (int64_t channel = 0; channel < whole; channel += ACROSS) {
            const float *runs = from + column * stride + channel * 9;
            float *first = to.first + channel * to.channel + column;
            WK_UNROLL for (int i = 0; i < 9 * ACROSS; i += ACROSS) {
                vec vectors[ACROSS];
                load_across(vectors, runs + i, stride);
                WK_UNROLL for (int j = 0; j < ACROSS; j++)
                    vec_store(first + (i + j) % 9 * to.tap + (i + j) / 9 * to.channel, vectors[j]);
            }
        }
    }
    return whole;
}

/* For a row-major weight. 3x3 is by far the most common size, so its loops are unrolled. */
static void pack_contiguous_taps(const wk_product *product, panel_places to, const float *from,
                                 int64_t channels, int64_t columns) {
    int64_t taps = wk_product_taps(product), channel = 0;
    int64_t channel_stride = product->weight.channel, column_stride = product->weight.column;
    if (channel_stride == taps && to.channel == taps * to.tap) {
        wk_copy_matrix(to.first, to.tap, from, channels * taps, columns, 1, column_stride);
        return;
    }
    if (taps == 9 && channel_stride == 9 && columns % LANES == 0)
        channel = pack_nine_taps(to, from, column_stride, channels, columns);
    for (; channel < channels; channel++) {
        const float *runs = from + channel * channel_stride;
        if (taps == 9 && column_stride == 9)
            transpose_matrix(to.first + channel * to.channel, to.tap, runs, 9, 9, columns);
        else
            transpose_matrix(to.first + channel * to.channel, to.tap, runs, column_stride, taps, columns);
    }
}

static void pack_panel(const wk_product *product, panel_places to, const float *from, int64_t channels,
                       int64_t columns) {
    if (taps_are_contiguous(product)) {
        pack_contiguous_taps(product, to, from, channels, columns);
        return;
    }
    for (int64_t y = 0; y < product->y.taps; y++) {
        for (int64_t x = 0; x < product->x.taps; x++, to.first += to.tap)
            wk_copy_matrix(to.first, to.channel, from + y * product->weight.y + x * product->weight.x,
                           channels, columns, product->weight.channel, product->weight.column);
    }
}

static void pack_floats(const wk_product *product, panel_places to, const typed_matrix *from) {
    if (product->half)
        wk_widen_matrix(to.first, to.channel, from);
    else
        pack_panel(product, to, from->first, from->rows, from->columns);
}

/* A Linear's weight is narrowed first, which halves what must be transposed. Others are packed as floats, a
 * few channels at a time. */
static void pack_pairs(const wk_product *product, panel_places to, typed_matrix from) {
    _Alignas(vec) float staged[2 * MOST_PAIRED_TAPS * TILE_COLUMNS];
    const int64_t taps = wk_product_taps(product), width = to.channel;
    const bool narrows_first = taps == 1 && from.row_stride == 1;
    const int64_t step = taps == 1 ? 128 : MOST_PAIRED_TAPS / taps * 2;
    for (int64_t channel = 0; channel < from.rows; channel += step, to.first += step / 2 * width) {
        typed_matrix part = some_rows(from, channel, wk_min(from.rows, channel + step));
        if (narrows_first) {
            typed_matrix columns = transposed(part);
            wk_pair_columns(staged, step / 2, &columns);
            wk_copy_matrix(to.first, width, staged, channel_rows(product, part.rows), part.columns, 1,
                           step / 2);
            continue;
        }
        pack_floats(product, (panel_places){staged, part.rows * width, width}, &part);
        for (int64_t tap = 0; tap < taps; tap++)
            wk_pair_rows(to.first + tap * to.tap, staged + tap * part.rows * width, part.rows, width);
    }
}

static int64_t packed_offset(const wk_product *product, const weight_block *block) {
    int64_t group = packed_groups(product) == 1 ? 0 : block->group;
    int64_t slice =
        (group * channel_rows(product, product->channels) + channel_rows(product, block->channel)) *
        wk_round_up(product->columns, LANES);
    return (slice + block->column * channel_rows(product, block->channels)) * wk_product_taps(product);
}

static int64_t dense_tap_rows(const wk_product *product, row_order order, const weight_block *block) {
    return order == BY_TAP ? channel_rows(product, block->channels) : 1;
}

/* For a GEMM's row-major weight, whose rows may each lie in a page of their own and compete for a few of the
 * cache's sets: each is visited once for all whole panels. Returns how many columns those hold. */
static int64_t pack_dense_rows(float *to, const typed_matrix *from) {
    enum { ROWS_AHEAD = 16 };
    const int64_t whole = from->columns / TILE_COLUMNS * TILE_COLUMNS, rows = from->rows,
                  stride = from->row_stride;
    const float *first = from->first;
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t column = 0; column < whole; column += TILE_COLUMNS) {
            for (int64_t i = 0; i < TILE_COLUMNS; i += WK_LINE_FLOATS)
                prefetch_address((intptr_t)(first + row * stride + column + i) + 4 * stride * ROWS_AHEAD);
            WK_UNROLL for (int64_t i = 0; i < TILE_COLUMNS; i += LANES) vec_store(
                to + column * rows + row * TILE_COLUMNS + i, vec_load(first + row * stride + column + i));
        }
    }
    return whole;
}

static void pack_block(const wk_product *product, row_order order, int64_t tap_rows, const float *weight,
                       const weight_block *block, float *to) {
    typed_matrix from = block_matrix(product, weight, block);
    int64_t taps = wk_product_taps(product), rows = taps * (order == BY_TAP ? tap_rows : block->channels);
    bool has_dense_rows = taps == 1 && from.column_stride == 1 && !product->half && !product->pairs;
    for (int64_t column = has_dense_rows ? pack_dense_rows(to, &from) : 0; column < block->columns;
         column += TILE_COLUMNS) {
        int64_t columns = wk_min(TILE_COLUMNS, block->columns - column), width = wk_round_up(columns, LANES);
        panel_places places = {to + column * rows, tap_rows * width, order == BY_TAP ? width : taps * width};
        if (order == BY_CHANNEL && product->x.dilation < 0)
            places.first += (taps - 1) * width, places.tap = -width;
        typed_matrix panel = some_columns(from, column, column + columns);
        if (product->pairs)
            pack_pairs(product, places, panel);
        else
            pack_floats(product, places, &panel);
    }
}

typedef struct {
    const wk_product *product;
    row_order order;
    const float *weight;
    float *packed;
    int64_t slice, slices, panels;
} packing;

static void pack_task(void *context, int64_t index, int worker) {
    (void)worker;
    const packing *job = context;
    const wk_product *product = job->product;
    weight_block block = {.group = index / job->slices / job->panels,
                          .channel = index % job->slices * job->slice,
                          .column = index / job->slices % job->panels * TILE_COLUMNS};
    block.channels = wk_min(job->slice, product->channels - block.channel);
    block.columns = wk_min(TILE_COLUMNS, product->columns - block.column);
    pack_block(product, job->order, dense_tap_rows(product, job->order, &block), job->weight, &block,
               job->packed + packed_offset(product, &block));
}

void wk_pack_weight(const wk_product *product, row_order order, const float *weight, float *packed,
                    wk_team *team) {
    int64_t slice = slice_channels(product);
    packing job = {product,
                   order,
                   weight,
                   packed,
                   slice,
                   wk_ceil_div(product->channels, slice),
                   wk_ceil_div(product->columns, TILE_COLUMNS)};
    wk_parallel(team, packed_groups(product) * job.slices * job.panels, pack_task, &job);
}

block_panels wk_fetch_block(const wk_product *product, row_order order, const wk_kernel_operands *operands,
                            const weight_block *block, float *buffer) {
    int64_t tap_rows = dense_tap_rows(product, order, block);
    if (operands->packed) return (block_panels){operands->packed + packed_offset(product, block), tap_rows};
    /* All taps are written side by side, and a spare row keeps them out of one set of the cache. */
    if (taps_are_contiguous(product) && tap_rows % WK_LINE_FLOATS == 0) tap_rows++;
    pack_block(product, order, tap_rows, operands->second, block, buffer);
    return (block_panels){buffer, tap_rows};
}

/* Exact for row-major and channels-last weights, and harmless for others. */
prefetcher wk_block_prefetcher(const wk_product *product, const wk_kernel_operands *operands,
                               const weight_block *block) {
    int64_t taps = wk_product_taps(product);
    if (operands->packed)
        return prefetch_runs(
            (intptr_t)operands->packed + 4 * packed_offset(product, block), 1,
            taps * channel_rows(product, block->channels) * wk_round_up(block->columns, LANES), 0);
    intptr_t first = (intptr_t)block_matrix(product, operands->second, block).first;
    int halves = product->half != 0; /* lengths and strides count floats */
    int64_t run_taps = taps_are_contiguous(product) ? taps : 1, runs = taps / run_taps;
    if (product->weight.channel == run_taps)
        return prefetch_runs(first, block->columns * runs, block->channels * run_taps >> halves,
                             product->weight.column / runs >> halves);
    if (product->weight.column == run_taps)
        return prefetch_runs(first, block->channels * runs, block->columns * run_taps >> halves,
                             product->weight.channel / runs >> halves);
    return (prefetcher){0};
}
