/* Products of floats with a weight that lies as signed bytes, with a scale and a zero point for each group of
 * channels. Each element becomes (byte - zero point) * scale, and the sums have the bits of a GEMM's. A
 * weight may also lie as nibbles, as ops.def describes for nibble_matmul. */
#ifndef WK_KERNELS_AFFINE_H
#define WK_KERNELS_AFFINE_H

#include "kernels/kernel.h"

/* result[rows][columns] = source[rows][channels] x weight[columns][channels], all dense. */
typedef struct {
    int64_t rows, columns, channels;
    int64_t group;         /* its channels: a multiple of 4. With 0, the bytes are the elements. */
    int64_t strides[2][2]; /* of the scales and of the zero points: by column and by group */
    int64_t block;         /* of nibbles; 0 for bytes */
    bool is_split;
} wk_affine_product;

typedef struct {
    const float *source;
    const int8_t *weight;
    const float *grids[2]; /* the scales, and the zero points or what nibbles gain */
    float *result;
} wk_affine_operands;

typedef struct {
    wk_scratch (*scratch)(const wk_affine_product *product);
    void (*multiply)(const wk_affine_product *product, const wk_affine_operands *operands,
                     const wk_workspace *workspace);
} wk_affine_kernel;

WK_DECLARE_PER_ISA(wk_affine_kernel, wk_affine)

#endif
