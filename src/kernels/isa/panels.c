#include "kernels/isa/panels.h"
#include "kernels/isa/finish.h"

/* Reads `count` runs of `length` floats, `stride` apart; square[i] gets the i-th float of each run. */
WK_INLINE void load_transposed(vec square[LANES], const float *from, int64_t stride, int count, int length) {
    WK_UNROLL for (int i = 0; i < LANES; i++) square[i] =
        i < count ? load_lanes(from + i * stride, length) : vec_zero();
    vec_transpose(square);
}

/* Where the elements of a run go, when the run is [outer][inner]. */
typedef struct {
    int64_t inner, inner_stride, outer_stride;
} run_places;

/* Makes a vector of the i-th floats of `count` runs, for each i below `length`. */
static void transpose_runs(float *to, run_places places, const float *from, int64_t stride, int count,
                           int64_t length) {
    vec square[LANES];
    int64_t done = 0;
    if (places.inner == 1 && count == LANES) {
        for (; done + LANES <= length; done += LANES) {
            load_transposed(square, from + done, stride, LANES, LANES);
            WK_UNROLL for (int i = 0; i < LANES; i++)
                vec_store(to + (done + i) * places.outer_stride, square[i]);
        }
    }
    int64_t inner = 0, outer = done * places.outer_stride;
    for (; done < length; done += LANES) {
        int lanes = (int)wk_min(LANES, length - done);
        if (count == LANES && lanes == LANES)
            load_transposed(square, from + done, stride, LANES, LANES);
        else
            load_transposed(square, from + done, stride, count, lanes);
        WK_UNROLL for (int i = 0; i < LANES; i++) {
            if (i >= lanes) break;
            vec_store(to + outer + inner * places.inner_stride, square[i]);
            if (++inner == places.inner) inner = 0, outer += places.outer_stride;
        }
    }
}

static void transpose_matrix(float *to, run_places places, const float *from, int64_t length, int64_t columns,
                             int64_t column_stride) {
    for (int64_t column = 0; column < columns; column += LANES)
        transpose_runs(to + column, places, from + column * column_stride, column_stride,
                       (int)wk_min(LANES, columns - column), length);
}

void wk_copy_matrix(float *to, int64_t to_stride, const float *from, int64_t rows, int64_t columns,
                    int64_t row_stride, int64_t column_stride) {
    if (column_stride != 1 && row_stride == 1) {
        transpose_matrix(to, (run_places){1, 0, to_stride}, from, rows, columns, column_stride);
        return;
    }
    for (int64_t row = 0; row < rows; row++, to += to_stride) {
        const float *source = from + row * row_stride;
        int64_t column = 0;
        if (column_stride == 1) {
            for (; column + LANES <= columns; column += LANES)
                vec_store(to + column, vec_load(source + column));
        }
        if (columns % LANES) vec_store(to + columns / LANES * LANES, vec_zero());
        for (; column < columns; column++) to[column] = source[column * column_stride];
    }
}

static bool taps_are_contiguous(const wk_product *product) {
    return wk_product_taps(product) > 1 && (product->x.taps == 1 || product->weight.x == 1) &&
           (product->y.taps == 1 || product->weight.y == product->x.taps);
}

static void pack_panel(const wk_product *product, const float *from, int64_t channels, int64_t columns,
                       float *to) {
    int64_t taps = wk_product_taps(product), width = wk_round_up(columns, LANES),
            tap_floats = channels * width;
    int64_t channel_stride = product->weight.channel, column_stride = product->weight.column;
    if (taps_are_contiguous(product) && channel_stride == taps) {
        transpose_matrix(to, (run_places){taps, tap_floats, width}, from, channels * taps, columns,
                         column_stride);
    } else if (taps_are_contiguous(product)) {
        for (int64_t channel = 0; channel < channels; channel++)
            wk_copy_matrix(to + channel * width, tap_floats, from + channel * channel_stride, taps, columns,
                           1, column_stride);
    } else {
        for (int64_t y = 0; y < product->y.taps; y++) {
            for (int64_t x = 0; x < product->x.taps; x++, to += tap_floats)
                wk_copy_matrix(to, width, from + y * product->weight.y + x * product->weight.x, channels,
                               columns, channel_stride, column_stride);
        }
    }
}

static int64_t raw_offset(const wk_product *product, const weight_block *block) {
    return block->group * product->weight.group + block->channel * product->weight.channel +
           block->column * product->weight.column;
}

static int64_t packed_offset(const wk_product *product, const weight_block *block) {
    int64_t group = packed_groups(product) == 1 ? 0 : block->group;
    int64_t slice = (group * product->channels + block->channel) * wk_round_up(product->columns, LANES);
    return (slice + block->column * block->channels) * wk_product_taps(product);
}

static void pack_block(const wk_product *product, const float *weight, const weight_block *block, float *to) {
    const float *from = weight + raw_offset(product, block);
    int64_t depth = block->channels * wk_product_taps(product);
    for (int64_t column = 0; column < block->columns; column += TILE_COLUMNS)
        pack_panel(product, from + column * product->weight.column, block->channels,
                   wk_min(TILE_COLUMNS, block->columns - column), to + column * depth);
}

typedef struct {
    const wk_product *product;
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
    pack_block(product, job->weight, &block, job->packed + packed_offset(product, &block));
}

void wk_pack_weight(const wk_product *product, const float *weight, float *packed, wk_team *team) {
    int64_t slice = slice_channels(product);
    packing job = {product,
                   weight,
                   packed,
                   slice,
                   wk_ceil_div(product->channels, slice),
                   wk_ceil_div(product->columns, TILE_COLUMNS)};
    wk_parallel(team, packed_groups(product) * job.slices * job.panels, pack_task, &job);
}

const float *wk_fetch_block(const wk_product *product, const wk_kernel_operands *operands,
                            const weight_block *block, float *buffer) {
    if (operands->packed) return operands->packed + packed_offset(product, block);
    pack_block(product, operands->second, block, buffer);
    return buffer;
}

/* Exact for row-major and channels-last weights, and harmless for others. */
prefetcher wk_block_prefetcher(const wk_product *product, const wk_kernel_operands *operands,
                               const weight_block *block) {
    int64_t taps = wk_product_taps(product);
    if (operands->packed)
        return prefetch_runs(operands->packed + packed_offset(product, block), 1,
                             taps * block->channels * wk_round_up(block->columns, LANES), 0);
    const float *first = operands->second + raw_offset(product, block);
    int64_t run_taps = taps_are_contiguous(product) ? taps : 1, runs = taps / run_taps;
    if (product->weight.channel == run_taps)
        return prefetch_runs(first, block->columns * runs, block->channels * run_taps,
                             product->weight.column / runs);
    if (product->weight.column == run_taps)
        return prefetch_runs(first, block->channels * runs, block->columns * run_taps,
                             product->weight.channel / runs);
    return (prefetcher){0};
}
