/* Multiplies pixels by a block of weights: tiles that name their sources by pointer, or evenly spaced rows.
 */
#ifndef WK_KERNELS_ISA_TILES_H
#define WK_KERNELS_ISA_TILES_H

#include "kernels/gemm/isa/panels.h"

typedef struct {
    const float *rows[TILE_ROWS];
    int64_t tap; /* of the panel */
} tile_tap;

typedef struct {
    int rows;
    int64_t tap_count;
    tile_tap *taps;
    int64_t offsets[TILE_ROWS]; /* of each row's pixel in the result */
    int64_t shift;              /* added to the taps' pointers, which tiles without padding share */
    int64_t idle_taps;          /* the last ones, which read only padding */
} pixel_tile;

typedef struct {
    const float *panels;
    int64_t columns;
    int64_t taps, tap_rows, depth; /* a panel has taps * tap_rows rows, and each tap uses `depth` */
    int64_t source_offset;         /* added to each of a tile's pointers */
    float *result;
    int64_t first, channel; /* of the first column: its element within a pixel, and its epilogue channel */
    bool pairs;             /* each word of the panels and sources holds two bfloat16s */
    bool accumulates;       /* adds to what the result holds */
    bool skips_idle_taps;   /* which add nothing if the weights are finite */
    const wk_epilogue *epilogue; /* NULL until the last slice */
    prefetcher ahead;
    int64_t lead; /* from the tile in hand to the next in the result, or 0 */
} tile_job;

/* How many taps along x lie side by side in the source, so that they are read as one. */
static inline int64_t merged_taps(const wk_product *product) {
    return product->few_channels && product->x.dilation == 1 ? product->x.taps : 1;
}

static inline tile_job block_job(const wk_product *product, const weight_block *block, block_panels panels,
                                 float *result, const wk_epilogue *epilogue) {
    return (tile_job){
        .panels = panels.first,
        .columns = block->columns,
        .taps = wk_product_taps(product) / merged_taps(product),
        .tap_rows = panels.tap_rows * merged_taps(product),
        .depth = channel_rows(product, block->channels) * merged_taps(product),
        .source_offset = block->group * product->source.group +
                         channel_rows(product, block->channel) * product->source.channel,
        .result = result,
        .first = block->group * product->result.group + block->column,
        .channel = block->group * product->epilogue_group + block->column,
        .pairs = product->pairs,
        .accumulates = block->channel > 0,
        .epilogue = block->channel + block->channels == product->channels ? epilogue : NULL,
    };
}

/* An input gradient has no padding by its definition, so the zeros that stand in for pixels outside the
 * source must not meet a weight that is not finite. */
static inline bool skips_padding(const wk_product *product) { return product->x.dilation < 0; }

/* One row of a tile, without the taps that read `zeros`. The others are listed in `taps`. */
static inline pixel_tile unpadded_row(const pixel_tile *tile, int row, const float *zeros, tile_tap *taps) {
    pixel_tile alone = {1, 0, taps, {tile->offsets[row]}, tile->shift, 0};
    for (const tile_tap *tap = tile->taps; tap < tile->taps + tile->tap_count; tap++)
        if (tap->rows[row] != zeros) taps[alone.tap_count++] = (tile_tap){{tap->rows[row]}, tap->tap};
    return alone;
}

/* Pixels of one tap whose sources and results are evenly spaced. */
typedef struct {
    const float *source;
    int64_t source_stride, result_stride;
} row_matrix;

#define wk_multiply_tiles WK_PER_ISA(wk_multiply_tiles)
#define wk_multiply_unpadded WK_PER_ISA(wk_multiply_unpadded)
#define wk_weights_are_finite WK_PER_ISA(wk_weights_are_finite)
#define wk_multiply_rows WK_PER_ISA(wk_multiply_rows)
#define wk_activate_tile WK_PER_ISA(wk_activate_tile)
#define wk_deliver_row WK_PER_ISA(wk_deliver_row)

void wk_multiply_tiles(tile_job *job, const pixel_tile *tiles, int64_t count);
/* The same, a row at a time and without the taps that read `zeros`. `spare` has room for a tile's taps. */
void wk_multiply_unpadded(tile_job *job, const pixel_tile *tiles, int64_t count, const float *zeros,
                          tile_tap *spare);
bool wk_weights_are_finite(const tile_job *job);
void wk_multiply_rows(tile_job *job, const row_matrix *matrix, int64_t count);
void wk_activate_tile(const tile_job *job, const pixel_tile *tile);

/* Ends a job for the pixel at `offset`, whose sums from `column` on are in memory. Applies no activation. */
void wk_deliver_row(const tile_job *job, const float *sums, int64_t offset, int64_t column);

#endif
