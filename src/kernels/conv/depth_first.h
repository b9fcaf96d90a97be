/* Depth-first tiling: forward convolutions of which each feeds only the next run a tile of rows at a time.
 * The images between them never exist as a whole: each worker keeps the few rows that it needs, in its cache.
 * The bits are those of the convolutions one by one. */
#ifndef WK_KERNELS_DEPTH_FIRST_H
#define WK_KERNELS_DEPTH_FIRST_H

#include "kernels/conv/conv.h"

enum { WK_LONGEST_CHAIN = 4 };

typedef struct {
    int count;
    wk_conv stages[WK_LONGEST_CHAIN];
    /* From wk_chain_plan: the rows of a tile, and where things lie in a worker's scratch. */
    int64_t tile_rows;
    size_t packed[WK_LONGEST_CHAIN], held[WK_LONGEST_CHAIN], shared, own;
} wk_conv_chain;

/* Whether the chain can run, and its last stage gains from being part of it. */
bool wk_chain_gains(const wk_conv_chain *chain, wk_target target);
wk_scratch wk_chain_plan(wk_conv_chain *chain, wk_target target);
/* `operands` has an entry for each stage. Only the first source and the last result are used, and only the
 * last epilogue may read arrays that are laid out as its result. */
void wk_chain_run(const wk_conv_chain *chain, const wk_kernel_operands *operands,
                  const wk_workspace *workspace);

#endif
