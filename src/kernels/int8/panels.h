/* Making weights of the format w8a8, and reading their columns. Products with them are GEMMs and convolutions
 * whose precision is WK_INT8_OPERANDS. */
#ifndef WK_KERNELS_INT8_PANELS_H
#define WK_KERNELS_INT8_PANELS_H

#include "ir/formats.h"
#include "ir/target.h"
#include "kernels/gemm/product.h"

typedef struct {
    /* Each of the product's groups becomes one weight; only its sizes, `half` and the weight's strides count.
     * `importance` has the mean square of each channel's inputs, or is NULL. The bytes are the same on every
     * instruction set. */
    void (*quantize)(const wk_product *product, const void *weight, const float *importance, char *result,
                     wk_team *team);
    /* Writes the channels of one column. */
    void (*dequantize)(wk_weight_type type, const char *weight, int64_t column, float *result);
} wk_panel_kernel;

WK_DECLARE_PER_ISA(wk_panel_kernel, wk_panels)

/* The work of a `quantize` node, or else of the kernel's pack. The weight is [batch, columns, channels], or a
 * convolution's. */
wk_work wk_prepare_panels(const wk_kernel *kernel, wk_arena *arena);

extern const wk_family wk_gemm_family;

#endif
