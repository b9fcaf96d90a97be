/* Makes a source's bytes. */
#include "kernels/int8/isa/grids.h"

/* A row's channels fall into CHUNK classes, by their remainders. Up to so many classes may hold outliers,
 * which exceed the largest magnitude in the others by this factor. Shorter rows would not repay the search.
 */
enum { OUTLYING_CLASSES = 4, SHORTEST_WITH_OUTLIERS = 64 };
#define OUTLIER_FACTOR 1.5f
/* Keeps an excess below 2^20, so that a row's outliers cannot overflow a sum. */
#define LARGEST_OUTLIER 2048.0f

WK_INLINE extremes as_magnitudes(extremes found) {
    WK_UNROLL for (int v = 0; v < CHUNK_VECTORS; v++) found.low[v] &= INT32_MAX;
    return found;
}

WK_INLINE extremes find_extremes(const float *from, int64_t count) {
    extremes found = no_extremes();
    int64_t at = 0;
    for (; at + 2 * CHUNK <= count; at += 2 * CHUNK) {
        WK_UNROLL for (int64_t v = 0; v < CHUNK_VECTORS; v++) {
            vec first = vec_load(from + at + v * LANES), second = vec_load(from + at + CHUNK + v * LANES);
            found.high[v] = greater_signed(found.high[v], greater_signed((ivec)first, (ivec)second));
            found.low[v] = greater_unsigned(found.low[v], greater_unsigned((uvec)first, (uvec)second));
        }
    }
    if (at + CHUNK <= count) {
        WK_UNROLL for (int64_t v = 0; v < CHUNK_VECTORS; v++)
            include(&found, v, vec_load(from + at + v * LANES));
        at += CHUNK;
    }
    if (at < count) {
        WK_UNROLL for (int64_t v = 0; v < CHUNK_VECTORS; v++)
            include(&found, v, load_some(from, at + v * LANES, count));
    }
    return as_magnitudes(found);
}

WK_INLINE void start_grid(source_grid *grid, const grid_lanes *grids, int lane) {
    grid->scale = grids->scale[lane], grid->outlier_count = 0;
    grid->zero_point = (int32_t)(grids->shift[lane] - ROUNDER) - SOURCE_BIAS;
}

WK_INLINE void note_outliers(source_grid *grid, int64_t channel, ivec integers) {
    ivec excesses = (ivec)((uvec)integers - (uvec)vec_splat(ROUNDER)) & ~255;
    for (unsigned lanes = nonzero_lanes(excesses); lanes; lanes &= lanes - 1) {
        int lane = __builtin_ctz(lanes), slot = grid->outlier_count++ % MOST_OUTLIERS;
        grid->outliers[slot].channel = (int32_t)channel + lane, grid->outliers[slot].excess = excesses[lane];
    }
}

/* Writes whole chunks. `outliers` may be NULL, as a constant; their count can exceed what the list holds. */
WK_INLINE void round_values(uint8_t *to, const float *from, int64_t count, const grid_lanes *grids, int lane,
                            source_grid *outliers) {
    const vec inverse = vec_splat(grids->inverse[lane]), shift = vec_splat(grids->shift[lane]);
    ivec integers[CHUNK_VECTORS];
    int64_t at = 0;
    for (; at + CHUNK <= count; at += CHUNK) {
        WK_UNROLL for (int64_t v = 0; v < CHUNK_VECTORS; v++) {
            integers[v] = (ivec)(vec_load(from + at + v * LANES) * inverse + shift);
            if (outliers) note_outliers(outliers, at + v * LANES, integers[v]);
        }
        store_chunk(to + at, integers);
    }
    if (at == count) return;
    WK_UNROLL for (int64_t v = 0; v < CHUNK_VECTORS; v++) {
        integers[v] = (ivec)(load_some(from, at + v * LANES, count) * inverse + shift);
        if (outliers) note_outliers(outliers, at + v * LANES, integers[v]);
    }
    store_chunk(to + at, integers);
}

/* Lane r of the result is the greatest lane of rows[r]. */
WK_INLINE vec greatest_of_each(const vec given[LANES]) {
    vec rows[LANES];
    memcpy(rows, given, sizeof rows);
    vec_transpose(rows);
    WK_UNROLL for (int half = LANES / 2; half > 0; half /= 2) {
        WK_UNROLL for (int i = 0; i < half; i++) rows[i] =
            (vec)greater_signed((ivec)rows[i], (ivec)rows[i + half]);
    }
    return rows[0];
}

