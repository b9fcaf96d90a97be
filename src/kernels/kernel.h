/* What the kernels with a weight operand have in common.
 *
 * A kernel never allocates and touches no memory outside its operands, which are aligned only to their
 * element. No dimension is empty. Its bits depend on the operands and the instruction set alone: not on the
 * threads, on the weight's strides, or on whether the weight was packed ahead. */
#ifndef WK_KERNELS_KERNEL_H
#define WK_KERNELS_KERNEL_H

#include "base/dtype.h"
#include "base/team.h"
#include "kernels/epilogue.h"

/* How many products one call can take. */
enum { WK_MOST_PRODUCTS = 4 };

typedef struct {
    wk_scratch scratch;  /* enough for packing and for running, with or without a packed weight */
    size_t packed_bytes; /* 0 if packing ahead gains nothing */
    /* With equal formats, one weight (same address, shape and strides) packs to the same bytes. Programs
     * for different batch sizes share packed weights through this. */
    uint64_t packed_format;
} wk_kernel_needs;

/* How a kernel cuts its work, found once for one number of threads. With all zero, each run finds it. */
typedef struct {
    int64_t tasks; /* 0 unless a run is that one job, as a stage must be */
    /* The result's cells are shared out in units, and its groups and columns likewise. */
    int64_t cells, cell_unit, cell_parts, group_parts, column_parts;
    int64_t row_cells; /* if the cells are all rows of all images in order: how many a row has; else 0 */
    bool by_columns;   /* the part of the cells varies fastest from task to task, not that of the columns */
} wk_task_grid;

/* Operands that are bytes, as ops.def has them, in place of floats. */
typedef struct {
    wk_dtype source; /* WK_U8 or WK_I8; 0 for floats */
    int zero_point;
    bool gives_integers; /* the result is i32 */
} wk_bytes;

typedef struct {
    const float *first, *second; /* the IR node's operands */
    const float *packed;         /* `second` as the kernel's pack function left it, or NULL */
    float *result;
    wk_epilogue epilogue;
} wk_kernel_operands;

#endif
