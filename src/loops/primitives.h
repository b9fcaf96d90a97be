/* The tile interpreter's vector routines, built once for each instruction set.
 *
 * Element-wise routines work on whole granules, so their arrays are padded to one; what they compute from
 * the padding is never used. A scalar operand is one granule of equal elements. A result may lie over an
 * operand of the same element size. Inside a loop a bool is a mask: an i32 that is 0 or -1. */
#ifndef WK_LOOPS_PRIMITIVES_H
#define WK_LOOPS_PRIMITIVES_H

#include "base/cpu.h"
#include "base/dtype.h"
#include "loops/loop.h"

#define WK_GRANULE 16
/* Follows the dtypes in the table of casts, where WK_BOOL means bytes in memory. */
#define WK_MASK WK_DTYPE_COUNT

static inline int wk_type_size(int type) { return type == WK_MASK ? 4 : wk_dtype_size((wk_dtype)type); }

/* Bit i of `scalars` is set if operand i is a scalar. If all are, so is the result, and `count` is one
 * granule. */
typedef void wk_pointwise(void *result, const void *const operands[3], unsigned scalars, int64_t count);

/* What an element's index is masked with to read an operand: a scalar is always read from its start. */
static inline int64_t wk_index_mask(unsigned scalars, int operand) { return scalars >> operand & 1 ? 0 : -1; }

/* Indexed by the dtype that the op computes in. NULL where another table has the op. */
typedef struct {
    wk_pointwise *of[WK_OP_COUNT][WK_DTYPE_COUNT];
} wk_arithmetic_table;
WK_DECLARE_PER_ISA(wk_arithmetic_table, wk_arithmetic)
/* Indexed by a dtype that is only stored, where WK_BOOL means bytes. */
WK_DECLARE_PER_ISA(wk_arithmetic_table, wk_narrow_arithmetic)

typedef struct {
    wk_pointwise *of[WK_OP_COUNT]; /* on float32 */
} wk_math_table;
WK_DECLARE_PER_ISA(wk_math_table, wk_math)

/* [from][to]: between any two of mask, i32, i64, f32 and f64, and between each other dtype and the one of
 * those that holds it. */
typedef struct {
    wk_pointwise *of[WK_MASK + 1][WK_MASK + 1];
} wk_cast_table;
WK_DECLARE_PER_ISA(wk_cast_table, wk_casts)

/* Where a tile's elements lie, in elements. */
typedef struct {
    int64_t row, column;
} wk_pitch;

typedef struct {
    int64_t rows, columns;
} wk_extent;

typedef struct {
    wk_pointwise *philox;
    /* Fills a dense tile with first + row * pitch.row + column * pitch.column. */
    void (*iota)(void *result, uint64_t first, wk_pitch pitch, wk_extent extent);
} wk_generator_table;
WK_DECLARE_PER_ISA(wk_generator_table, wk_generators)

/* Copies a tile and touches nothing beside it. */
typedef void wk_move(void *to, wk_pitch to_pitch, const void *from, wk_pitch from_pitch, wk_extent extent);

typedef struct {
    wk_move *of_size[9];
} wk_move_table;
WK_DECLARE_PER_ISA(wk_move_table, wk_moves)

/* Folds a dense tile into running totals. Only dot reads `second`. */
typedef void wk_fold(void *totals, const void *first, const void *second, wk_extent extent);

typedef struct {
    wk_fold *each_row, *each_column;
} wk_folds;

/* The float32 sum of `first` and its dot with `second` together, as normalisation needs them. */
typedef void wk_paired_fold(double *sums, double *dots, const float *first, const float *second,
                            wk_extent extent);

#define WK_FOLD_OF(op) ((op) - WK_OP_sum)

/* Indexed by WK_FOLD_OF and the operand's dtype. Totals are f64 or i64, but have the operand's dtype for amax
 * and amin. */
typedef struct {
    wk_folds of[WK_FOLD_OF(WK_OP_amin) + 1][WK_DTYPE_COUNT];
    wk_paired_fold *pair_each_row, *pair_each_column;
    wk_fold *sum_each_bfloat16_row;
} wk_fold_table;
WK_DECLARE_PER_ISA(wk_fold_table, wk_reductions)

#endif
