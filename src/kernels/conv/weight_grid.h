/* How a weight gradient's work is divided, and how the parts come together.
 *
 * The weight is cut into blocks, and the pixels into slices. With one slice, a block's sums go straight to
 * the weight. With more, each slice's wait in shared scratch and are added in order at the end. Slices decide
 * the rounding and come from the shapes alone; blocks don't, and are cut to suit the threads. */
#ifndef WK_KERNELS_WEIGHT_GRID_H
#define WK_KERNELS_WEIGHT_GRID_H

#include "kernels/conv/weight_grad.h"

/* Slices give tasks where the weight is small. Each costs a copy of the weight, and a pass over it. */
enum { WK_MOST_SLICES = 16, WK_MOST_SLICE_FLOATS = 1 << 20 };

typedef struct {
    const wk_conv *conv;
    const wk_outer_product_kernels *kernels;
    /* Groups of a few channels would leave most of each vector and cache line unused. So `merged` neighbours
     * count as one group here, and the products between different ones are thrown away. */
    int64_t merged, groups;
    int64_t taps, in_channels, out_channels; /* channels of one group */
    int64_t in_count, out_count;             /* of a whole block; the latter is whole panels */
    int64_t slices;
} wk_weight_grid;

/* The caller fills in the blocks' size and the slices. */
wk_weight_grid wk_new_weight_grid(const wk_conv *conv, wk_isa isa);

static inline int64_t wk_in_blocks(const wk_weight_grid *grid) {
    return wk_ceil_div(grid->in_channels, grid->in_count);
}
static inline int64_t wk_out_blocks(const wk_weight_grid *grid) {
    return wk_ceil_div(grid->out_channels, grid->out_count);
}
static inline int64_t wk_blocks(const wk_weight_grid *grid) {
    return grid->groups * wk_in_blocks(grid) * wk_out_blocks(grid);
}
static inline int64_t wk_block_floats(const wk_weight_grid *grid) {
    return wk_padded_rows(grid->in_count * grid->taps) * grid->out_count;
}

/* Blocks are numbered with input channels fastest, then output channels, then groups. */
wk_weight_block wk_block_at(const wk_weight_grid *grid, int64_t index);
/* Narrows the blocks until the threads have about equal shares of all the slices' blocks. */
void wk_narrow_blocks(wk_weight_grid *grid, int threads);

size_t wk_slices_bytes(const wk_weight_grid *grid);
float *wk_slice_sums(const wk_weight_grid *grid, const wk_workspace *workspace, int64_t slice, int64_t block);
/* Adds up the slices and writes the weight; does nothing if there is only one. */
void wk_write_slices(const wk_weight_grid *grid, const wk_workspace *workspace, float *weight);

void wk_write_block(const wk_weight_grid *grid, const wk_weight_block *block, const float *sums,
                    float *weight);
/* Appends the lines that a block is written to when its sums are done, if that is before the end. */
void wk_list_block_lines(const wk_weight_grid *grid, const wk_weight_block *block, const float *weight,
                         wk_line_list *lines);

#endif
