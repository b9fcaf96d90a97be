#include "kernels/gemm/gemm.h"
#include "kernels/gemm/product.h"

static wk_product gemm_product(const wk_gemm *gemm) {
    const int64_t *a = gemm->a_strides, *b = gemm->b_strides;
    /* Matrices that lie one under another and share `b` are one tall matrix. */
    bool stacked = b[0] == 0 && (gemm->m == 1 || a[0] == gemm->m * a[1]);
    return (wk_product){
        .groups = stacked ? 1 : gemm->batch,
        .channels = gemm->k,
        .columns = gemm->n,
        .images = 1,
        .y = wk_pointwise_axis(1),
        .x = wk_pointwise_axis(stacked ? gemm->batch * gemm->m : gemm->m),
        .source = {.group = a[0], .pixel = gemm->m == 1 ? a[0] : a[1], .channel = gemm->k == 1 ? 1 : a[2]},
        .weight = {.group = b[0], .channel = b[1], .column = b[2]},
        .result = {.group = gemm->m * gemm->n, .pixel = gemm->n},
        .half = gemm->half,
        .half_source = gemm->half_a,
        .bytes = gemm->bytes,
        .precision = gemm->precision,
        .grid = gemm->grid,
        .is_gemm = true,
    };
}

wk_kernel_needs wk_gemm_needs(const wk_gemm *gemm, wk_target target) {
    wk_product product = gemm_product(gemm);
    return wk_products(target.isa)->needs(&product, target.threads);
}

void wk_gemm_pack(const wk_gemm *gemm, const float *b, float *packed, const wk_workspace *workspace) {
    wk_product product = gemm_product(gemm);
    wk_products(workspace->target.isa)->pack(&product, b, packed, workspace->team);
}

int64_t wk_gemm_plan(int count, wk_gemm *gemms, wk_target target) {
    wk_product products[WK_MOST_PRODUCTS];
    for (int i = 0; i < count; i++) products[i] = gemm_product(&gemms[i]);
    const int64_t tasks = wk_products(target.isa)->plan(count, products, target.threads);
    for (int i = 0; i < count; i++) gemms[i].grid = products[i].grid;
    return tasks;
}

void wk_gemm_run(int count, const wk_gemm *gemms, const wk_kernel_operands *operands,
                 const wk_workspace *workspace) {
    wk_product products[WK_MOST_PRODUCTS];
    for (int i = 0; i < count; i++) products[i] = gemm_product(&gemms[i]);
    wk_products(workspace->target.isa)->run(count, products, operands, workspace);
}
