/* Products whose groups have one channel and one column, at stride 1 and without dilation. The weight has the
 * format w8a8, with a column for each group, and the groups fill whole panels. */
#ifndef WK_KERNELS_INT8_DEPTHWISE_BYTES_H
#define WK_KERNELS_INT8_DEPTHWISE_BYTES_H

#include "kernels/int8/isa/operands.h"

static inline bool is_quantized_depthwise(const wk_product *product) {
    return !product->is_gemm && !product->bytes.source && product->groups > 1 && product->columns == 1;
}

#define wk_depthwise_bytes_scratch WK_PER_ISA(wk_depthwise_bytes_scratch)
#define wk_depthwise_bytes WK_PER_ISA(wk_depthwise_bytes)

wk_scratch wk_depthwise_bytes_scratch(const wk_product *product, int threads);
void wk_depthwise_bytes(const wk_product *product, const wk_kernel_operands *operands,
                        const wk_workspace *workspace);

#endif
