/* Quantized weights. Their bytes are the same on every instruction set, and any bytes are a valid weight.
 *
 * A weight is [columns][channels], where a column is one output of its product. It is cut into strips of 16
 * columns and into runs of 32 channels, the last of each padded. A strip is its blocks; a block is a header
 * and then its runs; a run is a header and then one line for each bit. Headers are lists of 16 numbers, one
 * for each column.
 *
 * A line has four bytes for each column, and those hold four neighbouring channels, a quad, as unsigned
 * integers. With 8 bits, line q is quad q. Otherwise line q % 4 has the low four bits of quad q, in the
 * bytes' upper halves for q >= 4. With 5 bits, the fifth is bit q of line 4. With 6 bits, the upper two start
 * at bit 2 (q % 4) of line 4 + q / 4. An element is scale * (integer - 2^(bits - 1)), unless its scaling says
 * otherwise. */
#ifndef WK_IR_FORMATS_H
#define WK_IR_FORMATS_H

#include "base/dtype.h"
#include "base/numbers.h"
#include "ir/ops.h"

enum { WK_STRIP_COLUMNS = 16, WK_RUN = 32, WK_BLOCK_RUNS = 8, WK_FORMAT_LINE_BYTES = 4 * WK_STRIP_COLUMNS };

typedef enum {
    /* A strip is one block, with a bf16, and a run has an i8; the scale is their product. Before the strips,
     * each run has a bf16 centre for each channel, and then a bf16 spread for each. An element is multiplied
     * by its spread, and gains its centre unless its column's bf16 is 0. */
    WK_BY_COLUMN,
    WK_BY_RUN, /* a run has the scale, as f16 */
    /* No runs: a column has one scale, so that all its products are summed as integers. The layout is that of
     * kernels/int8/isa/operands.h. */
    WK_IN_PANELS,
    /* A block of 8 runs has two f16s, and a run two i8s. The firsts' product is the scale, and the seconds'
     * is the minimum. An element is scale * integer - minimum. */
    WK_WITH_MINIMUM,
    /* A block of 8 runs has an f16, and a run an i8 for each of its halves; the scale is their product. */
    WK_BY_HALF_RUN,
} wk_scaling;

typedef enum {
#define FORMAT(name, ...) WK_FORMAT_##name,
#include "ir/formats.def"
#undef FORMAT
    WK_FORMAT_COUNT
} wk_format;

typedef struct {
    const char *name;
    int bits;
    wk_scaling scaling;
} wk_format_traits;

/* In the header, so that a kernel for one format has constants. */
static const wk_format_traits wk_formats[WK_FORMAT_COUNT] = {
#define FORMAT(name, bits, scaling) {#name, bits, WK_##scaling},
#include "ir/formats.def"
#undef FORMAT
};

/* The type of a quantized weight. The ops that take or give one have it as their attributes. */
typedef struct {
    wk_format format;
    int64_t columns, channels;
} wk_weight_type;

enum { WK_WEIGHT_ATTRIBUTES = 3 };

static inline bool wk_has_weight_type(wk_op op) {
    return op == WK_OP_quantize || op == WK_OP_dequantize || op == WK_OP_quantized_matmul ||
           op == WK_OP_quantized_input_grad;
}

static inline wk_weight_type wk_weight_type_from(const int64_t *attributes) {
    return (wk_weight_type){(wk_format)attributes[0], attributes[1], attributes[2]};
}

static inline int64_t wk_run_count(wk_weight_type type) { return wk_ceil_div(type.channels, WK_RUN); }
static inline int64_t wk_strip_count(wk_weight_type type) {
    return wk_ceil_div(type.columns, WK_STRIP_COLUMNS);
}

static inline int64_t wk_run_header_bytes(wk_format format) {
    return wk_formats[format].scaling == WK_BY_COLUMN ? WK_STRIP_COLUMNS : 2 * WK_STRIP_COLUMNS;
}

static inline int64_t wk_strip_run_bytes(wk_format format) {
    return wk_run_header_bytes(format) + (int64_t)wk_formats[format].bits * WK_FORMAT_LINE_BYTES;
}

static inline int64_t wk_block_header_bytes(wk_format format) {
    wk_scaling scaling = wk_formats[format].scaling;
    return scaling == WK_BY_RUN         ? 0
           : scaling == WK_WITH_MINIMUM ? 4 * WK_STRIP_COLUMNS
                                        : 2 * WK_STRIP_COLUMNS;
}

static inline bool wk_has_short_blocks(wk_format format) {
    return wk_formats[format].scaling >= WK_WITH_MINIMUM;
}

static inline bool wk_has_panels(wk_format format) { return wk_formats[format].scaling == WK_IN_PANELS; }

enum { WK_PANEL_STEP = 8 }; /* A panel's channels are padded to a multiple. */

/* Where a strip starts. */
static inline int64_t wk_strip_offset(wk_weight_type type, int64_t strip) {
    if (wk_has_panels(type.format))
        return 64 + 8 * wk_round_up(type.channels, 16) +
               strip * WK_STRIP_COLUMNS * (8 + wk_round_up(type.channels, WK_PANEL_STEP));
    int64_t runs = wk_run_count(type),
            blocks = wk_has_short_blocks(type.format) ? wk_ceil_div(runs, WK_BLOCK_RUNS) : 1;
    int64_t first = wk_formats[type.format].scaling == WK_BY_COLUMN ? runs * WK_RUN * 4 : 0;
    return first +
           strip * (blocks * wk_block_header_bytes(type.format) + runs * wk_strip_run_bytes(type.format));
}

static inline int64_t wk_weight_bytes(wk_weight_type type) {
    return wk_strip_offset(type, wk_strip_count(type));
}

/* What a weight of that shape becomes where its products, or as a table its lookups, have that precision.
 * WK_FORMAT_COUNT if it stays as it is. */
wk_format wk_choose_format(wk_precision precision, int64_t columns, int64_t channels, bool is_table);

/* A convolution's weight [O, C / groups, KH, KW] is quantized as a matrix of O columns. Its channels are the
 * window's rows, each as [KW][C / groups] and padded. */
wk_weight_type wk_filter_type(const int64_t sizes[4]);
/* Whether a convolution with these attributes can read its weight so, and whether it gains from that. */
bool wk_filter_has_type(const int64_t sizes[4], const int64_t *geometry);
bool wk_filter_gains(const int64_t sizes[4], const int64_t *geometry);

#endif