/* For each row, the largest magnitude that is no outlier's. */
static vec find_limits(vec magnitudes[CHUNK_VECTORS][LANES]) {
    vec ranked[OUTLYING_CLASSES + 1] = {0};
    for (int v = 0; v < CHUNK_VECTORS; v++) {
        vec_transpose(magnitudes[v]);
        for (int i = 0; i < LANES; i++) {
            vec entry = magnitudes[v][i];
            WK_UNROLL for (int rank = 0; rank <= OUTLYING_CLASSES; rank++) {
                vec lesser = vec_lesser(entry, ranked[rank]);
                ranked[rank] = vec_greater(entry, ranked[rank]), entry = lesser;
            }
        }
    }
    vec limit = ranked[OUTLYING_CLASSES], most = limit * OUTLIER_FACTOR;
    for (int rank = OUTLYING_CLASSES; rank-- > 0;)
        limit = vec_select(ranked[rank] <= most, ranked[rank], limit);
    return vec_greater(limit, ranked[0] / LARGEST_OUTLIER);
}

/* Up to LANES rows, whose grids are found side by side. */
WK_INLINE void quantize_rows(uint8_t *to, source_grid *grids, const float *const *rows,
                             const extremes *ranges, int count, const wk_product *product,
                             bool seeks_outliers) {
    const int64_t channels = product->channels, pitch = row_pitch(product);
    vec highs[LANES], lows[LANES], magnitudes[CHUNK_VECTORS][LANES];
    for (int r = 0; r < LANES; r++) {
        extremes found = ranges[r];
        WK_UNROLL for (int v = CHUNK_VECTORS; v-- > 0;) {
            if (seeks_outliers) magnitudes[v][r] = (vec)greater_signed(found.high[v], (ivec)found.low[v]);
        }
        WK_UNROLL for (int v = 1; v < CHUNK_VECTORS; v++) {
            found.high[0] = greater_signed(found.high[0], found.high[v]);
            found.low[0] = greater_unsigned(found.low[0], found.low[v]);
        }
        highs[r] = (vec)found.high[0], lows[r] = (vec)found.low[0];
    }
    const vec high = greatest_of_each(highs), low = greatest_of_each(lows);
    const grid_lanes whole = fit_grids(high, low);
    vec limit = seeks_outliers ? find_limits(magnitudes) : vec_zero();
    /* Further values may lie beyond the limit in the outliers' classes. If too many do, it is raised. */
    for (unsigned left = (1u << count) - 1; left; limit *= 2) {
        const grid_lanes trimmed = fit_grids(vec_lesser(high, limit), vec_lesser(low, limit));
        for (unsigned some = left; some; some &= some - 1) {
            const int r = __builtin_ctz(some);
            if (seeks_outliers && trimmed.scale[r] < whole.scale[r]) {
                start_grid(&grids[r], &trimmed, r);
                round_values(to + r * pitch, rows[r], channels, &trimmed, r, &grids[r]);
            } else {
                start_grid(&grids[r], &whole, r);
                round_values(to + r * pitch, rows[r], channels, &whole, r, NULL);
            }
            if (grids[r].outlier_count <= MOST_OUTLIERS) left ^= 1u << r;
        }
    }
}

