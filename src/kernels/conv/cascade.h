/* Forward convolutions of which each feeds only the next, computed a band of rows at a time. The images
 * between them never exist as a whole: each worker keeps the few rows that it needs, in its cache. The bits
 * are those of the convolutions one by one. */
#ifndef WK_KERNELS_CASCADE_H
#define WK_KERNELS_CASCADE_H

#include "kernels/conv/conv.h"

enum { WK_LONGEST_CASCADE = 4 };

typedef struct {
    int count;
    wk_conv stages[WK_LONGEST_CASCADE];
    /* From wk_cascade_plan: the rows of a band, and where things lie in a worker's scratch. */
    int64_t band;
    size_t packed[WK_LONGEST_CASCADE], held[WK_LONGEST_CASCADE], shared, own;
} wk_cascade;

/* Whether the cascade can run, and its last stage gains from being part of it. */
bool wk_cascade_gains(const wk_cascade *cascade, int threads);
wk_scratch wk_cascade_plan(wk_cascade *cascade, wk_target target);
/* `operands` has an entry for each stage. Only the first source and the last result are used, and only the
 * last epilogue may read arrays that are laid out as its result. */
void wk_cascade_run(const wk_cascade *cascade, const wk_kernel_operands *operands,
                    const wk_workspace *workspace);

#endif
