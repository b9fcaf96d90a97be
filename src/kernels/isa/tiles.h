/* Multiplies tiles of pixels, which name their sources by pointer, by a block of weights. */
#ifndef WK_KERNELS_ISA_TILES_H
#define WK_KERNELS_ISA_TILES_H

#include "kernels/isa/panels.h"

typedef struct {
    const float *rows[TILE_ROWS];
    int64_t tap; /* of the panel */
} tile_tap;

typedef struct {
    int rows;
    int64_t tap_count;
    const tile_tap *taps;
    int64_t offsets[TILE_ROWS]; /* of each row's pixel in the result */
} pixel_tile;

typedef struct {
    const float *panels;
    int64_t columns;
    int64_t taps, depth;   /* a panel has taps * depth rows */
    int64_t source_offset; /* added to each row pointer */
    float *result;
    int64_t first, channel; /* of the first column: its element within a pixel, and its epilogue channel */
    bool accumulates;       /* adds to what the result holds */
    const wk_epilogue *epilogue; /* NULL until the last slice */
    prefetcher ahead;
} tile_job;

/* How many taps along x lie side by side in the source, so that they are read as one. */
static inline int64_t merged_taps(const wk_product *product) {
    return product->few_channels && product->x.dilation == 1 ? product->x.taps : 1;
}

static inline tile_job block_job(const wk_product *product, const weight_block *block, const float *panels,
                                 float *result, const wk_epilogue *epilogue) {
    return (tile_job){
        .panels = panels,
        .columns = block->columns,
        .taps = wk_product_taps(product) / merged_taps(product),
        .depth = block->channels * merged_taps(product),
        .source_offset = block->group * product->source.group + block->channel * product->source.channel,
        .result = result,
        .first = block->group * product->result.group + block->column,
        .channel = block->group * product->epilogue_group + block->column,
        .accumulates = block->channel > 0,
        .epilogue = block->channel + block->channels == product->channels ? epilogue : NULL,
    };
}

#define wk_multiply_tiles WK_PER_ISA(wk_multiply_tiles)
void wk_multiply_tiles(tile_job *job, const pixel_tile *tiles, int64_t count);

#endif
