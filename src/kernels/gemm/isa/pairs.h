/* Products in bfloat16, on processors with a dot product that takes two neighbouring channels in each lane. A
 * pair travels as one 32-bit word, so the direct method treats them as a float32 product of half the depth.
 */
#ifndef WK_KERNELS_ISA_PAIRS_H
#define WK_KERNELS_ISA_PAIRS_H

#include "kernels/gemm/isa/blocks.h"

/* Of a weight's taps, which are packed together. */
enum { MOST_PAIRED_TAPS = 72 };

#define wk_pair_columns WK_PER_ISA(wk_pair_columns)
#define wk_pair_rows WK_PER_ISA(wk_pair_rows)

/* to[row * to_stride + pair], from two neighbouring columns. Each row is padded by zeros to whole vectors if
 * `to_stride` has room for that. */
void wk_pair_columns(float *to, int64_t to_stride, const typed_matrix *from);
/* to[pair * width + column], from two neighbouring rows of `width` floats: a whole number of vectors. */
void wk_pair_rows(float *to, const float *from, int64_t rows, int64_t width);

#endif
