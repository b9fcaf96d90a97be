/* The parts of depthwise convolution that are built per instruction set.
 *
 * Work comes in tiles: a few neighbouring pixels of one image row, with all their channels. Tiles are
 * numbered in the order of memory. Weights and their gradients are packed as [block][tap][lanes], where a
 * block is one vector of channels. If the lanes don't divide the channels, the last block overlaps the one
 * before it, so that only images narrower than a vector need masks. */
#ifndef WK_KERNELS_DEPTHWISE_TILES_H
#define WK_KERNELS_DEPTHWISE_TILES_H

#include "kernels/conv/conv.h"
#include "kernels/window.h"

enum { WK_DEPTHWISE_TILE = 8 };

typedef struct {
    wk_axis vertical, horizontal;
    int64_t channels, blocks, taps;
    int64_t source_pixel;  /* floats from one to the next; the channels, but in a padded copy */
    bool transposed;       /* tiles cover the input, not the output */
    int64_t height, width; /* of the image that the tiles cover */
    int64_t lead;          /* pixels by which a row's first tile starts before the row */
    /* From one of a tile's pixels to the next. Pixels that lie a dilation apart share their sources as
     * neighbours do without one. A row has that many `phases`, unless it is narrower. */
    int64_t spacing, phases;
    int64_t row_tiles, tiles;
    int64_t first_block; /* `convolve` takes the blocks from this one up to `blocks` */
} wk_depthwise;

typedef struct {
    int lanes;
    void (*pack)(const wk_conv *conv, const float *weight, float *packed);
    /* Adds up `count` packed arrays that follow one another, and writes the total as a weight. */
    void (*unpack)(const wk_conv *conv, float *packed, int64_t count, float *weight);
    /* Computes tiles `first` to `end` of the output, or of the input's gradient, from `operands->packed`. */
    void (*convolve)(const wk_depthwise *plan, const wk_kernel_operands *operands, int64_t first,
                     int64_t end);
    /* Adds what those tiles of the output's gradient give to the packed `sums`. */
    void (*correlate)(const wk_depthwise *plan, const wk_kernel_operands *operands, int64_t first,
                      int64_t end, float *sums);
} wk_depthwise_kernels;

WK_DECLARE_PER_ISA(wk_depthwise_kernels, wk_depthwise_tiles)

#endif
