/* The forms in which a product's operands are multiplied as bytes. They hold the same integers on every
 * instruction set.
 *
 * What one result sums is its depth: some runs of neighbouring source bytes, each padded to whole steps. */
#ifndef WK_KERNELS_INT8_OPERANDS_H
#define WK_KERNELS_INT8_OPERANDS_H

#include "kernels/gemm/isa/blocks.h"
#include "kernels/int8/panels.h"

enum {
    STEP = WK_PANEL_STEP,
    PANEL_COLUMNS = WK_STRIP_COLUMNS,
    CHUNK = 16,
    CHUNK_VECTORS = CHUNK / LANES,
    MOST_OUTLIERS = 8
};

/* Sources are unsigned, but ARM multiplies signed bytes: there this is taken from each, and from the zero
 * point. */
#if defined(WK_BUILD_NEON)
#define SOURCE_BIAS 128
#else
#define SOURCE_BIAS 0
#endif

/* Added to a float of under 2^22, this leaves the nearest integer in the low bits. */
#define ROUNDER 0x1.8p23f

/* Whether each result reads one pixel, which then has a grid of its own. Else an image has one. */
static inline bool reads_rows(const wk_product *product) {
    return wk_product_taps(product) == 1 && !product->y.origin && !product->x.origin &&
           !product->few_channels;
}

/* Without dilation, a window's row is one run. */
static inline int64_t run_taps(const wk_product *product) {
    return product->x.dilation == 1 ? product->x.taps : 1;
}

static inline int64_t run_bytes(const wk_product *product) {
    return wk_round_up(run_taps(product) * product->channels, STEP);
}

static inline int64_t depth_of(const wk_product *product) {
    return wk_product_taps(product) / run_taps(product) * run_bytes(product);
}

/* Where a tap's channels lie in the depth. */
static inline int64_t tap_start(const wk_product *product, int64_t tap) {
    return tap / run_taps(product) * run_bytes(product) + tap % run_taps(product) * product->channels;
}

/* A weight is about scale * integer.
 *
 * Of a step's eight integers, take numbers 0, 1, 4 and 5, or the other four. If they were quantized here, the
 * positive ones add up to at most 128, and so do the negative ones. So their products with any four source
 * bytes can be summed in 16 bits, as AVX2 does, and never saturate. */
typedef struct {
    float scales[PANEL_COLUMNS];
    int32_t totals[PANEL_COLUMNS]; /* of each column's integers */
    int8_t integers[][PANEL_COLUMNS][4];
} panel;

/* weight[channel][column] = centre + spread * what is quantized. A channel that varies little from column to
 * column often meets huge inputs, as in GPT-2's last layer. Taking its centre out and its spread over to the
 * input keeps both from costing the other channels their digits. For most channels the two are 0 and 1. */
typedef struct {
    float centres[CHUNK], spreads[CHUNK];
} channel_chunk;

/* A weight of the format w8a8 is this, with a place for each step's channels, and then its panels. Model
 * files hold these bytes. Only a weight with one tap uses its survey. One that came as bytes has none. */
typedef struct {
    uint8_t is_used, padding[WK_LINE_BYTES - 1]; /* whether some channel has a centre or a spread */
    channel_chunk chunks[];
} channel_survey;

/* Only the inputs of transformers' matrices have channels that are far larger than the rest. */
static inline bool expects_outliers(const wk_product *product) {
    return product->is_gemm && !product->bytes.source;
}

static inline int64_t survey_bytes(const wk_product *product) {
    return product->bytes.source ? 0
                                 : wk_strip_offset((wk_weight_type){WK_FORMAT_w8a8, 0, depth_of(product)}, 0);
}

static inline int64_t panel_bytes(const wk_product *product) {
    return (int64_t)sizeof(panel) + PANEL_COLUMNS * depth_of(product);
}

/* A source value is about scale * (byte - zero_point). An outlier's integer does not fit its byte, and has
 * the excess listed. */
typedef struct {
    float scale;
    int32_t zero_point;
    float common; /* the row times the weight's centres, which every column gets */
    int32_t outlier_count;
    struct {
        int32_t channel, excess;
    } outliers[MOST_OUTLIERS];
} source_grid;

/* One group of a product's source. */
typedef struct {
    const wk_product *product;
    const void *first;
    const channel_survey *survey; /* NULL unless it is used */
} group_source;

static inline int64_t row_pitch(const wk_product *product) { return wk_round_up(product->channels, CHUNK); }

/* Of an image with its padding, as far as windows reach. */
static inline int64_t padded_size(const wk_product_axis *axis) {
    return (axis->result_size - 1) * axis->source_step + (axis->taps - 1) * axis->dilation + 1;
}

static inline int64_t line_pitch(const wk_product *product) {
    return wk_round_up(padded_size(&product->x) * product->channels, CHUNK) + CHUNK;
}

/* The greatest value and the least one's magnitude, as the bits of floats. NaNs lie above all others. */
typedef struct {
    int32_t high, low;
} source_range;

#define wk_fill_panels WK_PER_ISA(wk_fill_panels)
#define wk_rows_to_bytes WK_PER_ISA(wk_rows_to_bytes)
#define wk_range_of_lines WK_PER_ISA(wk_range_of_lines)
#define wk_lines_to_bytes WK_PER_ISA(wk_lines_to_bytes)

/* Of one group of a weight that came as bytes: the columns from `first`, which starts a panel, to `end`. */
void wk_fill_panels(char *to, const wk_product *product, const void *weight, int64_t first, int64_t end,
                    wk_team *team);

/* The functions below may use this many floats of `buffer`. */
static inline int64_t source_buffer_floats(const wk_product *product) {
    return reads_rows(product) ? LANES * row_pitch(product)
                               : wk_round_up(product->x.source_size * product->channels, CHUNK);
}

/* The pixels that `count` results read, from result `first` on. */
void wk_rows_to_bytes(uint8_t *to, source_grid *grids, const group_source *source, int64_t first,
                      int64_t count, float *buffer);
/* Of the lines from `first` to `end` of one image. */
source_range wk_range_of_lines(const group_source *source, int64_t image, int64_t first, int64_t end,
                               float *buffer);
/* Writes those lines of the padded image that starts at `to`, and returns the grid for the image's range. */
source_grid wk_lines_to_bytes(uint8_t *to, const group_source *source, source_range range, int64_t image,
                              int64_t first, int64_t end, float *buffer);

#endif
