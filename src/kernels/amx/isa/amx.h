/* Products of bfloat16 pairs and of bytes on AMX. They read the packed forms of the vector kernels, and leave
 * the calling thread's tile configuration as they found it. */
#ifndef WK_KERNELS_AMX_H
#define WK_KERNELS_AMX_H

#include "kernels/gemm/isa/blocks.h"
#include "kernels/gemm/isa/tiles.h"

enum {
    AMX_STRIP = 16,               /* a tile's rows, and the words in each */
    AMX_COLUMNS = 16 * AMX_STRIP, /* of the sums that are made at a time... */
    AMX_PITCH = 17 * AMX_STRIP,   /* ...whose rows lie so far apart */
};

/* Rows of source bytes by up to AMX_COLUMNS columns of weights, which lie as [strip][word][column]. */
typedef struct {
    const uint8_t *const *sources;
    const char *weights;
    int64_t rows, columns, strip_bytes;
    /* The jumps lead from the end of a run to the next, within a window's row and at its end. */
    int64_t runs, runs_across, run_bytes, run_jump, line_jump;
    /* Gets the 32-bit sums of an even number of rows from `row` on, if all rows are an even number. */
    void (*finish)(void *context, int64_t row, int64_t count, const float *sums);
    void *context;
} amx_byte_product;

typedef struct {
    /* As the functions of tiles.h, for a job in pairs. */
    void (*multiply_tiles)(tile_job *job, const pixel_tile *tiles, int64_t count);
    void (*multiply_rows)(tile_job *job, const row_matrix *matrix, int64_t count);
    /* As wk_multiply_block, times `factor`. The left factor has dense rows, and is rounded to bfloat16; the
     * right one is in pairs. */
    void (*multiply_block)(product_block to, left_factor left, right_factor right, int64_t depth,
                           float factor);
    void (*multiply_bytes)(const amx_byte_product *product);
} amx_kernels;

#define wk_amx WK_PER_ISA(wk_amx)

/* NULL unless AMX is used. The first call asks the system for it, so only a product that would use it calls.
 */
#if defined(WK_BUILD_PORTABLE)
static inline const amx_kernels *wk_amx(void) { return NULL; }
#else
const amx_kernels *wk_amx(void);
#endif

#endif
