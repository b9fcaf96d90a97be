/* Weights in the form that the micro-kernel reads.
 *
 * A panel has a row for each tap and channel, TILE_COLUMNS wide; a group's last one is only as many vectors
 * wide as it needs, and padded with zeros. A block is some neighbouring panels over one slice of the
 * channels. A packed weight is [group][slice][panel], so each of its blocks is contiguous. */
#ifndef WK_KERNELS_ISA_PANELS_H
#define WK_KERNELS_ISA_PANELS_H

#include "ir/slices.h"
#include "kernels/gemm/isa/microkernel.h"
#include "kernels/gemm/product.h"

typedef struct {
    int64_t group, channel, channels, column, columns;
} weight_block;

/* The order of a panel's rows: [tap][channel], or [channel][tap] with the taps in the order of their source
 * pixels, which an input gradient reverses. */
typedef enum { BY_TAP, BY_CHANNEL } row_order;

typedef struct {
    const float *first;
    int64_t tap_rows; /* from one tap to the next */
} block_panels;

/* The rows of a panel, or words of a source, that so many channels take. */
static inline int64_t channel_rows(const wk_product *product, int64_t channels) {
    return (channels + product->pairs) >> product->pairs;
}

/* A slice's products are summed from zero, and the slices' sums are then added in order. So this fixes a
 * result's bits, and must depend on the weight's shape alone. */
static inline int64_t slice_channels(const wk_product *product) {
    int64_t most =
        wk_min(WK_LONGEST_SLICE, wk_max(1, 576 / WK_LINE_FLOATS / wk_product_taps(product)) * WK_LINE_FLOATS);
    int64_t rows = channel_rows(product, product->channels);
    if (rows <= most) return product->channels;
    return wk_slice_length(rows, most) << product->pairs;
}

/* The same for a GEMM. */
static inline int64_t matrix_slice(int64_t channels) {
    return slice_channels(&(wk_product){.channels = channels, .y.taps = 1, .x.taps = 1});
}

/* Groups that share a weight share its packed form too. */
static inline int64_t packed_groups(const wk_product *product) {
    return product->weight.group == 0 ? 1 : product->groups;
}

static inline int64_t packed_floats(const wk_product *product) {
    return packed_groups(product) * wk_product_taps(product) * channel_rows(product, product->channels) *
           wk_round_up(product->columns, LANES);
}

static inline int64_t raw_offset(const wk_product *product, const weight_block *block) {
    return block->group * product->weight.group + block->channel * product->weight.channel +
           block->column * product->weight.column;
}

#define wk_copy_matrix WK_PER_ISA(wk_copy_matrix)
#define wk_pack_weight WK_PER_ISA(wk_pack_weight)
#define wk_fetch_block WK_PER_ISA(wk_fetch_block)
#define wk_block_prefetcher WK_PER_ISA(wk_block_prefetcher)

/* to[row * to_stride + column] = from[row * row_stride + column * column_stride], with each row padded by
 * zeros to whole vectors. */
void wk_copy_matrix(float *to, int64_t to_stride, const float *from, int64_t rows, int64_t columns,
                    int64_t row_stride, int64_t column_stride);

void wk_pack_weight(const wk_product *product, row_order order, const float *weight, float *packed,
                    wk_team *team);

/* The block's panels: those in the packed weight if there is one, else packed now into `buffer`. */
block_panels wk_fetch_block(const wk_product *product, row_order order, const wk_kernel_operands *operands,
                            const weight_block *block, float *buffer);

/* There may be a spare row after each tap. */
static inline int64_t buffer_floats(const wk_product *product, int64_t columns) {
    return wk_round_up(wk_product_taps(product) * (channel_rows(product, slice_channels(product)) + 1) *
                           columns,
                       WK_LINE_FLOATS);
}

/* Walks the memory that wk_fetch_block will read or return. */
prefetcher wk_block_prefetcher(const wk_product *product, const wk_kernel_operands *operands,
                               const weight_block *block);

#endif