/* Writes the row times the spreads and finds its extremes. Returns the row's product with the centres. */
static float apply_survey(float *to, extremes *range, const float *row, int64_t channels,
                          const channel_survey *survey) {
    enum { SUMS = 2 * CHUNK_VECTORS };
    vec sums[SUMS] = {0};
    extremes found = no_extremes();
    const channel_chunk *chunk = survey->chunks;
    int64_t k = 0;
    for (; k + 2 * CHUNK <= channels; k += 2 * CHUNK, chunk += 2) {
        WK_UNROLL for (int64_t v = 0; v < SUMS; v++) {
            const vec values = vec_load(row + k + v * LANES);
            sums[v] += values * vec_load(chunk[v / CHUNK_VECTORS].centres + v * LANES % CHUNK);
            const vec spread = values * vec_load(chunk[v / CHUNK_VECTORS].spreads + v * LANES % CHUNK);
            vec_store(to + k + v * LANES, spread);
            include(&found, v % CHUNK_VECTORS, spread);
        }
    }
    WK_UNROLL for (int v = 0; v < CHUNK_VECTORS; v++) sums[v] += sums[v + CHUNK_VECTORS];
    for (; k < channels; k += CHUNK, chunk++) {
        WK_UNROLL for (int64_t v = 0; v < CHUNK_VECTORS; v++) {
            const vec values = k + CHUNK <= channels ? vec_load(row + k + v * LANES)
                                                     : load_some(row, k + v * LANES, channels);
            sums[v] += values * vec_load(chunk->centres + v * LANES);
            const vec spread = values * vec_load(chunk->spreads + v * LANES);
            vec_store(to + k + v * LANES, spread);
            include(&found, v, spread);
        }
    }
    *range = as_magnitudes(found);
    /* In the same order on every instruction set. */
    typedef float four __attribute__((vector_size(16)));
    four parts[CHUNK / 4];
    memcpy(parts, sums, sizeof parts);
    const four total = (parts[0] + parts[2]) + (parts[1] + parts[3]);
    return (total[0] + total[2]) + (total[1] + total[3]);
}

static int byte_flip(const wk_product *product) {
    return (product->bytes.source == WK_I8 ? 128 : 0) ^ SOURCE_BIAS;
}

/* Of a source that is bytes already. */
static source_grid given_grid(const wk_product *product) {
    int unsigned_point = product->bytes.zero_point + (product->bytes.source == WK_I8 ? 128 : 0);
    return (source_grid){.scale = 1, .zero_point = unsigned_point - SOURCE_BIAS};
}

static void copy_bytes(uint8_t *to, const uint8_t *from, int64_t count, int64_t stride, int flip) {
    typedef uint8_t bytes __attribute__((vector_size(CHUNK), aligned(1), may_alias));
    int64_t at = 0;
    for (; stride == 1 && at + CHUNK <= count; at += CHUNK)
        *(bytes *)(to + at) = *(const bytes *)(from + at) ^ (uint8_t)flip;
    for (; at < count; at++) to[at] = (uint8_t)(from[at * stride] ^ flip);
}

/* Where the one pixel starts that a result reads. */
static int64_t row_offset(const wk_product *product, int64_t result) {
    const wk_product_axis *y = &product->y, *x = &product->x;
    if (y->source_step == 1 && x->source_step == 1) return result * product->source.pixel;
    int64_t line = result / x->result_size;
    line = line / y->result_size * y->source_size + line % y->result_size * y->source_step;
    return (line * x->source_size + result % x->result_size * x->source_step) * product->source.pixel;
}

void wk_rows_to_bytes(uint8_t *to, source_grid *grids, const group_source *source, int64_t first,
                      int64_t count, float *buffer) {
    const wk_product *product = source->product;
    const int64_t channels = product->channels, pitch = row_pitch(product);
    for (int64_t r = 0; product->bytes.source && r < count; r++) {
        copy_bytes(to + r * pitch, (const uint8_t *)source->first + row_offset(product, first + r), channels,
                   product->source.channel, byte_flip(product));
        grids[r] = given_grid(product);
    }
    for (int64_t done = 0; !product->bytes.source && done < count; done += LANES) {
        const int some = (int)wk_min(LANES, count - done);
        const float *rows[LANES];
        extremes ranges[LANES];
        for (int r = some; r < LANES; r++) ranges[r] = as_magnitudes(no_extremes());
        for (int r = 0; r < some; r++) {
            const float *row = (const float *)source->first + row_offset(product, first + done + r);
            rows[r] = source->survey ? buffer + r * pitch : row;
            if (source->survey)
                grids[done + r].common =
                    apply_survey(buffer + r * pitch, &ranges[r], row, channels, source->survey);
            else
                ranges[r] = find_extremes(row, channels);
        }
        if (expects_outliers(product) && channels >= SHORTEST_WITH_OUTLIERS)
            quantize_rows(to + done * pitch, grids + done, rows, ranges, some, product, true);
        else
            quantize_rows(to + done * pitch, grids + done, rows, ranges, some, product, false);
    }
}

