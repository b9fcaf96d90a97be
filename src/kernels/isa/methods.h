/* The ways to compute a product. All read the same packed weight; products.c chooses among them. */
#ifndef WK_KERNELS_ISA_METHODS_H
#define WK_KERNELS_ISA_METHODS_H

#include "kernels/product.h"

typedef struct {
    bool (*suits)(const wk_product *product);
    wk_scratch (*scratch)(const wk_product *product, int threads);
    void (*run)(const wk_product *product, const wk_kernel_operands *operands, const wk_workspace *workspace);
} product_method;

#define wk_direct_method WK_PER_ISA(wk_direct_method)
#define wk_winograd_method WK_PER_ISA(wk_winograd_method)
extern const product_method wk_direct_method, wk_winograd_method;

#endif
