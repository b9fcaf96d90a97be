/* Small float32 matrices in a worker's scratch: copying them there, and multiplying them. */
#ifndef WK_KERNELS_ISA_BLOCKS_H
#define WK_KERNELS_ISA_BLOCKS_H

#include "kernels/gemm/isa/panels.h"
#include "kernels/vec/vec_half.h"

/* Float32, float16 or bfloat16 elements where the caller has them. */
typedef struct {
    const void *first;
    wk_dtype dtype;
    int64_t rows, columns, row_stride, column_stride;
} typed_matrix;

static inline typed_matrix transposed(typed_matrix matrix) {
    return (typed_matrix){matrix.first, matrix.dtype,         matrix.columns,
                          matrix.rows,  matrix.column_stride, matrix.row_stride};
}

static inline typed_matrix some_rows(typed_matrix matrix, int64_t first, int64_t end) {
    matrix.first = element_at(matrix.dtype, matrix.first, first * matrix.row_stride);
    matrix.rows = end - first;
    return matrix;
}

static inline typed_matrix some_columns(typed_matrix matrix, int64_t first, int64_t end) {
    return transposed(some_rows(transposed(matrix), first, end));
}

/* A GEMM's block of weights, as channels by columns. */
static inline typed_matrix block_matrix(const wk_product *product, const void *weight,
                                        const weight_block *block) {
    wk_dtype dtype = product->half ? product->half : WK_F32;
    return (typed_matrix){element_at(dtype, weight, raw_offset(product, block)),
                          dtype,
                          block->channels,
                          block->columns,
                          product->weight.channel,
                          product->weight.column};
}

/* Some pixels of a pointwise product's source, with all the channels of one group. */
static inline typed_matrix source_rows(const wk_product *product, const wk_kernel_operands *operands,
                                       int64_t group, int64_t first, int64_t count) {
    wk_dtype dtype = product->half_source ? product->half : WK_F32;
    int64_t offset = group * product->source.group + first * product->source.pixel;
    return (typed_matrix){element_at(dtype, operands->first, offset),
                          dtype,
                          count,
                          product->channels,
                          product->source.pixel,
                          product->source.channel};
}

/* A product's left factor: element (row, k) lies at first[row * row_stride + k * step]. */
typedef struct {
    const float *first;
    int64_t row_stride, step;
} left_factor;

/* A product's right factor, in panels of TILE_COLUMNS columns that lie `pitch` apart. Their rows lie `step`
 * apart, and end on a whole vector. */
typedef struct {
    const float *first;
    int64_t pitch, step;
} right_factor;

/* The same factor from row `k` and column `column` on, which starts a panel. */
static inline right_factor right_part(right_factor whole, int64_t k, int64_t column) {
    whole.first += k * whole.step + column / TILE_COLUMNS * whole.pitch;
    return whole;
}

static inline int64_t panel_floats(int64_t rows, int64_t columns) {
    return wk_round_up(rows * wk_round_up(columns, TILE_COLUMNS), WK_LINE_FLOATS);
}

/* Where a product goes. Its rows are written up to a whole vector. */
typedef struct {
    float *first;
    int64_t rows, columns, stride;
    bool adds; /* to what is there, once the product has been summed from zero */
} product_block;

#define wk_widen_matrix WK_PER_ISA(wk_widen_matrix)
#define wk_pack_panels WK_PER_ISA(wk_pack_panels)
#define wk_multiply_block WK_PER_ISA(wk_multiply_block)
#define wk_largest_magnitude WK_PER_ISA(wk_largest_magnitude)

/* As wk_copy_matrix. */
void wk_widen_matrix(float *to, int64_t to_stride, const typed_matrix *from);
/* Fills panel_floats of memory. */
right_factor wk_pack_panels(float *to, typed_matrix from);
/* Sums in the order of k, as the direct method sums a slice. */
void wk_multiply_block(product_block to, left_factor left, right_factor right, int64_t depth);
/* NaN if any element is. */
float wk_largest_magnitude(typed_matrix matrix);

#endif