/* A line of an image: channel c of its pixel x lies at first + x * pixel + c * channel. */
typedef struct {
    int64_t first, pixel, channel;
} line_place;

static line_place find_line(const wk_product *product, int64_t image, int64_t y) {
    const int64_t width = product->x.source_size, area = product->y.source_size * width;
    if (product->planar) return (line_place){image * product->channels * area + y * width, 1, area};
    return (line_place){(image * area + y * width) * product->source.pixel, product->source.pixel, 1};
}

/* The line as [x][channel]. */
static const float *dense_line(const group_source *source, line_place line, float *buffer) {
    const int64_t channels = source->product->channels, width = source->product->x.source_size;
    const float *from = (const float *)source->first + line.first;
    if (line.pixel == channels && line.channel == 1) return from;
    for (int64_t x = 0; line.channel == 1 && x < width; x++)
        memcpy(buffer + x * channels, from + x * line.pixel, sizeof(float) * (size_t)channels);
    for (int64_t c = 0; line.channel != 1 && c < channels; c++)
        for (int64_t x = 0; x < width; x++) buffer[x * channels + c] = from[x + c * line.channel];
    return buffer;
}

static void extend_range(source_range *range, const float *from, int64_t count) {
    extremes found = find_extremes(from, count);
    for (int i = 0; i < CHUNK; i++) {
        range->high = (int32_t)wk_max(range->high, found.high[i / LANES][i % LANES]);
        range->low = (int32_t)wk_max(range->low, found.low[i / LANES][i % LANES]);
    }
}

source_range wk_range_of_lines(const group_source *source, int64_t image, int64_t first, int64_t end,
                               float *buffer) {
    const wk_product *product = source->product;
    const int64_t channels = product->channels, width = product->x.source_size;
    const line_place line = find_line(product, image, first);
    const float *from = (const float *)source->first + line.first;
    source_range range = {0};
    if (product->bytes.source) return range;
    if (product->planar) {
        for (int64_t c = 0; c < channels; c++)
            extend_range(&range, from + c * line.channel, (end - first) * width);
    } else if (line.pixel == channels) {
        extend_range(&range, from, (end - first) * width * channels);
    } else {
        for (int64_t y = first; y < end; y++)
            extend_range(&range, dense_line(source, find_line(product, image, y), buffer), width * channels);
    }
    return range;
}

static void copy_line(uint8_t *to, const group_source *source, line_place line, int64_t width) {
    const int64_t channels = source->product->channels;
    const uint8_t *from = (const uint8_t *)source->first + line.first;
    const bool is_dense = line.pixel == channels && line.channel == 1;
    for (int64_t x = 0; x < (is_dense ? 1 : width); x++)
        copy_bytes(to + x * channels, from + x * line.pixel, is_dense ? width * channels : channels,
                   line.channel, byte_flip(source->product));
}

source_grid wk_lines_to_bytes(uint8_t *to, const group_source *source, source_range range, int64_t image,
                              int64_t first, int64_t end, float *buffer) {
    const wk_product *product = source->product;
    const grid_lanes grids = fit_grids((vec)((ivec){0} + range.high), (vec)((ivec){0} + range.low));
    source_grid grid = given_grid(product);
    if (!product->bytes.source) start_grid(&grid, &grids, 0);
    const int64_t channels = product->channels, pitch = line_pitch(product),
                  padded = padded_size(&product->x);
    const int64_t left = wk_min(-product->x.origin, padded),
                  width = wk_min(product->x.source_size, padded - left);
    for (int64_t at = first; at < end; at++) {
        uint8_t *line = to + at * pitch;
        const int64_t y = at + product->y.origin;
        int64_t filled = 0;
        if (y >= 0 && y < product->y.source_size) {
            const line_place from = find_line(product, image, y);
            memset(line, grid.zero_point, (size_t)(left * channels));
            if (product->bytes.source)
                copy_line(line + left * channels, source, from, width);
            else
                round_values(line + left * channels, dense_line(source, from, buffer), width * channels,
                             &grids, 0, NULL);
            filled = (left + width) * channels;
        }
        memset(line + filled, grid.zero_point, (size_t)(pitch - filled));
    }
    return grid;
}
