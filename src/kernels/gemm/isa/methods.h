/* The ways to compute a product; products.c chooses among them. */
#ifndef WK_KERNELS_ISA_METHODS_H
#define WK_KERNELS_ISA_METHODS_H

#include "kernels/gemm/isa/panels.h"

typedef struct {
    bool (*suits)(const wk_product *product);
    int64_t (*packed_floats)(const wk_product *product); /* NULL, or 0, where packing ahead gains nothing */
    void (*pack)(const wk_product *product, const float *weight, float *packed, wk_team *team);
    wk_scratch (*scratch)(const wk_product *product, int threads);
    void (*run)(int count, const wk_product *products, const wk_kernel_operands *operands,
                const wk_workspace *workspace);
} product_method;

/* The tasks of several products are numbered on from one to the next, up to `ends`. Returns whose this one
 * is, and makes its index the one within that product. */
static inline int find_product(const int64_t *ends, int64_t *index) {
    int which = 0;
    while (*index >= ends[which]) which++;
    if (which) *index -= ends[which - 1];
    return which;
}

/* The context of a method's tasks that pack. */
typedef struct {
    const wk_product *product;
    const float *weight;
    float *packed;
} weight_packing;

#define wk_byte_method WK_PER_ISA(wk_byte_method)
#define wk_groups_method WK_PER_ISA(wk_groups_method)
#define wk_direct_method WK_PER_ISA(wk_direct_method)
#define wk_skinny_method WK_PER_ISA(wk_skinny_method)
#define wk_swapped_method WK_PER_ISA(wk_swapped_method)
#define wk_tiny_method WK_PER_ISA(wk_tiny_method)
#define wk_transposing_method WK_PER_ISA(wk_transposing_method)
#define wk_winograd_method WK_PER_ISA(wk_winograd_method)
extern const product_method wk_byte_method, wk_direct_method, wk_groups_method, wk_skinny_method,
    wk_swapped_method, wk_tiny_method, wk_transposing_method, wk_winograd_method;

#define wk_direct_grid WK_PER_ISA(wk_direct_grid)
#define wk_skinny_tasks WK_PER_ISA(wk_skinny_tasks)
wk_task_grid wk_direct_grid(const wk_product *product, int threads);
/* Of products that run together; 0 unless a run is one job. */
int64_t wk_skinny_tasks(int count, const wk_product *products, int threads);

#endif
