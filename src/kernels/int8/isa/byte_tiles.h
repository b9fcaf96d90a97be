/* Multiplies source bytes by panels, a tile of sums at a time, and finishes the results. */
#ifndef WK_KERNELS_INT8_BYTE_TILES_H
#define WK_KERNELS_INT8_BYTE_TILES_H

#include "kernels/int8/isa/operands.h"

/* Every tile's number of rows divides the first. */
enum { ROW_MULTIPLE = 12, MOST_TASK_ROWS = 22 * ROW_MULTIPLE };

/* Some results of a product. The last is repeated up to a multiple of ROW_MULTIPLE. */
typedef struct {
    int64_t count;
    const uint8_t *sources[MOST_TASK_ROWS]; /* where the first run starts */
    const source_grid *grids[MOST_TASK_ROWS];
    int64_t offsets[MOST_TASK_ROWS]; /* in the result */
    float scales[MOST_TASK_ROWS];
    uint32_t shifts[MOST_TASK_ROWS]; /* minus the zero points */
    bool has_shifts, has_outliers;
} row_list;

/* Some columns of one group. */
typedef struct {
    const wk_product *product;
    const wk_kernel_operands *operands;
    int64_t group, first, end;
    const char *panels;           /* from column `first` on */
    const channel_survey *survey; /* NULL unless it is used */
} column_range;

#define wk_multiply_bytes WK_PER_ISA(wk_multiply_bytes)

/* With all of the epilogue. */
void wk_multiply_bytes(const row_list *rows, const column_range *range, wk_isa isa);

#endif
